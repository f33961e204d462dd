//! The arithmetic of shapes and strides. It knows nothing of memory.

use std::ops::Range;

use memra_core::DType;
use smallvec::{SmallVec, smallvec};

use crate::{Error, Span};

/// The most dimensions that a view can have. Up to six need no allocation.
pub const MAX_RANK: usize = 64;

type Dims<T> = SmallVec<[T; 6]>;

/// Where a view's elements lie in their root.
///
/// Every element is inside the root, and the sizes that are not zero multiply to at most
/// `isize::MAX` bytes. Each operation picks a subset of the elements, so both stay true.
#[derive(Clone, Debug)]
pub(crate) struct Layout {
    pub(crate) dtype: DType,
    /// Bytes from the start of the root to the element whose indices are all zero.
    pub(crate) offset: usize,
    pub(crate) shape: Dims<usize>,
    pub(crate) strides: Dims<isize>,
}

impl Layout {
    /// Row-major elements from the start of `span`.
    pub(crate) fn contiguous(span: Span, dtype: DType, shape: &[usize]) -> Result<Self, Error> {
        let strides = row_major(shape, dtype.size())?;
        let bytes = shape.iter().product::<usize>() * dtype.size();
        let offset = span.subspan(0, bytes)?.offset();
        Ok(Self { dtype, offset, shape: Dims::from_slice(shape), strides })
    }

    /// Strided elements, the lowest of which is at the start of `span`.
    pub(crate) fn strided(
        span: Span,
        dtype: DType,
        shape: &[usize],
        strides: &[isize],
    ) -> Result<Self, Error> {
        let reach = reach(shape, strides, dtype.size())?;
        span.subspan(0, reach.end.abs_diff(reach.start))?;
        Ok(Self {
            dtype,
            offset: span.offset() + reach.start.unsigned_abs(),
            shape: Dims::from_slice(shape),
            strides: Dims::from_slice(strides),
        })
    }

    pub(crate) fn len(&self) -> usize {
        self.shape.iter().product()
    }

    pub(crate) fn is_contiguous(&self) -> bool {
        let mut expected = 1;
        let in_order = self.shape.iter().zip(&self.strides).rev().all(|(&size, &stride)| {
            let fits = size == 1 || stride == expected;
            expected *= size as isize;
            fits
        });
        in_order || self.len() == 0
    }

    /// Whether each axis steps over everything that the finer axes cover. That proves the elements
    /// distinct; the exact question is NP-hard, and no tensor library makes the other cases.
    pub(crate) fn is_nested(&self) -> bool {
        if self.len() == 0 {
            return true;
        }
        let mut axes = Dims::new();
        for (&size, stride) in self.shape.iter().zip(&self.strides) {
            if size > 1 {
                axes.push((stride.unsigned_abs(), size));
            }
        }
        axes.sort_unstable();
        let mut covered = 1;
        axes.iter().all(|&(stride, size)| {
            let clears = stride >= covered;
            covered += stride * (size - 1);
            clears
        })
    }

    pub(crate) fn size(&self, axis: usize) -> Result<usize, Error> {
        self.shape.get(axis).copied().ok_or(Error::BadAxis { axis, rank: self.shape.len() })
    }

    pub(crate) fn narrow(&self, axis: usize, start: usize, len: usize) -> Result<Self, Error> {
        let size = self.size(axis)?;
        if start > size || len > size - start {
            return Err(Error::BadIndex { axis, start, len, size });
        }
        let mut narrowed = self.clone();
        narrowed.shape[axis] = len;
        narrowed.start_at(axis, start);
        Ok(narrowed)
    }

    pub(crate) fn split_at(&self, axis: usize, mid: usize) -> Result<(Self, Self), Error> {
        let head = self.narrow(axis, 0, mid)?;
        Ok((head, self.narrow(axis, mid, self.shape[axis] - mid)?))
    }

    pub(crate) fn select(&self, axis: usize, index: usize) -> Result<Self, Error> {
        let mut selected = self.narrow(axis, index, 1)?;
        selected.shape.remove(axis);
        selected.strides.remove(axis);
        Ok(selected)
    }

    pub(crate) fn flip(&self, axis: usize) -> Result<Self, Error> {
        let last = self.size(axis)?.saturating_sub(1);
        let mut flipped = self.clone();
        flipped.start_at(axis, last);
        // Only a stride that is never stepped along can be `isize::MIN`.
        flipped.strides[axis] = self.strides[axis].wrapping_neg();
        Ok(flipped)
    }

