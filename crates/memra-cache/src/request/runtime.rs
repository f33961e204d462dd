//! What a cache's handles, leases and tickets all refer to.

use std::collections::{HashMap, VecDeque};
use std::fmt;
use std::ops::{Deref, DerefMut};
use std::sync::{Arc, OnceLock, Weak};
use std::time::{Duration, Instant};

use memra_core::Stream;
use memra_pinned::wait::Completions;
use memra_pinned::{Checksum, Copier};
use parking_lot::{Mutex, MutexGuard};

use crate::index::node_map::NodeId;
use crate::index::{Frames, Index, Level, NodeRef, Status};
use crate::memory::state::EngineSide;
use crate::memory::{Located, Memory};
use crate::model::layout::Shape;
use crate::model::scope::{CacheId, Generation};
use crate::request::paged::Blocks;
use crate::request::restore::Guards;
use crate::tiering::lower::Lower;
use crate::tiering::mover::Mover;
use crate::transfer::job::Job;
use crate::{Checkpoint, Error, Layout, Place, Result, Tier};

pub(crate) type Clock = Box<dyn Fn() -> Duration + Send + Sync>;

/// Locks are taken in this order: a job's, the mover's, a block table's, the book's. The rest are
/// held alone. Nothing is copied, waited for or dropped with a [`Pin`] under the book's.
pub(crate) struct Runtime {
    pub(crate) this: Weak<Self>,
    pub(crate) id: CacheId,
    pub(crate) layout: Layout,
    pub(crate) layout_digest: [u8; 32],
    pub(crate) book: Mutex<Index>,
    pub(crate) clock: Clock,
    pub(crate) memory: Memory,
    pub(crate) shards: Vec<Shard>,
    pub(crate) mover: Mover,
    pub(crate) lower: Lower,
    pub(crate) jobs: Mutex<VecDeque<Arc<Job>>>,
    /// The current generation of each model, by name.
    pub(crate) models: Mutex<HashMap<String, Arc<Generation>>>,
    pub(crate) guards: Guards,
    /// Blocks of dropped tables whose streams could not be marked at the time.
    pub(crate) unreleased: Mutex<Vec<Arc<Blocks>>>,
    pub(crate) lost: OnceLock<memra_core::Error>,
}

pub(crate) struct Shard {
    pub(crate) copier: Copier,
    pub(crate) completions: Completions,
}

impl Runtime {
    /// Locks the book, with the time set. What it plans is sealed when the guard goes.
    pub(crate) fn book(&self) -> IndexGuard<'_> {
        let now = (self.clock)();
        let mut book = self.lock_book_promptly();
        book.now = book.now.max(now);
        IndexGuard(book)
    }

    /// Spins for a while, since the book is mostly held for less time than a thread takes to wake.
    fn lock_book_promptly(&self) -> MutexGuard<'_, Index> {
        const SPIN: Duration = Duration::from_micros(300);
        let mut start = None;
        loop {
            if let Some(book) = self.book.try_lock() {
                return book;
            }
            if start.get_or_insert_with(Instant::now).elapsed() > SPIN {
                return self.book.lock();
            }
            std::hint::spin_loop();
        }
    }

    /// Takes over a pin that the caller has on `node`.
    pub(crate) fn hold(&self, node: NodeId) -> Pin {
        Pin { shared: self.this.upgrade().expect("the caller has a handle"), node }
    }

    /// Gives up on a device that cannot be drained. It may still touch any frame, so the cache's
    /// memory is leaked and every later call fails.
    pub(crate) fn lose(&self, error: &memra_core::Error) {
        if self.lost.set(error.clone()).is_ok() {
            tracing::error!(%error, "a device is lost, and the cache with it");
            std::mem::forget(self.this.upgrade());
        }
    }

    pub(crate) fn check_alive(&self) -> Result<()> {
        self.lost.get().map_or(Ok(()), |error| Err(error.clone().into()))
    }

    /// Picks a stream for each device, in the layout's order.
    pub(crate) fn streams(&self, given: &[Stream]) -> Result<Vec<Stream>> {
        self.check_alive()?;
        let pick = |device: &memra_core::Device| {
            let mut its = given.iter().filter(|stream| stream.device() == device);
            let stream = its.next().ok_or(Error::NoStream(device.id()))?;
            if its.any(|other| other.id() != stream.id()) {
                return Err(Error::TwoStreams(device.id()));
            }
            stream.refuse_capture("use the cache")?;
            Ok(stream.clone())
        };
        self.layout.devices().iter().map(pick).collect()
    }

    /// The engine's side of a copying call, or of a paged one if it has `blocks`.
    pub(crate) fn engine<'a>(
        &'a self,
        place: Place<'a>,
        blocks: Option<&'a [u32]>,
    ) -> Result<EngineSide<'a>> {
        let pool = match (self.memory.pool(), blocks) {
            (None, Some(_)) => {
                return Err(Error::WrongEngine("block tables need a cache built on a pool"));
            }
            (Some(_), None) => {
                return Err(Error::WrongEngine(
                    "a cache built on a pool works through block tables",
                ));
            }
            (pool, blocks) => pool.zip(blocks),
        };
        let engine = EngineSide { layout: &self.layout, place, pool };
        engine.check_layout()?;
        Ok(engine)
    }

    pub(crate) fn shape<'a>(&'a self, checkpoint: Option<&'a Checkpoint>) -> &'a Shape {
        checkpoint.map_or(self.layout.page(), |checkpoint| &checkpoint.shape)
    }

    pub(crate) fn locate(&self, entry: &Entry) -> Located {
        self.memory.locate(
            &self.layout,
            entry.level,
            &entry.frames,
            self.shape(entry.checkpoint.as_deref()),
        )
    }

    /// Counts and drops a pinned entry that failed its check, with everything after it.
    pub(crate) fn discard_corrupt(&self, entry: &Entry) {
        if let (Tier::Disk, Some((disk, _))) = (entry.tier, &self.lower.disk) {
            disk.forget(self, entry);
        }
        let mut book = self.book();
        if let Some(id) = book.tree.resolve(entry.node) {
            tracing::warn!(tier = %entry.tier, page = entry.page, "an entry failed its check and was dropped");
            book.stats.checksum_failures += 1;
            book.discard(id);
        }
    }
}

