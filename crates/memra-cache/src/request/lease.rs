//! Finding a prompt's hit, and holding it.

use std::sync::Arc;

use crate::index::hit::{Hit, Options};
use crate::index::policy::Occasion;
use crate::index::{Found, Index, NodeRef};
use crate::request::runtime::{Pin, Runtime};
use crate::{Cache, Checkpoint, Result, Scope};

/// The cached start of a prompt, which nothing evicts until the lease is dropped.
///
/// A hit always leaves a token to compute, unless it ends at a checkpoint with logits. So it need not
/// be whole pages: a cached prompt of 8,208 tokens hits 8,207.
#[derive(Debug)]
pub struct Lease {
    pub(crate) shared: Arc<Runtime>,
    pub(crate) scope: Scope,
    pub(crate) prompt: Arc<[u32]>,
    /// On the hit's last entry.
    pub(crate) hold: Option<Pin>,
    pub(crate) hit: Hit,
    /// The length that the engine was last given, and may have begun to compute from.
    pub(crate) promised: usize,
    options: Options,
    matched_tokens: usize,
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
            prompt: prompt.tokens.into(),
            hold,
            promised: hit.tokens,
            hit,
            options,
            matched_tokens,
        })
    }
}

impl Lease {
    /// A lease on a parked request.
    pub(crate) fn parked(
        scope: &Scope,
        hold: Pin,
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
            prompt: Arc::new([]),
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
    pub(crate) fn cut(&mut self, book: &mut Index, tokens: usize) -> Option<Pin> {
        let hold = self.hold.as_mut()?;
        let live = book.tree.ancestors(hold.node).find(|&id| book.tree[id].is_live());
        self.options.pages = live.map_or(0, |id| book.tree[id].depth as usize);
        self.options.checkpoints.retain(|(node, _)| book.tree.resolve(*node).is_some());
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
}
