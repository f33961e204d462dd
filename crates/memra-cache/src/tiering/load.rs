//! Brings entries from a lower tier into the host tier.
//!
//! An entry gets its frames at once and can be hit while it loads. The reads keep nothing pinned
//! until their turn comes, so when the last lease on an entry is dropped, the entry is discarded
//! and its read is skipped.

mod reads;
mod status;
mod threads;

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

pub(crate) use reads::Arrival;
use reads::Reads;
pub use status::LoadStatus;
pub(crate) use status::{Load, Search};
use status::{Signal, Sought};
use threads::{Timer, Workers};

use super::{Pin, Tiers};
use crate::backend::{Backend, Match, Query, RemoteError, after};
use crate::error::Result;
use crate::index::{Index, NodeId, NodeRef, Occasion};
use crate::model::Prompt;

/// Starts loads, and owns the threads that serve them.
pub(crate) struct Loader {
    tiers: Arc<Tiers>,
    /// For each of the tiers' back ends.
    workers: Vec<Workers>,
    timer: Option<Timer>,
    progress: Arc<Progress>,
    /// How long a load from a local tier may take.
    timeout: Duration,
    /// Lets a load notice that what it found may have been purged since.
    purges: AtomicU64,
}

/// Which entries are on their way, and a signal for whoever waits for one.
#[derive(Default)]
struct Progress {
    /// Changed only under the index's lock.
    arrivals: Mutex<HashMap<NodeRef, Arrival, foldhash::fast::RandomState>>,
    signal: Signal,
}

/// A lower tier's hit, and how many purges there had been before it was found.
pub(crate) struct Candidate {
    backend: usize,
    found: Match,
    purges: u64,
}

impl Loader {
    pub(crate) fn start(tiers: &Arc<Tiers>, timeout: Duration) -> Result<Arc<Self>> {
        let workers =
            tiers.backends.iter().map(|backend| Workers::start(backend.tier(), backend.readers()));
        Ok(Arc::new(Self {
            tiers: tiers.clone(),
            workers: workers.collect::<Result<_>>()?,
            timer: (!tiers.backends.is_empty()).then(Timer::start).transpose()?,
            progress: Arc::default(),
            timeout,
            purges: AtomicU64::new(0),
        }))
    }

    /// Purges the lower tiers. Call it between two purges of the index: the first stops writes,
    /// and the second drops what was being loaded.
    pub(crate) fn purge(&self, tenant: Option<&str>) -> Result<()> {
        let purge = |backend: &Arc<dyn Backend>| backend.purge(tenant, after(self.timeout));
        let purged = self.tiers.backends.iter().map(purge).fold(Ok(()), Result::and);
        self.purges.fetch_add(1, Ordering::SeqCst);
        purged
    }

    /// The hit in the tier that can be asked without waiting, if there is one.
    pub(crate) fn find_locally(&self, prompt: &Prompt<'_>) -> Option<Candidate> {
        let backend = self.tiers.backends.iter().position(|backend| backend.is_local())?;
        self.find(backend, prompt, (0, 0), after(self.timeout)).ok()?
    }

    fn find(
        &self,
        backend: usize,
        prompt: &Prompt<'_>,
        resident: (usize, usize),
        deadline: Instant,
    ) -> Result<Option<Candidate>> {
        let (purges, (resident_pages, resident_tokens)) =
            (self.purges.load(Ordering::SeqCst), resident);
        let query = Query {
            prompt: *prompt,
            resident_pages,
            resident_tokens,
            now: self.tiers.now(),
            deadline,
        };
        let backend_ref = self.tiers.backends[backend].clone();
        let tier = backend_ref.tier();
        let found =
            backend_ref.find(&query).inspect_err(|error| self.tiers.count_error(tier, error))?;
        Ok(found.map(|found| Candidate { backend, found, purges }))
    }

    /// Makes room in the host tier for what memory lacks of a hit, as far as it fits, and starts
    /// reading it. Returns a pin on the last entry, which keeps the reads going.
    ///
    /// The reads are given up at `deadline`, or with none, after the cache's own timeout.
    pub(crate) fn admit(
        &self,
        index: &mut Index,
        prompt: &Prompt<'_>,
        candidate: Candidate,
        deadline: Option<Instant>,
    ) -> Option<Pin> {
        let Candidate { backend, found: Match { pages, checkpoint, records, .. }, purges } =
            candidate;
        let root = (purges == self.purges.load(Ordering::SeqCst))
            .then(|| index.pin_root(&prompt.scope.owner).ok())??;
        let mut last = index.descend(root, prompt, pages.len());
        index.move_pin(root, last);

        let (known, grid) = (index.depth(last), &self.tiers.memory.grid);
        let checkpoint = checkpoint.map(|(record, checkpoint)| {
            let key = prompt.checkpoint_key(checkpoint.position());
            let body = grid.record(Some(checkpoint), key.tokens.len(), &record.packed);
            (record, key, body)
        });
        let checkpoint = checkpoint
            .filter(|(_, key, _)| known < pages.len() || index.child(last, key).is_none());
        let pages = (known..pages.len()).map(|page| {
            (pages[page].clone(), prompt.page_key(page), grid.record(None, 0, &pages[page].packed))
        });
        let mut missing: Vec<_> = pages.chain(checkpoint).collect();
        let fitting = index.fit_on_host(last, missing.iter().map(|(.., body)| body.first_cost()));
        if fitting < missing.len() {
            missing.truncate(if prompt.rules.needs_checkpoint { 0 } else { fitting });
        }

        let tier = self.tiers.backends[backend].tier();
        let admit = |(record, key, body)| {
            last = index.admit_to_host(last, &key, &body).expect("there is room");
            index.start_loading(last, tier);
            index.note_bindings(last, prompt);
            (record, index.entry(last))
        };
        let entries: Vec<_> = missing.into_iter().map(admit).collect();
        if !entries.is_empty() {
            let deadline = deadline.unwrap_or_else(|| after(self.timeout));
            let reads = Reads::new(&self.tiers, &self.progress, records, entries, deadline);
            self.timer.iter().for_each(|timer| timer.set(deadline, Arc::downgrade(&reads) as _));
            self.workers[backend].push(reads);
        }
        Some(self.tiers.own_pin(last))
    }

