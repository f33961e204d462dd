use memra_core::Stream;

use super::Scorer;
use crate::Result;
use crate::device::abi::Shape;
use crate::device::builder::check_row_sizes;
use crate::error::check_range;

/// The most tokens that one row of a [`Scoring`](crate::Scoring) can be given.
pub const MAX_SCORED: usize = 256;

/// The sizes of a [`Scorer`], which takes all of its device memory when it is built.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct ScorerBuilder {
    pub(super) vocabulary: usize,
    pub(super) row_len: usize,
    pub(super) max_rows: usize,
    pub(super) max_tokens: usize,
    pub(super) max_logprobs: usize,
}

impl ScorerBuilder {
    pub(super) fn new(vocabulary: usize) -> Self {
        Self { vocabulary, row_len: vocabulary, max_rows: 8192, max_tokens: 1, max_logprobs: 20 }
    }

    /// The most rows of one scoring: 8,192 by default, up to 2²⁰.
    pub fn max_rows(self, rows: usize) -> Self {
        Self { max_rows: rows, ..self }
    }

    /// Also accepts rows of this many logits, of which those past the vocabulary are never read.
    pub fn padded_to(self, row_len: usize) -> Self {
        Self { row_len, ..self }
    }

    /// The most tokens that are given for each row: 1 by default, up to [`MAX_SCORED`].
    pub fn max_tokens(self, tokens: usize) -> Self {
        Self { max_tokens: tokens, ..self }
    }

    /// The most of each row's likeliest tokens that can be listed: 20 by default, up to
    /// [`MAX_LOGPROBS`](crate::MAX_LOGPROBS).
    pub fn max_logprobs(self, tokens: usize) -> Self {
        Self { max_logprobs: tokens, ..self }
    }

    /// Builds a scorer that is bound to `stream`, which may be of a GPU or of the host. Blocks.
    pub fn build(self, stream: &Stream) -> Result<Scorer> {
        check_row_sizes(self.vocabulary, self.row_len, self.max_logprobs)?;
        check_range("max_rows", self.max_rows, 1, 1 << 20)?;
        check_range("max_tokens", self.max_tokens, 1, MAX_SCORED)?;
        Scorer::new(self, stream)
    }

    pub(super) fn largest_scoring(&self) -> Shape {
        Shape::new(self.max_rows, self.max_tokens, self.max_logprobs)
    }
}
