use memra_core::Stream;

use super::Sampler;
use super::abi::Shape;
use crate::error::check_range;
use crate::sequences::MAX_SEQUENCE_TOKENS;
use crate::{MAX_LOGPROBS, MAX_VOCABULARY, Result};

/// The sizes of a [`Sampler`], which takes all of its device memory when it is built.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Builder {
    pub(super) vocabulary: usize,
    pub(super) row_len: usize,
    pub(super) slots: usize,
    pub(super) max_history: usize,
    pub(super) max_biases: usize,
    pub(super) max_sequence_tokens: usize,
    pub(super) dry: bool,
    pub(super) max_drafts: usize,
    pub(super) max_logprobs: usize,
    pub(super) launch: Option<(usize, usize)>,
}

impl Builder {
    pub(super) fn new(vocabulary: usize) -> Self {
        Self {
            vocabulary,
            row_len: vocabulary,
            slots: 1,
            max_history: 0,
            max_biases: 1024,
            max_sequence_tokens: 256,
            dry: false,
            max_drafts: 0,
            max_logprobs: 20,
            launch: None,
        }
    }

    /// How many requests the sampler holds, and so the largest batch: 1 by default, up to 65,536.
    pub fn slots(self, slots: usize) -> Self {
        Self { slots, ..self }
    }

    /// Also accepts rows of this many logits, of which those past the vocabulary are never read.
    pub fn padded_to(self, row_len: usize) -> Self {
        Self { row_len, ..self }
    }

    /// The longest history, prompt included, that a request can have if it has penalties, DRY or a
    /// banned sequence of several tokens: up to 2²⁴.
    ///
    /// The default of 0 rules those out. Any other value costs each slot 8 bytes for each token of
    /// the vocabulary, and 4 for each of the history.
    pub fn max_history(self, tokens: usize) -> Self {
        Self { max_history: tokens, ..self }
    }

    /// The most logit biases of one request: 1,024 by default, up to 2²⁴.
    pub fn max_biases(self, biases: usize) -> Self {
        Self { max_biases: biases, ..self }
    }

    /// The most tokens in one request's stop tokens, banned sequences and DRY breakers together:
    /// 256 by default, up to 2²⁴. Each costs 8 bytes in each slot, and 8 in each row of the
    /// largest batch.
    pub fn max_sequence_tokens(self, tokens: usize) -> Self {
        Self { max_sequence_tokens: tokens, ..self }
    }

    /// Allows requests with [DRY](crate::Settings::dry_multiplier), which also needs
    /// [`max_history`](Self::max_history). It costs each row of the largest batch 8 bytes for each
    /// token of that history.
    pub fn dry(self, allowed: bool) -> Self {
        Self { dry: allowed, ..self }
    }

    /// The most draft tokens of one request in a verification: 0 by default, up to 255.
    pub fn max_drafts(self, drafts: usize) -> Self {
        Self { max_drafts: drafts, ..self }
    }

    /// The most tokens that a [`Report`](crate::Report) can list: 20 by default, up to
    /// [`MAX_LOGPROBS`].
    pub fn max_logprobs(self, tokens: usize) -> Self {
        Self { max_logprobs: tokens, ..self }
    }

    /// Fixes how many blocks share a row (1 to 16) and how many warps each has (4 to 16), instead
    /// of choosing by the batch's size. It changes the speed and never a token. The blocks are
    /// rounded down to a power of two that the card can run.
    #[doc(hidden)]
    pub fn launch_shape(self, blocks: usize, warps: usize) -> Self {
        Self { launch: Some((blocks, warps)), ..self }
    }

    /// Builds a sampler that is bound to `stream`, which may be of a GPU or of the host. Blocks.
    pub fn build(self, stream: &Stream) -> Result<Sampler> {
        check_row_sizes(self.vocabulary, self.row_len, self.max_logprobs)?;
        check_range("the number of slots", self.slots, 1, 1 << 16)?;
        check_range("max_history", self.max_history, 0, 1 << 24)?;
        check_range("max_biases", self.max_biases, 0, MAX_VOCABULARY)?;
        check_range("max_drafts", self.max_drafts, 0, 255)?;
        check_range("the slots times the rows of each", self.max_rows(), 1, 1 << 20)?;
        check_range("max_sequence_tokens", self.max_sequence_tokens, 0, MAX_SEQUENCE_TOKENS)?;
        if let Some((blocks, warps)) = self.launch {
            check_range("the blocks of a row", blocks, 1, 16)?;
            check_range("the warps of a block", warps, 4, 16)?;
        }
        Sampler::new(Self { max_biases: self.max_biases.min(self.vocabulary), ..self }, stream)
    }

    pub(super) fn max_rows(&self) -> usize {
        self.slots * (self.max_drafts + 1)
    }

    pub(super) fn largest_batch(&self) -> Shape {
        Shape::new(self.slots, self.max_drafts + 1, self.max_logprobs)
    }
}

pub(super) fn check_row_sizes(
    vocabulary: usize,
    row_len: usize,
    max_logprobs: usize,
) -> Result<()> {
    check_range("the vocabulary", vocabulary, 1, MAX_VOCABULARY)?;
    check_range("the padded row's length", row_len, vocabulary, u32::MAX as usize)?;
    check_range("max_logprobs", max_logprobs, 0, MAX_LOGPROBS)
}
