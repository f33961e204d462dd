//! Restores and stores whose bytes other processes copy. The cache keeps the frames for them, and is
//! told the checksums afterwards.

use std::sync::Arc;

use memra_pinned::Checksum;

use super::cursor::Cursor;
use super::restore::Landing;
use super::store::{Draft, Origin, Outcome};
use super::{Lease, Preview, Restored, Runtime, Stored};
use crate::error::{Error, Result};
use crate::index::{Entry, Index, NodeId, NodeRef};
use crate::model::{Checkpoint, Prompt, Scope};

/// A hit that stays in its frames until this is dropped.
pub(crate) struct DelegatedRestore {
    runtime: Arc<Runtime>,
    landing: Landing,
    /// Whether the hit is the whole prompt, so that the engine cannot do without the logits.
    pub(crate) needs_logits: bool,
}

/// Entries that keep their frames until this is dropped, whether or not they are still wanted.
pub(crate) struct DelegatedStore {
    runtime: Arc<Runtime>,
    draft: Draft,
}

/// What came of offering a store.
pub(crate) enum Offered {
    /// There is nothing to copy.
    Done(Stored),
    ToCopy(DelegatedStore),
}

impl Lease {
    pub(crate) fn scope(&self) -> &Scope {
        &self.scope
    }

    /// Polls the load, and says what the hit is then.
    pub(crate) fn preview(&mut self) -> Preview<'_> {
        let status = self.poll();
        let (tokens, matched_tokens) = (self.tokens(), self.matched_tokens());
        Preview { tokens, matched_tokens, checkpoint: self.checkpoint(), status }
    }

    /// Starts a restore of what is resident of the hit, for an engine that has its first `start` tokens.
    pub(crate) fn delegate_restore(&mut self, start: usize) -> DelegatedRestore {
        self.cut(usize::MAX);
        let (runtime, verdict) = (self.runtime.clone(), Arc::default());
        let landing = Landing::new(self, start, &mut runtime.tiers.lock(), &verdict);
        (self.restore, self.cursor) = (Some(verdict), None);
        DelegatedRestore { runtime, landing, needs_logits: self.is_whole_prompt() }
    }

    /// Makes room for what the cache lacks of `tokens`. It refuses unless the lease's last restore, if
    /// it has had one, verified whole.
    pub(crate) fn delegate_store(
        &mut self,
        tokens: &[u32],
        checkpoint: Option<Checkpoint>,
        reply_tokens: usize,
    ) -> Result<Offered> {
        let runtime = self.runtime.clone();
        let outcome = self.restore.as_ref().map(|verdict| verdict.outcome.get());
        if outcome.is_some_and(|outcome| outcome.is_none_or(|outcome| outcome.failure.is_some())) {
            runtime.tiers.lock().count(|counters| counters.refusals.unverified += 1);
            return Err(Error::Unverified);
        }
        if self.has_lost_a_store() {
            self.cursor = None;
        }
        if self.cursor.is_none() {
            self.cut(usize::MAX);
            self.cursor = Some(Cursor::after(self, &mut runtime.tiers.lock(), self.hit.pages));
        }
        let (prompt, cursor) =
            (runtime.prompt(&self.scope, tokens)?, self.cursor.as_mut().expect("it was just set"));
        // Comparing every token costs little beside a round trip.
        cursor.has_stored = false;
        cursor.check(&prompt)?;
        let origin = Origin {
            engine: None,
            wants_checkpoint: checkpoint.is_some(),
            checkpoint,
            reply_tokens,
        };
        let (stored, written) = match runtime.draft_from(&prompt, origin, Some(cursor))? {
            Outcome::Draft(draft) if !draft.fresh.is_empty() => {
                return Ok(Offered::ToCopy(DelegatedStore { runtime, draft }));
            }
            Outcome::Draft(draft) => {
                let written = runtime.written_tokens(draft.pin.node(), &[]);
                // The lower tiers may still lack some of it.
                (draft.publish(&runtime.tiers, &runtime.spillers, &[]), written)
            }
            Outcome::Done(stored) => (
                stored,
                cursor.pin.as_ref().and_then(|pin| runtime.written_tokens(pin.node(), &[])),
            ),
        };
        Ok(Offered::Done(written.map_or(stored, |tokens| stored.only(tokens))))
    }

    /// Whether pages after its hit were dropped, as those of an abandoned store are. Unlike a purge or
    /// a damaged hit, that casts no doubt on the request's own state, so it may store them again.
    fn has_lost_a_store(&self) -> bool {
        let cursor = self.cursor.as_ref().filter(|cursor| cursor.clears.is_some());
        let Some(last) = cursor.and_then(|cursor| Some(cursor.pin.as_ref()?.node())) else {
            return false;
        };
        let index = self.runtime.tiers.lock();
        index
            .last_live(last)
            .is_some_and(|live| live != last && index.depth(live) >= self.hit.pages)
    }
}

