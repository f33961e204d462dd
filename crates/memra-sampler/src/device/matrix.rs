//! Checking the caller's views, and finding their addresses.

use memra_core::{DType, Device};
use memra_tensor::{KeepAlive, View};

use super::abi;
use crate::error::{check_length, check_range};
use crate::row::check_mask;
use crate::{Error, Result};

/// The types that tokens and masks can have.
pub(super) const WORDS: &[DType] = &[DType::U32, DType::I32];

/// Rows of adjacent elements.
#[derive(Clone, Copy, Debug)]
pub(super) struct Matrix {
    pub(super) address: u64,
    pub(super) rows: usize,
    pub(super) columns: usize,
    pub(super) stride: usize,
}

impl Matrix {
    /// A view of `device` that has one of these types, and one or two dimensions.
    pub(super) fn of(
        view: &View<'_>,
        what: &'static str,
        dtypes: &[DType],
        device: &Device,
    ) -> Result<Self> {
        if !dtypes.contains(&view.dtype()) {
            return Err(Error::DType { what, actual: view.dtype() });
        }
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

    /// Like [`of`](Self::of), for words with no gaps between their rows.
    pub(super) fn of_ids(view: &View<'_>, what: &'static str, device: &Device) -> Result<Self> {
        let ids = Self::of(view, what, WORDS, device)?;
        match view.is_contiguous() {
            true => Ok(ids),
            false => Err(Error::Layout { what, expected: "contiguous" }),
        }
    }

    pub(super) fn to_abi(self) -> abi::Matrix {
        abi::Matrix { start: self.address, stride: self.stride as u64 }
    }
}

/// The rows that a batch or a scoring reads.
#[derive(Debug)]
pub(super) struct Source<'a> {
    logits: Logits<'a>,
    pub(super) masks: Option<View<'a>>,
}

#[derive(Debug)]
enum Logits<'a> {
    View(View<'a>),
    Raw { device: &'a Device, dtype: DType, matrix: Matrix },
}

impl<'a> Source<'a> {
    pub(super) fn view(logits: View<'a>) -> Self {
        Self { logits: Logits::View(logits), masks: None }
    }

    pub(super) fn raw(device: &'a Device, dtype: DType, matrix: Matrix) -> Self {
        Self { logits: Logits::Raw { device, dtype, matrix }, masks: None }
    }

    /// Checks rows of `into`'s vocabulary or of `row_len`, fills in the rest of `into`, and returns
    /// how many rows there are.
    pub(super) fn resolve(
        &self,
        row_len: usize,
        device: &Device,
        into: &mut abi::Source,
    ) -> Result<usize> {
        let (what, vocabulary) = ("the logits", into.vocabulary as usize);
        let (dtype, logits) = match self.logits {
            Logits::View(ref view) => {
                (view.dtype(), Matrix::of(view, what, &[view.dtype()], device)?)
            }
            Logits::Raw { device: owner, dtype, matrix } => {
                device.check_owns(what, owner.id())?;
                check_range("the row stride", matrix.stride, 0, 1 << 40)?;
                if matrix.address == 0 || !matrix.address.is_multiple_of(dtype.size() as u64) {
                    let expected = "not null, and aligned for their type";
                    return Err(Error::Layout { what, expected });
                }
                (dtype, matrix)
            }
        };
        into.format = match dtype {
            DType::F32 => abi::F32,
            DType::F16 => abi::F16,
            DType::BF16 => abi::BF16,
            actual => return Err(Error::DType { what, actual }),
        };
        if logits.columns != vocabulary {
            check_length("a row's length", logits.columns, row_len)?;
        }
        let (start, stride) = (logits.address, (logits.stride * dtype.size()) as u64);
        into.logits = abi::Matrix { start, stride };
        into.aligned = (start | stride).is_multiple_of(4 * dtype.size() as u64).into();
        if let Some(view) = &self.masks {
            let masks = Matrix::of(view, "the masks", WORDS, device)?;
            check_length("the number of masks", masks.rows, logits.rows)?;
            check_mask(masks.columns, vocabulary)?;
            into.masks = masks.to_abi();
        }
        Ok(logits.rows)
    }

    pub(super) fn roots(&self) -> impl Iterator<Item = KeepAlive> {
        let logits = if let Logits::View(view) = &self.logits { Some(view) } else { None };
        logits.into_iter().chain(&self.masks).map(View::keep_alive)
    }
}
