//! Copying the engine's state into the cache.

mod draft;
mod park;

use std::sync::{Arc, OnceLock};

use memra_core::Stream;
use memra_pinned::Checksum;

#[cfg(feature = "service")]
pub(super) use draft::Origin;
pub(super) use draft::{Draft, Outcome};

use super::cursor::Cursor;
use super::guard::Dependency;
use super::prefills::Prefill;
use super::{Lease, Runtime, Ticket};
use crate::error::{Error, Result};
use crate::index::Batches;
use crate::memory::{EngineSide, Place};
use crate::model::Prompt;
use crate::tiering::{Spillers, Tiers};
use crate::transfer::{Flight, Job, Launch, Route, Way};

/// The result of a store.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "service", derive(serde::Serialize, serde::Deserialize))]
pub struct Stored {
    tokens: usize,
    checkpoint: bool,
    new_entries: usize,
}

impl Stored {
    #[cfg(feature = "service")]
    pub(super) fn only(self, tokens: usize) -> Self {
        Self { tokens: self.tokens.min(tokens), checkpoint: false, ..self }
    }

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

/// One request's part of a store.
pub(super) struct Store<'a> {
    pub(super) engine: EngineSide<'a>,
    pub(super) outcome: Outcome,
    /// Restores that the state may have been computed from, and that have not been verified yet.
    pub(super) dependencies: Vec<Dependency>,
    /// Stays known to other requests until its pages show.
    pub(super) prefill: Option<Arc<Prefill>>,
}

impl Lease {
    /// Like [`Cache::store`](crate::Cache::store), for the request that this lease was made for.
    ///
    /// The lease remembers how far it has stored and keeps that pinned, so each call costs only its
    /// new pages, however long the context is. `tokens` must go on from the hit and from earlier
    /// calls, which is checked as for [`BlockTable::publish`](super::BlockTable::publish).
    pub fn store<'a>(
        &mut self,
        tokens: &[u32],
        place: impl Into<Place<'a>>,
        streams: impl AsRef<[Stream]>,
    ) -> Result<Ticket<Stored>> {
        let runtime = self.runtime.clone();
        let (engine, streams) = (
            runtime.tiers.memory.engine(place.into(), None)?,
            runtime.tiers.devices.streams(streams.as_ref())?,
        );
        let restore = self.restore.iter().filter(|verdict| !verdict.is_harmless());
        // The lease may have been restored into several memories, of which this is not the last.
        let mut dependencies = runtime.guards.dependencies(
            &self.scope,
            tokens,
            tokens.len(),
            &engine,
            Some(&self.prompt),
        );
        dependencies.extend(restore.map(Dependency::on));
        let dependencies = runtime.check_sound(dependencies)?;
        if self.cursor.is_none() {
            self.cut(usize::MAX);
            self.cursor = Some(Cursor::after(self, &mut runtime.tiers.lock(), self.hit.pages));
        }
        let (prompt, cursor) =
            (runtime.prompt(&self.scope, tokens)?, self.cursor.as_mut().expect("it was just set"));
        cursor.check(&prompt)?;
        runtime.reap();
        let outcome = runtime.draft(&prompt, &engine, Some(cursor))?;
        let store = Store { engine, outcome, dependencies, prefill: None };
        Ok(runtime.write(vec![store], &streams, Vec::new(), |stored| stored[0])?.1)
    }
}

impl Runtime {
    pub(crate) fn store(
        &self,
        prompt: &Prompt<'_>,
        place: Place<'_>,
        streams: &[Stream],
    ) -> Result<Ticket<Stored>> {
        let (engine, streams) =
            (self.tiers.memory.engine(place, None)?, self.tiers.devices.streams(streams)?);
        let dependencies =
            self.guards.dependencies(prompt.scope, prompt.tokens, prompt.position(), &engine, None);
        let dependencies = self.check_sound(dependencies)?;
        self.reap();
        let store = Store {
            engine,
            outcome: self.draft(prompt, &engine, None)?,
            dependencies,
            prefill: None,
        };
        Ok(self.write(vec![store], &streams, Vec::new(), |stored| stored[0])?.1)
    }

