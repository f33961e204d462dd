use memra_core::{DType, Device};
use memra_tensor::{KeepAlive, View, ViewMut};

use super::{Builder, abi};
use crate::error::{check_length, check_range};
use crate::row::check_mask;
use crate::{Error, Report, Result};

/// Rows of logits on the sampler's device, and what to do with them. They are never modified.
///
/// Row `i` is drawn for the `i`-th request of the sampler's [order](super::Sampler::arrange).
/// A batch is checked when a sampler takes it.
#[derive(Debug)]
#[must_use]
pub struct Batch<'a> {
    logits: Logits<'a>,
    masks: Option<View<'a>>,
    drafts: Option<View<'a>>,
    distributions: Option<ViewMut<'a>>,
    report: Option<Report>,
    advance: bool,
}

#[derive(Debug)]
enum Logits<'a> {
    View(View<'a>),
    Raw { device: &'a Device, dtype: DType, matrix: Matrix },
}

/// Rows of adjacent elements.
#[derive(Clone, Copy, Debug)]
struct Matrix {
    address: u64,
    rows: usize,
    columns: usize,
    stride: usize,
}

impl<'a> Batch<'a> {
    /// Logits of `f32`, `f16` or `bf16`, shaped `[rows, vocabulary]` with any row stride, or
    /// `[vocabulary]` for one row.
    pub fn new(logits: View<'a>) -> Self {
        Self::of(Logits::View(logits))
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
        Self::of(Logits::Raw {
            device,
            dtype,
            matrix: Matrix { address, rows, columns: row_len, stride },
        })
    }

    fn of(logits: Logits<'a>) -> Self {
        Self { logits, masks: None, drafts: None, distributions: None, report: None, advance: true }
    }

    /// A grammar mask of `u32` or `i32` words for each row, shaped `[rows, words]`. Token `t` is
    /// allowed if bit `t % 32` of word `t / 32` is set, as in llguidance and xgrammar.
    pub fn masks(self, masks: View<'a>) -> Self {
        Self { masks: Some(masks), ..self }
    }

    /// Makes the batch a speculative verification of these `u32` or `i32` draft tokens, which are
    /// contiguous and shaped `[requests, drafts]`.
    ///
    /// Each request then has `drafts + 1` consecutive rows and masks. Pad a shorter draft with any
    /// id outside the vocabulary, such as -1.
    pub fn drafts(self, drafts: View<'a>) -> Self {
        Self { drafts: Some(drafts), ..self }
    }

    /// Also finds each row's log-probabilities.
    pub fn logprobs(self, report: Report) -> Self {
        Self { report: Some(report), ..self }
    }

    /// Also writes the distribution that each row is drawn from, as `f32` shaped
    /// `[rows, vocabulary]`. A row that fails gets zeros.
    pub fn distributions(self, into: ViewMut<'a>) -> Self {
        Self { distributions: Some(into), ..self }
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
        let (dtype, logits) = match self.logits {
            Logits::View(ref view) => (view.dtype(), Matrix::of(view, "the logits", device)?),
            Logits::Raw { device: owner, dtype, matrix } => {
                device.check_owns("the logits", owner.id())?;
                (dtype, matrix.check_raw(dtype)?)
            }
        };
        into.format = match dtype {
            DType::F32 => abi::F32,
            DType::F16 => abi::F16,
            DType::BF16 => abi::BF16,
            actual => return Err(Error::DType { what: "the logits", actual }),
        };
        if logits.columns != sizes.vocabulary {
            check_length("a row's length", logits.columns, sizes.row_len)?;
        }
        (into.logits, into.row_bytes) = (logits.address, (logits.stride * dtype.size()) as u64);
        into.aligned =
            (into.logits | into.row_bytes).is_multiple_of(4 * dtype.size() as u64).into();

        let (requests, drafts) =
            self.resolve_drafts(sizes, device, into)?.unwrap_or((logits.rows, 0));
        check_range("the number of requests", requests, 0, sizes.slots)?;
        check_length("the number of rows", logits.rows, requests * (drafts + 1))?;
        (into.requests, into.rows_per_request) = (requests as u32, drafts as u32 + 1);

        if let Some(view) = &self.masks {
            let masks = Matrix::of_words(view, "the masks", device)?;
            check_length("the number of masks", masks.rows, logits.rows)?;
            check_mask(masks.columns, sizes.vocabulary)?;
            (into.masks, into.mask_stride) = (masks.address, masks.stride as u64);
        }
        if let Some(view) = &self.distributions {
            let what = "the distributions";
            if view.dtype() != DType::F32 {
                return Err(Error::DType { what, actual: view.dtype() });
            }
            let output = Matrix::of(&view.as_view(), what, device)?;
            check_length("the number of distributions", output.rows, logits.rows)?;
            check_length("a distribution's length", output.columns, sizes.vocabulary)?;
            (into.distributions, into.distribution_stride) = (output.address, output.stride as u64);
        }
        if let Some(report) = self.report {
            check_range("the number of log-probabilities", report.top_n(), 0, sizes.max_logprobs)?;
            (into.reported, into.top_n, into.raw) =
                (1, report.top_n() as u32, report.is_raw().into());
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
        let drafts = Matrix::of_words(view, "the drafts", device)?;
        check_range("the number of drafts", drafts.columns, 0, sizes.max_drafts)?;
        if !view.is_contiguous() {
            return Err(Error::Layout { what: "the drafts", expected: "contiguous" });
        }
        into.drafts = drafts.address;
        Ok(Some((drafts.rows, drafts.columns)))
    }

    /// The caller's memory that the batch's kernels use.
    pub(super) fn roots(&self) -> impl Iterator<Item = KeepAlive> {
        let logits = if let Logits::View(view) = &self.logits { Some(view) } else { None };
        let inputs = [logits, self.masks.as_ref(), self.drafts.as_ref()].into_iter().flatten();
        inputs.map(View::keep_alive).chain(self.distributions.as_ref().map(ViewMut::keep_alive))
    }
}

impl Matrix {
    fn of(view: &View<'_>, what: &'static str, device: &Device) -> Result<Self> {
        device.check_owns(what, view.device_id())?;
        let refused = || Error::Layout { what, expected: "one or more rows of adjacent elements" };
        let (rows, columns, stride, step) = match (view.shape(), view.strides()) {
            (&[columns], &[step]) => (1, columns, 0, step),
            (&[rows, columns], &[stride, step]) => (rows, columns, stride, step),
            _ => return Err(refused()),
        };
        let stride = if rows > 1 { usize::try_from(stride).map_err(|_| refused())? } else { 0 };
        if step != 1 && columns > 1 {
            return Err(refused());
        }
        Ok(Self { address: view.address(), rows, columns, stride })
    }

    fn of_words(view: &View<'_>, what: &'static str, device: &Device) -> Result<Self> {
        match view.dtype() {
            DType::U32 | DType::I32 => Self::of(view, what, device),
            actual => Err(Error::DType { what, actual }),
        }
    }

    fn check_raw(self, dtype: DType) -> Result<Self> {
        check_range("the row stride", self.stride, 0, 1 << 40)?;
        if self.address == 0 || !self.address.is_multiple_of(dtype.size() as u64) {
            let expected = "not null, and aligned for their type";
            return Err(Error::Layout { what: "the logits", expected });
        }
        Ok(self)
    }
}
