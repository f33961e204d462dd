//! Lists a request's entries, for a restore or a store.

use std::ops::Range;

use memra_pinned::Direction;

use super::launch::Action;
use super::{HostCopy, Launch};
use crate::error::Result;
use crate::index::Entry;
use crate::memory::{EngineSide, Memory, PageSlot};

/// Which way entries go between the cache and the engine.
#[derive(Clone, Copy, Debug, PartialEq)]
#[cfg_attr(feature = "service", derive(serde::Serialize, serde::Deserialize))]
pub(crate) enum Way {
    Restore,
    Store,
}

/// The two ends of one request's transfer.
pub(crate) struct Route<'a> {
    pub(super) memory: &'a Memory,
    pub(super) way: Way,
    engine: EngineSide<'a>,
    /// Present if each plane's part of a page is one run of the engine's memory.
    parts: Option<Vec<PageSlot<'a>>>,
}

impl<'a> Route<'a> {
    pub(crate) fn new(memory: &'a Memory, engine: EngineSide<'a>, way: Way) -> Self {
        Self { memory, way, engine, parts: engine.page_slots() }
    }
}

impl Launch<'_> {
    /// Moves `entries`, or only their planes of one `layer`. The first has slot `first_slot`. A
    /// pool's pages are in place already, and are only summed.
    pub(crate) fn entries(
        &mut self,
        route: &Route<'_>,
        first_slot: usize,
        entries: &[Entry],
        layer: Option<usize>,
    ) -> Result<()> {
        let Route { memory, way, engine, parts } = route;
        let (start, page_tokens) = (
            if *way == Way::Restore { engine.place.start } else { 0 },
            memory.layout.page_tokens(),
        );
        let skipped = Entry::pages_before(entries, start / page_tokens);
        let (first_slot, entries) = (first_slot + skipped, &entries[skipped..]);
        let parts =
            parts.as_deref().filter(|_| layer.is_none() && start.is_multiple_of(page_tokens));
        let listed =
            parts.map_or(Ok(0), |parts| self.device_pages(route, first_slot, entries, parts))?;
        for (slot, entry) in (first_slot..).zip(entries).skip(listed) {
            let checkpoint = entry.checkpoint.as_deref();
            let list = |launch: &mut Self, bytes: Range<u64>, action: Action<'_>| match (
                parts, checkpoint,
            ) {
                (Some(parts), None) => {
                    let [first, end] = [bytes.start, bytes.end]
                        .map(|at| parts.partition_point(|part| part.offset < at));
                    launch.page(slot, entry.page, &parts[first..end], action)
                }
                _ => {
                    let segments = memory
                        .segments(checkpoint, layer)
                        .filter(|segment| bytes.contains(&segment.offset) && engine.has(segment));
                    launch.segments(slot, entry.page, segments, engine, action)
                }
            };
            let shape = memory.shape(checkpoint);
            if engine.pool.is_some() && entry.is_device_page() {
                list(self, 0..shape.bytes, Action::Sum)?;
                continue;
            }
            let copy =
                HostCopy { shape, packed: &entry.packed, located: &memory.locate_entry(entry) };
            let direction =
                if *way == Way::Store { Direction::Download } else { Direction::Upload };
            self.with_host_copy(slot, copy, direction, |launch, bytes, located| {
                list(launch, bytes, Action::Copy(*way, entry.tier, located))
            })?;
        }
        Ok(())
    }

    /// Copies the pool's block `from` to its block `to`.
    pub(crate) fn block(&mut self, memory: &Memory, from: u32, to: u32) -> Result<()> {
        memory.block_parts(from).zip(memory.block_parts(to)).try_for_each(
            |((shard, from, bytes), (_, to, _))| self.within_device(shard, from, to, bytes),
        )
    }
}
