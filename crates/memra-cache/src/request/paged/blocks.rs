//! Who owns a block table's blocks, and when they go back.

use std::collections::HashSet;
use std::sync::Arc;

use memra_core::Stream;
use parking_lot::Mutex;

use crate::Result;
use crate::index::Index;
use crate::index::node_map::NodeId;
use crate::request::runtime::{Entry, Runtime};
use crate::transfer::launch::Flight;

/// A table's claim on the pool. Work in flight shares it, and the last to let go frees it.
#[derive(Debug)]
pub(crate) struct Blocks {
    shared: Arc<Runtime>,
    pub(super) claim: Mutex<Claim>,
    streams: Mutex<Vec<Stream>>,
}

#[derive(Debug, Default)]
pub(super) struct Claim {
    /// Blocks that belong to no entry.
    pub(super) private: HashSet<u32, foldhash::fast::RandomState>,
    /// The pinned page that the table's cached prefix ends with.
    pub(super) last_page: Option<NodeId>,
    /// Pins on pages that a failed restore left behind, whose blocks may still be in use.
    pub(super) abandoned: Vec<NodeId>,
}

impl Blocks {
    pub(super) fn new(shared: &Arc<Runtime>, claim: Claim) -> Arc<Self> {
        Arc::new(Self {
            shared: shared.clone(),
            claim: Mutex::new(claim),
            streams: Mutex::default(),
        })
    }

    /// Notes streams whose work must end before the blocks can go to another request.
    pub(crate) fn used_on(&self, streams: &[Stream]) {
        let mut known = self.streams.lock();
        for stream in streams {
            if known.iter().all(|other| other.id() != stream.id()) {
                known.push(stream.clone());
            }
        }
    }

    /// Makes the blocks that host pages were restored into those pages' device copies.
    pub(crate) fn lend<'e>(
        &self,
        shared: &Runtime,
        restored: impl Iterator<Item = (&'e Entry, &'e u32)>,
    ) {
        let (mut claim, mut book) = (self.claim.lock(), shared.book());
        for (entry, &block) in restored.filter(|(entry, _)| entry.checkpoint.is_none()) {
            if book.tree.resolve(entry.node).is_some_and(|id| book.adopt(id, block)) {
                claim.private.remove(&block);
            }
        }
    }

    /// Lets go once the work queued so far on the table's streams has run.
    pub(super) fn release(self: Arc<Self>) {
        let shared = self.shared.clone();
        let Ok(flight) = self.mark() else { return shared.unreleased.lock().push(self) };
        let job = shared.start_job(flight, &[], move |_, _| drop(self));
        // A dropped ticket is finished by the watcher, or at once if the work has run.
        drop(crate::Ticket::new(job.completions.clone(), move |_| {
            shared.collect(&job);
            Ok(())
        }));
    }

    /// Fails while a stream is being captured, or away from a per-thread stream's thread.
    fn mark(&self) -> Result<Flight> {
        let mut flight = Flight::default();
        for stream in self.streams.lock().iter() {
            let shards = self.shared.shards.iter();
            for shard in shards.filter(|shard| shard.copier.device() == stream.device()) {
                flight.completions.push(shard.completions.after(stream)?);
            }
        }
        Ok(flight)
    }
}

impl Claim {
    fn give_back(&mut self, book: &mut Index) {
        self.private.drain().for_each(|block| book.give_back_block(block));
        self.abandoned.drain(..).chain(self.last_page.take()).for_each(|page| book.unpin(page));
    }
}

impl Drop for Blocks {
    fn drop(&mut self) {
        self.claim.get_mut().give_back(&mut self.shared.book.lock());
    }
}

impl Runtime {
    /// Tries again to release tables that could not be when they were dropped.
    pub(crate) fn retry_releases(&self) {
        let stragglers = std::mem::take(&mut *self.unreleased.lock());
        stragglers.into_iter().for_each(Blocks::release);
    }
}
