//! Frames that are in use apart from any pin: a block table's blocks, and copies being read.
//!
//! A pin keeps a whole prefix in the cache. A hold keeps only one set of frames from being reused.
//! The entry in them may be evicted meanwhile, and the frames are then freed by the last hold.

use std::collections::{HashMap, HashSet};

use super::{Batches, Entry, Frames, Index, NodeId, TenantId, Tier};
use crate::model::Packed;

#[derive(Debug, Default)]
pub(super) struct Holds {
    /// Each hold, by its tier and its first frame.
    pub(super) all: HashMap<(Tier, u32), Hold, foldhash::fast::RandomState>,
    /// The held device frames whose bytes have failed a check.
    damaged: HashSet<u32>,
}

#[derive(Debug)]
pub(super) struct Hold {
    count: u32,
    pub(super) tenant: TenantId,
    pub(super) frames: Frames,
    /// The entry whose copy is in the frames, if any.
    pub(super) entry: Option<NodeId>,
}

impl Holds {
    fn get(&mut self, tier: Tier, first: u32) -> &mut Hold {
        self.all.get_mut(&(tier, first)).expect("the frames are held")
    }

    /// Notes that held frames are now only these, which start with the same one.
    pub(super) fn narrow(&mut self, tier: Tier, frames: Frames) {
        let first = frames.first().expect("a copy has a frame");
        self.get(tier, first).frames = frames;
    }

    pub(super) fn disown(&mut self, tier: Tier, first: u32) {
        self.get(tier, first).entry = None;
    }
}

impl Index {
    /// Holds `count` device frames for a running request to write, and adds the moves that vacate
    /// them to `after`. No quota covers them. It evicts nothing unless it can give them all.
    pub(crate) fn take_blocks(
        &mut self,
        tenant: &str,
        count: usize,
        after: &mut Batches,
    ) -> Option<Vec<u32>> {
        if count as u64 > self.available(Tier::Device) {
            self.counters.refusals.full += 1;
            return None;
        }
        let tenant = self.tenants.open(tenant);
        let frames = self.take_frames(Tier::Device, tenant, count as u32, &Packed::default());
        self.moves.touching(Tier::Device, &frames, after);
        for block in frames.iter() {
            let hold = Hold { count: 1, tenant, frames: Frames::one(block), entry: None };
            self.holds.all.insert((Tier::Device, block), hold);
        }
        self.tenants[tenant].users += count;
        self.tenants.close(tenant);
        Some(frames.iter().collect())
    }

    /// Holds an entry's copy in `tier`, and returns its first frame.
    pub(crate) fn hold_copy(&mut self, id: NodeId, tier: Tier) -> u32 {
        let (frames, tenant) = (self.tree[id].frames[tier].clone(), self.tree[id].tenant);
        let first = frames.first().expect("the entry has that copy");
        if self.recount(id, |node| std::mem::replace(&mut node.held[tier], true)) {
            self.hold_again(tier, first);
        } else {
            self.holds
                .all
                .insert((tier, first), Hold { count: 1, tenant, frames, entry: Some(id) });
            self.tenants[tenant].users += 1;
        }
        first
    }

    pub(crate) fn hold_again(&mut self, tier: Tier, first: u32) {
        self.holds.get(tier, first).count += 1;
    }

    pub(crate) fn release(&mut self, tier: Tier, first: u32) {
        let hold = self.holds.get(tier, first);
        hold.count -= 1;
        if hold.count > 0 {
            return;
        }
        let Hold { tenant, frames, entry, .. } =
            self.holds.all.remove(&(tier, first)).expect("it was just found");
        if tier == Tier::Device && !self.holds.damaged.is_empty() {
            self.holds.damaged.remove(&first);
        }
        match entry {
            Some(id) => self.recount(id, |node| node.held[tier] = false),
            None => self.give_back(tier, tenant, frames),
        }
        self.tenants.close(tenant);
    }

    /// If a held block is one table's alone, the moves after which the table may write it. The page
    /// that it was published as may still be leaving it.
    pub(crate) fn writable_after(&self, block: u32) -> Option<Batches> {
        self.holds
            .all
            .get(&(Tier::Device, block))
            .filter(|hold| hold.count == 1 && hold.entry.is_none())?;
        let mut after = Batches::default();
        self.moves.touching(Tier::Device, &Frames::one(block), &mut after);
        Some(after)
    }

    /// Notes that an entry's copy failed its check, so that no table publishes those frames again.
    pub(crate) fn note_damage(&mut self, entry: &Entry) {
        let first = entry.frames.first().filter(|_| entry.tier == Tier::Device);
        self.holds
            .damaged
            .extend(first.filter(|&first| self.holds.all.contains_key(&(Tier::Device, first))));
    }

    pub(crate) fn has_damage(&self, held_blocks: &[u32]) -> bool {
        !self.holds.damaged.is_empty()
            && held_blocks.iter().any(|block| self.holds.damaged.contains(block))
    }

    pub(super) fn is_unpublished(&self, block: u32) -> bool {
        self.holds.all.get(&(Tier::Device, block)).is_some_and(|hold| hold.entry.is_none())
    }

    /// Makes a held block the device copy of a new page.
    pub(super) fn adopt(&mut self, id: NodeId, block: u32) {
        self.holds.get(Tier::Device, block).entry = Some(id);
        self.tree[id].held[Tier::Device] = true;
        self.occupy(id, Tier::Device, Frames::one(block));
    }

    /// The block that a page's device copy is in.
    pub(crate) fn block_of(&self, id: NodeId) -> Option<u32> {
        self.tree[id].frames[Tier::Device].first()
    }

    /// Whether a page's device copy is written and checked, so that a table may take it as it is.
    pub(crate) fn is_verified(&self, id: NodeId) -> bool {
        self.is_ready(id) && !self.tree[id].unverified
    }
}
