//! Following a prompt down the tree.

use std::sync::Arc;

use super::{Hint, Index, Level, NodeRef, OwnedKey, Prompt, Role, Status};
use crate::Checkpoint;
use crate::index::node_map::NodeId;
use crate::index::policy::{Occasion, Step, Visit};
use crate::model::scope::Owner;

/// What the cache has of a prompt.
#[derive(Debug, Default)]
pub(crate) struct Found {
    /// The last page that matches, or the root.
    pub(crate) last: Option<NodeId>,
    pub(crate) pages: usize,
    /// Every checkpoint within the match, earliest first.
    pub(crate) checkpoints: Vec<(NodeRef, Arc<Checkpoint>)>,
}

impl Index {
    /// Changes nothing.
    pub(crate) fn find(&self, prompt: &Prompt<'_>) -> Found {
        let mut found = Found { last: self.root(&prompt.scope.owner), ..Found::default() };
        let (pages, is_ready) = (prompt.pages(), |&id: &NodeId| {
            matches!(self.tree[id].status, Status::Ready | Status::Loading)
        });
        while let Some(node) = found.last {
            if self.tree.has_checkpoints() {
                let positions =
                    self.tree.tail_lengths(node).map(|len| found.pages * prompt.page_tokens + len);
                let ids = positions
                    .take_while(|&position| position <= prompt.position())
                    .filter_map(|position| self.tree.child(node, &prompt.checkpoint_key(position)))
                    .filter(is_ready);
                found.checkpoints.extend(ids.filter_map(|id| {
                    Some((self.tree.reference(id), self.tree[id].checkpoint()?.clone()))
                }));
            }
            let next =
                (found.pages < pages).then(|| self.tree.child(node, &prompt.page_key(found.pages)));
            let Some(page) = next.flatten().filter(is_ready) else { break };
            (found.last, found.pages) = (Some(page), found.pages + 1);
        }
        found
    }

    /// The last page of `prompt` that is in the tree, ready or not, or else `root`.
    pub(crate) fn descend(&self, root: NodeId, prompt: &Prompt<'_>) -> NodeId {
        let step = |node, page| self.tree.child(node, &prompt.page_key(page)).ok_or(node);
        (0..prompt.pages()).try_fold(root, step).unwrap_or_else(|last| last)
    }

    /// The ancestor of `id`, or `id` itself, that ends the first `pages` pages.
    pub(crate) fn page_at(&self, id: NodeId, pages: usize) -> NodeId {
        let is_it = |&id: &NodeId| {
            let node = &self.tree[id];
            matches!(node.role, Role::Page | Role::Root) && node.depth as usize <= pages
        };
        self.tree.ancestors(id).find(is_it).expect("a root is at depth 0")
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
        if !self.hints.is_empty() {
            for Step { id, .. } in steps.iter().chain(&checkpoint) {
                if self.tree[*id].hinted && self.hints[id] == Hint::Over {
                    self.set_hint(*id, None);
                }
            }
        }
        self.visits = self.visits.wrapping_add(1);
        steps.iter().chain(&checkpoint).for_each(|step| self.tree[step.id].visited = self.visits);
        let visit = Visit { occasion, now: self.now, pages: &steps, checkpoint, checkpoint_size };
        for level in Level::BOTH {
            let tier = &mut self.tiers[level as usize];
            if tier.budget > 0 {
                tier.candidates.policy.visit(&visit);
            }
        }
        self.steps = steps;
    }

    /// Like [`visit`](Self::visit), for entries that may not be pinned.
    pub(crate) fn touch(&mut self, occasion: Occasion, last: NodeId, checkpoint: Option<NodeId>) {
        [last].into_iter().chain(checkpoint).for_each(|id| self.pin(id));
        self.visit(occasion, last, checkpoint);
        [last].into_iter().chain(checkpoint).for_each(|id| self.unpin(id));
    }

    /// Counts the prompt that ends with `end` as just stored, if it is still cached.
    pub(crate) fn touch_end(&mut self, end: NodeId) {
        if self.tree[end].is_live() {
            let page = self.page_at(end, usize::MAX);
            self.touch(Occasion::Store { reply_tokens: 0 }, page, (page != end).then_some(end));
        }
    }

    /// Greater for an entry that was visited later.
    pub(crate) fn recency(&self, id: NodeId) -> u32 {
        !self.visits.wrapping_sub(self.tree[id].visited)
    }

    /// The scope and keys that lead to a pinned entry, even one that has been discarded.
    pub(crate) fn keys_to(&self, node: NodeRef) -> Option<(Arc<Owner>, Vec<OwnedKey>)> {
        let owner = self.tree[self.tree.ancestors(node.id).last()?].owner()?.clone();
        Some((
            owner,
            self.tree
                .path(node.id)
                .into_iter()
                .map(|id| OwnedKey::new(self.tree.key(id)))
                .collect(),
        ))
    }

    /// Applies `hint` to what is cached of `prompt`. [`Hint::Over`] stops where others share it.
    pub(crate) fn hint(&mut self, prompt: &Prompt<'_>, hint: Hint) {
        let Some(root) = self.root(&prompt.scope.owner) else { return };
        let found = self.find(prompt).checkpoints;
        let mut checkpoints: Vec<NodeId> =
            found.iter().filter_map(|(node, _)| self.tree.resolve(*node)).collect();
        let mut pages = self.tree.path(self.descend(root, prompt));
        if hint == Hint::Over {
            let ours: std::collections::HashSet<NodeId> =
                pages.iter().chain(&checkpoints).copied().collect();
            let is_fork =
                |&page: &NodeId| self.tree.children(page).any(|child| !ours.contains(&child));
            let shared = pages.iter().rposition(is_fork).map_or(0, |fork| fork + 1);
            checkpoints.retain(|&id| shared == 0 || self.tree[id].depth as usize > shared);
            pages.drain(..shared);
        } else {
            checkpoints.drain(..checkpoints.len().saturating_sub(1));
        }
        for id in pages.into_iter().chain(checkpoints) {
            // One caller's hint does not shorten what another asked to keep.
            let outlasts = |held: Hint| match (held, hint) {
                (Hint::KeepUntil(held), Hint::KeepUntil(new)) => held > new,
                (Hint::KeepUntil(held), Hint::Over) => held > self.now,
                (Hint::Over, _) => false,
            };
            if !self.hints.get(&id).copied().is_some_and(outlasts) {
                self.set_hint(id, Some(hint));
            }
        }
    }
}
