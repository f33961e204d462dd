//! Finds, reads and writes records in the tiers that outlive the process: a folder on disk, and a
//! store shared between machines. Nothing here knows of frames in memory, or of the cache.

mod disk;
mod remote;

use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use memra_pinned::Checksum;

pub(crate) use disk::{Disk, DiskPlan};
pub use disk::{DiskReport, WriteLimit, inspect_disk, verify_disk};
#[cfg(feature = "redis")]
pub use remote::RedisStore;
pub(crate) use remote::Remote;
pub use remote::{RemoteError, RemoteStore};

use crate::error::{Error, Result};
use crate::format::{Header, Name, Payload};
use crate::index::{Hint, Tier, TierStats, Usage};
use crate::model::{Binding, Checkpoint, Owner, Packed, Prompt};

/// A tier below the host. Any thread may call any method at any time.
pub(crate) trait Backend: Send + Sync + 'static {
    fn tier(&self) -> Tier;

    /// Whether it knows what it holds without I/O, so that a lookup may [`find`](Self::find) in it.
    fn is_local(&self) -> bool;

    /// How many threads should read from it.
    fn readers(&self) -> usize;

    /// Its longest hit for a prompt, which counts as a use. It may answer `None` for a hit that is
    /// no longer than the resident one.
    fn find(self: Arc<Self>, query: &Query<'_>) -> Result<Option<Match>>;

    /// Writes what it lacks of `chain`, taking the bytes from `source`.
    fn write(&self, chain: &Chain, source: &dyn Source) -> Written;

    /// Forgets one tenant's records, or with none, everyone's.
    fn purge(&self, tenant: Option<&str>, deadline: Instant) -> Result<()>;

    /// Whether a prompt's next write should name its `old_pages` again, because the tier forgets
    /// what is not mentioned. They were last named `age` ago, and `new_pages` have followed since.
    fn needs_renewal(&self, _age: Duration, _old_pages: u64, _new_pages: u64) -> bool {
        false
    }

    /// Whether it chooses what to write by each link's [`chance`](Link::chance).
    fn wants_chances(&self) -> bool {
        false
    }

    /// False while it is known that a [`find`](Self::find) would only wait in vain. It never blocks.
    fn is_answering(&self) -> bool {
        true
    }

    /// Tries again whatever it has given up on, as a flush starts. It may block.
    fn revive(&self) {}

    /// The length of its hit, if it is local. This changes nothing.
    fn probe(&self, _prompt: &Prompt<'_>) -> usize {
        0
    }

    /// Drops a record whose bytes failed their check.
    fn forget(&self, _name: &Name) {}

    /// Finishes any bookkeeping that it put off while writes were coming.
    fn settle(&self) {}

    /// Lets go of what a flush has written, and makes it survive a power cut.
    fn end_flush(&self) -> Result<()> {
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
    pub(crate) pages: Vec<Record>,
    pub(crate) checkpoint: Option<(Record, Arc<Checkpoint>)>,
    pub(crate) records: Arc<dyn Records>,
}

/// A record that was found, and the room that it needs.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Record {
    pub(crate) name: Name,
    pub(crate) packed: Packed,
}

/// Where a [`Match`]'s records can be read.
pub(crate) trait Records: Send + Sync {
    /// Fills each record's memory in turn, and gives `arrived` the checksums that their bytes should
    /// have, a few at a time. They are compared where they end up. It stops at the first that fails.
    fn read(
        &self,
        wanted: &mut [Wanted<'_>],
        deadline: Instant,
        arrived: &mut dyn FnMut(&[Checksum]),
    ) -> Result<()>;

    /// Keeps the records up to `last` from being evicted until the result is dropped, if the tier
    /// has a say in that.
    fn keep(self: Arc<Self>, _last: &Name) -> Option<Box<dyn Send>> {
        None
    }
}

/// A record to read, and the memory for its payload.
pub(crate) struct Wanted<'a> {
    pub(crate) record: &'a Record,
    /// The payload's size.
    pub(crate) bytes: u64,
    /// It may go on past the payload, so that padding can be read along with it.
    pub(crate) memory: Vec<&'a mut [u8]>,
}

