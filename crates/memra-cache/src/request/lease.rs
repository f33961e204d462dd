//! Finding a prompt's hit, keeping it, and waiting for it to load.

mod matched;

use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Poll, ready};
use std::time::{Duration, Instant};

pub(super) use matched::{Hit, Matched, tokens_by_tier};

use super::Runtime;
use super::cursor::Cursor;
use super::verdict::Verdict;
use crate::index::{NodeRef, Occasion};
use crate::model::{Checkpoint, Prompt, Scope};
use crate::tiering::{Load, LoadStatus, Pin, after};

/// The cached start of a prompt, which nothing evicts until the lease is dropped.
///
/// A hit always leaves a token to compute, unless it ends at a checkpoint with logits. So it need not
/// be whole pages: a cached prompt of 8,208 tokens hits 8,207.
///
/// Part of a hit may still be on its way from a lower tier. A scheduler [polls](Self::poll) the
/// lease and restores once it is resident. Dropping it cancels the reads that nobody else wants.
#[derive(Debug)]
pub struct Lease {
    pub(super) runtime: Arc<Runtime>,
    pub(super) scope: Scope,
    /// For a parked request, only the tokens of its published pages.
    pub(super) prompt: Arc<[u32]>,
    /// On the hit's last entry.
    pub(super) pin: Option<Pin>,
    pub(super) hit: Hit,
    /// The length that the engine was last given, and may have begun to compute from.
    pub(super) promised: usize,
    matched: Matched,
    matched_tokens: usize,
    pub(super) load: Load,
    gave_up: bool,
    pub(super) planned_checkpoints: Vec<usize>,
    /// How many times every tier had been cleared when the request began, or `None` if its state
    /// may be unsound. It stores nothing unless this is the count now.
    pub(super) clears: Option<u64>,
    /// A copying request's last restore, and how far it has stored.
    pub(super) restore: Option<Arc<Verdict>>,
    pub(super) cursor: Option<Cursor>,
}

/// What a lease says, or will say once it has been made.
#[cfg_attr(
    not(feature = "service"),
    expect(dead_code, reason = "only a shared cache's owner reads it")
)]
pub(crate) struct Preview<'a> {
    pub(crate) tokens: usize,
    pub(crate) matched_tokens: usize,
    pub(crate) checkpoint: Option<&'a Checkpoint>,
    pub(crate) status: LoadStatus,
}

impl Runtime {
    /// With a timeout, it also asks the remote tier.
    ///
    /// `found` is told of the hit under the index's lock, before the pins and the policies are brought
    /// up to date, which takes as long again. So it must not block, or use the cache.
    pub(crate) fn lookup(
        self: &Arc<Self>,
        prompt: &Prompt<'_>,
        remote: Option<Duration>,
        found: impl FnOnce(Preview<'_>),
    ) -> Lease {
        self.reap();
        let found = |hit: Preview<'_>| {
            found(Preview { status: remote.map_or(hit.status, |_| LoadStatus::Loading), ..hit })
        };
        let mut lease = self.lease(prompt, None, found);
        tracing::trace!(prompt = prompt.tokens.len(), hit = lease.hit.tokens, "lookup");
        if let Some(timeout) = remote {
            lease.load = lease.load.and(self.loader.search(prompt, after(timeout), false));
        }
        lease
    }

