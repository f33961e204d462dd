//! Copying the engine's state into the cache.

use std::sync::{Arc, OnceLock};

use memra_core::Stream;

use crate::index::node_map::NodeId;
use crate::index::{Admitted, Key, Offer, Prompt, Refusal, Role};
use crate::memory::state::{Access, EngineSide};
use crate::request::restore::Dependency;
use crate::request::runtime::{Entry, Pin, Runtime};
use crate::transfer::launch::{Action, Flight, Launch, Way};
use crate::{Cache, Error, Lease, Place, Result, Scope, Ticket, Tier};

/// The result of a store.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Stored {
    tokens: usize,
    checkpoint: bool,
    new_entries: usize,
}

impl Stored {
    /// How many of the tokens the cache now covers. It is fewer than were offered if the last page
    /// is partial or room ran out.
    pub fn tokens(&self) -> usize {
        self.tokens
    }

    /// Whether the cache has a checkpoint at their end.
    pub fn has_checkpoint(&self) -> bool {
        self.checkpoint
    }

    /// How many pages and checkpoints this store added.
    pub fn new_entries(&self) -> usize {
        self.new_entries
    }
}

/// Entries that have their frames, and wait for their bytes.
pub(crate) struct Draft {
    pub(crate) hold: Pin,
    pub(crate) fresh: Vec<Entry>,
    /// The moves that must run before the frames are written.
    last_batch: u64,
}

impl Cache {
    /// Queues storing the state of `tokens`, behind the work on `streams`.
    ///
    /// It copies the whole pages that the cache lacks, as many as fit. If a state, window or logits
    /// plane is bound and the position is aligned, it stores a checkpoint too. Where a hit needs
    /// that checkpoint and it cannot fit, nothing is stored or evicted.
    ///
    /// `tokens` ends with the layout's [lookahead](crate::Layout::lookahead): tokens that are known
    /// and not yet consumed. Later work on the same streams may reuse the memory. The entries show
    /// once the copy has run, whatever becomes of the ticket.
    pub fn store<'a>(
        &self,
        scope: &Scope,
        tokens: &[u32],
        place: impl Into<Place<'a>>,
        streams: impl AsRef<[Stream]>,
    ) -> Result<Ticket<Stored>> {
        let (shared, prompt) = (&self.shared, self.prompt(scope, tokens)?);
        let (engine, streams) =
            (shared.engine(place.into(), None)?, shared.streams(streams.as_ref())?);
        let verdict = shared.check_sound(shared.guards.dependencies(
            scope,
            tokens,
            prompt.position(),
            &engine,
        ))?;
        let draft = shared.draft(prompt, &engine, None)?;
        shared.write(draft, &engine, &streams, verdict)
    }

    /// Queues saving a preempted request's whole state, partial page included, in the host tier.
    ///
    /// The ticket gives a lease, which resumes the request like any hit. Nothing else can hit it,
    /// and its memory is freed with the lease. `position` is how many tokens the state has consumed.
    pub fn park<'a>(
        &self,
        scope: &Scope,
        position: usize,
        place: impl Into<Place<'a>>,
        streams: impl AsRef<[Stream]>,
    ) -> Result<Ticket<Lease>> {
        let shared = &self.shared;
        let (engine, streams) =
            (shared.engine(place.into(), None)?, shared.streams(streams.as_ref())?);
        let verdict =
            shared.check_sound(shared.guards.dependencies(scope, &[], position, &engine))?;
        shared.park(scope, position, &engine, &streams, verdict)
    }
}

impl Runtime {
    /// Checks the engine's memory, then makes room. `None` if the model has been reloaded, or if
    /// the page that a block table `builds_on` has been dropped: its blocks are that page's still.
    pub(crate) fn draft(
        &self,
        prompt: Prompt<'_>,
        engine: &EngineSide<'_>,
        builds_on: Option<NodeId>,
    ) -> Result<Option<Draft>> {
        let (layout, position) = (&self.layout, prompt.position());
        let aligned = position > 0 && position.is_multiple_of(layout.alignment());
        let checkpoint = engine
            .checkpoint(prompt.pages() * prompt.page_tokens..position, false)?
            .filter(|_| aligned);
        engine.check(prompt.pages(), checkpoint.as_ref(), Access::Read)?;
        let offer = Offer {
            prompt,
            all_or_nothing: layout.needs_checkpoint() && checkpoint.is_some(),
            checkpoint: checkpoint.map(|checkpoint| {
                let cost = self
                    .memory
                    .grid
                    .cost(&checkpoint, prompt.checkpoint_key(position).tokens.len());
                (Arc::new(checkpoint), cost)
            }),
            blocks: engine.pool.map(|(_, table)| table),
            reply_tokens: engine.place.state.map_or(0, |state| state.reply_tokens),
        };
        self.reap();
        let mut book = self.book();
        if builds_on.is_some_and(|page| !book.tree[page].is_live()) {
            return Ok(None);
        }
        let Ok(Admitted { last, fresh }) = book.admit(&offer) else { return Ok(None) };
        let fresh = fresh.into_iter().map(|id| Entry::nearest(&book, id)).collect();
        Ok(Some(Draft { hold: self.hold(last), fresh, last_batch: book.seal() }))
    }

    /// Queues filling a draft, and publishes it when that has run and `verdict` is good.
    pub(crate) fn write(
        &self,
        draft: Option<Draft>,
        engine: &EngineSide<'_>,
        streams: &[Stream],
        verdict: Vec<Dependency>,
    ) -> Result<Ticket<Stored>> {
        let Some(draft) = draft else { return Ok(Ticket::ready(Stored::default())) };
        self.fill(draft, engine, streams, verdict, Ok)
    }

