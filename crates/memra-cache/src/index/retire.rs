//! Taking slabs of the device tier out of use, so that their memory can be freed.

use std::ops::Range;

use super::moves::Kind;
use super::{Frames, Index, Move, Space, Tier};

impl Index {
    /// Empties up to `wanted` of `slabs`, passing over those that hold something pinned, and
    /// returns their places in `slabs`.
    ///
    /// The policy chooses what is evicted. Survivors in those slabs move to the frames it frees.
    pub(crate) fn retire(&mut self, slabs: &[Range<u32>], wanted: usize) -> Vec<usize> {
        let slab_of = |frame: u32| slabs.partition_point(|slab| slab.end <= frame);
        let mut available = vec![true; slabs.len()];
        let pinned = self.tree.ids().map(|id| &self.tree[id]).filter(|node| node.pins > 0);
        let held = self.holds.all.iter().filter(|((tier, _), _)| *tier == Tier::Device);
        let busy =
            pinned.map(|node| &node.frames[Tier::Device]).chain(held.map(|(_, hold)| &hold.frames));
        for run in busy.flat_map(Frames::runs) {
            available[slab_of(run.start)..=slab_of(run.end - 1)].fill(false);
        }
        let chosen: Vec<usize> =
            (0..slabs.len()).rev().filter(|&slab| available[slab]).take(wanted).collect();
        let frames = chosen.iter().map(|&slab| slabs[slab].len() as u32).sum();
        self.evict_until_free(Tier::Device, frames);

        let (tier, mut retired) = (&mut self.tiers[Tier::Device], vec![false; slabs.len()]);
        tier.frames -= u64::from(frames);
        let Space::Addressed(free) = &mut tier.space else { unreachable!("slabs are memory") };
        for &slab in &chosen {
            retired[slab] = true;
            free.take_within(slabs[slab].start as usize..slabs[slab].end as usize);
        }
        let frame_bytes = self.page_cost.bytes / u64::from(self.page_cost.frames[Tier::Device]);
        for id in self.tree.ids().collect::<Vec<_>>() {
            let mut kept = Frames::None;
            for mut run in
                std::mem::take(&mut self.tree[id].frames[Tier::Device]).runs().iter().cloned()
            {
                while !run.is_empty() {
                    let slab = slab_of(run.start);
                    let mut part = run.start..run.end.min(slabs[slab].end);
                    run.start = part.end;
                    if !retired[slab] {
                        kept.push(part);
                        continue;
                    }
                    for to in self.tiers[Tier::Device].space.take(part.len() as u32).runs() {
                        let from = part.start..part.start + to.len() as u32;
                        part.start = from.end;
                        let planned = Move::Frames { from, to: to.start };
                        self.plan(id, Kind::Compaction, planned, to.len() as u64 * frame_bytes);
                        kept.push(to.clone());
                    }
                }
            }
            self.tree[id].frames[Tier::Device] = kept;
        }
        chosen
    }

    /// Puts a retired slab back into use.
    pub(crate) fn reinstate(&mut self, slab: Range<u32>) {
        let tier = &mut self.tiers[Tier::Device];
        tier.frames += slab.len() as u64;
        tier.space.give_back(&Frames::Run(slab));
    }
}
