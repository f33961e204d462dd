//! Taking entries, and whole trees, out of the index.

use std::vec::Drain;

use super::node::Node;
use super::policy::Step;
use super::{Hint, Index, NodeId, Tier};
use crate::model::{Owner, Role};

impl Index {
    /// Removes `top` and everything after it. What is pinned keeps its frames until it is not.
    pub(crate) fn discard(&mut self, top: NodeId) {
        if !self.tree[top].is_live() {
            return;
        }
        let (above, mut id) = (self.tree[top].parent, top);
        let role = self.tree[top].role;
        loop {
            while let Some(child) = self.tree[id].first_child {
                id = child;
            }
            let parent = self.tree[id].parent;
            self.discard_leaf(id);
            match parent {
                Some(parent) if id != top => id = parent,
                _ => break,
            }
        }
        let Some(above) = above else { return };
        if self.pages_need_checkpoint
            && role != Role::Parked
            && let Node { role: Role::Page, first_child: None, hinted: false, .. } =
                self.tree[above]
        {
            self.set_hint(above, Some(Hint::Over));
        }
        self.tidy(above);
    }

    /// Discards every tree whose owner `doomed` picks.
    pub(crate) fn discard_trees(&mut self, doomed: impl Fn(&Owner) -> bool) {
        let is_doomed = |&root: &NodeId| self.tree[root].owner().is_some_and(|owner| doomed(owner));
        let mut roots: Vec<NodeId> = self.roots.values().copied().filter(is_doomed).collect();
        roots.sort_unstable();
        roots.into_iter().for_each(|root| self.discard(root));
    }

    /// Discards all that one tenant has, or with none, all that anyone has.
    pub(crate) fn purge(&mut self, tenant: Option<&str>) {
        match tenant {
            Some(name) => {
                self.tenants.roots_of(name).into_iter().for_each(|root| self.discard(root))
            }
            None => self.discard_trees(|_| true),
        }
    }

    /// Lists each entry that is discarded from now on, for [`take_discarded`](Self::take_discarded).
    pub(crate) fn with_discards(mut self) -> Self {
        self.discarded = Some(Vec::new());
        self
    }

    /// Children come before their parents.
    pub(crate) fn take_discarded(&mut self) -> Drain<'_, NodeId> {
        self.discarded.get_or_insert_default().drain(..)
    }

    /// Follows up on a live node that has lost a pin or a child.
    #[inline]
    pub(super) fn tidy(&mut self, id: NodeId) {
        match self.tree[id] {
            Node { role: Role::Root, pins: 0, parks: 0, first_child: None, .. } => {
                self.discard_leaf(id)
            }
            _ => self.relist(id),
        }
    }

    fn discard_leaf(&mut self, id: NodeId) {
        for tier in Tier::MEMORY {
            if !self.tree[id].frames[tier].is_empty() {
                self.leave(id, tier);
            }
        }
        if let Some(owner) = self.tree[id].owner() {
            self.roots.remove(&owner.name);
            self.tenants.roots.remove(&(self.tree[id].tenant, id));
        } else if let Some(discarded) = &mut self.discarded {
            discarded.push(id);
        }
        self.tree.detach(id);
        self.set_hint(id, None);
        self.relist(id);
        if self.tree[id].pins == 0 {
            self.free(id);
        }
    }

    /// Frees a dead node's frames, and its id too unless a parked request still refers to it.
    pub(super) fn free(&mut self, id: NodeId) {
        Tier::MEMORY.into_iter().for_each(|tier| self.vacate(id, tier));
        let Node { parks: 0, fingerprint, depth, role, tenant, .. } = self.tree[id] else { return };
        for tier in self.tiers.0.iter_mut().filter(|tier| tier.budget > 0) {
            tier.candidates.policy.forget(Step { id, fingerprint }, depth as usize);
        }
        if role == Role::Root {
            self.tenants.close(tenant);
        }
        self.tree.release(id);
    }
}
