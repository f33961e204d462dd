use std::collections::HashMap;
use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};

use super::mailbox::Mailbox;

/// Runs several jobs on the calling thread, whichever is ready, and sleeps when none is.
///
/// It is an iterator over the jobs' results in the order they finish. Jobs may borrow and need not
/// be `Send`, and more can be spawned between results.
///
/// ```
/// use memra_core::Device;
/// use memra_pinned::wait::{Completions, Error, Executor};
///
/// let device = Device::cpu();
/// let completions = Completions::new(&device)?;
/// let mut executor = Executor::new();
/// for job in 0..3 {
///     let (stream, completions) = (device.stream()?, &completions);
///     executor.spawn(async move {
///         completions.after(&stream)?.await?;
///         Ok::<_, Error>(job)
///     });
/// }
/// assert_eq!(executor.sum::<Result<u32, _>>()?, 3);
/// # Ok::<(), Error>(())
/// ```
pub struct Executor<'a, T> {
    jobs: HashMap<u64, Job<'a, T>>,
    spawned: u64,
    woken: Arc<Mailbox<u64>>,
    /// This round's jobs, the next one last. A job that wakes itself waits for the next round.
    round: Vec<u64>,
}

struct Job<'a, T> {
    future: Pin<Box<dyn Future<Output = T> + 'a>>,
    waker: Waker,
}

impl<'a, T> Executor<'a, T> {
    /// An executor with no jobs.
    pub fn new() -> Self {
        Self {
            jobs: HashMap::new(),
            spawned: 0,
            woken: Arc::new(Mailbox::new()),
            round: Vec::new(),
        }
    }

    /// Adds a job. It first runs during a call to [`next`](Iterator::next).
    pub fn spawn(&mut self, job: impl IntoFuture<Output = T, IntoFuture: 'a>) {
        let waker =
            Waker::from(Arc::new(JobWaker { job: self.spawned, woken: self.woken.clone() }));
        waker.wake_by_ref();
        self.jobs.insert(self.spawned, Job { future: Box::pin(job.into_future()), waker });
        self.spawned += 1;
    }
}

impl<T> Iterator for Executor<'_, T> {
    type Item = T;

    /// Runs jobs until one finishes. `None` when there are no jobs.
    fn next(&mut self) -> Option<T> {
        while !self.jobs.is_empty() {
            let Some(id) = self.round.pop() else {
                self.woken.sleep(None);
                self.woken.receive(&mut self.round);
                self.round.sort_unstable_by(|a, b| b.cmp(a));
                self.round.dedup();
                continue;
            };
            let Some(Job { future, waker }) = self.jobs.get_mut(&id) else { continue };
            if let Poll::Ready(result) = future.as_mut().poll(&mut Context::from_waker(waker)) {
                self.jobs.remove(&id);
                return Some(result);
            }
        }
        None
    }
}

struct JobWaker {
    job: u64,
    woken: Arc<Mailbox<u64>>,
}

impl Wake for JobWaker {
    fn wake(self: Arc<Self>) {
        self.woken.send(self.job);
    }
}

impl<T> Default for Executor<'_, T> {
    fn default() -> Self {
        Self::new()
    }
}

impl<T> fmt::Debug for Executor<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Executor").field("jobs", &self.jobs.len()).finish()
    }
}
