//! Host copies that are smaller than their entries.
//!
//! An entry's packed size is known only once it has been packed. So it is given frames for the worst
//! case, and gives back the rest afterwards. The frames that it will probably keep are neighbours,
//! and the spare ones are taken apart from them, so that giving those back leaves no holes between
//! entries.

use super::{Cost, Frames, Index, NodeId, NodeMap, NodeRef, Tier};
use crate::model::{Checkpoint, Packed, Packing};

/// Up to this fraction of the host tier is kept free, if that is what it takes to find neighbours.
const SLACK_DIVISOR: u64 = 128;
/// How quickly a large size is forgotten, for each entry.
const FADE: f64 = 1.0 - 1.0 / 1024.0;

#[derive(Debug)]
pub(super) struct PackedCopies {
    packing: Packing,
    /// For each entry's host copy.
    sizes: NodeMap<Packed>,
    /// Nearly the largest share of its worst case that an entry has kept of late.
    likely: f64,
}

impl Index {
    pub(crate) fn with_packing(mut self, packing: Option<Packing>) -> Self {
        if let Some(packing) = packing {
            self.moves.group_host_frames();
            self.packed = Some(PackedCopies { packing, sizes: NodeMap::default(), likely: 0.75 });
        }
        self
    }

    /// The form of an entry's host copy.
    pub(super) fn packed(&self, id: NodeId) -> Packed {
        self.packed.as_ref().and_then(|copies| copies.sizes.get(id)).cloned().unwrap_or_default()
    }

    pub(super) fn set_packed(&mut self, id: NodeId, packed: Packed) {
        if let Some(copies) = &mut self.packed {
            copies.sizes.grow_to(id)[0] = packed;
        }
    }

    /// The form that a new host copy starts in.
    pub(super) fn worst_case(&self, checkpoint: Option<&Checkpoint>) -> Packed {
        self.packed.as_ref().map(|copies| copies.packing.worst_case(checkpoint)).unwrap_or_default()
    }

    /// What an entry's copy takes now.
    #[inline]
    pub(super) fn charge(&self, id: NodeId, tier: Tier) -> Cost {
        let cost = self.cost(id);
        match tier {
            Tier::Host => cost.on_host(self.tree[id].frames[tier].count() as u32),
            _ => cost,
        }
    }

    /// Takes `count` host frames, which are free, for a copy in this form.
    pub(super) fn take_host_frames(&mut self, count: u32, packed: &Packed) -> Frames {
        let Some(PackedCopies { packing, likely, .. }) =
            self.packed.as_ref().filter(|_| !packed.is_plain())
        else {
            return self.tiers[Tier::Host].space.take(count);
        };
        let share = if packed.is_reserved { *likely } else { 1.0 };
        let split = |&size: &u64| {
            let all = size.div_ceil(packing.frame) as u32;
            let kept = ((f64::from(all) * share).round() as u32).min(all);
            [kept, all - kept]
        };
        let splits: smallvec::SmallVec<[_; 1]> = packed.sizes().iter().map(split).collect();
        let (longest, most_free) = (
            splits[0][0].min(self.page_cost.frames[Tier::Host]),
            u64::from(count) + self.capacity(Tier::Host) / SLACK_DIVISOR,
        );
        while self.tiers[Tier::Host].space.longest() < longest.into()
            && self.free_frames(Tier::Host) < most_free.min(self.available(Tier::Host))
        {
            // An outgoing entry is not recalled for this, since its parent may be the one demoted.
            if !self.drop_copy_in_use() {
                self.evict(Tier::Host, None);
            }
        }
        let mut frames = Frames::None;
        for count in splits.into_iter().flatten() {
            self.tiers[Tier::Host]
                .space
                .take(count)
                .runs()
                .iter()
                .for_each(|run| frames.join(run.clone()));
        }
        frames
    }

    /// Gives back the frames that a host copy turned out not to need, if it is still in `reserved`.
    pub(crate) fn shrink(&mut self, node: NodeRef, reserved: &Frames, packed: Packed) {
        let is_there = |&id: &NodeId| self.tree[id].frames[Tier::Host] == *reserved;
        let (Some(id), Some(copies)) = (self.tree.resolve(node).filter(is_there), &mut self.packed)
        else {
            return;
        };
        let (worst, frame) = (&copies.sizes[id], copies.packing.frame);
        if !worst.is_reserved {
            return;
        }
        let (mut kept, mut spare, mut rest) = (Frames::None, Frames::None, reserved.clone());
        for (most, size) in worst.sizes().iter().zip(packed.sizes()) {
            let [most, size] = [most, size].map(|bytes| bytes.div_ceil(frame) as u32);
            rest = rest.move_first(size, &mut kept).move_first(most - size, &mut spare);
        }
        copies.likely = (copies.likely * FADE).max(kept.count() as f64 / reserved.count() as f64);
        copies.sizes[id] = packed;

        let (tenant, before) = (self.tree[id].tenant, self.charge(id, Tier::Host).bytes);
        if self.tree[id].held[Tier::Host] {
            self.holds.narrow(Tier::Host, kept.clone());
        }
        self.recount(id, |node| node.frames[Tier::Host] = kept);
        self.tenants[tenant].bytes[Tier::Host] -= before - self.charge(id, Tier::Host).bytes;
        self.give_back(Tier::Host, tenant, spare);
    }
}
