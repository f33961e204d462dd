//! Recounts everything that the index keeps a running count of.

use std::collections::HashMap;

use super::node::{Node, Standing, Status};
use super::{Index, NodeId, TenantId, Tier};
use crate::model::Role;

impl Index {
    /// Panics unless the invariants hold. Returns how many device frames are held and have no
    /// entry: a paged engine's unpublished blocks.
    pub(crate) fn check(&self) -> u64 {
        self.check_tree();
        let promised = self.nodes().filter(|(_, node)| {
            node.parks > 0 && node.is_in(Tier::Device) && !node.is_in(Tier::Host)
        });
        let frames = |tier| move |(id, _)| u64::from(self.cost(id).frames[tier]);
        assert_eq!(self.promised_host_frames, promised.map(frames(Tier::Host)).sum::<u64>());
        let outgoing = self.nodes().filter(|(_, node)| node.standing != Standing::Active);
        assert_eq!(self.ahead.frames, outgoing.map(frames(Tier::Device)).sum::<u64>());
        self.check_tier(Tier::Host);
        self.check_tier(Tier::Device)
    }

    fn nodes(&self) -> impl Iterator<Item = (NodeId, &Node)> {
        self.tree.ids().map(|id| (id, &self.tree[id]))
    }

    fn check_tree(&self) {
        let mut gripped_children = HashMap::<_, [u32; 2]>::new();
        let mut users = HashMap::<TenantId, usize>::new();
        for (id, node) in self.nodes() {
            let gripped = node.pins + node.parks > 0;
            let has_reason =
                node.pins > 0 || node.status == Status::Ready || gripped && !node.is_live();
            assert!(has_reason, "{node:?} has no reason to exist");
            let Some(parent) = node.parent else {
                assert!(gripped || node.first_child.is_some(), "an idle root is left");
                *users.entry(node.tenant).or_default() += 1;
                continue;
            };
            let counts = gripped_children.entry(parent).or_default();
            *counts = [counts[0] + node.pins.min(1), counts[1] + node.parks.min(1)];
            if node.is_live() {
                assert!(self.tree[parent].is_live());
                assert!(node.is_in(node.nearest_tier()), "{node:?} has no copy");
                assert!(!node.is_in(Tier::Device) || self.tree[parent].is_in(Tier::Device));
                assert!(
                    node.standing == Standing::Active
                        || node.pins + node.children[Tier::Device] == 0
                );
                assert!(
                    node.role == Role::Parked
                        || self.tree.child(parent, &self.tree.key(id)) == Some(id)
                );
            }
        }
        for (id, [pinned, parked]) in gripped_children {
            assert!(self.tree[id].pins >= pinned && self.tree[id].parks >= parked);
        }
        self.tree.check();
        self.holds.all.values().for_each(|hold| *users.entry(hold.tenant).or_default() += 1);
        assert_eq!(users, self.tenants.ids().map(|id| (id, self.tenants[id].users)).collect());
    }

    /// Returns how many of its frames are held and have no entry.
    fn check_tier(&self, tier: Tier) -> u64 {
        let (mut free, mut entries, mut loose) = (self.tiers[tier].space.clone(), 0, 0);
        // For each tenant: its bytes and frames, and how many of each are evictable.
        let mut totals = HashMap::<TenantId, [u64; 4]>::new();
        for (id, node) in self.nodes() {
            let Some(first) = node.frames[tier].first() else { continue };
            let (cost, frames) = (self.charge(id, tier), node.frames[tier].count());
            assert!(
                frames == u64::from(cost.frames[tier])
                    && frames <= self.cost(id).frames[tier].into()
            );
            // This panics if a frame is free, or another entry's.
            free.give_back(&node.frames[tier]);
            let counts = |child: &Node| {
                child.is_in(tier) && (tier == Tier::Host || child.standing == Standing::Active)
            };
            let children =
                self.tree.children(id).filter(|&child| counts(&self.tree[child])).count();
            assert_eq!(node.children[tier] as usize, children);
            assert_eq!(node.listed[tier], node.may_leave(tier) && children == 0 && counts(node));
            assert_eq!(
                self.holds.all.get(&(tier, first)).map(|hold| hold.entry),
                node.held[tier].then_some(Some(id))
            );
            let evictable = u64::from(node.may_leave(tier));
            let amounts = [
                cost.bytes,
                frames,
                cost.bytes * evictable,
                frames * evictable * u64::from(!node.held[tier]),
            ];
            totals
                .entry(node.tenant)
                .or_default()
                .iter_mut()
                .zip(amounts)
                .for_each(|(total, amount)| *total += amount);
            entries += 1;
        }
        for (_, hold) in
            self.holds.all.iter().filter(|(key, hold)| key.0 == tier && hold.entry.is_none())
        {
            free.give_back(&hold.frames);
            totals.entry(hold.tenant).or_default()[1] += hold.frames.count();
            loose += hold.frames.count();
        }
        assert_eq!(free.free() as u64, self.capacity(tier), "frames are lost");
        assert_eq!(
            self.tiers[tier].evictable_frames,
            totals.values().map(|total| total[3]).sum::<u64>()
        );
        assert_eq!(self.counters.tiers[tier].entries, entries);
        for tenant in self.tenants.ids() {
            let account = &self.tenants[tenant];
            let kept =
                [account.bytes, account.frames, account.evictable_bytes, account.evictable_frames];
            assert_eq!(kept.map(|amount| amount[tier]), totals.remove(&tenant).unwrap_or_default());
        }
        assert!(totals.is_empty());
        loose
    }
}
