//! The engine's side of a transfer, checked before anything is written.

use std::ops::Range;

use memra_core::DeviceId;
use memra_tensor::KeepAlive;

use super::{Bound, Place};
use crate::model::layout::{Kind, Segment};
use crate::{Checkpoint, Error, Layout, PlaneProblem, Pool, Result};

/// One request's memory: its state, and for a paged engine its blocks of the pool.
#[derive(Clone, Copy)]
pub(crate) struct EngineSide<'a> {
    pub(crate) layout: &'a Layout,
    pub(crate) place: Place<'a>,
    pub(crate) pool: Option<(&'a Pool, &'a [u32])>,
}

/// Where one plane's part of every page is, if that is a single run of bytes.
pub(crate) struct PageSlot<'a> {
    pub(crate) shard: usize,
    /// Its place in the page, and its size.
    pub(crate) offset: u64,
    pub(crate) bytes: u64,
    /// A page is at `base + step * place`.
    pub(crate) base: u64,
    pub(crate) step: u64,
    table: Option<&'a [u32]>,
}

impl PageSlot<'_> {
    #[inline]
    pub(crate) fn address(&self, page: usize) -> u64 {
        self.base + self.step * self.place(page)
    }

    #[inline]
    pub(crate) fn place(&self, page: usize) -> u64 {
        self.table.map_or(page as u64, |table| table[page].into())
    }

    /// Whether both give each page the same place. One request's paged planes have one table.
    pub(crate) fn is_indexed_like(&self, other: &Self) -> bool {
        self.table.is_some() == other.table.is_some()
    }
}

impl<'a> EngineSide<'a> {
    /// A slot for each segment of a page, if all have one, as they do in most engines.
    pub(crate) fn page_slots(&self) -> Option<Vec<PageSlot<'a>>> {
        let slot = |segment: &Segment| {
            let (bound, table) = self.plane(segment.plane)?;
            let (base, step, in_blocks) = bound.geometry.paging(segment.rows.len())?;
            let (shard, offset, bytes) = (segment.shard, segment.offset, segment.bytes());
            Some(PageSlot { shard, offset, bytes, base, step, table: in_blocks.then_some(table) })
        };
        self.layout.page().segments.iter().map(slot).collect()
    }

    /// A plane's memory, and the block table that goes with it.
    #[inline]
    pub(crate) fn plane(&self, plane: usize) -> Option<(&'a Bound, &'a [u32])> {
        let pooled =
            self.pool.and_then(|(pool, table)| Some((pool.planes[plane].as_ref()?, table)));
        pooled.or_else(|| Some((self.place.state?.planes[plane].as_ref()?, self.place.table)))
    }

    /// Each root, with its shard.
    pub(crate) fn roots(self) -> impl Iterator<Item = (&'a KeepAlive, usize)> {
        let planes = self.layout.planes().iter().enumerate();
        planes.filter_map(move |(number, plane)| Some((&self.plane(number)?.0.root, plane.shard)))
    }

    /// Tells this request's memory from any other's.
    pub(crate) fn identity(&self) -> Option<(DeviceId, u64)> {
        self.layout.planes().iter().enumerate().find_map(|(number, plane)| {
            let (bound, table) =
                self.plane(number).filter(|(bound, _)| bound.geometry.row_bytes() > 0)?;
            Some((plane.device.id(), bound.geometry.origin(table)))
        })
    }

    pub(crate) fn check_layout(&self) -> Result<()> {
        match self.place.state {
            Some(state) if !state.layout.has_planes_of(self.layout) => Err(Error::Foreign("state")),
            _ => Ok(()),
        }
    }

    /// The checkpoint that the bound planes make at `tokens.end`, or `None` if none of a
    /// checkpoint's planes is bound and it is not `wanted` anyway.
    pub(crate) fn checkpoint(
        &self,
        tokens: Range<usize>,
        wanted: bool,
    ) -> Result<Option<Checkpoint>> {
        let planes = || self.layout.planes().iter().enumerate();
        if !wanted
            && !planes().any(|(number, plane)| !plane.is_paged() && self.plane(number).is_some())
        {
            return Ok(None);
        }
        let sizes = planes().map(|(number, plane)| match self.plane(number) {
            _ if plane.kind == Kind::Rows => Ok(None),
            None if !plane.optional => Err(plane.problem(PlaneProblem::Unbound)),
            bound => Ok(bound.map(|(bound, _)| bound.geometry.row_bytes())),
        });
        let metadata = self.place.state.map(|state| state.metadata.clone()).unwrap_or_default();
        let sizes = sizes.collect::<Result<_>>()?;
        Ok(Some(Checkpoint::new(self.layout, tokens, sizes, metadata, self.pool.is_some())))
    }

    /// Checks that the first `pages` pages and the checkpoint can be read, or written.
    ///
    /// Planes in the pool always suit.
    pub(crate) fn check(
        &self,
        pages: usize,
        checkpoint: Option<&Checkpoint>,
        access: Access,
    ) -> Result<()> {
        let page_rows = |segment: &'a Segment| (segment, 0..segment.rows_in(pages).start);
        let pages = self.layout.page().segments.iter().filter(|_| pages > 0).map(page_rows);
        let segments = checkpoint.iter().flat_map(|checkpoint| &checkpoint.shape.segments);
        let mut most_blocks: Option<(usize, &[u32])> = None;
        for (segment, rows) in pages.chain(segments.map(|segment| (segment, segment.rows.clone())))
        {
            let plane = &self.layout.planes()[segment.plane];
            let Some((bound, table)) = self.plane(segment.plane) else {
                if plane.kind == Kind::Logits && access != (Access::Write { logits: true }) {
                    continue;
                }
                return Err(plane.problem(PlaneProblem::Unbound));
            };
            if self.pool.is_some() && plane.is_paged() {
                continue;
            }
            let (expected, actual) = (segment.row_bytes, bound.geometry.row_bytes());
            if expected != actual {
                return Err(plane.problem(PlaneProblem::Size { expected, actual }));
            }
            if !bound.geometry.holds(&rows, table) {
                return Err(plane.problem(PlaneProblem::Rows { first: rows.start, end: rows.end }));
            }
            if access != Access::Read && !bound.writable {
                return Err(plane.problem(PlaneProblem::ReadOnly));
            }
            let from = if plane.is_paged() { 0 } else { rows.start };
            let blocks = bound.geometry.blocks_for(&(from..rows.end), table).unwrap_or_default();
            if blocks.len() > most_blocks.map_or(1, |(_, most)| most.len()) {
                most_blocks = Some((segment.plane, blocks));
            }
        }
        match most_blocks {
            Some((plane, blocks)) if access != Access::Read && has_repeats(blocks) => {
                Err(self.layout.planes()[plane]
                    .problem(PlaneProblem::Shape("its block table repeats a block")))
            }
            _ => Ok(()),
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Access {
    Read,
    /// `logits` says that the engine cannot do without them.
    Write {
        logits: bool,
    },
}

/// Two pages restored into one block would both verify, and one would be lost.
fn has_repeats(blocks: &[u32]) -> bool {
    let mut sorted = blocks.to_vec();
    sorted.sort_unstable();
    sorted.windows(2).any(|pair| pair[0] == pair[1])
}
