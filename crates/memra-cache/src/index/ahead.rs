//! Writing the device's next victims to the host ahead of need, so that evicting them is free.
//!
//! The policy chooses them as it would at an eviction. They then stay on the device, *outgoing*,
//! in the order chosen, until their frames are wanted or a hit recalls them.
//!
//! An entry with a copy in both tiers takes room that could hold another. So a full host tier
//! first drops the copies of entries that are in use on the device, and gives outgoing entries no
//! more than a small share.

use std::collections::HashMap;

use super::node::{Standing, Status};
use super::policy::{Candidate, Ranked};
use super::{Index, NodeId, NodeRef, TenantId, Tier};

/// Outgoing entries may displace this fraction of the host tier.
const HOST_SHARE_DIVISOR: u64 = 32;

#[derive(Debug, Default)]
pub(super) struct Ahead {
    /// How many device frames should be free or outgoing.
    window: u64,
    /// The outgoing entries in the order chosen, which has children before their parents.
    outgoing: Ranked<u64>,
    ranks: HashMap<NodeId, u64, foldhash::fast::RandomState>,
    chosen: u64,
    /// The outgoing entries' device frames, and their size.
    pub(super) frames: u64,
    bytes: u64,
    /// Entries that had both copies when they were unpinned, the latest last.
    redundant: Vec<NodeRef>,
}

impl Index {
    /// Keeps `frames` of the device free or outgoing.
    pub(crate) fn with_write_ahead(mut self, frames: u64) -> Self {
        self.ahead.window = frames;
        self
    }

    /// Whether [`write_ahead`](Self::write_ahead) may have something to do.
    #[inline]
    pub(crate) fn is_behind(&self) -> bool {
        self.free_frames(Tier::Device) + self.ahead.frames < self.ahead.window
            && self.tiers[Tier::Device].evictable_frames > self.ahead.frames
    }

    /// Makes one more entry outgoing, and returns how many bytes that copies. `None` if no entry
    /// needs to be, or if the host has no room that it can spare.
    pub(crate) fn write_ahead(&mut self) -> Option<u64> {
        if !self.is_behind() {
            return None;
        }
        self.expire_hints(Tier::Device);
        let id = self.tiers[Tier::Device].candidates.willing(None, self.now)?;
        let (tenant, cost, mut copied) = (self.tree[id].tenant, self.cost(id), 0);
        let charged = self.tenants[tenant].bytes[Tier::Host].saturating_add(cost.bytes);
        // A tenant at its quota would lose an entry for this copy, so it is demoted only at need.
        if !self.tree[id].is_in(Tier::Host) && charged <= self.quota(Tier::Host, tenant) {
            let wanted = u64::from(cost.frames[Tier::Host]);
            while self.free_frames(Tier::Host) < wanted && self.drop_copy_in_use() {}
            let within_share = self.ahead.bytes + cost.bytes <= self.outgoing_share();
            if self.free_frames(Tier::Host) < wanted && !within_share || !self.demote(id) {
                return None;
            }
            self.counters.written_ahead += 1;
            copied = cost.bytes;
        }
        let (ahead, parent) = (&mut self.ahead, self.tree[id].parent?);
        ahead.chosen += 1;
        ahead.outgoing.insert(ahead.chosen, Candidate { id, tenant });
        ahead.ranks.insert(id, ahead.chosen);
        ahead.frames += u64::from(cost.frames[Tier::Device]);
        ahead.bytes += cost.bytes;
        self.tree[id].standing = Standing::Outgoing;
        self.tree[parent].children[Tier::Device] -= 1;
        self.relist(id);
        self.relist(parent);
        Some(copied)
    }

    pub(super) fn first_outgoing(&mut self, tenant: Option<TenantId>) -> Option<NodeId> {
        self.ahead.outgoing.first(tenant).map(|(_, id)| id)
    }

    /// Gives an outgoing entry back to the policy. The caller recalls its parent too, if need be.
    pub(super) fn recall(&mut self, id: NodeId) {
        self.strike_outgoing(id);
        let parent = self.tree[id].parent.expect("a root has no copies");
        self.tree[parent].children[Tier::Device] += 1;
        self.relist(parent);
        self.relist(id);
    }

    pub(super) fn strike_outgoing(&mut self, id: NodeId) {
        let (cost, ahead) = (self.cost(id), &mut self.ahead);
        let rank = ahead.ranks.remove(&id).expect("the entry is outgoing");
        ahead.outgoing.remove(rank, Candidate { id, tenant: self.tree[id].tenant });
        ahead.frames -= u64::from(cost.frames[Tier::Device]);
        ahead.bytes -= cost.bytes;
        self.tree[id].standing = Standing::Active;
    }

    /// Notes an entry that has both copies and has just been used.
    #[inline]
    pub(super) fn note_redundant(&mut self, id: NodeId) {
        if std::mem::replace(&mut self.tree[id].listed_redundant, true) {
            return;
        }
        let (redundant, tree) = (&mut self.ahead.redundant, &self.tree);
        if redundant.len() > 2 * tree.id_limit() {
            redundant.retain(|&node| tree.resolve(node).is_some());
        }
        redundant.push(tree.reference(id));
    }

    /// Works towards freeing host frames at no cost in hits. Returns false if it cannot.
    pub(super) fn drop_redundant_copy(&mut self) -> bool {
        if self.drop_copy_in_use() {
            return true;
        }
        let over_share = self.ahead.bytes > self.outgoing_share();
        let Some(latest) = self.ahead.outgoing.last().filter(|_| over_share) else { return false };
        self.recall(latest);
        self.note_redundant(latest);
        true
    }

    /// Drops the host copy of the active device entry that was used last.
    pub(super) fn drop_copy_in_use(&mut self) -> bool {
        while let Some(node) = self.ahead.redundant.pop() {
            let Some(id) = self.tree.resolve(node) else { continue };
            let node = &mut self.tree[id];
            node.listed_redundant = false;
            if (node.status, node.standing) == (Status::Ready, Standing::Active)
                && node.is_in(Tier::Device)
                && node.may_leave(Tier::Host)
                && !node.held[Tier::Host]
            {
                self.drop_copy(id, Tier::Host);
                return true;
            }
        }
        false
    }

    fn outgoing_share(&self) -> u64 {
        self.tiers[Tier::Host].budget / HOST_SHARE_DIVISOR
    }
}