    pub(crate) fn permute(&self, axes: &[usize]) -> Result<Self, Error> {
        let rank = self.shape.len();
        if axes.len() != rank {
            return Err(Error::RankMismatch { shape: rank, other: axes.len() });
        }
        let mut permuted = self.clone();
        let mut seen = 0u64;
        for (position, &axis) in axes.iter().enumerate() {
            if axis >= rank || seen & (1 << axis) != 0 {
                return Err(Error::BadAxis { axis, rank });
            }
            seen |= 1 << axis;
            permuted.shape[position] = self.shape[axis];
            permuted.strides[position] = self.strides[axis];
        }
        Ok(permuted)
    }

    /// The same elements in the same order under another shape, where strides can express it.
    pub(crate) fn reshape(&self, shape: &[usize]) -> Result<Self, Error> {
        let mut strides = row_major(shape, self.dtype.size())?;
        let (expected, actual) = (self.len(), shape.iter().product());
        if expected != actual {
            return Err(Error::ElementCount { expected, actual });
        }
        if !self.is_contiguous() {
            self.restride(shape, &mut strides)?;
        }
        Ok(Self { shape: Dims::from_slice(shape), strides, ..*self })
    }

    /// Cuts each new axis, the last first, from a run of evenly spaced elements.
    fn restride(&self, shape: &[usize], strides: &mut [isize]) -> Result<(), Error> {
        let mut old = self.shape.iter().zip(&self.strides).rev().filter(|(size, _)| **size > 1);
        let (mut run, mut step) = (1usize, 1isize);
        for (&size, stride) in shape.iter().zip(strides).rev() {
            while !run.is_multiple_of(size) {
                let (&next_size, &next_step) = old.next().ok_or(Error::NotContiguous)?;
                if run == 1 {
                    step = next_step;
                } else if step.checked_mul(run as isize) != Some(next_step) {
                    return Err(Error::NotContiguous);
                }
                run *= next_size;
            }
            *stride = step;
            run /= size;
            step = step.saturating_mul(size as isize);
        }
        Ok(())
    }

    /// An empty layout stays where it is, since it has no element to bound the move.
    fn start_at(&mut self, axis: usize, index: usize) {
        if self.len() > 0 {
            let bytes = self.strides[axis] * index as isize * self.dtype.size() as isize;
            self.offset = self.offset.wrapping_add_signed(bytes);
        }
    }
}

/// The bytes that the elements touch, relative to the one whose indices are all zero.
pub(crate) fn reach(
    shape: &[usize],
    strides: &[isize],
    element_size: usize,
) -> Result<Range<isize>, Error> {
    if shape.len() != strides.len() {
        return Err(Error::RankMismatch { shape: shape.len(), other: strides.len() });
    }
    check_shape(shape, element_size)?;
    if shape.contains(&0) {
        return Ok(0..0);
    }
    let element_size = element_size as isize;
    let widen = |mut bytes: Range<isize>, (&size, &stride): (&usize, &isize)| {
        let distance = stride.checked_mul(size as isize - 1)?.checked_mul(element_size)?;
        let edge = if distance < 0 { &mut bytes.start } else { &mut bytes.end };
        *edge = edge.checked_add(distance)?;
        Some(bytes)
    };
    let bytes = shape.iter().zip(strides).try_fold(0..element_size, widen);
    bytes.ok_or(Error::Overflow("distance between the elements"))
}

pub(crate) fn row_major(shape: &[usize], element_size: usize) -> Result<Dims<isize>, Error> {
    check_shape(shape, element_size)?;
    let mut strides: Dims<isize> = smallvec![1; shape.len()];
    for axis in (1..shape.len()).rev() {
        strides[axis - 1] = strides[axis] * shape[axis].max(1) as isize;
    }
    Ok(strides)
}

fn check_shape(shape: &[usize], element_size: usize) -> Result<(), Error> {
    if shape.len() > MAX_RANK {
        return Err(Error::RankTooLarge(shape.len()));
    }
    match shape.iter().try_fold(element_size, |bytes, &size| bytes.checked_mul(size.max(1))) {
        Some(bytes) if isize::try_from(bytes).is_ok() => Ok(()),
        _ => Err(Error::Overflow("size of the shape")),
    }
}
