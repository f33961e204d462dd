//! Taking slabs of the device tier out of use, so that their memory can be freed.

use std::ops::Range;

use super::{Frames, Index, Level, Move};

impl Index {
    /// Empties up to `wanted` of `slabs`, passing over those that hold something pinned, and
    /// returns their places in `slabs`.
    ///
    /// The policy chooses what is evicted. Survivors in those slabs move to the frames it frees.
    pub(crate) fn retire(&mut self, slabs: &[Range<u32>], wanted: usize) -> Vec<usize> {
        let slab_of = |frame: u32| slabs.partition_point(|slab| slab.end <= frame);
        let mut available = vec![true; slabs.len()];
        for node in self.tree.ids().map(|id| &self.tree[id]).filter(|node| node.pins > 0) {
            for run in node.frames(Level::Device).runs() {
                available[slab_of(run.start)..=slab_of(run.end - 1)].fill(false);
            }
        }
        let chosen: Vec<usize> =
            (0..slabs.len()).rev().filter(|&slab| available[slab]).take(wanted).collect();
        let frames = chosen.iter().map(|&slab| slabs[slab].len() as u32).sum();
        self.evict_until_free(Level::Device, frames);

        let (tier, mut retired) =
            (&mut self.tiers[Level::Device as usize], vec![false; slabs.len()]);
        tier.frames -= frames;
        for &slab in &chosen {
            retired[slab] = true;
            tier.extents.take_within(slabs[slab].start as usize..slabs[slab].end as usize);
        }
        for id in self.tree.ids().collect::<Vec<_>>() {
            let mut kept = Frames::None;
            for mut run in std::mem::take(&mut self.tree[id].frames[Level::Device as usize])
                .runs()
                .iter()
                .cloned()
            {
                while !run.is_empty() {
                    let slab = slab_of(run.start);
                    let mut part = run.start..run.end.min(slabs[slab].end);
                    run.start = part.end;
                    if !retired[slab] {
                        kept.push(part);
                        continue;
                    }
                    let extents = &mut self.tiers[Level::Device as usize].extents;
                    for to in Frames::take(extents, part.len() as u32).runs() {
                        let from = part.start..part.start + to.len() as u32;
                        part.start = from.end;
                        self.plan(id, Move::Frames { from, to: to.start });
                        kept.push(to.clone());
                    }
                }
            }
            self.tree[id].frames[Level::Device as usize] = kept;
        }
        chosen
    }

    /// Puts a retired slab back into use.
    pub(crate) fn reinstate(&mut self, slab: Range<u32>) {
        let tier = &mut self.tiers[Level::Device as usize];
        tier.frames += slab.len() as u32;
        Frames::Run(slab).give_back(&mut tier.extents);
    }
}
