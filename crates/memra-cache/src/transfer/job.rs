//! Work in flight, and the bookkeeping that follows it.

use std::collections::VecDeque;
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use memra_core::StreamId;
use memra_pinned::wait::{Completion, Ticket};
use parking_lot::Mutex;
use smallvec::SmallVec;

use super::devices::has_landed;
use super::{Devices, Flight, Landed};
use crate::error::{Error, Result};

/// Is given what the flight found, or `None` if a device was lost.
type Finish = Box<dyn FnOnce(Option<Landed>) + Send>;

/// A flight, and what to do when it lands. That is done once, by whoever notices first: its
/// ticket, or any call that [reaps](Jobs::reap).
pub(crate) struct Job {
    devices: Arc<Devices>,
    /// The flight's own come first, and then those of the jobs that it follows.
    completions: Vec<Completion>,
    own: usize,
    unfinished: Mutex<Option<Unfinished>>,
    settled: AtomicBool,
}

struct Unfinished {
    flight: Flight,
    earlier: Vec<Arc<Job>>,
    finish: Finish,
}

/// The jobs that have not been settled, in a queue for each set of streams. A queue's flights land
/// in order, so only its first few need be looked at.
#[derive(Debug, Default)]
pub(crate) struct Jobs(Mutex<Vec<Queue>>);

#[derive(Debug)]
struct Queue {
    streams: SmallVec<[StreamId; 1]>,
    jobs: VecDeque<Arc<Job>>,
}

impl Job {
    /// Blocks until the work has run and its bookkeeping is done.
    pub(crate) fn settle(&self) {
        // The lock is held throughout, so that a second caller waits for the first.
        let mut unfinished = self.unfinished.lock();
        let Some(Unfinished { flight, earlier, finish }) = unfinished.take() else { return };
        earlier.iter().for_each(|job| job.settle());
        let mut events = flight.completions.iter().map(Completion::event);
        let landed = events.try_for_each(|event| event.synchronize()).and_then(|()| flight.land());
        drop(flight);
        finish(landed.inspect_err(|error| self.devices.lose(error)).ok());
        self.settled.store(true, Ordering::Release);
    }

    pub(crate) fn is_settled(&self) -> bool {
        self.settled.load(Ordering::Acquire)
    }

    /// A ticket that settles the job, even if it is dropped, and then gives what `result` makes.
    pub(crate) fn ticket<T>(
        self: Arc<Self>,
        result: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Ticket<T, Error> {
        Ticket::new(self.completions.clone(), move |landed| {
            self.settle();
            landed?;
            self.devices.check_alive()?;
            result()
        })
    }
}

impl Jobs {
    /// `finish` runs once the flight has landed, and the `earlier` jobs have been settled.
    pub(crate) fn start(
        &self,
        devices: &Arc<Devices>,
        flight: Flight,
        mut earlier: Vec<Arc<Job>>,
        finish: impl FnOnce(Option<Landed>) + Send + 'static,
    ) -> Arc<Job> {
        earlier.retain(|job| !job.is_settled());
        let theirs = earlier.iter().flat_map(|job| &job.completions);
        let (streams, own) = (flight.streams.clone(), flight.completions.len());
        let job = Arc::new(Job {
            devices: devices.clone(),
            completions: flight.completions.iter().chain(theirs).cloned().collect(),
            own,
            unfinished: Mutex::new(Some(Unfinished { flight, earlier, finish: Box::new(finish) })),
            settled: AtomicBool::new(false),
        });
        let mut queues = self.0.lock();
        forget_settled(&mut queues);
        match queues.iter_mut().find(|queue| queue.streams == streams) {
            Some(queue) => queue.jobs.push_back(job.clone()),
            None => queues.push(Queue { streams, jobs: [job.clone()].into() }),
        }
        job
    }

    /// Settles every job that has landed, so that its pages show though nobody polls its ticket.
    /// It never waits for a device.
    pub(crate) fn reap(&self) {
        let mut queues = self.0.lock();
        forget_settled(&mut queues);
        let landed = queues.iter().flat_map(|queue| {
            queue.jobs.iter().take_while(|job| job.completions[..job.own].iter().all(has_landed))
        });
        let due: Vec<_> = landed
            .filter(|job| job.completions[job.own..].iter().all(has_landed))
            .cloned()
            .collect();
        drop(queues);
        // Whoever holds a job's lock is settling it already.
        due.iter().filter(|job| !job.unfinished.is_locked()).for_each(|job| job.settle());
    }

    /// Blocks until every job started so far has been settled.
    pub(crate) fn settle(&self) {
        let jobs: Vec<_> = self.0.lock().iter().flat_map(|queue| queue.jobs.clone()).collect();
        jobs.iter().for_each(|job| job.settle());
    }
}

fn forget_settled(queues: &mut Vec<Queue>) {
    queues.retain_mut(|Queue { jobs, .. }| {
        while jobs.front().is_some_and(|job| job.is_settled()) {
            jobs.pop_front();
        }
        !jobs.is_empty()
    });
}

impl fmt::Debug for Job {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Job").field("completions", &self.completions).finish_non_exhaustive()
    }
}
