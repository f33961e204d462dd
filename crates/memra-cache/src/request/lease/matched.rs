//! What a prompt matches in the index, and the hits that can be made of it.

use std::sync::Arc;

use crate::index::{ByTier, Entry, Found, Index, NodeId, NodeRef, Tier};
use crate::model::{Checkpoint, HitRules, Prompt, Scope};

/// Everything that a hit can be made from.
#[derive(Debug)]
pub(crate) struct Matched {
    pub(crate) prompt_tokens: usize,
    pub(crate) pages: usize,
    /// Earliest first.
    pub(crate) checkpoints: Vec<(NodeRef, Arc<Checkpoint>)>,
}

/// What a lease would restore.
#[derive(Clone, Debug, Default)]
pub(crate) struct Hit {
    pub(crate) tokens: usize,
    pub(crate) pages: usize,
    pub(crate) checkpoint: Option<(NodeRef, Arc<Checkpoint>)>,
}

impl Matched {
    /// Also returns the last page that matches, or the root.
    pub(crate) fn find(index: &Index, prompt: &Prompt<'_>) -> (Option<NodeId>, Self) {
        let Found { last, pages, mut checkpoints } = index.find(prompt);
        // A checkpoint in a pool takes blocks. If the pool cannot hold it and the table that it
        // would be restored into, the request could never start.
        checkpoints.retain(|(node, checkpoint)| {
            !prompt.rules.paged || {
                let (entry, table) = (
                    index.entry(node.id()),
                    checkpoint.position().div_ceil(prompt.rules.page_tokens),
                );
                entry.tier != Tier::Device
                    || entry.frames.count() + table as u64 <= index.capacity(Tier::Device)
            }
        });
        (last, Self { prompt_tokens: prompt.tokens.len(), pages, checkpoints })
    }

    pub(crate) fn best(&self, scope: &Scope, rules: &HitRules, limit: usize) -> Hit {
        let checkpoints = self.checkpoints.iter().map(|(_, checkpoint)| &**checkpoint);
        let choice = rules.choose(scope, self.prompt_tokens, self.pages, checkpoints, limit);
        let checkpoint = choice.checkpoint.map(|chosen| self.checkpoints[chosen].clone());
        Hit { tokens: choice.tokens, pages: choice.pages, checkpoint }
    }
}

impl Hit {
    /// `on_path` is a live entry at or beyond the hit's pages.
    pub(crate) fn last_entry(&self, index: &Index, on_path: NodeId) -> Option<NodeId> {
        match &self.checkpoint {
            Some((node, _)) => index.resolve(*node),
            None => (self.pages > 0).then(|| index.page_at(on_path, self.pages)),
        }
    }
}

/// Shares the first `tokens` tokens out among the tiers that they come from.
pub(crate) fn tokens_by_tier(
    entries: &[Entry],
    tokens: usize,
    page_tokens: usize,
) -> ByTier<usize, 4> {
    let (mut by_tier, mut left) = (ByTier::default(), tokens);
    for entry in entries {
        let covered = left.min(
            entry.checkpoint.as_ref().map_or(page_tokens, |checkpoint| checkpoint.tokens.len()),
        );
        by_tier[entry.source] += covered;
        left -= covered;
    }
    by_tier
}