    /// Queues filling the stores' drafts in one launch. Each is published once that has run, the
    /// `earlier` jobs have been settled, and the restores that it depends on have verified.
    pub(super) fn write<T: Send + 'static>(
        &self,
        stores: Vec<Store<'_>>,
        streams: &[Stream],
        mut earlier: Vec<Arc<Job>>,
        present: impl FnOnce(Vec<Stored>) -> T + Send + 'static,
    ) -> Result<(Option<Arc<Job>>, Ticket<T>)> {
        let done = |store: &Store<'_>| match store.outcome {
            Outcome::Done(stored) if store.dependencies.is_empty() => Some(stored),
            _ => None,
        };
        if let Some(stored) = stores.iter().map(done).collect() {
            return Ok((None, Ticket::ready(present(stored))));
        }
        let drafts = || stores.iter().filter_map(|store| store.outcome.draft());
        let flight = self
            .copy_in(&stores, streams)
            .inspect_err(|_| drafts().for_each(|draft| draft.abandon(&self.tiers)))?;
        let dependencies = stores.iter().flat_map(|store| &store.dependencies);
        earlier.extend(dependencies.filter_map(|restore| restore.verdict.job.get().cloned()));
        let stores: Vec<_> = stores
            .into_iter()
            .map(|store| (store.outcome, store.dependencies, store.prefill))
            .collect();

        let (tiers, spillers, results) =
            (self.tiers.clone(), self.spillers.clone(), Arc::new(OnceLock::new()));
        let landed = results.clone();
        let job = self.jobs.start(&self.tiers.devices, flight, earlier, move |found| {
            let (checksums, mut sizes) =
                found.map(|found| (found.checksums, found.packed_sizes)).unzip();
            let mut checksums = checksums.as_deref();
            let land = |(outcome, dependencies, _prefill): (Outcome, Vec<Dependency>, _)| {
                let slots = outcome.draft().map_or(0, |draft| draft.fresh.len());
                outcome
                    .draft()
                    .into_iter()
                    .zip(&mut sizes)
                    .for_each(|(draft, sizes)| draft.shrink(&tiers, sizes));
                let ours = checksums.as_mut().and_then(|rest| rest.split_off(..slots));
                let sound = dependencies.iter().all(|restore| restore.is_sound() == Some(true));
                land(&tiers, &spillers, outcome, ours, sound)
            };
            let stored: Vec<_> = stores.into_iter().map(land).collect();
            let _ = landed.set(stored.into_iter().collect::<Option<Vec<_>>>());
        });
        let ticket = job
            .clone()
            .ticket(move || results.get().cloned().flatten().map(present).ok_or(Error::Unverified));
        Ok((Some(job), ticket))
    }

    fn copy_in(&self, stores: &[Store<'_>], streams: &[Stream]) -> Result<Flight> {
        let fresh = || {
            stores.iter().filter_map(|store| Some((store.engine, &store.outcome.draft()?.fresh)))
        };
        let (slots, mut moves) =
            (fresh().map(|(_, entries)| entries.len()).sum(), Batches::default());
        if slots == 0 {
            return Ok(Flight::default());
        }
        // A pool's new pages are in blocks that the table has waited for already.
        let written = fresh().flat_map(|(engine, entries)| {
            entries.iter().filter(move |entry| engine.pool.is_none() || !entry.is_device_page())
        });
        written.for_each(|entry| moves.add(&entry.after));
        let list = |launch: &mut Launch<'_>| {
            let mut first_slot = 0;
            for (engine, entries) in fresh() {
                launch.entries(
                    &Route::new(&self.tiers.memory, engine, Way::Store),
                    first_slot,
                    entries,
                    None,
                )?;
                first_slot += entries.len();
            }
            Ok(())
        };
        let roots = self.tiers.memory.roots(fresh().map(|(engine, _)| engine));
        self.tiers.devices.launch(streams, slots, &self.tiers.after_moves(&moves)?, roots, list)
    }
}

/// Publishes one request's entries. `None` if it is not `sound`, or if a device was lost.
fn land(
    tiers: &Tiers,
    spillers: &Spillers,
    outcome: Outcome,
    checksums: Option<&[Checksum]>,
    sound: bool,
) -> Option<Stored> {
    if !sound {
        tiers.lock().count(|counters| counters.refusals.unverified += 1);
    }
    match (outcome, checksums.filter(|_| sound)) {
        (Outcome::Done(stored), checksums) => checksums.map(|_| stored),
        (Outcome::Draft(draft), Some(checksums)) => Some(draft.publish(tiers, spillers, checksums)),
        (Outcome::Draft(draft), None) => {
            draft.abandon(tiers);
            None
        }
    }
}
