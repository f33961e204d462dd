use memra_core::{DType, Device};
use memra_tensor::{KeepAlive, View, ViewMut};

use super::abi::Shape;
use super::matrix::{Matrix, Source, WORDS};
use super::{Builder, abi};
use crate::error::{check_length, check_range};
use crate::{Report, Result};

/// Rows of logits on the sampler's device, and what to do with them. They are never modified.
///
/// Row `i` is drawn for the `i`-th request of the sampler's [order](super::Sampler::arrange).
/// A batch is checked when a sampler takes it.
#[derive(Debug)]
#[must_use]
pub struct Batch<'a> {
    source: Source<'a>,
    drafts: Option<View<'a>>,
    parents: Option<View<'a>>,
    draft_probabilities: Option<View<'a>>,
    distributions: Option<ViewMut<'a>>,
    kept: Option<ViewMut<'a>>,
    report: Option<Report>,
    advance: bool,
}

impl<'a> Batch<'a> {
    /// Logits of `f32`, `f16` or `bf16`, shaped `[rows, vocabulary]` with any row stride, or
    /// `[vocabulary]` for one row.
    pub fn new(logits: View<'a>) -> Self {
        Self::of(Source::view(logits))
    }

    /// Logits of shape `[rows, row_len]` at an address of `device`, with rows `stride` elements
    /// apart.
    ///
    /// # Safety
    ///
    /// The rows must stay allocated, and must not be written, until the draw has run.
    pub unsafe fn from_raw(
        device: &'a Device,
        address: u64,
        dtype: DType,
        [rows, row_len]: [usize; 2],
        stride: usize,
    ) -> Self {
        Self::of(Source::raw(device, dtype, Matrix { address, rows, columns: row_len, stride }))
    }

    fn of(source: Source<'a>) -> Self {
        Self {
            source,
            drafts: None,
            parents: None,
            draft_probabilities: None,
            distributions: None,
            kept: None,
            report: None,
            advance: true,
        }
    }

    /// A grammar mask of `u32` or `i32` words for each row, shaped `[rows, words]`. Token `t` is
    /// allowed if bit `t % 32` of word `t / 32` is set, as in llguidance and xgrammar.
    pub fn masks(mut self, masks: View<'a>) -> Self {
        self.source.masks = Some(masks);
        self
    }

    /// Makes the batch a speculative verification of these `u32` or `i32` draft tokens, which are
    /// contiguous and shaped `[requests, drafts]`.
    ///
    /// Each request then has `drafts + 1` consecutive rows and masks: row 0 follows its history,
    /// and row `j + 1` follows draft `j`. Pad a shorter draft with any id outside the vocabulary,
    /// such as -1.
    pub fn drafts(self, drafts: View<'a>) -> Self {
        Self { drafts: Some(drafts), ..self }
    }

    /// Makes each request's [drafts](Self::drafts) a tree instead of a chain. `parents` has their
    /// shape, and gives for each the earlier draft that it follows, or -1 for the history. Siblings
    /// are tried in their order there.
    pub fn tree(self, parents: View<'a>) -> Self {
        Self { parents: Some(parents), ..self }
    }

    /// The distribution that each of the [drafts](Self::drafts) was drawn from, as `f32` shaped
    /// `[requests * drafts, vocabulary]`. Only the rows of requests that accept by
    /// [rejection](crate::Acceptance::Rejection) are read, and not those of padding.
    pub fn draft_probabilities(self, probabilities: View<'a>) -> Self {
        Self { draft_probabilities: Some(probabilities), ..self }
    }

    /// Also finds log-probabilities for each row whose request has no
    /// [report of its own](crate::Settings::logprobs).
    pub fn logprobs(self, report: Report) -> Self {
        Self { report: Some(report), ..self }
    }

    /// Also writes the distribution that each row is drawn from, as `f32` shaped
    /// `[rows, vocabulary]`. A row that fails gets zeros.
    pub fn distributions(self, into: ViewMut<'a>) -> Self {
        Self { distributions: Some(into), ..self }
    }

    /// Also writes the set of tokens that each row's filters keep, as a [mask](Self::masks) with a
    /// word for each 32 tokens. A row that fails gets zeros.
    pub fn kept(self, into: ViewMut<'a>) -> Self {
        Self { kept: Some(into), ..self }
    }

    /// Leaves the requests where they are, instead of moving each past its new tokens.
    pub fn peek(self) -> Self {
        Self { advance: false, ..self }
    }

    /// Checks the batch, and fills in the kernels' argument.
    pub(super) fn resolve(
        &self,
        sizes: &Builder,
        device: &Device,
        into: &mut abi::Batch,
    ) -> Result<()> {
        let rows = self.source.resolve(sizes.row_len, device, &mut into.source)?;
        let (requests, drafts) = self.resolve_drafts(sizes, device, into)?.unwrap_or((rows, 0));
        check_range("the number of requests", requests, 0, sizes.slots)?;
        check_length("the number of rows", rows, requests * (drafts + 1))?;
        into.shape = Shape::new(requests, drafts + 1, sizes.max_logprobs);

        if let Some(view) = &self.parents {
            let parents = Matrix::of_ids(view, "the parents", device)?;
            check_length("the number of rows of parents", parents.rows, requests)?;
            check_length("the number of each request's parents", parents.columns, drafts)?;
            into.parents = parents.address;
        }
        if let Some(view) = &self.draft_probabilities {
            let input = Matrix::of(view, "the draft probabilities", &[DType::F32], device)?;
            check_length("the number of drafts' distributions", input.rows, requests * drafts)?;
            check_length("a draft distribution's length", input.columns, sizes.vocabulary)?;
            into.draft_probabilities = input.to_abi();
        }
        if let Some(view) = &self.distributions {
            let output = Matrix::of(&view.as_view(), "the distributions", &[DType::F32], device)?;
            check_length("the number of distributions", output.rows, rows)?;
            check_length("a distribution's length", output.columns, sizes.vocabulary)?;
            into.distributions = output.to_abi();
        }
        if let Some(view) = &self.kept {
            let output = Matrix::of(&view.as_view(), "the kept sets", WORDS, device)?;
            check_length("the number of kept sets", output.rows, rows)?;
            let words = sizes.vocabulary.div_ceil(32);
            check_length("a kept set's length in words", output.columns, words)?;
            into.kept = output.to_abi();
        }
        if let Some(report) = self.report {
            report.check(sizes.max_logprobs)?;
            (into.report, into.top_n) = (report.feature(), report.top_n() as u32);
        }
        into.advance = self.advance.into();
        Ok(())
    }

    /// The number of requests and of drafts for each, in a verification.
    fn resolve_drafts(
        &self,
        sizes: &Builder,
        device: &Device,
        into: &mut abi::Batch,
    ) -> Result<Option<(usize, usize)>> {
        let Some(view) = &self.drafts else { return Ok(None) };
        let drafts = Matrix::of_ids(view, "the drafts", device)?;
        check_range("the number of drafts", drafts.columns, 0, sizes.max_drafts)?;
        into.drafts = drafts.address;
        Ok(Some((drafts.rows, drafts.columns)))
    }

    /// The caller's memory that the batch's kernels use.
    pub(super) fn roots(&self) -> impl Iterator<Item = KeepAlive> {
        let inputs = [&self.drafts, &self.parents, &self.draft_probabilities].into_iter().flatten();
        let outputs = [&self.distributions, &self.kept].into_iter().flatten();
        let own = inputs.map(View::keep_alive).chain(outputs.map(ViewMut::keep_alive));
        self.source.roots().chain(own)
    }
}
