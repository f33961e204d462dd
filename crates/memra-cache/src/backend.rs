//! Finds, reads and writes records in the tiers that outlive the process: a folder on disk, and a
//! store shared between machines. Nothing here knows of frames in memory, or of the cache.

mod disk;
mod remote;

use std::sync::Arc;
use std::time::{Duration, Instant};

use memra_pinned::Checksum;

pub(crate) use disk::{Disk, DiskPlan};
pub use disk::{DiskReport, inspect_disk, verify_disk};
#[cfg(feature = "redis")]
pub use remote::RedisStore;
pub(crate) use remote::Remote;
pub use remote::{RemoteError, RemoteStore};

use crate::error::Result;
use crate::format::{Flaw, Header, Name};
use crate::index::{Hint, Tier, TierStats, Usage};
use crate::model::{Checkpoint, Layout, Owner, Prompt};

/// A tier below the host. Any thread may call any method at any time.
pub(crate) trait Backend: Send + Sync + 'static {
    fn tier(&self) -> Tier;

    /// Whether it knows what it holds without I/O, so that a lookup may [`find`](Self::find) in it.
    fn is_local(&self) -> bool;

    /// Its longest hit for a prompt, which counts as a use. It may answer `None` for a hit that is
    /// no longer than the resident one.
    fn find(self: Arc<Self>, query: &Query<'_>) -> Result<Option<Match>>;

    /// Writes what it lacks of `chain`, taking the bytes from `source`.
    fn write(&self, chain: &Chain, source: &dyn Source) -> Result<Written>;

    /// Forgets one tenant's records, or with none, everyone's.
    fn purge(&self, tenant: Option<&str>, deadline: Instant) -> Result<()>;

    /// How long a written record may go without a [`write`](Self::write) that names it, if the tier
    /// forgets what is not mentioned.
    fn renew_after(&self) -> Duration {
        Duration::MAX
    }

    /// The length of its hit, if it is local. This changes nothing.
    fn probe(&self, _prompt: &Prompt<'_>) -> usize {
        0
    }

    /// Drops a record whose bytes failed their check.
    fn forget(&self, _name: &Name) {}

    /// Finishes any bookkeeping that it put off while writes were coming.
    fn settle(&self) {}

    /// Makes what has been written survive a power cut.
    fn sync(&self) -> Result<()> {
        Ok(())
    }

    fn set_share(&self, _tenant: &str, _share: f64) {}

    fn hint(&self, _prompt: &Prompt<'_>, _hint: Hint) {}

    /// What it holds, in all and for each tenant, if it knows. Its bytes stand under [`Tier::Host`].
    fn contents(&self) -> Option<(TierStats, Vec<Usage>)> {
        None
    }

    /// Waits for any write under way, and lets another cache have the tier.
    fn close(&self) {}
}

pub(crate) struct Query<'a> {
    pub(crate) prompt: Prompt<'a>,
    /// How many of the prompt's pages are in memory, and how many tokens hit there.
    pub(crate) resident_pages: usize,
    pub(crate) resident_tokens: usize,
    /// The cache's clock.
    pub(crate) now: Duration,
    pub(crate) deadline: Instant,
}

/// A hit in a lower tier.
pub(crate) struct Match {
    pub(crate) tokens: usize,
    /// From the prompt's first page.
    pub(crate) pages: Vec<Name>,
    pub(crate) checkpoint: Option<(Name, Arc<Checkpoint>)>,
    pub(crate) records: Arc<dyn Records>,
}

/// Where a [`Match`]'s records can be read.
pub(crate) trait Records: Send + Sync {
    /// Fills each record's memory in turn, and gives `arrived` the checksum that its bytes should
    /// have. They are compared where they end up. It stops at the first that fails.
    fn read(
        &self,
        wanted: &mut [Wanted<'_>],
        deadline: Instant,
        arrived: &mut dyn FnMut(Checksum),
    ) -> Result<()>;

    /// Keeps the records up to `last` from being evicted until the result is dropped, if the tier
    /// has a say in that.
    fn keep(self: Arc<Self>, _last: &Name) -> Option<Box<dyn Send>> {
        None
    }
}

/// A record to read, and the memory to read it into.
pub(crate) struct Wanted<'a> {
    pub(crate) name: Name,
    pub(crate) checkpoint: Option<&'a Checkpoint>,
    pub(crate) memory: Vec<&'a mut [u8]>,
}

impl Wanted<'_> {
    fn bytes(&self) -> u64 {
        self.memory.iter().map(|part| part.len() as u64).sum()
    }

    /// Returns the header's checksum, if it is this record's header.
    fn accept(&self, header: &Header, layout: &Layout, opaque: bool) -> Result<Checksum, Flaw> {
        let described = |checkpoint: &Checkpoint| {
            (checkpoint.tokens.clone(), checkpoint.sizes.clone(), checkpoint.metadata.to_tagged())
        };
        let found = header.fit(layout, opaque)?;
        let agrees = header.name() == self.name
            && found.as_deref().map(described) == self.checkpoint.map(described);
        if agrees { Ok(header.checksum) } else { Err(Flaw::Damaged) }
    }
}

/// Records to write, each following the one before.
#[derive(Debug)]
pub(crate) struct Chain {
    pub(crate) owner: Arc<Owner>,
    /// The record that the first follows, which was written earlier, or else the scope's name.
    pub(crate) parent: Name,
    pub(crate) links: Vec<Link>,
    /// The cache's clock.
    pub(crate) now: Duration,
}

#[derive(Debug)]
pub(crate) struct Link {
    pub(crate) name: Name,
    pub(crate) header: Header,
    /// Whether it was computed here and never written, and so should replace any copy, which may
    /// be the bad one that made the engine compute it.
    pub(crate) replaces: bool,
}

/// The bytes of a [`Chain`].
pub(crate) trait Source: Sync {
    /// Gives `sink` the bytes of link number `link`, in order. Returns false if the entry has gone,
    /// or turned out to be damaged.
    fn read(&self, link: usize, sink: &mut dyn FnMut(&[u8]) -> Result<()>) -> Result<bool>;
}

/// How a write ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Written {
    /// The tier has this many of the links. Any others have left memory.
    Links(usize),
    /// It has this many, and no room for the next.
    Full(usize),
    /// It no longer has the chain's parent, and wrote nothing.
    Orphaned,
}

/// The instant `duration` from now, or a year from now if that is sooner.
pub(crate) fn after(duration: Duration) -> Instant {
    Instant::now() + duration.min(Duration::from_secs(365 * 24 * 3600))
}
