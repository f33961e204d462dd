//! Loading a prompt ahead of its lookup.

use std::time::{Duration, Instant};

use super::Runtime;
use crate::model::Prompt;
use crate::tiering::{Load, LoadStatus, after};

/// A [`prefetch`](crate::Cache::prefetch) under way. Dropping it does not stop it.
#[derive(Debug)]
pub struct Prefetch {
    load: Load,
    deadline: Instant,
}

impl Runtime {
    pub(crate) fn prefetch(&self, prompt: &Prompt<'_>, timeout: Duration) -> Prefetch {
        let deadline = after(timeout);
        let load = self.loader.prefetch(prompt).and(self.loader.search(prompt, deadline, true));
        Prefetch { load, deadline }
    }
}

impl Prefetch {
    /// How far it has come, entries that another request began loading included. It has given up
    /// once its timeout passes, though reads from the disk go on.
    pub fn status(&self) -> LoadStatus {
        match self.load.status() {
            LoadStatus::Loading if Instant::now() >= self.deadline => LoadStatus::GaveUp,
            status => status,
        }
    }

    /// Whether it has ended, or its time is up. [`status`](Self::status) tells which.
    pub fn is_done(&self) -> bool {
        self.status() != LoadStatus::Loading
    }

    /// Blocks until [`is_done`](Self::is_done).
    pub fn wait(self) {
        self.load.wait(Some(self.deadline));
    }
}
