//! An entry's copies coming and going, and the totals and eviction lists that follow them.

use super::node::{Node, Standing};
use super::policy::Candidate;
use super::{Frames, Index, NodeId, TenantId, Tier};

impl Index {
    /// Gives an entry a copy in `tier`.
    pub(super) fn occupy(&mut self, id: NodeId, tier: Tier, frames: Frames) {
        self.recount(id, |node| node.frames[tier] = frames);
        self.tenants[self.tree[id].tenant].bytes[tier] += self.charge(id, tier).bytes;
        self.count_copy(id, tier, u64::wrapping_add);
        let parent = self.tree[id].parent.expect("a root has no copies");
        self.tree[parent].children[tier] += 1;
        self.relist(parent);
        self.relist(id);
        self.journal.stored(&self.tree, id, tier);
    }

    /// Drops one of the two copies of an entry that is not pinned.
    pub(super) fn drop_copy(&mut self, id: NodeId, tier: Tier) {
        self.leave(id, tier);
        self.vacate(id, tier);
        self.relist(id);
        self.tree[id].parent.into_iter().for_each(|parent| self.relist(parent));
    }

    /// The first half of losing a copy: the tree no longer counts it.
    pub(super) fn leave(&mut self, id: NodeId, tier: Tier) {
        self.journal.removed(&self.tree, id, tier);
        if tier == Tier::Device && self.tree[id].standing != Standing::Active {
            return self.strike_outgoing(id);
        }
        let parent = self.tree[id].parent.expect("a root has no copies");
        self.tree[parent].children[tier] -= 1;
    }

    /// The second half, once the entry is not pinned: its frames are free, or pass to their hold.
    pub(super) fn vacate(&mut self, id: NodeId, tier: Tier) {
        let Some(first) = self.tree[id].frames[tier].first() else { return };
        let charged = self.charge(id, tier).bytes;
        let (frames, held) = self.recount(id, |node| {
            (std::mem::take(&mut node.frames[tier]), std::mem::take(&mut node.held[tier]))
        });
        let tenant = self.tree[id].tenant;
        self.tenants[tenant].bytes[tier] -= charged;
        self.count_copy(id, tier, u64::wrapping_sub);
        if held { self.holds.disown(tier, first) } else { self.give_back(tier, tenant, frames) }
    }

    pub(super) fn give_back(&mut self, tier: Tier, tenant: TenantId, frames: Frames) {
        self.tenants[tenant].frames[tier] -= frames.count();
        self.tiers[tier].space.give_back(&frames);
    }

    /// Changes a node's grips, holds or frames, and keeps the totals of what is evictable in step.
    #[inline]
    pub(super) fn recount<T>(&mut self, id: NodeId, change: impl FnOnce(&mut Node) -> T) -> T {
        self.count_node(id, u64::wrapping_sub);
        let changed = change(&mut self.tree[id]);
        self.count_node(id, u64::wrapping_add);
        changed
    }

    #[inline]
    fn count_node(&mut self, id: NodeId, apply: impl Fn(u64, u64) -> u64) {
        let node = &self.tree[id];
        if node.pins > 0 && node.parks == 0 {
            return;
        }
        let (cost, account) = (self.cost(id), &mut self.tenants[node.tenant]);
        let count = |total: &mut u64, amount: u64| *total = apply(*total, amount);
        if node.parks > 0 && !node.is_in(Tier::Host) && node.is_in(Tier::Device) {
            count(&mut self.promised_host_frames, cost.frames[Tier::Host].into());
        }
        for tier in Tier::MEMORY {
            if node.may_leave(tier) {
                let cost = if tier == Tier::Host {
                    cost.on_host(node.frames[tier].count() as u32)
                } else {
                    cost
                };
                let frames = if node.held[tier] { 0 } else { cost.frames[tier].into() };
                count(&mut self.tiers[tier].evictable_frames, frames);
                count(&mut account.evictable_frames[tier], frames);
                count(&mut account.evictable_bytes[tier], cost.bytes);
            }
        }
    }

    /// Offers each copy for eviction, or withdraws it, as its state now requires.
    #[inline]
    pub(super) fn relist(&mut self, id: NodeId) {
        for tier in Tier::MEMORY {
            let node = &self.tree[id];
            let evictable = node.children[tier] == 0
                && node.may_leave(tier)
                && node.is_live()
                && (tier == Tier::Host || node.standing == Standing::Active);
            if evictable != node.listed[tier] {
                self.set_listed(id, tier, evictable);
            }
        }
    }

    pub(super) fn set_listed(&mut self, id: NodeId, tier: Tier, listed: bool) {
        let node = &self.tree[id];
        let candidate = Candidate { id, tenant: node.tenant };
        let hint = node.hinted.then(|| self.hints[&id]);
        let candidates = &mut self.tiers[tier].candidates;
        if listed {
            candidates.offer(candidate, hint)
        } else {
            candidates.withdraw(candidate, hint)
        }
        self.tree[id].listed[tier] = listed;
    }
}