impl Wanted<'_> {
    /// At most the first `bytes` of the memory.
    fn first(&mut self, mut bytes: u64) -> impl Iterator<Item = &mut [u8]> {
        self.memory.iter_mut().map(move |piece| {
            let len = piece.len().min(bytes as usize);
            bytes -= len as u64;
            &mut piece[..len]
        })
    }
}

/// Records to write, each following the one before.
#[derive(Debug)]
pub(crate) struct Chain {
    pub(crate) owner: Arc<Owner>,
    /// The record that the first follows, which was written earlier, or else the scope's name.
    pub(crate) parent: Name,
    pub(crate) links: Vec<Link>,
    /// When a write last named every record before these.
    pub(crate) renewed: Instant,
    /// Whether this is part of a flush. The tier then keeps the chain until the flush
    /// [ends](Backend::end_flush), if it has a say in that.
    pub(crate) flushing: bool,
    /// The cache's clock.
    pub(crate) now: Duration,
}

#[derive(Debug)]
pub(crate) struct Link {
    pub(crate) name: Name,
    /// It has no sections, since those are known only once the payload has been fetched.
    pub(crate) header: Header,
    /// Whether it was computed here and never written, and so should replace any copy, which may
    /// be the bad one that made the engine compute it.
    pub(crate) replaces: bool,
    /// The chance that a later request uses it, if that is known.
    pub(crate) chance: Option<f32>,
    /// For its events.
    pub(crate) bindings: Vec<Binding>,
}

impl Chain {
    /// The links from `first` on that have about `bytes` between them, and at least one.
    fn batch_from(&self, first: usize, bytes: u64) -> Range<usize> {
        let mut room = bytes;
        let fits = |link: &&Link| {
            room.checked_sub(link.header.plain_bytes).inspect(|&left| room = left).is_some()
        };
        first..first + self.links[first..].iter().take_while(fits).count().max(1)
    }
}

/// The bytes of a [`Chain`].
pub(crate) trait Source {
    /// Brings the payloads of `links` within the CPU's reach, as far as their entries are still cached.
    fn fetch(&self, links: Range<usize>) -> Result<Box<dyn Payloads>>;
}

/// Payloads that stay in place until this is dropped.
pub(crate) trait Payloads: Send {
    fn list(&self) -> Vec<Payload<'_>>;

    /// Follows each with zeros up to a `multiple` of bytes, where its memory has the room. Only one
    /// tier may ask for this.
    fn pad(&mut self, multiple: u64);

    /// How many of them, from the first, pass their check. The one that fails is dropped from memory.
    fn verify(&self) -> usize;
}

/// How far a write came.
#[derive(Debug, Default)]
pub(crate) struct Written {
    /// How many of the links the tier now has.
    pub(crate) links: usize,
    /// The bytes that this write added.
    pub(crate) bytes: u64,
    /// Why it lacks the rest, if it does.
    pub(crate) stop: Option<Stop>,
}

#[derive(Debug)]
pub(crate) enum Stop {
    /// The next entry has left memory, or the tier dropped its record while it was being written.
    Gone,
    Full,
    Limit,
    /// The tier no longer has the chain's parent.
    Orphaned,
    Failed(Error),
}

impl From<Stop> for Written {
    fn from(stop: Stop) -> Self {
        Self { stop: Some(stop), ..Self::default() }
    }
}

impl<E: Into<Error>> From<E> for Stop {
    fn from(error: E) -> Self {
        Self::Failed(error.into())
    }
}

/// The instant `duration` from now, or a year from now if that is sooner.
pub(crate) fn after(duration: Duration) -> Instant {
    Instant::now() + duration.min(Duration::from_secs(365 * 24 * 3600))
}
