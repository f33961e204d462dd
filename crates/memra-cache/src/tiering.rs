//! Moves entries between tiers: demotes, promotes, loads, spills and reclaims. It knows the lower
//! tiers only as [`Backend`]s.
//!
//! Locks are taken in this order: a job's, the mover's, the index's, and then the loader's or a
//! back end's. The rest are held
//! alone. Nothing is copied or waited for under the index's lock, and no [`Pin`] is dropped there.

mod ahead;
mod fetch;
mod load;
mod mover;
mod pin;
mod read;
mod reclaim;
mod records;
mod spill;

use std::fmt;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::{RwLock, RwLockReadGuard};

use ahead::Alarm;
pub(crate) use fetch::Scratch;
pub use load::LoadStatus;
pub(crate) use load::{Load, Loader};
use mover::Mover;
pub(crate) use mover::Started;
pub(crate) use pin::{Holds, Pin};
pub(crate) use read::Reader;
pub(crate) use spill::{Growth, Receipt, Spillers};

use crate::backend::Backend;
pub(crate) use crate::backend::after;
use crate::error::Result;
use crate::format::chain;
use crate::index::{ByTier, Entry, Index, Tier};
use crate::lock::{Guard, PriorityMutex};
use crate::memory::Memory;
use crate::model::Prompt;
use crate::transfer::Devices;

pub(crate) type Clock = Box<dyn Fn() -> Duration + Send + Sync>;

/// The index, with the memory and the back ends that it is an index of.
pub(crate) struct Tiers {
    index: PriorityMutex<Index>,
    clock: Clock,
    pub(crate) memory: Memory,
    pub(crate) devices: Arc<Devices>,
    pub(crate) backends: Vec<Arc<dyn Backend>>,
    mover: Mover,
    write_ahead: Alarm,
    /// Background threads touch a device only while they hold this, and it is true.
    open: RwLock<bool>,
}

impl Tiers {
    pub(crate) fn new(
        index: Index,
        clock: Clock,
        memory: Memory,
        devices: Devices,
        backends: Vec<Arc<dyn Backend>>,
    ) -> Result<Arc<Self>> {
        Ok(Arc::new(Self {
            mover: Mover::new(memory.layout.devices())?,
            index: PriorityMutex::new(index),
            clock,
            memory,
            devices: Arc::new(devices),
            backends,
            write_ahead: Alarm::default(),
            open: RwLock::new(true),
        }))
    }

    pub(crate) fn now(&self) -> Duration {
        (self.clock)()
    }

    /// Locks the index for a short call.
    pub(crate) fn lock(&self) -> IndexGuard<'_> {
        self.guard(PriorityMutex::lock)
    }

    /// Locks the index for a store or for background work, which lookups go before.
    pub(crate) fn lock_last(&self) -> IndexGuard<'_> {
        self.guard(PriorityMutex::lock_last)
    }

    fn guard(&self, lock: fn(&PriorityMutex<Index>) -> Guard<'_, Index>) -> IndexGuard<'_> {
        let now = self.now();
        let mut index = lock(&self.index);
        index.set_time(now);
        IndexGuard { tiers: self, index }
    }

    /// Closes the batches of moves that have been planned under the lock.
    fn seal(&self, index: &mut Index) {
        if index.seal() {
            self.mover.note_queued();
        }
    }

    /// Blocks until every planned move has run, and nothing more needs writing ahead.
    pub(crate) fn settle(&self) -> Result<()> {
        loop {
            let wrote_ahead = self.plan_write_ahead();
            let unfinished = self.lock().unfinished_batches();
            self.finish_moves(&unfinished)?;
            if !wrote_ahead {
                return Ok(());
            }
        }
    }

    /// Adds to a hit's tokens those that each lower tier is known to have beyond them.
    pub(crate) fn probe_below(&self, prompt: &Prompt<'_>, tokens: &mut ByTier<usize, 4>) {
        for backend in &self.backends {
            tokens[backend.tier()] += backend.probe(prompt).saturating_sub(tokens.0.iter().sum());
        }
    }

    pub(crate) fn count_error(&self, tier: Tier, cause: &dyn fmt::Display) {
        tracing::warn!(%tier, %cause, "a read or write failed");
        self.lock().count(|counters| counters.tiers[tier].errors += 1);
    }

    /// Counts and drops an entry that failed its check, with everything after it. If it came from a
    /// lower tier, that forgets it too, and for that it must be pinned.
    pub(crate) fn discard_corrupt(&self, entry: &Entry) {
        let source = self.backends.iter().find(|backend| backend.tier() == entry.source);
        let mut index = self.lock();
        let path = source.and_then(|_| {
            let path = index.ancestry(entry.node.id(), |_| false);
            let keys: Vec<_> =
                path.entries.iter().map(|node| index.describe(node.id()).key).collect();
            Some((path.start.err()?, keys))
        });
        index.note_damage(entry);
        if let Some(id) = index.resolve(entry.node) {
            tracing::warn!(tier = %entry.source, page = entry.page, "an entry failed its check and was dropped");
            index.count(|counters| counters.checksum_failures += 1);
            index.discard(id);
        }
        drop(index);
        if let Some((backend, (owner, keys))) = source.zip(path) {
            backend
                .forget(&keys.iter().fold(owner.name, |parent, key| chain(&parent, &key.as_key())));
        }
    }

    /// Keeps the cache from closing, for a background thread. `None` if it has closed.
    fn enter(&self) -> Option<RwLockReadGuard<'_, bool>> {
        Some(self.open.read()).filter(|open| **open)
    }

    /// Stops all background work on the devices, and gives up the lower tiers. After it the cache
    /// touches device memory only in work that is already on the engine's streams.
    pub(crate) fn close(&self) {
        *self.open.write() = false;
        self.write_ahead.ring();
        self.mover.drain().unwrap_or_else(|error| self.devices.lose(&error));
        self.backends.iter().for_each(|backend| backend.close());
    }
}

impl Drop for Tiers {
    fn drop(&mut self) {
        if self.mover.drain().is_err() || self.devices.check_alive().is_err() {
            self.memory.leak();
        }
    }
}

impl fmt::Debug for Tiers {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Tiers")
            .field("devices", &self.memory.layout.devices())
            .finish_non_exhaustive()
    }
}

/// The locked index. The moves planned through it can be launched once it is dropped.
pub(crate) struct IndexGuard<'a> {
    tiers: &'a Tiers,
    index: Guard<'a, Index>,
}

impl IndexGuard<'_> {
    /// Lets any lookup that is waiting have the index, then takes it back.
    pub(crate) fn pause(&mut self) {
        if self.index.is_wanted() {
            self.tiers.seal(&mut self.index);
            self.index.pause();
        }
    }

    /// See [`Guard::in_steps`].
    pub(crate) fn in_steps(&mut self, step: impl FnMut(&Index, std::ops::Range<usize>) -> bool) {
        self.index.in_steps(step);
    }
}

impl Deref for IndexGuard<'_> {
    type Target = Index;

    fn deref(&self) -> &Index {
        &self.index
    }
}

impl DerefMut for IndexGuard<'_> {
    fn deref_mut(&mut self) -> &mut Index {
        &mut self.index
    }
}

impl Drop for IndexGuard<'_> {
    fn drop(&mut self) {
        self.tiers.seal(&mut self.index);
        if self.index.is_behind() {
            self.tiers.write_ahead.ring();
        }
    }
}
