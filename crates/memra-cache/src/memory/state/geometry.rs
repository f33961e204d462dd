//! From a row's number to its address.

use std::ops::Range;

use memra_tensor::View;
use smallvec::{SmallVec, smallvec};

use crate::error::PlaneProblem;

const MAX_FRAGMENTS: usize = 1 << 16;

/// How a view's leading axes hold a plane's rows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Arrangement {
    /// `[rows, ..]`, starting with this row: 0 for a whole sequence, more for a window's end of it.
    From(usize),
    /// `[rows, ..]`, with row `r` at `r % rows`, as a sliding window is kept.
    Ring,
    /// `[blocks, rows, ..]`, in the order of a [block table](super::State::blocks). A block need
    /// not be the size of a page.
    Blocks,
}

#[derive(Clone, Debug)]
pub(crate) struct Geometry {
    address: u64,
    arrangement: Arrangement,
    blocks: usize,
    block_stride: u64,
    /// In a block, or in all.
    rows: usize,
    pub(crate) row_stride: u64,
    /// Where each contiguous part of a row starts, in row-major order.
    pub(crate) fragments: SmallVec<[u64; 1]>,
    pub(crate) fragment_bytes: usize,
}

/// Rows that are evenly spaced in memory.
pub(crate) struct Run {
    /// How many of the rows asked for come before these.
    pub(crate) skipped: usize,
    pub(crate) rows: usize,
    pub(crate) address: u64,
}

impl Geometry {
    /// The whole view as one row.
    pub(crate) fn whole(view: &View<'_>) -> Result<Self, PlaneProblem> {
        Self::new(view, Arrangement::From(0), 0)
    }

    pub(crate) fn rows(view: &View<'_>, arrangement: Arrangement) -> Result<Self, PlaneProblem> {
        Self::new(view, arrangement, if arrangement == Arrangement::Blocks { 2 } else { 1 })
    }

    fn new(
        view: &View<'_>,
        arrangement: Arrangement,
        leading: usize,
    ) -> Result<Self, PlaneProblem> {
        let element = view.dtype().size();
        let axes = view.shape().iter().zip(view.strides()).map(|(&len, &stride)| {
            let stride = if len > 1 { u64::try_from(stride).ok()? } else { 0 };
            Some((len, stride.saturating_mul(element as u64)))
        });
        let axes: SmallVec<[_; 6]> =
            axes.collect::<Option<_>>().ok_or(PlaneProblem::Shape("a stride is negative"))?;
        let (leading, mut row) =
            axes.split_at_checked(leading).ok_or(PlaneProblem::Shape("it has too few axes"))?;
        let mut fragment_bytes = element;
        if row.iter().any(|&(len, _)| len == 0) {
            (fragment_bytes, row) = (0, &[]);
        }
        while let Some((&(len, stride), outer)) = row.split_last()
            && (len == 1 || stride == fragment_bytes as u64)
        {
            (fragment_bytes, row) = (fragment_bytes.saturating_mul(len), outer);
        }
        let mut fragments: SmallVec<[u64; 1]> = smallvec![0];
        for &(len, stride) in row {
            if fragments.len().saturating_mul(len) > MAX_FRAGMENTS {
                return Err(PlaneProblem::Shape("a row is in more than 65,536 separate parts"));
            }
            let steps = |start: u64| {
                (0..len as u64).map(move |step| start.wrapping_add(step.wrapping_mul(stride)))
            };
            fragments = fragments.iter().copied().flat_map(steps).collect();
        }
        let mut leading = leading.iter().rev().copied();
        let [(rows, row_stride), (blocks, block_stride)] =
            [(); 2].map(|()| leading.next().unwrap_or((1, 0)));
        let address = view.address();
        Ok(Self {
            address,
            arrangement,
            blocks,
            block_stride,
            rows,
            row_stride,
            fragments,
            fragment_bytes,
        })
    }

