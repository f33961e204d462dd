//! The engine's side of a transfer, checked before anything is written.

use std::ops::Range;

use memra_core::DeviceId;

use super::{Bound, Place};
use crate::error::{Error, PlaneProblem, Result};
use crate::memory::Pool;
use crate::model::{Checkpoint, Kind, Layout, Segment};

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

    /// Where the memory starts that no other request may be restored into: the first plane that
    /// is not in the pool, and every state plane.
    pub(crate) fn origins(&self) -> impl Iterator<Item = (DeviceId, u64)> {
        let planes = self.layout.planes().iter().enumerate();
        let ours = planes.filter(|(_, plane)| {
            self.pool.is_none() || !plane.is_paged() && plane.kind != Kind::Logits
        });
        let bound = ours.filter_map(|(number, plane)| {
            let (bound, table) =
                self.plane(number).filter(|(bound, _)| bound.geometry.row_bytes() > 0)?;
            Some((plane, bound.geometry.origin(table)))
        });
        let telling = bound
            .enumerate()
            .filter(|(place, (plane, _))| *place == 0 || plane.kind == Kind::State);
        telling.map(|(_, (plane, address))| (plane.device.id(), address))
    }

    pub(crate) fn check_layout(&self) -> Result<()> {
        match self.place.state {
            Some(state) if !state.layout.has_planes_of(self.layout) => Err(Error::Foreign("state")),
            _ => Ok(()),
        }
    }

    /// Whether any plane that only a checkpoint holds is bound.
    pub(crate) fn has_checkpoint_planes(&self) -> bool {
        let mut planes = self
            .layout
            .planes()
            .iter()
            .zip(self.place.state.map_or(&[][..], |state| &state.planes));
        planes.any(|(plane, bound)| bound.is_some() && !plane.is_paged())
    }

    /// The checkpoint that the bound planes make at `tokens.end`, or `None` if none of a
    /// checkpoint's planes is bound and it is not `wanted` anyway.
    pub(crate) fn checkpoint(
        &self,
        tokens: Range<usize>,
        wanted: bool,
    ) -> Result<Option<Checkpoint>> {
        if !wanted && !self.has_checkpoint_planes() {
            return Ok(None);
        }
        let sizes = self.layout.planes().iter().enumerate().map(|(number, plane)| {
            match self.plane(number) {
                _ if plane.kind == Kind::Rows => Ok(None),
                None if !plane.optional => Err(plane.problem(PlaneProblem::Unbound)),
                bound => Ok(bound.map(|(bound, _)| bound.geometry.row_bytes())),
            }
        });
        let metadata = self.place.state.map(|state| state.metadata.clone()).unwrap_or_default();
        let sizes = sizes.collect::<Result<_>>()?;
        Ok(Some(Checkpoint::new(self.layout, tokens, sizes, metadata, self.pool.is_some())))
    }

    /// Checks that these pages and the checkpoint can be read, or written.
    ///
    /// Planes in the pool always suit.
    pub(crate) fn check(
        &self,
        pages: Range<usize>,
        checkpoint: Option<&Checkpoint>,
        access: Access,
    ) -> Result<()> {
        let page_rows = |segment: &'a Segment| {
            (segment, segment.rows_in(pages.start).start..segment.rows_in(pages.end).start)
        };
        let has_pages = !pages.is_empty() && self.pool.is_none();
        let pages = self.layout.page().segments.iter().filter(|_| has_pages).map(page_rows);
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
