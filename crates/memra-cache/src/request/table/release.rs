//! Giving blocks back once the work that may touch them has run.

use std::sync::Arc;

use memra_core::Stream;
use parking_lot::Mutex;

use crate::index::Tier;
use crate::request::Runtime;
use crate::tiering::{Holds, Pin};

/// Every stream that a table has been given. A restore that is launched later adds its own.
#[derive(Clone, Debug, Default)]
pub(crate) struct SharedStreams(Arc<Mutex<Vec<Stream>>>);

impl SharedStreams {
    pub(crate) fn add(&self, streams: &[Stream]) {
        let mut known = self.0.lock();
        for stream in streams {
            if known.iter().all(|other| other.id() != stream.id()) {
                known.push(stream.clone());
            }
        }
    }

    pub(super) fn list(&self) -> Vec<Stream> {
        self.0.lock().clone()
    }
}

/// Blocks that a table has given up. Dropping this lets other requests have them.
#[derive(Debug)]
pub(crate) struct Release {
    held: Holds,
    pin: Option<Pin>,
    streams: SharedStreams,
}

impl Release {
    pub(super) fn new(
        runtime: &Runtime,
        held: Vec<u32>,
        pin: Option<Pin>,
        streams: &SharedStreams,
    ) -> Self {
        Self { held: Holds::own(&runtime.tiers, Tier::Device, held), pin, streams: streams.clone() }
    }
}

impl Runtime {
    /// Drops `release` once the work queued so far on its streams has run.
    pub(super) fn release(&self, release: Release) {
        if release.held.is_empty() && release.pin.is_none() {
            return;
        }
        let devices = &self.tiers.devices;
        let Ok(flight) = devices.mark(&release.streams.list()) else {
            return self.unreleased.lock().push(release);
        };
        // A dropped ticket is finished by the watcher, or at once if the work has run.
        drop(
            self.jobs.start(devices, flight, Vec::new(), move |_| drop(release)).ticket(|| Ok(())),
        );
    }

    /// Tries again to release the blocks that could not be when they were given up.
    pub(in crate::request) fn retry_releases(&self) {
        let unreleased = std::mem::take(&mut *self.unreleased.lock());
        unreleased.into_iter().for_each(|release| self.release(release));
    }
}
