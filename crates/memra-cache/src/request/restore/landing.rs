//! Verifying a restore once its bytes have been copied.

use std::sync::Arc;
use std::time::Instant;

use memra_pinned::Checksum;

use crate::error::Result;
use crate::index::{Batches, Entry, Index, Tier};
use crate::model::{HitRules, Scope};
use crate::request::lease::tokens_by_tier;
use crate::request::verdict::{Failure, Outcome, Verdict};
use crate::request::{Lease, Runtime};
use crate::tiering::{Holds, Load, Pin, Tiers};

/// With this many pages to promote, an eighth of them are sent ahead.
const LONG_HIT: usize = 128;

/// One request's restore. It keeps all that the copy touches in the cache until it has landed.
#[derive(Debug)]
pub(in crate::request) struct Landing {
    pub(in crate::request) entries: Vec<Entry>,
    /// How many of the entries the engine has already. They are neither copied nor checked.
    pub(in crate::request) skipped: usize,
    /// Those of the entries that are still on their way.
    pub(super) load: Load,
    pub(in crate::request) verdict: Arc<Verdict>,
    /// A paged request's own blocks.
    pub(super) blocks: Option<Holds>,
    pin: Option<Pin>,
    scope: Scope,
    tokens: usize,
    /// More than `tokens` if part of the hit was dropped between the lookup and the restore.
    promised: usize,
    start: Instant,
}

impl Landing {
    /// The engine has the first `start` tokens already.
    pub(in crate::request) fn new(
        lease: &Lease,
        start: usize,
        index: &mut Index,
        verdict: &Arc<Verdict>,
    ) -> Self {
        let (runtime, last) = (&lease.runtime, lease.pin.as_ref().map(Pin::node));
        let entries = last.map(|last| index.entries_to(last)).unwrap_or_default();
        Self {
            pin: last.map(|last| runtime.tiers.pin(index, last)),
            skipped: Entry::pages_before(&entries, start / runtime.rules.page_tokens),
            entries,
            load: runtime.loader.load_of(index, last),
            verdict: verdict.clone(),
            blocks: None,
            scope: lease.scope.clone(),
            tokens: lease.tokens(),
            promised: lease.promised,
            start: Instant::now(),
        }
    }

    /// For a long host hit, how many entries should be [sent ahead](Self::send_ahead).
    pub(super) fn head(&self) -> Option<usize> {
        let on_device = self.entries.iter().take_while(|entry| entry.is_device_page()).count();
        let rest = self.entries.len() - on_device;
        (rest >= LONG_HIT).then_some(on_device + rest / 8)
    }

    /// Starts promoting the first `head` entries, so that the link is busy while the rest are planned.
    pub(super) fn send_ahead(&mut self, runtime: &Runtime, head: usize) -> Result<()> {
        self.promote_first(Some(head), &mut runtime.tiers.lock());
        let mut moves = Batches::default();
        self.entries[..head].iter().for_each(|entry| moves.add(&entry.after));
        runtime.tiers.start_moves(&moves, false).map(drop)
    }

    /// Promotes what fits of the hit, and reads from the device all that is there now. A hit still
    /// counts for the tier that it came from. A pool is given only pages.
    pub(super) fn promote(&mut self, runtime: &Runtime, index: &mut Index) {
        self.promote_first(runtime.rules.paged.then_some(usize::MAX), index);
    }

    fn promote_first(&mut self, pages: Option<usize>, index: &mut Index) {
        let on_host = self.entries.last().is_some_and(|last| last.tier == Tier::Host);
        let Some(last) = self
            .pin
            .as_ref()
            .map(Pin::node)
            .filter(|_| on_host && index.capacity(Tier::Device) > 0)
        else {
            return;
        };
        index.promote(pages.map_or(last, |pages| index.page_at(last, pages)), true);
        for entry in self
            .entries
            .iter_mut()
            .take(pages.unwrap_or(usize::MAX))
            .filter(|entry| entry.tier == Tier::Host && entry.checksum.is_some())
        {
            let nearest = index.entry(entry.node.id());
            if nearest.tier == Tier::Device {
                *entry = Entry { source: entry.source, checksum: entry.checksum, ..nearest };
            }
        }
    }

    /// `checksums` are of what was copied, or `None` if a device was lost.
    pub(in crate::request) fn land(
        mut self,
        tiers: &Tiers,
        rules: &HitRules,
        checksums: Option<&[Checksum]>,
    ) {
        let Some(checksums) = checksums else {
            let failure = Some(Failure { start: 0, end: 0 });
            let _ = self.verdict.outcome.set(Outcome { failure, ..Outcome::default() });
            return;
        };
        self.load.fill_in(&mut self.entries);
        let arrived = self.entries.iter().take_while(|entry| entry.checksum.is_some());
        let is_good = |(place, (entry, &sum)): (usize, (&Entry, _))| {
            place < self.skipped || entry.checksum == Some(sum)
        };
        let verified: Vec<bool> = arrived.zip(checksums).enumerate().map(is_good).collect();
        let good = verified.iter().take_while(|&&verified| verified).count();
        let outcome = self.outcome(rules, good);

        // From the end, so that each bad entry is counted before its parent takes it along.
        let bad = self.entries.iter().zip(verified).rev().filter(|&(_, verified)| !verified);
        bad.for_each(|(entry, _)| tiers.discard_corrupt(entry));
        if good > self.skipped {
            let mut index = tiers.lock();
            index.count_hit(&self.entries[self.skipped..good], outcome.by_tier);
            index.count(|counters| counters.latency.restore.add(self.start.elapsed()));
        }
        drop((self.blocks, self.pin));
        tracing::debug!(
            tokens = outcome.tokens(),
            failed = outcome.failure.is_some(),
            "a restore landed"
        );
        let _ = self.verdict.outcome.set(outcome);
    }

    /// What the engine is told if the first `good` entries verified.
    fn outcome(&self, rules: &HitRules, good: usize) -> Outcome {
        let (tokens, start) = match self.entries.get(good) {
            None => (self.tokens, self.tokens),
            Some(bad) => {
                let pages = bad
                    .checkpoint
                    .as_ref()
                    .map_or(good, |checkpoint| checkpoint.tokens.start / rules.page_tokens);
                (
                    rules.tokens_in_pages(&self.scope, pages, self.tokens.saturating_sub(1)),
                    pages * rules.page_tokens,
                )
            }
        };
        // A checkpoint is of use only to a prompt that agrees with all of it.
        let reach = if rules.needs_checkpoint { usize::MAX } else { start + rules.page_tokens };
        let failed = good < self.entries.len() || self.tokens < self.promised;
        let skipped = tokens.min(self.skipped * rules.page_tokens);
        let copied = &self.entries[self.skipped..];
        Outcome {
            skipped,
            by_tier: tokens_by_tier(copied, tokens - skipped, rules.page_tokens),
            failure: failed.then_some(Failure { start, end: reach.min(self.promised) }),
        }
    }
}
