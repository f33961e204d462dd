//! The thread that writes the device's next victims to the host while the link is idle.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock, Weak};
use std::thread::{self, Thread};
use std::time::Duration;

use super::Tiers;
use crate::error::{Error, Result};
use crate::index::Batches;

/// One copy is at most this large, so a restore that comes meanwhile shares the link with it for
/// under a millisecond.
const STEP_BYTES: u64 = 32 << 20;
const STEP_ENTRIES: usize = 1024;
/// How often a busy link is looked at.
const POLL: Duration = Duration::from_micros(100);
/// The rest between two rounds, which lets a decode step's evictions be made up for together.
const REST: Duration = Duration::from_millis(2);

/// Wakes the thread, if there is one.
#[derive(Debug, Default)]
pub(super) struct Alarm {
    thread: OnceLock<Thread>,
    ringing: AtomicBool,
}

impl Alarm {
    pub(super) fn ring(&self) {
        if !self.ringing.load(Ordering::Relaxed) && !self.ringing.swap(true, Ordering::AcqRel) {
            self.thread.get().into_iter().for_each(Thread::unpark);
        }
    }
}

enum Step {
    Idle,
    Busy,
    Closed,
}

impl Tiers {
    /// The thread ends when the tiers are closed.
    pub(crate) fn start_writing_ahead(self: &Arc<Self>) -> Result<()> {
        let tiers = Arc::downgrade(self);
        let spawned =
            thread::Builder::new().name("memra-ahead".into()).spawn(move || serve(&tiers));
        let _ = self
            .write_ahead
            .thread
            .set(spawned.map_err(Error::io("start a thread"))?.thread().clone());
        self.write_ahead.thread.get().into_iter().for_each(Thread::unpark);
        Ok(())
    }

    /// Plans one step of copies, and returns whether it chose any entry.
    pub(super) fn plan_write_ahead(&self) -> bool {
        // Not through `lock_last`, whose guard would ring the alarm that this is the answer to.
        let (now, mut bytes, mut entries) = (self.now(), 0, 0);
        let mut index = self.index.lock_last();
        index.set_time(now);
        while bytes < STEP_BYTES
            && entries < STEP_ENTRIES
            && let Some(copied) = index.write_ahead()
        {
            (bytes, entries) = (bytes + copied, entries + 1);
            if index.is_wanted() {
                self.seal(&mut index);
                index.pause();
            }
        }
        self.seal(&mut index);
        entries > 0
    }

    fn step_ahead(&self) -> Step {
        self.write_ahead.ringing.store(false, Ordering::SeqCst);
        let Some(_open) = self.enter().filter(|_| self.devices.check_alive().is_ok()) else {
            return Step::Closed;
        };
        if !self.index.lock_last().is_behind() {
            return Step::Idle;
        }
        if self.devices.is_uploading() || self.is_moving() {
            return Step::Busy;
        }
        if !self.plan_write_ahead() {
            return Step::Idle;
        }
        if let Err(error) = self.start_moves(&Batches::default(), false) {
            tracing::warn!(%error, "entries could not be written ahead");
        }
        Step::Busy
    }
}

fn serve(tiers: &Weak<Tiers>) {
    loop {
        match tiers.upgrade().map_or(Step::Closed, |tiers| tiers.step_ahead()) {
            Step::Busy => thread::sleep(POLL),
            Step::Idle => {
                thread::sleep(REST);
                thread::park();
            }
            Step::Closed => return,
        }
    }
}
