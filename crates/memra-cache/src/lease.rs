//! Finding a prompt's hit, and holding it.

use std::sync::Arc;

use crate::book::{Book, Found, NodeRef, Prompt, Role};
use crate::policy::Occasion;
use crate::shared::{Entry, Hold, Shared};
use crate::table::NodeId;
use crate::{Cache, Checkpoint, Result, Scope, Tier};

/// The cached start of a prompt, which nothing evicts until the lease is dropped.
///
/// A hit always leaves a token to compute, unless it ends at a checkpoint with logits.
#[derive(Debug)]
pub struct Lease {
    pub(crate) shared: Arc<Shared>,
    pub(crate) scope: Scope,
    /// On the hit's last entry.
    pub(crate) hold: Option<Hold>,
    pub(crate) hit: Hit,
    /// The length that the engine was last given, and may have begun to compute from.
    pub(crate) promised: usize,
    options: Options,
    matched_tokens: usize,
}

/// What a lease would restore.
#[derive(Clone, Debug, Default)]
pub(crate) struct Hit {
    pub(crate) tokens: usize,
    pub(crate) pages: usize,
    pub(crate) checkpoint: Option<(NodeRef, Arc<Checkpoint>)>,
}

/// Everything that a hit can be made from.
#[derive(Debug)]
struct Options {
    prompt_tokens: usize,
    pages: usize,
    /// Earliest first.
    checkpoints: Vec<(NodeRef, Arc<Checkpoint>)>,
}

/// What a lookup would find.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Probe {
    by_tier: [usize; 4],
}

impl Probe {
    /// The length of the hit.
    pub fn tokens(&self) -> usize {
        self.by_tier.iter().sum()
    }

    /// How many of those tokens would come from `tier`.
    pub fn tokens_in(&self, tier: Tier) -> usize {
        self.by_tier[tier as usize]
    }
}

impl Cache {
    /// Finds the longest hit for `prompt`, and leases it. A miss is a lease of no tokens.
    ///
    /// It never waits for a device or a disk. What only the disk has starts on its way to the host
    /// tier, and is part of the hit as far as that tier has room.
    pub fn lookup(&self, scope: &Scope, prompt: &[u32]) -> Result<Lease> {
        let (shared, prompt) = (&self.shared, self.prompt(scope, prompt)?);
        shared.reap();
        // Held until the lease is, so that what arrives quickly is not evicted first.
        let _fetched = shared.fetch_from_disk(&prompt, None);
        let mut book = shared.book();
        let Found { last, pages, checkpoints } = book.find(&prompt);
        let options = Options { prompt_tokens: prompt.tokens.len(), pages, checkpoints };
        let hit = options.best(shared, usize::MAX);
        let held = last.and_then(|last| {
            book.pin(last);
            let held = hit.last_entry(&book, last);
            held.into_iter().for_each(|held| book.pin(held));
            book.visit(Occasion::Lookup, last, held.filter(|_| hit.checkpoint.is_some()));
            book.unpin(last);
            held
        });
        book.stats.lookups += 1;
        book.stats.prompt_tokens += options.prompt_tokens as u64;
        drop(book);
        tracing::trace!(prompt = options.prompt_tokens, hit = hit.tokens, "lookup");
        let (hold, matched_tokens) =
            (held.map(|held| shared.hold(held)), pages * prompt.page_tokens);
        Ok(Lease {
            shared: shared.clone(),
            scope: scope.clone(),
            hold,
            promised: hit.tokens,
            hit,
            options,
            matched_tokens,
        })
    }

    /// What [`lookup`](Self::lookup) would find now, for a scheduler. It pins nothing, counts
    /// nothing and changes no eviction order.
    pub fn probe(&self, scope: &Scope, prompt: &[u32]) -> Result<Probe> {
        let prompt = self.prompt(scope, prompt)?;
        let book = self.shared.book.lock();
        let found = book.find(&prompt);
        let (last, hit) = (found.last, Hit::best_of(&self.shared, &prompt, found));
        let entries =
            last.and_then(|last| hit.last_entry(&book, last)).map(|last| entries_to(&book, last));
        drop(book);
        let mut by_tier =
            tokens_by_tier(&entries.unwrap_or_default(), hit.tokens, prompt.page_tokens);
        if let Some((disk, _)) = &self.shared.lower.disk {
            by_tier[Tier::Disk as usize] +=
                disk.probe(&self.shared, &prompt).saturating_sub(hit.tokens);
        }
        Ok(Probe { by_tier })
    }
}

impl Lease {
    /// A lease on a parked request.
    pub(crate) fn parked(
        scope: &Scope,
        hold: Hold,
        node: NodeRef,
        checkpoint: Arc<Checkpoint>,
    ) -> Self {
        let tokens = checkpoint.position();
        let hit = Hit { tokens, pages: 0, checkpoint: Some((node, checkpoint.clone())) };
        let options =
            Options { prompt_tokens: usize::MAX, pages: 0, checkpoints: vec![(node, checkpoint)] };
        Self {
            shared: hold.shared.clone(),
            scope: scope.clone(),
            hold: Some(hold),
            promised: tokens,
            hit,
            options,
            matched_tokens: tokens,
        }
    }

