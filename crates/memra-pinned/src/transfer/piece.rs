use std::ops::Range;

use bytemuck::{Pod, Zeroable};

use super::Direction;

/// One warp moves a piece, so longer ones are cut to spread them over the card.
pub(super) const MOST_BYTES: usize = 32 << 10;

/// Part of a page to move or sum: one run of bytes, or evenly spaced runs.
///
/// Any addresses and lengths work. Multiples of 16 are fastest.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Piece {
    pub(super) page: usize,
    position: u64,
    from: u64,
    to: u64,
    run: usize,
    rows: usize,
    strides: [u64; 3],
}

impl Piece {
    /// The `bytes` bytes at address `from`, which belong `position` bytes into the transfer's page
    /// number `page`. Without [`to`](Self::to), they are summed and not copied.
    #[inline]
    pub fn new(page: usize, position: u64, from: u64, bytes: usize) -> Self {
        Self { page, position, from, to: 0, run: bytes, rows: 1, strides: [0; 3] }
    }

    /// Copies the bytes to this address.
    #[inline]
    pub fn to(self, to: u64) -> Self {
        Self { to, ..self }
    }

    /// Makes the run the first of `rows`, each so many bytes further on in the source, the
    /// destination and the page.
    #[inline]
    pub fn repeated(
        self,
        rows: usize,
        from_stride: u64,
        to_stride: u64,
        position_stride: u64,
    ) -> Self {
        Self { rows, strides: [from_stride, to_stride, position_stride], ..self }
    }

    /// Whether its rows are in order, apart, and all within `positions`.
    pub(super) fn lies_within(&self, positions: &Range<u64>) -> bool {
        let (run, stride) = (self.run as u64, self.strides[2]);
        let later_rows = self.rows.saturating_sub(1) as u64;
        let end = u128::from(self.position)
            + u128::from(later_rows) * u128::from(stride)
            + u128::from(run);
        (later_rows == 0 || stride >= run)
            && self.position >= positions.start
            && end <= u128::from(positions.end)
    }

    /// The piece as one entry, if it is a single short run.
    #[inline]
    pub(super) fn uncut(&self) -> Option<Entry> {
        let Self { page, position, from, to, run, rows, .. } = *self;
        let entry = Entry {
            from,
            to,
            position,
            page: page as u32,
            run: run as u32,
            rows: 1,
            ..Entry::zeroed()
        };
        (rows == 1 && (1..=MOST_BYTES).contains(&run)).then_some(entry)
    }

    /// Cuts the piece into entries of the kernel's list.
    #[inline]
    pub(super) fn cut<E>(&self, mut emit: impl FnMut(Entry) -> Result<(), E>) -> Result<(), E> {
        let narrow = self.strides.iter().all(|&stride| u32::try_from(stride).is_ok());
        let rows_at_once =
            if narrow && self.rows > 1 { (MOST_BYTES / self.run.max(1)).max(1) } else { 1 };
        let mut row = 0;
        while row < self.rows {
            let rows = rows_at_once.min(self.rows - row);
            let [from_stride, to_stride, position_stride] =
                self.strides.map(|stride| if rows > 1 { stride as u32 } else { 0 });
            let mut done = 0;
            while done < self.run {
                let [from, to, position] =
                    self.strides.map(|stride| stride * row as u64 + done as u64);
                emit(Entry {
                    from: self.from + from,
                    to: if self.to == 0 { 0 } else { self.to + to },
                    position: self.position.wrapping_add(position),
                    page: self.page as u32,
                    run: MOST_BYTES.min(self.run - done) as u32,
                    rows: rows as u32,
                    from_stride,
                    to_stride,
                    position_stride,
                })?;
                done += MOST_BYTES;
            }
            row += rows;
        }
        Ok(())
    }
}

/// A piece as the kernel reads it. Mirrors `Piece` in `kernels/transfer.cu`.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Entry {
    pub(super) from: u64,
    /// Zero sums without copying.
    pub(super) to: u64,
    pub(super) position: u64,
    pub(super) page: u32,
    pub(super) run: u32,
    pub(super) rows: u32,
    pub(super) from_stride: u32,
    pub(super) to_stride: u32,
    pub(super) position_stride: u32,
}

impl Entry {
    pub(super) fn bytes(&self) -> u64 {
        u64::from(self.run) * u64::from(self.rows)
    }

    /// From its first byte in host memory to its last, and how far apart its rows are there.
    pub(super) fn on_host(&self, direction: Direction) -> (Range<u64>, u64) {
        let (start, stride) = match direction {
            Direction::Upload => (self.from, u64::from(self.from_stride)),
            _ => (self.to, u64::from(self.to_stride)),
        };
        (start..start + u64::from(self.rows - 1) * stride + u64::from(self.run), stride)
    }
}
