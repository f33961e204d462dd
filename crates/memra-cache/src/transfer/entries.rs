//! Lists a request's entries, for a restore or a store.

use super::Launch;
use super::launch::Action;
use crate::error::Result;
use crate::index::Entry;
use crate::memory::{EngineSide, Memory, PageSlot};

/// Which way entries go between the cache and the engine.
#[derive(Clone, Copy, Debug, PartialEq)]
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
        let parts = parts.as_deref().filter(|_| layer.is_none());
        let listed =
            parts.map_or(Ok(0), |parts| self.device_pages(route, first_slot, entries, parts))?;
        for (slot, entry) in (first_slot..).zip(entries).skip(listed) {
            let in_place = engine.pool.is_some() && entry.is_device_page();
            let located = (!in_place).then(|| memory.locate_entry(entry));
            let action = located
                .as_ref()
                .map_or(Action::Sum, |located| Action::Copy(*way, entry.tier, located));
            match (parts, &entry.checkpoint) {
                (Some(parts), None) => self.page(slot, entry.page, parts, action)?,
                (_, checkpoint) => {
                    let segments = memory.segments(checkpoint.as_deref(), layer);
                    self.segments(slot, entry.page, segments, engine, action)?
                }
            }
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
