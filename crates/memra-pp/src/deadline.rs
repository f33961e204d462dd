use std::time::{Duration, Instant};

use crate::Error;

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

    pub(crate) fn left(self) -> Duration {
        self.patience.saturating_sub(self.start.elapsed())
    }

    pub(crate) fn missed(self, what: &'static str) -> Error {
        Error::Timeout { what, after: self.patience }
    }
}
