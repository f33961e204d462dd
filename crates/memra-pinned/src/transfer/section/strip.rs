//! The device's side of a section's pieces. CUDA twin: `kernels/packing/strips.cuh`.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};

use crate::transfer::Direction;
use crate::transfer::piece::Entry;

/// `rows` runs of `run` plain bytes. Mirrors `Strip` in `kernels/packing/plan.cuh`.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Strip {
    /// Where the first run lies in the section.
    pub(super) offset: u64,
    /// Zero sums without copying.
    address: u64,
    run: u32,
    rows: u32,
    offset_stride: u32,
    address_stride: u32,
}

impl Strip {
    /// An entry of the section that starts at `position` in its page.
    pub(super) fn new(entry: &Entry, position: u64, direction: Direction) -> Self {
        let (address, address_stride) = match direction {
            Direction::Download => (entry.from, entry.from_stride),
            _ => (entry.to, entry.to_stride),
        };
        let (offset, offset_stride) = (entry.position - position, entry.position_stride);
        Self { offset, address, run: entry.run, rows: entry.rows, offset_stride, address_stride }
    }

    /// The offset after its last byte.
    pub(super) fn end(&self) -> u64 {
        self.offset + u64::from(self.rows - 1) * u64::from(self.offset_stride) + u64::from(self.run)
    }

    /// The part of each run that lies in `offsets`, counted from their start, and its address.
    pub(super) fn runs_in(self, offsets: Range<u64>) -> impl Iterator<Item = (Range<usize>, u64)> {
        let (Range { start, end }, stride) = (offsets, u64::from(self.offset_stride));
        let first = start.saturating_sub(self.offset).checked_div(stride).unwrap_or(0);
        (first..u64::from(self.rows))
            .map(move |row| (row, self.offset + row * stride))
            .take_while(move |&(_, offset)| offset < end)
            .filter(move |&(_, offset)| offset + u64::from(self.run) > start)
            .map(move |(row, offset)| {
                let (low, high) = (offset.max(start), (offset + u64::from(self.run)).min(end));
                let distance = row * u64::from(self.address_stride) + (low - offset);
                let address = if self.address == 0 { 0 } else { self.address + distance };
                ((low - start) as usize..(high - start) as usize, address)
            })
    }
}
