//! Asking after a load, and waiting for it.

use std::fmt;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll, Waker};
use std::time::Instant;

use memra_pinned::Checksum;
use parking_lot::{Condvar, Mutex};

use super::threads::Expires;
use super::{Arrival, Progress};
use crate::index::{Entry, Index};
use crate::tiering::{Pin, Tiers};

/// How far a load from the disk or the remote tier has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "service", derive(serde::Serialize, serde::Deserialize))]
#[non_exhaustive]
pub enum LoadStatus {
    /// Some of it is still being looked for, or read.
    Loading,
    /// All that was found is in the device or host tier. That may be nothing.
    Resident,
    /// A read failed or the time ran out. What came before that point is resident.
    GaveUp,
}

/// The entries of one hit that were not resident when it was found.
pub(crate) struct Load {
    progress: Arc<Progress>,
    /// First to last.
    arrivals: Vec<Arrival>,
    /// How many of them are known to have come.
    arrived: AtomicUsize,
    search: Option<Arc<Search>>,
}

/// A question to a tier that takes a round trip to answer.
pub(crate) struct Search {
    progress: Arc<Progress>,
    /// `None` if it failed, or ran out of time.
    result: OnceLock<Option<Sought>>,
}

/// What a [`Search`] started loading.
pub(super) struct Sought {
    pub(super) load: Load,
    /// Keeps the reads going until a lease has pinned their entries.
    pub(super) pin: Option<Pin>,
}

impl Load {
    /// `arrivals` come last first.
    pub(super) fn new(progress: &Arc<Progress>, mut arrivals: Vec<Arrival>) -> Self {
        arrivals.reverse();
        Self { progress: progress.clone(), arrivals, arrived: AtomicUsize::new(0), search: None }
    }

    /// Makes what `search` finds part of the load.
    pub(crate) fn and(self, search: Option<Arc<Search>>) -> Self {
        Self { search, ..self }
    }

    /// Pins the entries until they have arrived, under the caller's lock.
    pub(super) fn detach(&self, tiers: &Arc<Tiers>, index: &mut Index) {
        for last in self.arrivals.chunk_by(Arrival::is_read_with).filter_map(<[_]>::last) {
            last.keep(tiers.pin(index, last.node().id()));
        }
    }

    /// Takes no lock.
    pub(crate) fn status(&self) -> LoadStatus {
        let sought = match self.search.as_ref().map(|search| search.result.get()) {
            None => LoadStatus::Resident,
            Some(None) => LoadStatus::Loading,
            Some(Some(None)) => LoadStatus::GaveUp,
            Some(Some(Some(sought))) => sought.load.status(),
        };
        let mut own = LoadStatus::Resident;
        for (place, arrival) in
            self.arrivals.iter().enumerate().skip(self.arrived.load(Ordering::Relaxed))
        {
            match arrival.outcome() {
                Some(Some(_)) => self.arrived.store(place + 1, Ordering::Relaxed),
                Some(None) => own = LoadStatus::GaveUp,
                None => own = LoadStatus::Loading,
            }
            if own != LoadStatus::Resident {
                break;
            }
        }
        if own == LoadStatus::Resident || sought == LoadStatus::Loading { sought } else { own }
    }

    /// Whether a search has found entries that the hit did not have.
    pub(crate) fn has_grown(&self) -> bool {
        let sought = self.search.as_ref().and_then(|search| search.result.get()?.as_ref());
        sought.is_some_and(|sought| sought.pin.is_some() || !sought.load.arrivals.is_empty())
    }

    /// Blocks until the load has ended, or until `deadline` if there is one.
    pub(crate) fn wait(&self, deadline: Option<Instant>) {
        self.progress.signal.wait(deadline, || self.status() != LoadStatus::Loading);
    }

    pub(crate) fn poll(&self, context: &Context<'_>) -> Poll<()> {
        self.progress.signal.poll(context, || self.status() != LoadStatus::Loading)
    }

    /// The entries that were on their way, first to last.
    pub(crate) fn arrivals(&self) -> &[Arrival] {
        &self.arrivals
    }

    /// Gives those of a hit's `entries` that have arrived their checksums.
    pub(crate) fn fill_in(&self, entries: &mut [Entry]) {
        let mut arrivals = self.arrivals.iter().peekable();
        for entry in entries {
            if let Some(arrival) = arrivals.next_if(|arrival| arrival.node() == entry.node) {
                entry.checksum = arrival.outcome().flatten();
            }
        }
    }

    /// Blocks until one of them has come, and gives its checksum, or `None` if it will not come.
    pub(crate) fn wait_for(&self, arrival: &Arrival) -> Option<Checksum> {
        self.progress.signal.wait(None, || arrival.outcome().is_some());
        arrival.outcome().flatten()
    }
}

impl Search {
    pub(super) fn new(progress: &Arc<Progress>) -> Arc<Self> {
        Arc::new(Self { progress: progress.clone(), result: OnceLock::new() })
    }

    pub(super) fn has_ended(&self) -> bool {
        self.result.get().is_some()
    }

    pub(super) fn end(&self, result: Option<Sought>) {
        let _ = self.result.set(result);
        self.progress.signal.notify();
    }
}

impl Expires for Search {
    fn expire(&self) {
        self.end(None);
    }
}

/// Wakes every thread and task that waits for any load.
#[derive(Default)]
pub(super) struct Signal {
    wakers: Mutex<Vec<Waker>>,
    threads: Condvar,
}

impl Signal {
    pub(super) fn notify(&self) {
        let wakers = std::mem::take(&mut *self.wakers.lock());
        self.threads.notify_all();
        wakers.into_iter().for_each(Waker::wake);
    }

    fn wait(&self, deadline: Option<Instant>, has_ended: impl Fn() -> bool) {
        let mut wakers = self.wakers.lock();
        match deadline {
            Some(deadline) => {
                _ = self.threads.wait_while_until(&mut wakers, |_| !has_ended(), deadline)
            }
            None => self.threads.wait_while(&mut wakers, |_| !has_ended()),
        }
    }

    fn poll(&self, context: &Context<'_>, has_ended: impl Fn() -> bool) -> Poll<()> {
        let mut wakers = self.wakers.lock();
        if has_ended() {
            return Poll::Ready(());
        }
        if !wakers.iter().any(|waker| waker.will_wake(context.waker())) {
            wakers.push(context.waker().clone());
        }
        Poll::Pending
    }
}

impl fmt::Debug for Load {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Load").field("status", &self.status()).finish_non_exhaustive()
    }
}
