//! The engine's side of a transfer, checked before anything is written.

use std::collections::BTreeMap;
use std::ops::Range;

use memra_core::DeviceId;

use super::{Bound, Place};
use crate::error::{Error, PlaneProblem, Result};
use crate::memory::Pool;
use crate::model::{Checkpoint, Kind, Layout, Plane, Segment};

/// One request's memory: its state, and for a paged engine its blocks of the pool.
#[derive(Clone, Copy)]
pub(crate) struct EngineSide<'a> {
    pub(crate) layout: &'a Layout,
    pub(crate) place: Place<'a>,
    pub(crate) pool: Option<(&'a Pool, &'a [u32])>,
    /// The only shard that is being moved, where the others are other processes'.
    pub(crate) shard: Option<usize>,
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

    /// Whether both give each page the same place.
    pub(crate) fn is_indexed_like(&self, other: &Self) -> bool {
        self.table.map(<[_]>::as_ptr) == other.table.map(<[_]>::as_ptr)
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
        self.layout.page().segments.iter().filter(|segment| self.has(segment)).map(slot).collect()
    }

    /// Whether `segment` is among those being moved.
    pub(crate) fn has(&self, segment: &Segment) -> bool {
        self.shard.is_none_or(|shard| shard == segment.shard)
    }

    /// The first of a plane's rows that a restore may write.
    pub(crate) fn first_written(&self, plane: usize) -> usize {
        let plane = &self.layout.planes()[plane];
        if plane.kind == Kind::Rows { self.place.start / plane.tokens_per_row } else { 0 }
    }

    /// A plane's memory, and the block table that goes with it.
    #[inline]
    pub(crate) fn plane(&self, plane: usize) -> Option<(&'a Bound, &'a [u32])> {
        let pooled =
            self.pool.and_then(|(pool, table)| Some((pool.planes[plane].as_ref()?, table)));
        pooled.or_else(|| {
            let bound = self.place.state?.planes[plane].as_ref()?;
            Some((bound, self.place.table(self.layout.planes()[plane].group)))
        })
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
            let address = bound.geometry.origin(self.first_written(number), table)?;
            Some((plane, (plane.device.id(), address)))
        });
        // A window's table may start with a placeholder that every request has.
        let rows = bound.clone().find(|(plane, _)| plane.is_paged()).or_else(|| {
            bound.clone().find(|(plane, _)| plane.kind != Kind::State && plane.group == 0)
        });
        let states = bound.filter(|(plane, _)| plane.kind == Kind::State);
        rows.into_iter().chain(states).map(|(_, origin)| origin)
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
        // For each group, the plane that is in the most blocks.
        let mut most_blocks = BTreeMap::<usize, (&Plane, &[u32])>::new();
        let all = pages.chain(segments.map(|segment| (segment, segment.rows.clone())));
        for (segment, rows) in all.filter(|(segment, _)| self.has(segment)) {
            let plane = &self.layout.planes()[segment.plane];
            let first = if access == Access::Read { 0 } else { self.first_written(segment.plane) };
            if first >= rows.end {
                continue;
            }
            let rows = rows.start.max(first)..rows.end;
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
            let from = if plane.is_paged() { first } else { rows.start };
            let blocks = bound.geometry.blocks_for(&(from..rows.end), table).unwrap_or_default();
            if access != Access::Read && blocks.len() > 1 {
                let most = most_blocks.entry(plane.group).or_insert((plane, blocks));
                if blocks.len() > most.1.len() {
                    *most = (plane, blocks);
                }
            }
        }
        match most_blocks.into_values().find(|(_, blocks)| has_repeats(blocks)) {
            Some((plane, _)) => {
                Err(plane.problem(PlaneProblem::Shape("its block table repeats a block")))
            }
            None => Ok(()),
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