    /// The length of the hit.
    pub fn tokens(&self) -> usize {
        self.hit.tokens
    }

    /// Where the prompt leaves the cached tree, at a page boundary.
    ///
    /// If that is beyond the hit, other prompts share those tokens and no checkpoint covers them:
    /// it is a good place to store one.
    pub fn matched_tokens(&self) -> usize {
        self.matched_tokens - self.matched_tokens % self.shared.layout.alignment()
    }

    /// The checkpoint that the hit ends at, with the sizes to allocate before restoring.
    pub fn checkpoint(&self) -> Option<&Checkpoint> {
        self.hit.checkpoint.as_ref().map(|(_, checkpoint)| &**checkpoint)
    }

    /// Cuts the lease to its longest hit of at most `tokens`, and returns that length.
    ///
    /// It also lets go of whatever has been purged or has failed its check. Ranks with a cache each
    /// agree on a length by cutting to the least of theirs until all are equal.
    pub fn truncate(&mut self, tokens: usize) -> usize {
        let shared = self.shared.clone();
        let released = self.cut(&mut shared.book.lock(), tokens);
        drop(released);
        self.promised = self.hit.tokens;
        self.hit.tokens
    }

    /// Returns the hold if nothing is left, to be dropped once the book is unlocked.
    #[must_use]
    pub(crate) fn cut(&mut self, book: &mut Book, tokens: usize) -> Option<Hold> {
        let hold = self.hold.as_mut()?;
        let live = book.index.ancestors(hold.node).find(|&id| book.index[id].is_live());
        self.options.pages = live.map_or(0, |id| book.index[id].depth as usize);
        self.options.checkpoints.retain(|(node, _)| book.index.resolve(*node).is_some());
        self.hit = self.options.best(&self.shared, tokens.min(self.hit.tokens));
        match live.and_then(|live| self.hit.last_entry(book, live)) {
            Some(last) => book.move_pin(std::mem::replace(&mut hold.node, last), last),
            None => return self.hold.take(),
        }
        None
    }

    /// Whether the engine has no token left to compute.
    pub(crate) fn is_whole_prompt(&self) -> bool {
        self.hit.tokens == self.options.prompt_tokens
    }

    /// The hit that is left if only the first `pages` pages can be trusted.
    pub(crate) fn tokens_without_checkpoint(shared: &Shared, pages: usize, limit: usize) -> usize {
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
}

impl Options {
    fn best(&self, shared: &Shared, limit: usize) -> Hit {
        let checkpoints = self.checkpoints.iter().map(|(_, checkpoint)| &**checkpoint);
        let (tokens, pages, chosen) =
            Hit::choose(shared, self.prompt_tokens, self.pages, checkpoints, limit);
        Hit { tokens, pages, checkpoint: chosen.map(|chosen| self.checkpoints[chosen].clone()) }
    }
}

impl Shared {
    /// The length of the hit in the device and host tiers.
    pub(crate) fn resident_tokens(&self, prompt: &Prompt<'_>) -> usize {
        Hit::best_of(self, prompt, self.book.lock().find(prompt)).tokens
    }
}

impl Hit {
    pub(crate) fn best_of(
        shared: &Shared,
        prompt: &Prompt<'_>,
        Found { pages, checkpoints, .. }: Found,
    ) -> Self {
        Options { prompt_tokens: prompt.tokens.len(), pages, checkpoints }.best(shared, usize::MAX)
    }

    /// The tokens and pages of the longest hit within `limit`, and which checkpoint it ends at.
    pub(crate) fn choose<'c>(
        shared: &Shared,
        prompt_tokens: usize,
        pages: usize,
        checkpoints: impl DoubleEndedIterator<Item = &'c Checkpoint> + ExactSizeIterator,
        limit: usize,
    ) -> (usize, usize, Option<usize>) {
        let page_tokens = shared.layout.page_tokens();
        let tokens = Lease::tokens_without_checkpoint(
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

    /// `on_path` is a live entry at or beyond the hit's pages.
    fn last_entry(&self, book: &Book, on_path: NodeId) -> Option<NodeId> {
        match &self.checkpoint {
            Some((node, _)) => book.index.resolve(*node),
            None => Some(book.page_at(on_path, self.pages))
                .filter(|&id| book.index[id].role != Role::Root),
        }
    }
}

/// The nearest copy of each entry up to `last`.
pub(crate) fn entries_to(book: &Book, last: NodeId) -> Vec<Entry> {
    book.index.path(last).into_iter().map(|id| Entry::nearest(book, id)).collect()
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
