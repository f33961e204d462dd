//! Following a prompt down the tree, and telling the policies that it was used.

use std::sync::Arc;

use super::node::Status;
use super::policy::{Step, Visit};
use super::{Hint, Index, NodeId, NodeRef, Occasion};
use crate::model::{Checkpoint, Choice, Key, Owner, Prompt, Role};

/// What the index has of a prompt.
#[derive(Debug, Default)]
pub(crate) struct Found {
    /// The last page that matches, or the root.
    pub(crate) last: Option<NodeId>,
    pub(crate) pages: usize,
    /// Every checkpoint within the match, earliest first.
    pub(crate) checkpoints: Vec<(NodeRef, Arc<Checkpoint>)>,
}

impl Found {
    pub(crate) fn best(&self, prompt: &Prompt<'_>) -> Choice {
        prompt.choose(self.pages, self.checkpoints.iter().map(|(_, checkpoint)| &**checkpoint))
    }
}

impl Index {
    /// Finds the entries that can be hit. It changes nothing.
    pub(crate) fn find(&self, prompt: &Prompt<'_>) -> Found {
        let mut found = Found { last: self.root(&prompt.scope.owner), ..Found::default() };
        let (pages, page_tokens) = (prompt.pages(), prompt.rules.page_tokens);
        let can_hit =
            |&id: &NodeId| matches!(self.tree[id].status, Status::Ready | Status::Loading);
        while let Some(node) = found.last {
            if self.tree.has_checkpoints() {
                let positions =
                    self.tree.tail_lengths(node).map(|len| found.pages * page_tokens + len);
                let ids = positions
                    .take_while(|&position| position <= prompt.position())
                    .filter_map(|position| self.tree.child(node, &prompt.checkpoint_key(position)))
                    .filter(can_hit);
                found.checkpoints.extend(ids.filter_map(|id| {
                    Some((self.tree.reference(id), self.tree[id].checkpoint()?.clone()))
                }));
            }
            let next =
                (found.pages < pages).then(|| self.tree.child(node, &prompt.page_key(found.pages)));
            let Some(page) = next.flatten().filter(can_hit) else { break };
            (found.last, found.pages) = (Some(page), found.pages + 1);
        }
        found
    }

    pub(super) fn root(&self, owner: &Owner) -> Option<NodeId> {
        self.roots.get(&owner.name).copied().filter(|_| !owner.generation.has_ended())
    }

    /// The entry after `parent` that has this key, written or not.
    pub(crate) fn child(&self, parent: NodeId, key: &Key<'_>) -> Option<NodeId> {
        self.tree.child(parent, key)
    }

    /// Goes on from `from` by at most `most` of the prompt's pages, written or not.
    pub(crate) fn descend(&self, from: NodeId, prompt: &Prompt<'_>, most: usize) -> NodeId {
        let step = |node, page| self.tree.child(node, &prompt.page_key(page)).ok_or(node);
        (self.depth(from)..prompt.pages())
            .take(most)
            .try_fold(from, step)
            .unwrap_or_else(|last| last)
    }

    /// The ancestor of `id`, or `id` itself, that ends the first `pages` pages.
    pub(crate) fn page_at(&self, id: NodeId, pages: usize) -> NodeId {
        let is_it = |&id: &NodeId| {
            let node = &self.tree[id];
            matches!(node.role, Role::Page | Role::Root) && node.depth as usize <= pages
        };
        self.tree.ancestors(id).find(is_it).expect("a root is at depth 0")
    }

    /// The furthest entry on the way to `id` that has not been discarded.
    pub(crate) fn last_live(&self, id: NodeId) -> Option<NodeId> {
        self.tree.ancestors(id).find(|&id| self.tree[id].is_live())
    }

    /// Tells the policies that a request used the pages up to `last`, and perhaps a checkpoint.
    /// They must be pinned.
    pub(crate) fn visit(&mut self, occasion: Occasion, last: NodeId, checkpoint: Option<NodeId>) {
        let mut steps = std::mem::take(&mut self.steps);
        steps.clear();
        let step = |id| Step { id, fingerprint: self.tree[id].fingerprint };
        steps.extend(self.tree.ancestors(last).map(step));
        steps.pop();
        steps.reverse();
        let size = |id| self.cost(id).bytes as f32 / self.page_cost.bytes as f32;
        let (checkpoint, checkpoint_size) = (checkpoint.map(step), checkpoint.map_or(0.0, size));
        self.visits = self.visits.wrapping_add(1);
        for &Step { id, .. } in steps.iter().chain(&checkpoint) {
            self.tree[id].visited = self.visits;
            if self.tree[id].hinted && self.hints[&id] == Hint::Over {
                self.set_hint(id, None);
            }
        }
        let visit = Visit { occasion, now: self.now, pages: &steps, checkpoint, checkpoint_size };
        for tier in self.tiers.0.iter_mut().filter(|tier| tier.budget > 0) {
            tier.candidates.policy.visit(&visit);
        }
        self.steps = steps;
    }

    /// Like [`visit`](Self::visit), for entries that may not be pinned.
    pub(crate) fn touch(&mut self, occasion: Occasion, last: NodeId, checkpoint: Option<NodeId>) {
        [last].into_iter().chain(checkpoint).for_each(|id| self.pin(id));
        self.visit(occasion, last, checkpoint);
        [last].into_iter().chain(checkpoint).for_each(|id| self.unpin(id));
    }

    /// Counts a use of what is left of the prompt that ends with `end`.
    pub(crate) fn touch_end(&mut self, occasion: Occasion, end: NodeId) {
        if let Some(end) = self.last_live(end) {
            let page = self.page_at(end, usize::MAX);
            self.touch(occasion, page, (page != end).then_some(end));
        }
    }
}
