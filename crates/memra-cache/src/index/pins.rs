//! Keeping entries from being evicted.

use std::sync::Arc;

use super::node::{Extra, Node, Standing, Status};
use super::{Index, NodeId, Refusal, Tier};
use crate::model::{Key, Owner, Role};

/// How firmly an entry, and everything before it, is kept.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Grip {
    /// Every copy stays where it is.
    Pinned,
    /// It stays in the cache. It may leave the device, and room on the host is set aside for that.
    Parked,
}

impl Node {
    #[inline]
    fn grips(&mut self, grip: Grip) -> &mut u32 {
        match grip {
            Grip::Pinned => &mut self.pins,
            Grip::Parked => &mut self.parks,
        }
    }
}

impl Index {
    /// Pins the root of `owner`'s tree, which lasts for as long as it has a pin or a child.
    pub(crate) fn pin_root(&mut self, owner: &Arc<Owner>) -> Result<NodeId, Refusal> {
        if owner.generation.has_ended() {
            self.count_refusal(Refusal::Stale);
            return Err(Refusal::Stale);
        }
        let root = self.root(owner).unwrap_or_else(|| {
            let extra = Extra { owner: Some(owner.clone()), ..Extra::default() };
            let key = Key { binding: Some(owner.name), ..Key::bare(Role::Root, &[]) };
            let (root, tenant) = (
                self.tree.insert(None, &key, Some(Box::new(extra))),
                self.tenants.open(&owner.tenant),
            );
            (self.tree[root].status, self.tree[root].tenant) = (Status::Ready, tenant);
            self.roots.insert(owner.name, root);
            self.tenants.roots.insert((tenant, root));
            root
        });
        self.pin(root);
        Ok(root)
    }

    /// Keeps `id` and everything before it in place until [`unpin`](Self::unpin).
    pub(crate) fn pin(&mut self, id: NodeId) {
        self.grip(id, Grip::Pinned);
    }

    pub(crate) fn unpin(&mut self, id: NodeId) {
        self.let_go(id, Grip::Pinned);
    }

    /// Costs only as much as the distance between the two.
    pub(crate) fn move_pin(&mut self, from: NodeId, to: NodeId) {
        self.pin(to);
        self.unpin(from);
    }

    #[inline]
    pub(crate) fn grip(&mut self, id: NodeId, grip: Grip) {
        let mut next = Some(id);
        while let Some(id) = next {
            if let grips @ 1.. = self.tree[id].grips(grip) {
                *grips += 1;
                return;
            }
            self.recount(id, |node| *node.grips(grip) = 1);
            if self.tree[id].standing != Standing::Active {
                self.recall(id);
            }
            self.relist(id);
            next = self.tree[id].parent;
        }
    }

    /// An entry that loses its last pin before its bytes have arrived is discarded. That is how a
    /// store is abandoned, and how a load is cancelled.
    #[inline]
    pub(crate) fn let_go(&mut self, id: NodeId, grip: Grip) {
        let mut next = Some(id);
        while let Some(id) = next {
            if let grips @ 2.. = self.tree[id].grips(grip) {
                *grips -= 1;
                return;
            }
            self.recount(id, |node| *node.grips(grip) = 0);
            let node = &self.tree[id];
            next = node.parent;
            match (node.status, node.role) {
                _ if node.pins > 0 => {}
                (Status::Dead, _) => self.free(id),
                (Status::Writing | Status::Loading, _) => self.discard(id),
                (_, Role::Parked) if node.parks == 0 => self.discard(id),
                _ => {
                    if node.is_in(Tier::Host) && !node.frames[Tier::Device].is_empty() {
                        self.note_redundant(id);
                    }
                    self.tidy(id);
                }
            }
        }
    }
}