    /// `blocks` opaque blocks, each taken as `rows` contiguous rows.
    pub(crate) fn pool(
        address: u64,
        blocks: usize,
        block_stride: u64,
        rows: usize,
        row_bytes: usize,
    ) -> Self {
        Self {
            address,
            arrangement: Arrangement::Blocks,
            blocks,
            block_stride,
            rows,
            row_stride: row_bytes as u64,
            fragments: smallvec![0],
            fragment_bytes: row_bytes,
        }
    }

    pub(crate) fn row_bytes(&self) -> usize {
        self.fragments.len().saturating_mul(self.fragment_bytes)
    }

    /// How many rows a block has, if the view is in blocks.
    pub(crate) fn block_rows(&self) -> Option<usize> {
        (self.arrangement == Arrangement::Blocks).then_some(self.rows)
    }

    pub(crate) fn block_address(&self, block: u32) -> u64 {
        self.address.wrapping_add(u64::from(block).wrapping_mul(self.block_stride))
    }

    /// An address that tells one request's rows from another's: the view's, or that of the block that
    /// `row` is in. `None` if `table` does not reach it.
    pub(crate) fn origin(&self, row: usize, table: &[u32]) -> Option<u64> {
        let blocks = self.blocks_for(&(row..row.saturating_add(1)), table)?;
        Some(self.block_address(blocks.first().copied().unwrap_or(0)))
    }

    /// The part of `table` that `rows` use. Empty for a view that is not in blocks.
    pub(crate) fn blocks_for<'t>(
        &self,
        rows: &Range<usize>,
        table: &'t [u32],
    ) -> Option<&'t [u32]> {
        match self.arrangement {
            Arrangement::Blocks => {
                table.get(rows.start.checked_div(self.rows)?..rows.end.div_ceil(self.rows))
            }
            _ => Some(&[]),
        }
    }

    /// Whether each of `rows` has a place inside the view.
    pub(crate) fn holds(&self, rows: &Range<usize>, table: &[u32]) -> bool {
        match self.arrangement {
            Arrangement::From(first) => first <= rows.start && rows.end - first <= self.rows,
            Arrangement::Ring => rows.len() <= self.rows,
            Arrangement::Blocks => self.blocks_for(rows, table).is_some_and(|blocks| {
                // This runs for each plane, and vectorises where `all` would not.
                let count = u32::try_from(self.blocks).unwrap_or(u32::MAX);
                blocks.iter().fold(true, |held, &block| held & (block < count))
            }),
        }
    }

    /// If every page of `rows` rows is one run of bytes: the first one's address, or block 0's, the
    /// step to the next, and whether they go by a block table.
    pub(crate) fn paging(&self, rows: usize) -> Option<(u64, u64, bool)> {
        let paging = match self.arrangement {
            Arrangement::From(0) => (self.address, rows as u64 * self.row_stride, false),
            Arrangement::Blocks if self.rows == rows => (self.address, self.block_stride, true),
            _ => return None,
        };
        (self.fragments.len() == 1 && self.row_stride == self.fragment_bytes as u64)
            .then_some(paging)
    }

    /// Cuts `rows`, which the view [`holds`](Self::holds), where their spacing breaks.
    #[inline]
    pub(crate) fn runs(&self, rows: Range<usize>, table: &[u32]) -> impl Iterator<Item = Run> {
        let mut next = rows.start;
        std::iter::from_fn(move || {
            if next >= rows.end {
                return None;
            }
            let (block, row) = match self.arrangement {
                Arrangement::From(first) => (0, next - first),
                Arrangement::Ring => (0, next % self.rows),
                Arrangement::Blocks => {
                    // Blocks are nearly always a power of two, and dividing is most of this cost.
                    let place = if self.rows.is_power_of_two() {
                        next >> self.rows.ilog2()
                    } else {
                        next / self.rows
                    };
                    (table[place], next - place * self.rows)
                }
            };
            let address = self.block_address(block) + row as u64 * self.row_stride;
            let run = Run {
                skipped: next - rows.start,
                rows: (rows.end - next).min(self.rows - row),
                address,
            };
            next += run.rows;
            Some(run)
        })
    }
}
