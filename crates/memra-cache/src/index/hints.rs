//! What the engine has said about entries' futures.

use std::collections::HashSet;

use super::{Hint, Index, NodeId, Tier};
use crate::model::Prompt;

impl Index {
    /// Applies `hint` to what is cached of `prompt`. [`Hint::Over`] stops where others share it.
    pub(crate) fn hint(&mut self, prompt: &Prompt<'_>, hint: Hint) {
        let Some(root) = self.root(&prompt.scope.owner) else { return };
        let found = self.find(prompt).checkpoints;
        let mut checkpoints: Vec<NodeId> =
            found.iter().filter_map(|(node, _)| self.tree.resolve(*node)).collect();
        let mut pages = self.tree.path(self.descend(root, prompt, usize::MAX));
        if hint == Hint::Over {
            let ours: HashSet<NodeId> = pages.iter().chain(&checkpoints).copied().collect();
            let is_fork =
                |&page: &NodeId| self.tree.children(page).any(|child| !ours.contains(&child));
            let shared = pages.iter().rposition(is_fork).map_or(0, |fork| fork + 1);
            checkpoints.retain(|&id| shared == 0 || self.tree[id].depth as usize > shared);
            pages.drain(..shared);
        } else {
            checkpoints.drain(..checkpoints.len().saturating_sub(1));
            // Pinning recalls what was already on its way out of the device.
            for &end in pages.last().into_iter().chain(&checkpoints) {
                self.move_pin(end, end);
            }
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

    pub(super) fn expire_hints(&mut self, tier: Tier) {
        while let Some(id) = self.tiers[tier].candidates.expired(self.now) {
            self.set_hint(id, None);
        }
    }

    pub(super) fn set_hint(&mut self, id: NodeId, hint: Option<Hint>) {
        if !self.tree[id].hinted && hint.is_none() {
            return;
        }
        for tier in Tier::MEMORY {
            if self.tree[id].listed[tier] {
                self.set_listed(id, tier, false);
            }
        }
        self.tree[id].hinted = hint.is_some();
        match hint {
            Some(hint) => self.hints.insert(id, hint),
            None => self.hints.remove(&id),
        };
        self.relist(id);
    }
}