impl Drop for Runtime {
    fn drop(&mut self) {
        self.lower.disk.iter().for_each(|(disk, _)| disk.close());
        // Jobs hold the cache, so only moves can still be in flight.
        if self.mover.streams.iter().any(|stream| stream.synchronize().is_err()) {
            self.memory.leak();
        }
    }
}

impl fmt::Debug for Runtime {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Runtime").field("devices", &self.layout.devices()).finish_non_exhaustive()
    }
}

pub(crate) struct IndexGuard<'a>(MutexGuard<'a, Index>);

impl Deref for IndexGuard<'_> {
    type Target = Index;

    fn deref(&self) -> &Index {
        &self.0
    }
}

impl DerefMut for IndexGuard<'_> {
    fn deref_mut(&mut self) -> &mut Index {
        &mut self.0
    }
}

impl Drop for IndexGuard<'_> {
    fn drop(&mut self) {
        self.0.seal();
    }
}

/// A pin on an entry and everything before it.
#[derive(Debug)]
pub(crate) struct Pin {
    pub(crate) shared: Arc<Runtime>,
    pub(crate) node: NodeId,
}

impl Drop for Pin {
    fn drop(&mut self) {
        self.shared.lock_book_promptly().unpin(self.node);
    }
}

/// One copy of a pinned entry, as needed away from the book.
#[derive(Clone, Debug)]
pub(crate) struct Entry {
    pub(crate) node: NodeRef,
    pub(crate) level: Level,
    /// The tier that a hit on it counts for.
    pub(crate) tier: Tier,
    pub(crate) frames: Frames,
    /// Unset while it is being fetched, and `None` if it never arrived.
    pub(crate) checksum: OnceLock<Option<Checksum>>,
    pub(crate) moved_in: u64,
    /// Its number, if it is a page. A checkpoint's rows are not relative to one.
    pub(crate) page: usize,
    pub(crate) checkpoint: Option<Arc<Checkpoint>>,
}

impl Entry {
    pub(crate) fn nearest(book: &Index, id: NodeId) -> Self {
        Self::at(book, id, book.tree[id].nearest_level())
    }

    pub(crate) fn at(book: &Index, id: NodeId, level: Level) -> Self {
        let node = &book.tree[id];
        let checkpoint = node.checkpoint().cloned();
        Self {
            node: book.tree.reference(id),
            level,
            tier: node.came_from.unwrap_or(level.tier()),
            frames: node.frames(level).clone(),
            checksum: if node.status == Status::Ready {
                Some(node.checksum).into()
            } else {
                OnceLock::new()
            },
            moved_in: node.moved_in,
            page: if checkpoint.is_some() { 0 } else { node.depth as usize - 1 },
            checkpoint,
        }
    }

    pub(crate) fn is_device_page(&self) -> bool {
        self.level == Level::Device && self.checkpoint.is_none()
    }
}
