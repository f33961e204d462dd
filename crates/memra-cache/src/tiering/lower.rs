//! The tiers that outlive the process: a folder on disk, and a store shared between machines.
//!
//! Entries are written through, in the background, once they are published. They come back into the
//! host tier, and go on from there like any host hit.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

pub use super::load::Prefetch;
use super::load::Workers;
pub(crate) use super::spill::{Chain, warm_leaves};
use super::spill::{Spiller, warm_branches};
pub(crate) use crate::backend::disk::{Disk, DiskPlan};
pub use crate::backend::disk::{DiskReport, inspect_disk, verify_disk};
#[cfg(feature = "redis")]
pub use crate::backend::remote::RedisStore;
pub(crate) use crate::backend::remote::Remote;
pub use crate::backend::remote::{RemoteError, RemoteStore};
use parking_lot::Condvar;

use crate::index::NodeRef;
use crate::request::runtime::Runtime;
use crate::{Cache, Error, Result, Tier};

pub(crate) struct Lower {
    pub(crate) disk: Option<(Arc<Disk>, Workers)>,
    pub(crate) remote: Option<(Arc<Remote>, Workers)>,
    spillers: Vec<Spiller>,
    /// How long a restore waits for any one entry.
    pub(crate) patience: Duration,
    /// Signalled, with the book's lock, when an entry stops being fetched.
    pub(crate) arrivals: Condvar,
    /// Lets a fetch notice that what it found may have been purged since.
    pub(crate) purges: AtomicU64,
}

impl Lower {
    pub(crate) fn start(
        disk: Option<Disk>,
        remote: Option<Remote>,
        patience: Duration,
    ) -> Result<Self> {
        let (disk, remote) = (disk.map(Arc::new), remote.map(Arc::new));
        let spillers = disk.iter().map(|disk| Spiller::start(Tier::Disk, disk.clone()));
        let spillers = spillers
            .chain(remote.iter().map(|remote| Spiller::start(Tier::Remote, remote.clone())));
        Ok(Self {
            spillers: spillers.collect::<Result<_>>()?,
            disk: disk
                .map(|disk| Workers::start("memra-disk").map(|workers| (disk, workers)))
                .transpose()?,
            remote: remote
                .map(|remote| Workers::start("memra-remote").map(|workers| (remote, workers)))
                .transpose()?,
            patience,
            arrivals: Condvar::new(),
            purges: AtomicU64::new(0),
        })
    }

    pub(crate) fn exists(&self) -> bool {
        !self.spillers.is_empty()
    }
}

impl Cache {
    /// Writes every resident entry that the disk and remote tiers lack, and syncs the disk.
    ///
    /// It blocks, and unlike the writes that follow each store it never gives up for being behind.
    /// The most recently used entries go last, so they are what a smaller disk keeps. After
    /// [`Error::Unwritten`], all the rest has been written.
    pub fn flush(&self) -> Result<()> {
        self.settle()?;
        let (shared, lower) = (&self.shared, &self.shared.lower);
        let branches = warm_branches(&shared.book.lock());
        let mut short = None;
        for spiller in &lower.spillers {
            let before = spiller.drain().unwrap_or(0);
            branches.iter().rev().for_each(|branch| spiller.queue(shared, branch.clone()));
            let prompts = spiller.drain().map_or(branches.len() as u64, |total| total - before);
            if prompts > 0 {
                short.get_or_insert(Error::Unwritten { tier: spiller.tier, prompts });
            }
        }
        if let Some((disk, _)) = &lower.disk {
            disk.sync().inspect_err(|error| shared.count_error(Tier::Disk, error))?;
        }
        short.map_or(Ok(()), Err)
    }
}

impl Runtime {
    /// Starts writing the entries up to `last`, unless the writers are too far behind.
    pub(crate) fn spill(&self, last: NodeRef) {
        for spiller in self.lower.spillers.iter().filter(|spiller| !spiller.try_queue(self, last)) {
            self.count_error(spiller.tier, &"its writer is too far behind");
        }
    }

    pub(crate) fn finish_spills(&self) {
        self.lower.spillers.iter().for_each(|spiller| _ = spiller.drain());
    }

    /// Call between two purges of memory: the first stops writes, and the second drops fetches.
    pub(crate) fn purge_lower(&self, tenant: &str) -> Result<()> {
        let disk = self.lower.disk.as_ref().map_or(Ok(()), |(disk, _)| disk.purge(tenant));
        let deadline = after(self.lower.patience);
        let remote =
            self.lower.remote.as_ref().map_or(Ok(()), |(remote, _)| remote.purge(tenant, deadline));
        self.lower.purges.fetch_add(1, Ordering::SeqCst);
        disk.and(remote.map_err(Into::into))
    }

    pub(crate) fn count_error(&self, tier: Tier, cause: &dyn std::fmt::Display) {
        tracing::warn!(%tier, %cause, "a read or write failed");
        self.book.lock().stats.tier_mut(tier).errors += 1;
    }
}

/// The instant `duration` from now, or a year from now if that is sooner.
pub(crate) fn after(duration: Duration) -> Instant {
    Instant::now() + duration.min(Duration::from_secs(365 * 24 * 3600))
}