    pub(crate) fn park(
        &self,
        scope: &Scope,
        position: usize,
        engine: &EngineSide<'_>,
        streams: &[Stream],
        verdict: Vec<Dependency>,
    ) -> Result<Ticket<Lease>> {
        scope.check(&self.id)?;
        Error::check_limit("a parked request's length in tokens", position, Self::MAX_TOKENS)?;
        let checkpoint = Arc::new(engine.checkpoint(0..position, true)?.expect("it was wanted"));
        engine.check(0, Some(&checkpoint), Access::Read)?;
        let cost = self.memory.grid.cost(&checkpoint, 0);
        self.reap();
        let mut book = self.book();
        let admitted = book.pin_root(&scope.owner).and_then(|root| {
            let special = Some((Some(checkpoint.clone()), cost));
            book.admit_to_host(root, &Key::bare(Role::Parked, &[]), special)
                .inspect_err(|_| book.unpin(root))
        });
        let id = admitted.map_err(|why| match why {
            Refusal::Stale => Error::Stale,
            Refusal::Full | Refusal::Quota => Error::NoRoom { tier: Tier::Host, bytes: cost.bytes },
        })?;
        book.pin(id);
        let lease = Lease::parked(scope, self.hold(id), book.tree.reference(id), checkpoint);
        let draft = Draft {
            hold: self.hold(id),
            fresh: vec![Entry::nearest(&book, id)],
            last_batch: book.seal(),
        };
        drop(book);
        self.fill(draft, engine, streams, verdict, move |_| Ok(lease))
    }

    fn fill<T: 'static>(
        &self,
        draft: Draft,
        engine: &EngineSide<'_>,
        streams: &[Stream],
        verdict: Vec<Dependency>,
        present: impl FnOnce(Stored) -> Result<T> + Send + 'static,
    ) -> Result<Ticket<T>> {
        let flight = self.copy_in(&draft, engine, streams).inspect_err(|_| self.abandon(&draft))?;
        let (shared, result) = (draft.hold.shared.clone(), Arc::new(OnceLock::new()));
        let (pending, landed) = (
            verdict.iter().flat_map(|on| on.verdict.pending()).cloned().collect::<Vec<_>>(),
            result.clone(),
        );
        let job = self.start_job(flight, &pending, move |shared, checksums| {
            verdict.iter().filter_map(|on| on.verdict.job.get()).for_each(|job| job.settle(shared));
            let sound = verdict.iter().all(|on| on.is_sound() == Some(true));
            let Some(checksums) = checksums.filter(|_| sound) else {
                return shared.abandon(&draft);
            };
            let mut book = shared.book();
            let mut new_entries = 0;
            for (entry, checksum) in draft.fresh.iter().zip(checksums) {
                if let Some(id) = book.tree.resolve(entry.node) {
                    book.tree[id].own_work = true;
                    new_entries += usize::from(book.publish(id, checksum));
                }
            }
            let last = Some(&book.tree[draft.hold.node]).filter(|last| last.is_live());
            let checkpoint =
                last.and_then(|last| last.checkpoint()).map(|checkpoint| checkpoint.position());
            let tokens = checkpoint.unwrap_or(
                last.map_or(0, |last| last.depth as usize * shared.layout.page_tokens()),
            );
            let to_spill = last
                .is_some_and(|last| matches!(last.role, Role::Page | Role::Checkpoint))
                .then(|| book.tree.reference(draft.hold.node));
            drop(book);
            to_spill.into_iter().for_each(|last| shared.spill(last));
            tracing::debug!(tokens, new_entries, "a store landed");
            let _ = landed.set(Stored { tokens, checkpoint: checkpoint.is_some(), new_entries });
        });
        Ok(Ticket::new(job.completions.clone(), move |landed| {
            shared.collect(&job);
            landed?;
            shared.check_alive()?;
            present(*result.get().ok_or_else(|| shared.refuse_unverified())?)
        }))
    }

    fn copy_in(
        &self,
        draft: &Draft,
        engine: &EngineSide<'_>,
        streams: &[Stream],
    ) -> Result<Flight> {
        if draft.fresh.is_empty() {
            return Ok(Flight::default());
        }
        let page_slots = engine.page_slots();
        let list = |launch: &mut Launch<'_>| -> Result<()> {
            let listed = page_slots.as_ref().map_or(Ok(0), |parts| {
                launch.device_pages(self, 0, &draft.fresh, parts, Way::Store)
            })?;
            for (slot, entry) in draft.fresh.iter().enumerate().skip(listed) {
                let in_place = engine.pool.is_some() && entry.is_device_page();
                let located = (!in_place).then(|| self.locate(entry));
                let action = located
                    .as_ref()
                    .map_or(Action::Sum, |located| Action::Store(entry.level, located));
                if let (Some(parts), None) = (&page_slots, &entry.checkpoint) {
                    launch.page(slot, entry.page, parts, action)?;
                    continue;
                }
                let segments = self.shape(entry.checkpoint.as_deref()).segments.iter();
                launch.segments(slot, entry.page, segments, engine, action)?;
            }
            Ok(())
        };
        self.launch(
            streams,
            draft.fresh.len(),
            &self.moves_through(draft.last_batch)?,
            engine.roots(),
            list,
        )
    }

    fn abandon(&self, draft: &Draft) {
        let mut book = self.book();
        if let Some(first) = draft.fresh.first().and_then(|first| book.tree.resolve(first.node)) {
            book.discard(first);
        }
    }
}
