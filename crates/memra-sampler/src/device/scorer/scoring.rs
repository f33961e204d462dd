use memra_core::{DType, Device};
use memra_tensor::{KeepAlive, View};

use super::ScorerBuilder;
use crate::device::abi::{self, Shape};
use crate::device::matrix::{Matrix, Source};
use crate::error::{check_length, check_range};
use crate::{Report, Result, score};

/// Rows of logits on a scorer's device, and the tokens to score in each. They are never modified,
/// and are checked when a scorer takes them.
#[derive(Debug)]
#[must_use]
pub struct Scoring<'a> {
    source: Source<'a>,
    tokens: View<'a>,
    top_n: usize,
    temperature: f32,
}

impl<'a> Scoring<'a> {
    /// Logits as for a [`Batch`](crate::Batch::new), and contiguous `u32` or `i32` tokens shaped
    /// `[rows]`, or `[rows, tokens]` for several in each row. An id outside the vocabulary, such as
    /// -100, is padding.
    pub fn new(logits: View<'a>, tokens: View<'a>) -> Self {
        Self::of(Source::view(logits), tokens)
    }

    /// Like [`new`](Self::new), with logits as for [`Batch::from_raw`](crate::Batch::from_raw).
    ///
    /// # Safety
    ///
    /// The rows must stay allocated, and must not be written, until the scoring has run.
    pub unsafe fn from_raw(
        device: &'a Device,
        address: u64,
        dtype: DType,
        [rows, columns]: [usize; 2],
        stride: usize,
        tokens: View<'a>,
    ) -> Self {
        Self::of(Source::raw(device, dtype, Matrix { address, rows, columns, stride }), tokens)
    }

    fn of(source: Source<'a>, tokens: View<'a>) -> Self {
        Self { source, tokens, top_n: 0, temperature: 1.0 }
    }

    /// Also lists each row's `n` likeliest tokens.
    pub fn top(self, n: usize) -> Self {
        Self { top_n: n, ..self }
    }

    /// Divides the logits by a temperature above 0, instead of by 1.
    pub fn temperature(self, temperature: f32) -> Self {
        Self { temperature, ..self }
    }

    /// Leaves out of each row the tokens that its [mask](crate::Batch::masks) does not allow. The
    /// [kept sets](crate::Batch::kept) of a draw are such masks.
    pub fn masks(mut self, masks: View<'a>) -> Self {
        self.source.masks = Some(masks);
        self
    }

    /// Checks the scoring, and completes the kernel's argument.
    pub(super) fn resolve(
        &self,
        sizes: &ScorerBuilder,
        device: &Device,
        mut argument: abi::Scoring,
    ) -> Result<abi::Scoring> {
        let rows = self.source.resolve(sizes.row_len, device, &mut argument.source)?;
        check_range("the number of rows", rows, 0, sizes.max_rows)?;
        let tokens = Matrix::of_ids(&self.tokens, "the tokens", device)?;
        let (token_rows, each) = match self.tokens.shape() {
            [_] => (tokens.columns, 1),
            _ => (tokens.rows, tokens.columns),
        };
        check_length("the number of rows of tokens", token_rows, rows)?;
        check_range("the number of tokens for each row", each, 1, sizes.max_tokens)?;
        Report::Raw(self.top_n).check(sizes.max_logprobs)?;
        let (shape, scale) =
            (Shape::new(rows, each, self.top_n), score::rules(self.temperature)?.scale);
        Ok(abi::Scoring { shape, tokens: tokens.address, scale, ..argument })
    }

    /// The caller's memory that the kernel uses.
    pub(super) fn roots(&self) -> impl Iterator<Item = KeepAlive> {
        self.source.roots().chain([self.tokens.keep_alive()])
    }
}
