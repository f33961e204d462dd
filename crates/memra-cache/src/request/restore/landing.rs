//! What happens once a restore's bytes have arrived.

use std::sync::Arc;

use memra_pinned::Checksum;

use super::{Failure, Guard, Outcome, Restored, Verdict};
use crate::index::hit::{Hit, tokens_by_tier};
use crate::index::{Level, NodeRef, Role};
use crate::request::paged::Blocks;
use crate::request::runtime::{Entry, Pin, Runtime};
use crate::transfer::launch::Flight;
use crate::{Ticket, Tier};

/// One request's restore.
#[derive(Debug)]
pub(super) struct Landing {
    pub(super) entries: Vec<Entry>,
    pub(super) tokens: usize,
    /// More than `tokens` if part of the hit was dropped between the lookup and the restore.
    pub(super) promised: usize,
    pub(super) hold: Option<Pin>,
    pub(super) verdict: Arc<Verdict>,
    pub(super) guard: Option<Guard>,
    /// A paged engine's blocks, and their order.
    pub(super) blocks: Option<(Arc<Blocks>, Vec<u32>)>,
}

pub(super) fn await_landing<T: Send + 'static>(
    shared: &Arc<Runtime>,
    flight: Flight,
    mut landings: Vec<Landing>,
    present: fn(Vec<Restored>) -> T,
) -> Ticket<T> {
    let verdicts: Vec<_> = landings.iter().map(|landing| landing.verdict.clone()).collect();
    let to_promote: Vec<NodeRef> = landings.iter().filter_map(Landing::promotable).collect();
    let guards: Vec<_> = landings.iter_mut().filter_map(|landing| landing.guard.take()).collect();

    let job = shared.start_job(flight, &[], move |shared, checksums| {
        let mut checksums = checksums.as_deref();
        for landing in landings {
            let ours = checksums.as_mut().and_then(|rest| rest.split_off(..landing.entries.len()));
            landing.land(shared, ours);
        }
    });
    verdicts.iter().for_each(|verdict| drop(verdict.job.set(job.clone())));
    guards.into_iter().for_each(|guard| shared.guards.add(guard));
    let shared = shared.clone();
    Ticket::new(job.completions.clone(), move |landed| {
        shared.collect(&job);
        landed?;
        shared.check_alive()?;
        shared.promote(&to_promote);
        let restored = |verdict: Arc<Verdict>| Restored {
            outcome: verdict.outcome.get().copied().unwrap_or_default(),
            verdict,
        };
        Ok(present(verdicts.into_iter().map(restored).collect()))
    })
}

impl Landing {
    /// A paged request's blocks become the device copies themselves.
    fn promotable(&self) -> Option<NodeRef> {
        self.entries
            .last()
            .filter(|last| last.level == Level::Host && self.blocks.is_none())
            .map(|last| last.node)
    }

    fn land(self, shared: &Runtime, checksums: Option<&[Checksum]>) {
        let Some(checksums) = checksums else {
            let _ = self
                .verdict
                .outcome
                .set(Outcome { failure: Some(Failure { start: 0, end: 0 }), ..Outcome::default() });
            return;
        };
        let verified = |(entry, &sum): (&Entry, &Checksum)| {
            entry.checksum.get().copied().flatten().map(|expected| expected == sum)
        };
        let results: Vec<Option<bool>> = self.entries.iter().zip(checksums).map(verified).collect();
        let good = results.iter().take_while(|&&result| result == Some(true)).count();
        let failed = good < self.entries.len() || self.tokens < self.promised;
        let tokens = if good < self.entries.len() {
            Hit::tokens_without_checkpoint(shared, good, self.tokens - 1)
        } else {
            self.tokens
        };
        let page_tokens = shared.layout.page_tokens();
        let start = match self.entries.get(good) {
            Some(Entry { checkpoint: Some(checkpoint), .. }) => checkpoint.tokens.start,
            Some(_) => good * page_tokens,
            None => self.tokens,
        };
        let reach = if shared.layout.needs_checkpoint() { usize::MAX } else { start + page_tokens };
        let outcome = Outcome {
            by_tier: tokens_by_tier(&self.entries, tokens, shared.layout.page_tokens()),
            failure: failed.then_some(Failure { start, end: reach.min(self.promised) }),
        };

        if let Some((blocks, table)) = &self.blocks {
            blocks.lend(
                shared,
                self.entries[..good]
                    .iter()
                    .zip(table)
                    .filter(|(entry, _)| entry.level == Level::Host),
            );
        }
        // From the end, so that each bad entry is counted before its parent takes it along.
        let bad =
            self.entries.iter().zip(results).rev().filter(|&(_, result)| result == Some(false));
        bad.for_each(|(entry, _)| shared.discard_corrupt(entry));
        let mut book = shared.book();
        for entry in self.entries[..good].iter().filter(|entry| entry.tier > Tier::Host) {
            book.tree.resolve(entry.node).into_iter().for_each(|id| book.tree[id].came_from = None);
        }
        for (&tier, tokens) in
            Tier::ALL.iter().zip(outcome.by_tier).filter(|&(_, tokens)| tokens > 0)
        {
            let figures = book.stats.tier_mut(tier);
            (figures.hits, figures.hit_tokens) =
                (figures.hits + 1, figures.hit_tokens + tokens as u64);
        }
        drop((book, self.hold));
        tracing::debug!(tokens, failed, "a restore landed");

        let _ = self.verdict.outcome.set(outcome);
    }
}

impl Runtime {
    /// Copies verified host hits to the device tier, on the cache's own streams.
    fn promote(&self, hits: &[NodeRef]) {
        if hits.is_empty() {
            return;
        }
        let mut book = self.book();
        let live = hits.iter().filter_map(|&hit| book.tree.resolve(hit));
        let hits: Vec<_> = live.filter(|&id| book.tree[id].role != Role::Parked).collect();
        // The moves of a batch run side by side, so none may take the frames that another uses.
        hits.iter().for_each(|&id| book.pin(id));
        hits.iter().for_each(|&id| book.promote(id));
        hits.iter().for_each(|&id| book.unpin(id));
        let last_batch = book.seal();
        drop(book);
        if let Err(error) = self.moves_through(last_batch) {
            tracing::warn!(%error, "a promotion could not be queued");
        }
    }
}
