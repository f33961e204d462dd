use std::time::{Duration, Instant};

use memra_core::Event;

use crate::Error;

/// A healthy link may need this long for a probe on a busy card, however short the timeout is.
const LEAST_FOR_A_COPY: Duration = Duration::from_secs(2);
/// A wait spins for this long, and then naps for this long at a time.
const SPIN: Duration = Duration::from_micros(200);

/// A moment to give up at.
#[derive(Clone, Copy)]
pub(crate) struct Deadline {
    start: Instant,
    patience: Duration,
}

impl Deadline {
    pub(crate) fn after(patience: Duration) -> Self {
        Self { start: Instant::now(), patience }
    }

    /// When a copy that was queued now is taken to have hung.
    pub(crate) fn for_a_copy(timeout: Duration) -> Self {
        Self::after(timeout.max(LEAST_FOR_A_COPY))
    }

    /// Blocks until `event` is complete. The driver's own wait has no limit.
    pub(crate) fn wait_for(self, event: &Event, what: &'static str) -> Result<(), Error> {
        while !event.is_complete()? {
            if self.left().is_zero() {
                return Err(self.missed(what));
            } else if self.start.elapsed() > SPIN {
                std::thread::sleep(SPIN);
            }
        }
        Ok(())
    }

    pub(crate) fn left(self) -> Duration {
        self.patience.saturating_sub(self.start.elapsed())
    }

    pub(crate) fn missed(self, what: &'static str) -> Error {
        Error::Timeout { what, after: self.patience }
    }
}
