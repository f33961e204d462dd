//! Pieces within a device as columns times rows, which the kernel multiplies out.
//!
//! A device copies a piece in less time than the host takes to list it and send it over the link.

use bytemuck::{Pod, Zeroable};

use super::piece::{Entry, MOST_BYTES};

/// One part of every page. A row's copy of it is at `base + step * place` on each side.
/// Mirrors `Column` in `kernels/transfer.cu`.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Column {
    /// The source's base and step.
    pub from: [u64; 2],
    /// The destination's. Zeros sum without copying.
    pub to: [u64; 2],
    /// Where the part starts in its page.
    pub position: u64,
    /// Its size.
    pub bytes: u64,
}

/// One page. Mirrors `Row` in `kernels/transfer.cu`.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Row {
    from: u64,
    to: u64,
    pub(super) page: u64,
    /// Makes it the size of an [`Entry`], so that it goes in the same lists.
    unused: [u64; 3],
}

impl Row {
    /// The transfer's page number `page`, with its place on each side.
    pub fn new(page: usize, from: u64, to: u64) -> Self {
        Self { from, to, page: page as u64, unused: [0; 3] }
    }
}

impl Column {
    /// In parts that one warp each moves.
    pub(super) fn cut(self) -> impl Iterator<Item = Self> {
        (0..self.bytes).step_by(MOST_BYTES).map(move |done| Self {
            from: [self.from[0] + done, self.from[1]],
            to: if self.to == [0; 2] { self.to } else { [self.to[0] + done, self.to[1]] },
            position: self.position + done,
            bytes: (self.bytes - done).min(MOST_BYTES as u64),
        })
    }

    /// Twin of `cell` in `kernels/transfer.cu`.
    pub(super) fn cell(&self, row: &Row) -> Entry {
        Entry {
            from: self.from[0] + self.from[1] * row.from,
            to: self.to[0] + self.to[1] * row.to,
            position: self.position,
            page: row.page as u32,
            run: self.bytes as u32,
            rows: 1,
            ..Entry::zeroed()
        }
    }
}
