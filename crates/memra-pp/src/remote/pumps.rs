//! The threads of a boundary's end.

use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use crate::Error;
use crate::deadline::Deadline;
use crate::ring::Ring;

/// How long a thread that has given up may take to abort its communicator.
const GRACE: Duration = Duration::from_secs(3);

/// Threads that stop once their ring has ended. Dropping this waits for them, but one that is stuck
/// inside NCCL or the driver is left behind, with the memory that it holds.
#[derive(Default)]
pub(crate) struct Pumps {
    /// Each thread, and a channel that it closes as it ends.
    threads: Vec<(JoinHandle<()>, Closing)>,
    patience: Duration,
}

/// The lock only makes the boundary's ends `Sync`.
type Closing = parking_lot::Mutex<mpsc::Receiver<()>>;

impl Pumps {
    pub(crate) fn are_running(&self) -> bool {
        !self.threads.is_empty()
    }

    pub(super) fn spawn(
        &mut self,
        name: &str,
        ring: &Arc<Ring>,
        pump: impl FnOnce(&Arc<Ring>) + Send + 'static,
    ) -> Result<(), Error> {
        self.patience = ring.config.timeout;
        let (ring, (running, closing)) = (ring.clone(), mpsc::channel());
        let thread = thread::Builder::new().name(name.into()).spawn(move || {
            pump(&ring);
            drop((ring, running));
        });
        let thread = thread.map_err(|error| Error::Connection(format!("no thread: {error}")))?;
        self.threads.push((thread, closing.into()));
        Ok(())
    }

    /// Says that the threads have nothing left to deliver, so the drop need not wait for that.
    pub(super) fn hurry(&mut self) {
        self.patience = Duration::ZERO;
    }
}

impl Drop for Pumps {
    fn drop(&mut self) {
        let deadline = Deadline::after(self.patience.saturating_add(GRACE));
        for (thread, closing) in self.threads.drain(..) {
            if closing.into_inner().recv_timeout(deadline.left()) != Err(RecvTimeoutError::Timeout)
            {
                let _ = thread.join();
            }
        }
    }
}
