//! The threads behind loads: those that read, and one that keeps the deadlines.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};
use std::thread;
use std::time::Instant;

use crossbeam_channel::{RecvTimeoutError, Sender, unbounded};
use parking_lot::Mutex;

use crate::error::{Error, Result};
use crate::index::Tier;

/// Work that is done in turns, so that a short load does not wait for the whole of a long one.
pub(super) trait Task: Send + Sync {
    /// Does one part. If there are more, it first hands itself to `requeue`.
    fn take_turn(self: Arc<Self>, requeue: &dyn Fn(Arc<dyn Task>));
}

struct Once<F>(Mutex<Option<F>>);

impl<F: FnOnce() + Send> Task for Once<F> {
    fn take_turn(self: Arc<Self>, _requeue: &dyn Fn(Arc<dyn Task>)) {
        let work = self.0.lock().take();
        work.into_iter().for_each(|work| work());
    }
}

/// One tier's readers. They end when this is dropped.
pub(super) struct Workers(Arc<Sender<Arc<dyn Task>>>);

impl Workers {
    pub(super) fn start(tier: Tier, threads: usize) -> Result<Self> {
        let (tasks, inbox) = unbounded::<Arc<dyn Task>>();
        let tasks = Arc::new(tasks);
        for inbox in std::iter::repeat_n(inbox, threads) {
            let tasks = Arc::downgrade(&tasks);
            let requeue = move |task| _ = tasks.upgrade().map(|tasks| tasks.send(task));
            spawn(format!("memra-{tier}"), move || {
                inbox.into_iter().for_each(|task| task.take_turn(&requeue))
            })?;
        }
        Ok(Self(tasks))
    }

    pub(super) fn push(&self, task: Arc<dyn Task>) {
        let _ = self.0.send(task);
    }

    pub(super) fn run(&self, work: impl FnOnce() + Send + 'static) {
        self.push(Arc::new(Once(Mutex::new(Some(work)))));
    }
}

/// Something that is given up at a deadline, however stuck its own thread is.
pub(super) trait Expires: Send + Sync {
    fn expire(&self);
}

/// The thread ends when this is dropped.
pub(super) struct Timer(Sender<(Instant, Weak<dyn Expires>)>);

impl Timer {
    pub(super) fn start() -> Result<Self> {
        let (timer, inbox) = unbounded::<(Instant, Weak<dyn Expires>)>();
        spawn("memra-deadlines".into(), move || {
            let (mut due, mut after_pruning) =
                (BTreeMap::<(Instant, u64), Weak<dyn Expires>>::new(), 0);
            for number in 0.. {
                let received = match due.keys().next() {
                    Some(&(deadline, _)) => inbox.recv_deadline(deadline),
                    None => inbox.recv().map_err(Into::into),
                };
                match received {
                    Ok((deadline, what)) => _ = due.insert((deadline, number), what),
                    Err(RecvTimeoutError::Timeout) => {}
                    Err(RecvTimeoutError::Disconnected) => return,
                }
                while let Some(first) =
                    due.first_entry().filter(|first| first.key().0 <= Instant::now())
                {
                    first.remove().upgrade().into_iter().for_each(|what| what.expire());
                }
                if due.len() > 2 * after_pruning {
                    due.retain(|_, what| what.strong_count() > 0);
                    after_pruning = due.len();
                }
            }
        })?;
        Ok(Self(timer))
    }

    pub(super) fn set(&self, deadline: Instant, what: Weak<dyn Expires>) {
        let _ = self.0.send((deadline, what));
    }
}

fn spawn(name: String, serve: impl FnOnce() + Send + 'static) -> Result<()> {
    thread::Builder::new().name(name).spawn(serve).map(drop).map_err(Error::io("start a thread"))
}
