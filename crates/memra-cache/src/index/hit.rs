//! Choosing the longest usable hit from what a prompt matches.

use std::sync::Arc;

use crate::Checkpoint;
use crate::index::node_map::NodeId;
use crate::index::{Found, Index, NodeRef, Prompt, Role};
use crate::request::runtime::{Entry, Runtime};

/// What a lease would restore.
#[derive(Clone, Debug, Default)]
pub(crate) struct Hit {
    pub(crate) tokens: usize,
    pub(crate) pages: usize,
    pub(crate) checkpoint: Option<(NodeRef, Arc<Checkpoint>)>,
}

/// Everything that a hit can be made from.
#[derive(Debug)]
pub(crate) struct Options {
    pub(crate) prompt_tokens: usize,
    pub(crate) pages: usize,
    /// Earliest first.
    pub(crate) checkpoints: Vec<(NodeRef, Arc<Checkpoint>)>,
}

impl Options {
    pub(crate) fn best(&self, shared: &Runtime, limit: usize) -> Hit {
        let checkpoints = self.checkpoints.iter().map(|(_, checkpoint)| &**checkpoint);
        let (tokens, pages, chosen) =
            Hit::choose(shared, self.prompt_tokens, self.pages, checkpoints, limit);
        Hit { tokens, pages, checkpoint: chosen.map(|chosen| self.checkpoints[chosen].clone()) }
    }
}

impl Runtime {
    /// The length of the hit in the device and host tiers.
    pub(crate) fn resident_tokens(&self, prompt: &Prompt<'_>) -> usize {
        Hit::best_of(self, prompt, self.book.lock().find(prompt)).tokens
    }
}

impl Hit {
    pub(crate) fn best_of(
        shared: &Runtime,
        prompt: &Prompt<'_>,
        Found { pages, checkpoints, .. }: Found,
    ) -> Self {
        Options { prompt_tokens: prompt.tokens.len(), pages, checkpoints }.best(shared, usize::MAX)
    }

    /// The tokens and pages of the longest hit within `limit`, and which checkpoint it ends at.
    pub(crate) fn choose<'c>(
        shared: &Runtime,
        prompt_tokens: usize,
        pages: usize,
        checkpoints: impl DoubleEndedIterator<Item = &'c Checkpoint> + ExactSizeIterator,
        limit: usize,
    ) -> (usize, usize, Option<usize>) {
        let page_tokens = shared.layout.page_tokens();
        let tokens = Self::tokens_without_checkpoint(
            shared,
            pages,
            limit.min(prompt_tokens.saturating_sub(1)),
        );
        let usable = |(_, checkpoint): &(_, &Checkpoint)| {
            (tokens + 1..=limit).contains(&checkpoint.position())
                && (checkpoint.position() < prompt_tokens || checkpoint.has_logits)
        };
        match checkpoints.enumerate().rfind(usable) {
            Some((chosen, checkpoint)) => {
                (checkpoint.position(), checkpoint.tokens.start / page_tokens, Some(chosen))
            }
            None => (tokens, tokens.div_ceil(page_tokens), None),
        }
    }

    /// The hit that is left if only the first `pages` pages can be trusted.
    pub(crate) fn tokens_without_checkpoint(shared: &Runtime, pages: usize, limit: usize) -> usize {
        let layout = &shared.layout;
        if layout.needs_checkpoint() {
            return 0;
        }
        let mut tokens = (pages * layout.page_tokens()).min(limit);
        // A paged engine cannot compute into a block that others share.
        let page = if shared.memory.pool().is_some() { layout.page_tokens() } else { 1 };
        while !tokens.is_multiple_of(page) || !tokens.is_multiple_of(layout.alignment()) {
            tokens -= tokens % page;
            tokens -= tokens % layout.alignment();
        }
        tokens
    }

    /// `on_path` is a live entry at or beyond the hit's pages.
    pub(crate) fn last_entry(&self, book: &Index, on_path: NodeId) -> Option<NodeId> {
        match &self.checkpoint {
            Some((node, _)) => book.tree.resolve(*node),
            None => Some(book.page_at(on_path, self.pages))
                .filter(|&id| book.tree[id].role != Role::Root),
        }
    }
}

/// The nearest copy of each entry up to `last`.
pub(crate) fn entries_to(book: &Index, last: NodeId) -> Vec<Entry> {
    book.tree.path(last).into_iter().map(|id| Entry::nearest(book, id)).collect()
}

/// Shares the first `tokens` tokens out among the tiers that hold them.
pub(crate) fn tokens_by_tier(entries: &[Entry], tokens: usize, page_tokens: usize) -> [usize; 4] {
    let (mut by_tier, mut left) = ([0; 4], tokens);
    for entry in entries {
        let covered = left.min(
            entry.checkpoint.as_ref().map_or(page_tokens, |checkpoint| checkpoint.tokens.len()),
        );
        by_tier[entry.tier as usize] += covered;
        left -= covered;
    }
    by_tier
}