    /// A lookup is counted and asks the disk, unless it repeats an `earlier` one with those tokens.
    fn lease(
        self: &Arc<Self>,
        prompt: &Prompt<'_>,
        earlier: Option<Arc<[u32]>>,
        found: impl FnOnce(Preview<'_>),
    ) -> Lease {
        let (start, new) = (Instant::now(), earlier.is_none());
        let (clears, on_disk) =
            (Some(self.clears()), new.then(|| self.loader.find_locally(prompt)).flatten());
        let best = |matched: &Matched| matched.best(prompt.scope, &self.rules, usize::MAX);
        let mut index = self.tiers.lock();
        let (mut last, mut matched) = Matched::find(&index, prompt);
        let better = on_disk.filter(|candidate| candidate.beats(best(&matched).tokens));
        let loading =
            better.and_then(|candidate| self.loader.admit(&mut index, prompt, candidate, None));
        if loading.is_some() {
            (last, matched) = Matched::find(&index, prompt);
        }
        let hit = best(&matched);
        let end = last.and_then(|last| hit.last_entry(&index, last));
        let (load, matched_tokens) =
            (self.loader.load_of(&index, end), matched.pages * self.rules.page_tokens);
        found(Preview {
            tokens: hit.tokens,
            matched_tokens: self.rules.aligned(matched_tokens),
            checkpoint: hit.checkpoint.as_ref().map(|(_, checkpoint)| &**checkpoint),
            // Only a poll cuts the hit of a load that has given up.
            status: match load.status() {
                LoadStatus::GaveUp => LoadStatus::Loading,
                status => status,
            },
        });
        let pin = last.and_then(|last| {
            index.pin(last);
            let pin = end.map(|end| self.tiers.pin(&mut index, end));
            index.visit(Occasion::Lookup, last, hit.checkpoint.as_ref().map(|(node, _)| node.id()));
            index.unpin(last);
            pin
        });
        index.count(|counters| {
            if new {
                counters.lookups += 1;
                counters.prompt_tokens += prompt.tokens.len() as u64;
                counters.latency.lookup.add(start.elapsed());
            }
        });
        drop((index, loading));
        let tokens = earlier.unwrap_or_else(|| prompt.tokens.into());
        Lease {
            matched_tokens,
            clears,
            ..Lease::new(self, prompt.scope, tokens, pin, matched, load)
        }
    }
}

impl Lease {
    fn new(
        runtime: &Arc<Runtime>,
        scope: &Scope,
        prompt: Arc<[u32]>,
        pin: Option<Pin>,
        matched: Matched,
        load: Load,
    ) -> Self {
        let hit = matched.best(scope, &runtime.rules, usize::MAX);
        Self {
            runtime: runtime.clone(),
            scope: scope.clone(),
            prompt,
            pin,
            promised: hit.tokens,
            matched_tokens: hit.tokens,
            hit,
            matched,
            load,
            gave_up: false,
            planned_checkpoints: Vec::new(),
            clears: Some(runtime.clears()),
            restore: None,
            cursor: None,
        }
    }

    /// A lease on a parked request, whose published pages have `tokens`.
    pub(super) fn parked(
        runtime: &Arc<Runtime>,
        scope: &Scope,
        tokens: &[u32],
        pin: Pin,
        entry: (NodeRef, Arc<Checkpoint>),
    ) -> Self {
        let (position, pages) =
            (entry.1.position(), entry.1.tokens.start / runtime.rules.page_tokens);
        let matched =
            Matched { prompt_tokens: usize::MAX, pages, checkpoints: vec![entry.clone()] };
        Self {
            hit: Hit { tokens: position, pages, checkpoint: Some(entry) },
            promised: position,
            matched_tokens: position,
            ..Self::new(runtime, scope, tokens.into(), Some(pin), matched, runtime.loader.no_load())
        }
    }

    /// The length of the hit. It can change until a load has [ended](Self::poll).
    pub fn tokens(&self) -> usize {
        self.hit.tokens
    }

    /// Where the prompt leaves the cached tree, at a page boundary.
    ///
    /// If that is beyond the hit, other prompts share those tokens and no checkpoint covers them:
    /// it is a good place to store one.
    pub fn matched_tokens(&self) -> usize {
        self.runtime.rules.aligned(self.matched_tokens)
    }

    /// The checkpoint that the hit ends at, with the sizes to allocate before restoring.
    pub fn checkpoint(&self) -> Option<&Checkpoint> {
        self.hit.checkpoint.as_ref().map(|(_, checkpoint)| &**checkpoint)
    }

    /// The positions in this prompt at which a checkpoint is worth storing, in order. End a pass of
    /// the prefill at each, and store there. There are none unless the layout
    /// [needs checkpoints](crate::Layout::needs_checkpoint).
    ///
    /// They are where the prompt leaves what others share, and the last position that its next turn
    /// can hit. That turn will not repeat the last `dropped_suffix` tokens, such as a chat template's
    /// opening of a reasoning block. Each position is aligned, and beyond the hit.
    ///
    /// The lease remembers them for [`Probe::upcoming_tokens`](super::Probe::upcoming_tokens).
    pub fn plan_checkpoints(&mut self, dropped_suffix: usize) -> Vec<usize> {
        let positions = self.runtime.rules.plan_checkpoints(
            &self.scope,
            self.prompt.len(),
            self.hit.tokens,
            self.matched_tokens,
            dropped_suffix,
        );
        self.planned_checkpoints.clone_from(&positions);
        positions
    }

