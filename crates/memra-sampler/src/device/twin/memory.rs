//! The memory that the kernels' arguments point to, as slices.

use std::ptr::{with_exposed_provenance, with_exposed_provenance_mut};
use std::slice;

use crate::Row;
use crate::device::abi::{self, Matrix, Source};
use crate::row::Logits;

/// Elements `start..start + len` of the array at a host device's address.
pub(super) unsafe fn elements<'a, T>(address: u64, start: usize, len: usize) -> &'a [T] {
    if len == 0 {
        return &[];
    }
    // SAFETY: the caller vouches for the range.
    unsafe { slice::from_raw_parts(with_exposed_provenance::<T>(address as usize).add(start), len) }
}

pub(super) unsafe fn elements_mut<'a, T>(address: u64, start: usize, len: usize) -> &'a mut [T] {
    // SAFETY: the caller vouches for the range, and that it has it alone.
    unsafe {
        slice::from_raw_parts_mut(
            with_exposed_provenance_mut::<T>(address as usize).add(start),
            len,
        )
    }
}

/// A row of an output, if the batch has that output.
pub(super) unsafe fn output<'a, T>(
    matrix: Matrix,
    index: usize,
    len: usize,
) -> Option<&'a mut [T]> {
    let start = index * matrix.stride as usize;
    // SAFETY: the caller vouches for the row, and that it has it alone.
    (matrix.start != 0).then(|| unsafe { elements_mut(matrix.start, start, len) })
}

pub(super) unsafe fn row<'a>(source: &Source, index: usize) -> Row<'a> {
    let (vocabulary, masks) = (source.vocabulary as usize, source.masks);
    let start = source.logits.start + index as u64 * source.logits.stride;
    // SAFETY: the caller vouches that the source was checked, and has this row.
    unsafe {
        let logits = match source.format {
            abi::F32 => Logits::F32(elements(start, 0, vocabulary)),
            abi::F16 => Logits::F16(elements(start, 0, vocabulary)),
            _ => Logits::Bf16(elements(start, 0, vocabulary)),
        };
        let mask = || elements(masks.start, index * masks.stride as usize, vocabulary.div_ceil(32));
        Row { logits, mask: (masks.start != 0).then(mask) }
    }
}
