//! Work in flight, and the bookkeeping that follows it.

use std::fmt;
use std::sync::Arc;

use memra_pinned::Checksum;
use memra_pinned::wait::Completion;
use parking_lot::Mutex;

use crate::request::runtime::Runtime;
use crate::transfer::launch::Flight;

/// Given each slot's checksum, or `None` if the device was lost.
type Finish = Box<dyn FnOnce(&Runtime, Option<Vec<Checksum>>) + Send>;

/// A flight, and what to do when it lands. That is done once, by whoever notices first: its
/// ticket, or any call that [reaps](Runtime::reap).
pub(crate) struct Job {
    pub(crate) completions: Vec<Completion>,
    unfinished: Mutex<Option<(Flight, Finish)>>,
}

impl Job {
    /// Blocks until the work has run and its bookkeeping is done.
    pub(crate) fn settle(&self, shared: &Runtime) {
        // The lock is held throughout, so that a second caller waits for the first.
        let mut unfinished = self.unfinished.lock();
        if let Some((flight, finish)) = unfinished.take() {
            let landed =
                self.completions.iter().try_for_each(|completion| completion.event().synchronize());
            let checksums =
                landed.and_then(|()| flight.checksums()).inspect_err(|error| shared.lose(error));
            drop(flight);
            finish(shared, checksums.ok());
        }
    }

    fn has_landed(&self) -> bool {
        self.completions.iter().all(|completion| completion.is_complete() != Ok(false))
    }
}

impl Runtime {
    /// `finish` runs once the flight and everything in `also` have landed.
    pub(crate) fn start_job(
        &self,
        flight: Flight,
        also: &[Completion],
        finish: impl FnOnce(&Runtime, Option<Vec<Checksum>>) + Send + 'static,
    ) -> Arc<Job> {
        let completions = [&flight.completions, also].concat();
        let job =
            Arc::new(Job { completions, unfinished: Mutex::new(Some((flight, Box::new(finish)))) });
        self.jobs.lock().push_back(job.clone());
        job
    }

    /// Settles a job for its ticket.
    pub(crate) fn collect(&self, job: &Arc<Job>) {
        job.settle(self);
        let mut jobs = self.jobs.lock();
        if let Some(place) = jobs.iter().position(|other| Arc::ptr_eq(other, job)) {
            jobs.remove(place);
        }
    }

    /// Settles jobs that have landed, so that their pages show without anyone polling a ticket.
    ///
    /// It asks after a few of the oldest only, since each question is a driver call.
    pub(crate) fn reap(&self) {
        const MOST_PENDING: usize = 2;
        let mut pending = 0;
        while pending < MOST_PENDING {
            let Some(job) = self.jobs.lock().get(pending).cloned() else { break };
            // Whoever holds its lock is settling it already.
            if !job.unfinished.is_locked() && job.has_landed() {
                self.collect(&job)
            } else {
                pending += 1
            }
        }
    }

    /// Blocks until every job started so far has been settled.
    pub(crate) fn settle_jobs(&self) {
        let jobs = self.jobs.lock().clone();
        jobs.iter().for_each(|job| self.collect(job));
    }
}

impl fmt::Debug for Job {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Job").field("completions", &self.completions).finish_non_exhaustive()
    }
}
