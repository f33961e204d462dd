//! Recounts everything that the book keeps a running count of.

use std::collections::HashMap;

use super::{Index, Level, Role, Status};

impl Index {
    /// Panics unless the invariants hold. Returns how many device frames no entry has and are not
    /// free: a paged engine's writable blocks.
    pub(crate) fn check(&self) -> u64 {
        let nodes = || self.tree.ids().map(|id| (id, &self.tree[id]));
        let mut pinned_children = HashMap::new();
        for (id, node) in nodes() {
            assert!(
                node.pins > 0 || node.status == Status::Ready,
                "{node:?} has no reason to exist"
            );
            let Some(parent) = node.parent else {
                assert!(node.pins > 0 || node.first_child.is_some(), "an idle root is left");
                continue;
            };
            *pinned_children.entry(parent).or_insert(0) += u32::from(node.pins > 0);
            if node.is_live() {
                assert!(self.tree[parent].is_live());
                assert!(node.is_in(node.nearest_level()), "{node:?} has no copy");
                assert!(!node.is_in(Level::Device) || self.tree[parent].is_in(Level::Device));
                assert!(
                    node.role == Role::Parked
                        || self.tree.child(parent, &self.tree.key(id)) == Some(id)
                );
            }
        }
        assert!(pinned_children.iter().all(|(&id, &count)| self.tree[id].pins >= count));
        self.tree.check();
        let trees = nodes().filter(|(_, node)| node.role == Role::Root).count();
        assert_eq!(self.tenants.accounts().map(|account| account.trees).sum::<usize>(), trees);

        let loose = Level::BOTH.map(|level| {
            let (tier, at) = (&self.tiers[level as usize], level as usize);
            let (mut extents, mut evictable, mut entries) = (tier.extents.clone(), 0, 0);
            let mut charged = HashMap::new();
            for (id, node) in nodes().filter(|(_, node)| !node.frames(level).is_empty()) {
                let cost = self.cost(id);
                assert_eq!(node.frames(level).iter().count(), cost.frames[at] as usize);
                // Panics if a frame is free, or another entry's.
                node.frames(level).clone().give_back(&mut extents);
                let children =
                    self.tree.children(id).filter(|&child| self.tree[child].is_in(level)).count();
                assert_eq!(node.children[at] as usize, children);
                assert_eq!(node.listed[at], node.pins == 0 && children == 0);
                let unpinned = u64::from(node.pins == 0);
                let (bytes, evictable_bytes) =
                    charged.entry(&*self.tenants[node.tenant].name).or_insert((0, 0));
                *bytes += cost.bytes;
                *evictable_bytes += cost.bytes * unpinned;
                evictable += u64::from(cost.frames[at]) * unpinned;
                entries += 1;
            }
            for account in self.tenants.accounts() {
                let counted = charged.remove(&*account.name).unwrap_or_default();
                assert_eq!((account.bytes[at], account.evictable_bytes[at]), counted);
            }
            assert!(charged.is_empty());
            assert_eq!(
                (tier.evictable_frames, self.stats.tier(level.tier()).entries),
                (evictable, entries)
            );
            u64::from(tier.frames) - extents.free() as u64
        });
        assert_eq!(loose[Level::Host as usize], 0, "host frames are lost");
        loose[Level::Device as usize]
    }
}