    /// What is still on its way of the entries up to `last`, which is pinned.
    pub(crate) fn load_of(&self, index: &Index, last: Option<NodeId>) -> Load {
        let arrivals = self.progress.arrivals.lock();
        let path = last
            .filter(|_| !arrivals.is_empty())
            .into_iter()
            .flat_map(|last| index.ancestors(last));
        let loading = path
            .filter(|&id| index.is_loading(id))
            .filter_map(|id| arrivals.get(&index.reference(id)));
        Load::new(&self.progress, loading.cloned().collect())
    }

    /// A load with nothing to wait for.
    pub(crate) fn no_load(&self) -> Load {
        Load::new(&self.progress, Vec::new())
    }

    /// Starts loading the local tier's hit, to go on though nobody waits for it.
    pub(crate) fn prefetch(&self, prompt: &Prompt<'_>) -> Load {
        let candidate = self.find_locally(prompt);
        let (load, _pin) = self.load(prompt, candidate, None, true);
        load
    }

    /// Admits `candidate` if it beats the resident hit, and pins whichever is best. A `detached`
    /// load counts as a use, and keeps its own entries pinned until they have arrived.
    fn load(
        &self,
        prompt: &Prompt<'_>,
        candidate: Option<Candidate>,
        deadline: Option<Instant>,
        detached: bool,
    ) -> (Load, Option<Pin>) {
        let mut index = self.tiers.lock();
        let found = index.find(prompt);
        let hit = found.best(prompt);
        let better = candidate.filter(|candidate| candidate.beats(hit.tokens));
        let admitted =
            better.and_then(|candidate| self.admit(&mut index, prompt, candidate, deadline));
        if let Some(pin) = admitted.as_ref().filter(|_| detached) {
            index.touch_end(Occasion::Lookup, pin.node());
        }
        let resident = hit.checkpoint.map(|chosen| found.checkpoints[chosen].0.id()).or(found.last);
        let last = admitted.as_ref().map_or(resident, |pin| Some(pin.node()));
        let load = self.load_of(&index, last);
        if detached {
            load.detach(&self.tiers, &mut index);
        }
        (load, admitted)
    }

    /// Asks the tier that takes a round trip, on one of its threads, and loads what it has. Unless
    /// it is `detached`, dropping the search cancels it. `None` if there is no such tier.
    pub(crate) fn search(
        self: &Arc<Self>,
        prompt: &Prompt<'_>,
        deadline: Instant,
        detached: bool,
    ) -> Option<Arc<Search>> {
        let backend = self.tiers.backends.iter().position(|backend| !backend.is_local())?;
        let search = Search::new(&self.progress);
        if !self.tiers.backends[backend].is_answering() {
            self.tiers.count_error(self.tiers.backends[backend].tier(), &RemoteError::silent());
            search.end(None);
            return Some(search);
        }
        self.timer.iter().for_each(|timer| timer.set(deadline, Arc::downgrade(&search) as _));
        let (loader, wanted, kept) =
            (Arc::downgrade(self), Arc::downgrade(&search), detached.then(|| search.clone()));
        let (scope, tokens, rules) = (prompt.scope.clone(), prompt.tokens.to_vec(), prompt.rules);
        self.workers[backend].run(move || {
            let (_kept, prompt) = (kept, Prompt { scope: &scope, tokens: &tokens, rules });
            if let Some(loader) = loader.upgrade().filter(|_| wanted.strong_count() > 0) {
                loader.run_search(backend, &prompt, deadline, &wanted, detached);
            }
        });
        Some(search)
    }

    fn run_search(
        &self,
        backend: usize,
        prompt: &Prompt<'_>,
        deadline: Instant,
        search: &Weak<Search>,
        detached: bool,
    ) {
        // The tier is not asked about the resident pages, so they must stay.
        let mut index = self.tiers.lock_last();
        let found = index.find(prompt);
        let resident =
            found.last.filter(|_| found.pages > 0).map(|last| self.tiers.pin(&mut index, last));
        drop(index);
        let candidate =
            self.find(backend, prompt, (found.pages, found.best(prompt).tokens), deadline);
        let Some(search) = search.upgrade().filter(|search| !search.has_ended()) else { return };
        let sought = candidate.ok().map(|candidate| {
            let (load, pin) = self.load(prompt, candidate, Some(deadline), detached);
            Sought { load, pin: pin.filter(|_| !detached) }
        });
        drop(resident);
        search.end(sought);
    }
}

impl Candidate {
    pub(crate) fn beats(&self, resident_tokens: usize) -> bool {
        self.found.tokens > resident_tokens
    }
}