    /// Whether the whole hit is in the device and host tiers, so that restoring it will not block.
    pub fn is_resident(&self) -> bool {
        self.load.status() == LoadStatus::Resident
    }

    /// How far the hit has loaded. It never waits for a disk or a server.
    ///
    /// Once that is no longer [`LoadStatus::Loading`], the hit is what arrived, it is resident, and
    /// it stays so until the lease is dropped. [`tokens`](Self::tokens) may then have changed.
    pub fn poll(&mut self) -> LoadStatus {
        loop {
            let status = self.load.status();
            self.gave_up |= status == LoadStatus::GaveUp;
            match status {
                LoadStatus::Loading => return status,
                _ if self.load.has_grown() => {
                    let (runtime, tokens) = (self.runtime.clone(), self.prompt.clone());
                    let prompt =
                        Prompt { scope: &self.scope, tokens: &tokens, rules: runtime.rules };
                    let Self { pin, hit, matched, matched_tokens, load, .. } =
                        runtime.lease(&prompt, Some(tokens.clone()), |_| ());
                    (self.pin, self.promised, self.hit) = (pin, hit.tokens, hit);
                    (self.matched, self.matched_tokens, self.load) =
                        (matched, matched_tokens, load);
                }
                LoadStatus::GaveUp => _ = self.truncate(usize::MAX),
                _ => return if self.gave_up { LoadStatus::GaveUp } else { status },
            }
        }
    }

    /// Blocks until [`poll`](Self::poll) would say that the load has ended, and says how.
    pub fn wait(&mut self) -> LoadStatus {
        loop {
            self.load.wait(None);
            match self.poll() {
                LoadStatus::Loading => {}
                ended => return ended,
            }
        }
    }

    /// Like [`wait`](Self::wait), on any executor. Dropping the future cancels nothing.
    pub fn loaded(&mut self) -> impl Future<Output = LoadStatus> {
        poll_fn(|context| {
            loop {
                ready!(self.load.poll(context));
                match self.poll() {
                    LoadStatus::Loading => {}
                    ended => return Poll::Ready(ended),
                }
            }
        })
    }

    /// Cuts the lease to its longest hit of at most `tokens`, and returns that length.
    ///
    /// It also lets go of whatever has been purged or has failed its check, and stops asking the
    /// remote tier. Ranks with a cache each agree on a length by cutting to the least of theirs
    /// until all are equal.
    pub fn truncate(&mut self, tokens: usize) -> usize {
        self.cut(tokens);
        self.promised = self.hit.tokens;
        self.hit.tokens
    }

    pub(super) fn cut(&mut self, tokens: usize) {
        let Runtime { tiers, loader, rules, .. } = &*self.runtime;
        let mut index = tiers.lock();
        let live = self.pin.as_ref().and_then(|pin| index.last_live(pin.node()));
        self.matched.pages = live.map_or(0, |id| index.depth(id));
        self.matched.checkpoints.retain(|(node, _)| index.resolve(*node).is_some());
        // A request can be parked where no other hit may end, so a checkpoint that stands is kept.
        let stands =
            |(node, _): &(NodeRef, _)| self.hit.tokens <= tokens && index.resolve(*node).is_some();
        if !self.hit.checkpoint.as_ref().is_some_and(stands) {
            self.hit = self.matched.best(&self.scope, rules, tokens.min(self.hit.tokens));
        }
        let last = live.and_then(|live| self.hit.last_entry(&index, live));
        let load = loader.load_of(&index, last);
        self.pin.iter_mut().zip(last).for_each(|(pin, last)| pin.move_to(&mut index, last));
        drop(index);
        self.load = load;
        self.pin.take_if(|_| last.is_none());
    }

    /// The nearest copy of each entry of the hit.
    #[cfg(feature = "testing")]
    pub(crate) fn entries(&self) -> (&crate::tiering::Tiers, Vec<crate::index::Entry>) {
        let tiers = &self.runtime.tiers;
        (
            tiers,
            self.pin.as_ref().map(|pin| tiers.lock().entries_to(pin.node())).unwrap_or_default(),
        )
    }

    /// Whether the engine has no token left to compute.
    pub(super) fn is_whole_prompt(&self) -> bool {
        self.hit.tokens == self.matched.prompt_tokens
    }
}
