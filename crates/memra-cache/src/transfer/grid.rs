//! Moving many pages within their devices, with a row for each page and a column for each plane.

use memra_pinned::{Column, Row};

use super::launch::Action;
use super::{Launch, Route, Way};
use crate::error::Result;
use crate::index::{Entry, Tier};
use crate::memory::PageSlot;

impl Launch<'_> {
    /// Moves the first of `entries` that are pages on the device, and returns how many they are.
    /// The first has slot `first_slot`.
    pub(super) fn device_pages(
        &mut self,
        &Route { memory, way, .. }: &Route<'_>,
        first_slot: usize,
        entries: &[Entry],
        parts: &[PageSlot<'_>],
    ) -> Result<usize> {
        let pages = &entries[..entries.iter().take_while(|entry| entry.is_device_page()).count()];
        let in_place = memory.pool().is_some();
        let from_cache = way == Way::Restore && !in_place;
        for parts in parts
            .chunk_by(|a, b| a.shard == b.shard && a.is_indexed_like(b))
            .filter(|_| !pages.is_empty())
        {
            let (first, bytes) = (&parts[0], parts.iter().map(|part| part.bytes).sum::<u64>());
            let mut rows = Vec::with_capacity(pages.len());
            for (slot, entry) in (first_slot..).zip(pages).filter(|_| bytes > 0) {
                let located = (!in_place).then(|| memory.locate_entry(entry));
                let (cached, room) =
                    located.as_ref().map_or((0, bytes), |located| located.at(first.offset));
                match &located {
                    // A page in scattered frames is listed piece by piece.
                    Some(located) if room < bytes => self.page(
                        slot,
                        entry.page,
                        parts,
                        Action::Copy(way, Tier::Device, located),
                    )?,
                    _ => {
                        let engine = first.place(entry.page);
                        let (from, to) =
                            if from_cache { (cached, engine) } else { (engine, cached) };
                        rows.push(Row::new(slot, from, to));
                    }
                }
            }
            let column = |part: &PageSlot<'_>| {
                let cached = if in_place { [0; 2] } else { [part.offset - first.offset, 1] };
                let engine = [part.base, part.step];
                let (from, to) = if from_cache { (cached, engine) } else { (engine, cached) };
                Column { from, to, position: part.offset, bytes: part.bytes }
            };
            let columns: Vec<_> = parts.iter().map(column).collect();
            // SAFETY: see the type's comment.
            unsafe { self.transfers[first.shard].push_grid(&columns, &rows)? };
        }
        Ok(pages.len())
    }
}