impl Runtime {
    /// The pages of `prompt` that stores have yet to write.
    pub(crate) fn unwritten_pages(&self, prompt: &Prompt<'_>) -> Vec<NodeRef> {
        let mut index = self.tiers.lock();
        let Ok(root) = index.pin_root(&prompt.scope.owner) else { return Vec::new() };
        let last = index.descend(root, prompt, usize::MAX);
        let pages = unwritten(&index, last).map(|page| index.reference(page)).collect();
        index.unpin(root);
        pages
    }

    /// The tokens before the first entry on the way to `last` that another store has yet to write, if
    /// there is one. `last` is pinned, and `own` are the caller's entries.
    fn written_tokens(&self, last: NodeId, own: &[Entry]) -> Option<usize> {
        let index = self.tiers.lock();
        let from = own.first().map_or(Some(last), |first| index.resolve(first.node))?;
        let gap = unwritten(&index, from).skip(own.len().min(1)).last()?;
        let page = index.page_at(gap, usize::MAX);
        Some((index.depth(page) - usize::from(page == gap)) * self.rules.page_tokens)
    }
}

/// Those from `last` back to the start of its prompt.
fn unwritten(index: &Index, last: NodeId) -> impl Iterator<Item = NodeId> {
    let is_unwritten =
        |&id: &NodeId| index.is_live(id) && !index.is_ready(id) && !index.is_loading(id);
    index.ancestors(last).filter(is_unwritten)
}

impl DelegatedRestore {
    /// The entries to copy, first to last.
    pub(crate) fn entries(&self) -> &[Entry] {
        &self.landing.entries[self.landing.skipped..]
    }

    /// Verifies the `checksums` of what was copied.
    pub(crate) fn land(self, checksums: &[Checksum]) -> Restored {
        let Self { runtime, landing, .. } = self;
        let all = [&vec![Checksum::default(); landing.skipped], checksums].concat();
        let verdict = landing.verdict.clone();
        landing.land(&runtime.tiers, &runtime.rules, Some(&all));
        Restored::of(verdict)
    }
}

impl DelegatedStore {
    /// The entries to write, first to last.
    pub(crate) fn entries(&self) -> &[Entry] {
        &self.draft.fresh
    }

    /// `sizes` are those of the packed entries' parts, in order.
    pub(crate) fn publish(self, checksums: &[Checksum], sizes: Vec<u64>) -> Stored {
        let Self { runtime, draft } = self;
        draft.shrink(&runtime.tiers, &mut sizes.into_iter());
        // Pages that follow another store's cannot be hit until that one has landed too.
        let written = runtime.written_tokens(draft.pin.node(), &draft.fresh);
        let stored = draft.publish(&runtime.tiers, &runtime.spillers, checksums);
        written.map_or(stored, |tokens| stored.only(tokens))
    }

    /// Takes the entries out of the cache, so that another store can add them.
    pub(crate) fn abandon(&self) {
        self.draft.abandon(&self.runtime.tiers);
    }
}
