//! Copying hits into the engine's memory, and verifying them.
//!
//! A restore goes through four states. Its entries are *loading* until a lower tier has delivered
//! them, *resident* once it has, *copying* once the batch is launched, and *verified* when the
//! job lands. What fits of a host hit is promoted first and read from the device, so that it
//! crosses the link once.

mod landing;
mod launch;
mod layers;

use std::collections::HashSet;
use std::sync::Arc;

pub(super) use landing::Landing;
pub use layers::Layers;
use memra_core::{DeviceId, Stream};

use super::guard::Guard;
use super::table::SharedStreams;
use super::verdict::Verdict;
use super::{BlockTable, Lease, Restored, Runtime, Ticket};
use crate::error::{Error, Result};
use crate::index::{Batches, Entry, Tier};
use crate::memory::{Access, Place};
use crate::tiering::Holds;

/// Several requests' restores, to go in one launch.
///
/// Each needs memory of its own. Two that start in the same place, or have the same state plane,
/// are refused. Two that overlap only further on would both verify, and one be lost.
#[derive(Debug)]
#[must_use = "nothing is restored until the batch is launched"]
pub struct RestoreBatch<'a> {
    runtime: Arc<Runtime>,
    requests: Vec<Request<'a>>,
    /// Where the requests' memory starts, outside any pool.
    origins: HashSet<(DeviceId, u64)>,
    /// The moves that vacate the new blocks of paged requests.
    vacating: Batches,
}

#[derive(Debug)]
struct Request<'a> {
    place: Place<'a>,
    /// A paged request's blocks, and the streams that its table has been given.
    table: Option<(Vec<u32>, SharedStreams)>,
    /// What ties a copying request's stores to this restore.
    guard: Option<Guard>,
    landing: Landing,
}

impl Lease {
    /// Queues copying the hit into the engine's memory, behind the work on `streams`.
    ///
    /// This call blocks while part of the hit is still loading. To avoid that,
    /// [`poll`](Self::poll) first.
    ///
    /// The memory is checked first, and the lease is still good after a refusal. The ticket tells
    /// how many tokens verified. Until then, whatever is computed from them is provisional, and a
    /// [`store`](crate::Cache::store) of it depends on the result. A host hit is promoted on the way.
    pub fn restore<'a>(
        &mut self,
        place: impl Into<Place<'a>>,
        streams: impl AsRef<[Stream]>,
    ) -> Result<Ticket<Restored>> {
        let mut batch = RestoreBatch::new(&self.runtime);
        batch.add(self, place)?;
        batch.launch_one(streams.as_ref())
    }

    /// Restores and blocks until that has verified. If a checkpoint fails its check, falls back to
    /// the one before it.
    ///
    /// Where checkpoints differ in size, the fall-back can be refused with
    /// [`PlaneProblem::Size`](crate::PlaneProblem::Size). The lease then tells the sizes to bind.
    pub fn restore_and_wait<'a>(
        &mut self,
        place: impl Into<Place<'a>>,
        streams: impl AsRef<[Stream]>,
    ) -> Result<Restored> {
        let (place, mut failure) = (place.into(), None);
        loop {
            let mut restored = self.restore(place, &streams)?.wait()?;
            if !restored.failed() || self.truncate(usize::MAX) <= restored.outcome.tokens() {
                restored.outcome.failure = restored.outcome.failure.or(failure);
                return Ok(restored);
            }
            failure = restored.outcome.failure;
        }
    }

    /// For a paged engine: makes a block table of the hit, and queues bringing it into the pool.
    /// Drop the lease afterwards.
    ///
    /// Blocks that are already there are shared and only verified. `place` has the planes that are
    /// not in the pool, or is [`Place::NONE`]. After [`Error::NoRoom`] nothing has changed, and the
    /// call can be made again. Like [`restore`](Self::restore), it blocks while the hit is loading.
    pub fn restore_paged<'a>(
        &mut self,
        place: impl Into<Place<'a>>,
        streams: impl AsRef<[Stream]>,
    ) -> Result<(BlockTable, Ticket<Restored>)> {
        let mut batch = RestoreBatch::new(&self.runtime);
        let table = batch.add_table(self, place.into(), Some(streams.as_ref()))?;
        Ok((table, batch.launch_one(streams.as_ref())?))
    }

    /// [`restore_paged`](Self::restore_paged), and then drops the lease, even after an error. For a
    /// parked request, which has no other copy of its state, use that call instead.
    pub fn into_table<'a>(
        mut self,
        place: impl Into<Place<'a>>,
        streams: impl AsRef<[Stream]>,
    ) -> Result<(BlockTable, Ticket<Restored>)> {
        self.restore_paged(place, streams)
    }
}

impl<'a> RestoreBatch<'a> {
    pub(crate) fn new(runtime: &Arc<Runtime>) -> Self {
        Self {
            runtime: runtime.clone(),
            requests: Vec::new(),
            origins: HashSet::new(),
            vacating: Batches::default(),
        }
    }

    /// Adds what [`Lease::restore`] would do. A refusal leaves the batch as it was.
    pub fn add(&mut self, lease: &mut Lease, place: impl Into<Place<'a>>) -> Result<()> {
        let (place, runtime) = (place.into(), self.runtime.clone());
        let origins = self.check(lease, place, None)?;
        let verdict = Arc::<Verdict>::default();
        let guard = Guard::new(
            &lease.scope,
            &lease.prompt,
            &runtime.tiers.memory.engine(place, None)?,
            &verdict,
        );
        let landing = Landing::new(lease, place.start, &mut runtime.tiers.lock(), &verdict);
        (lease.restore, lease.cursor) = (Some(verdict), None);
        self.origins.extend(origins);
        self.requests.push(Request { place, table: None, guard: Some(guard), landing });
        Ok(())
    }

    /// Adds what [`Lease::restore_paged`] would do. A refusal leaves the batch as it was.
    pub fn add_paged(
        &mut self,
        lease: &mut Lease,
        place: impl Into<Place<'a>>,
    ) -> Result<BlockTable> {
        self.add_table(lease, place.into(), None)
    }

    /// `whole_on` has the streams if the batch is about to be launched, and not by layer.
    fn add_table(
        &mut self,
        lease: &mut Lease,
        place: Place<'a>,
        whole_on: Option<&[Stream]>,
    ) -> Result<BlockTable> {
        let runtime = self.runtime.clone();
        let origins = self.check(lease, place, Some(&[]))?;
        runtime.reap();
        let (verdict, blocks) =
            (Arc::default(), lease.tokens().div_ceil(runtime.rules.page_tokens));
        let in_pool =
            |entries: &[Entry]| entries.iter().take_while(|entry| entry.is_device_page()).count();

        let mut index = runtime.tiers.lock();
        let mut landing = Landing::new(lease, 0, &mut index, &verdict);
        if let Some((streams, head)) = whole_on.zip(landing.head())
            && (blocks - in_pool(&landing.entries)) as u64 <= index.available(Tier::Device)
        {
            drop(index);
            runtime.tiers.devices.streams(streams)?;
            landing.send_ahead(&runtime, head)?;
            index = runtime.tiers.lock();
        }
        let missing = blocks - in_pool(&landing.entries);
        if missing as u64 > index.available(Tier::Device) {
            index.count(|counters| counters.refusals.full += 1);
            drop(index);
            return Err(runtime.no_blocks(missing));
        }
        // The pages go into the tree's own blocks, so that every request with this hit shares them.
        landing.promote(&runtime, &mut index);
        let shared = &landing.entries[..in_pool(&landing.entries)];
        let own = index
            .take_blocks(&lease.scope.owner.tenant, blocks - shared.len(), &mut self.vacating)
            .expect("there is room");
        own.iter().for_each(|&block| index.hold_again(Tier::Device, block));
        let blocks: Vec<u32> = shared
            .iter()
            .filter_map(|entry| entry.frames.first())
            .chain(own.iter().copied())
            .collect();
        let table = BlockTable::new(lease, &mut index, blocks.clone(), shared.len(), verdict);
        drop(index);

        landing.blocks = Some(Holds::own(&runtime.tiers, Tier::Device, own));
        self.origins.extend(origins);
        self.requests.push(Request {
            place,
            table: Some((blocks, table.streams())),
            guard: None,
            landing,
        });
        Ok(table)
    }

    /// Cuts the lease to what is still cached, checks that `place` can take that, and returns where
    /// the memory that it would write starts.
    fn check(
        &self,
        lease: &mut Lease,
        place: Place<'_>,
        table: Option<&[u32]>,
    ) -> Result<Vec<(DeviceId, u64)>> {
        if !Arc::ptr_eq(&self.runtime, &lease.runtime) {
            return Err(Error::Foreign("lease"));
        }
        let engine = self.runtime.tiers.memory.engine(place, table)?;
        lease.cut(usize::MAX);
        // A copying engine is given each page as it arrives, but a table needs all its blocks now.
        if table.is_some() && !lease.is_resident() {
            lease.load.wait(None);
            lease.cut(usize::MAX);
        }
        engine.check(
            0..lease.hit.pages,
            lease.checkpoint(),
            Access::Write { logits: lease.is_whole_prompt() },
        )?;
        let origins: Vec<_> = engine.origins().filter(|_| lease.pin.is_some()).collect();
        if origins.iter().any(|origin| self.origins.contains(origin)) {
            return Err(Error::SameMemory);
        }
        Ok(origins)
    }

    /// Queues the restores. The ticket has a result for each, in the order added. It blocks while
    /// any of the hits is still loading.
    pub fn launch(self, streams: impl AsRef<[Stream]>) -> Result<Ticket<Vec<Restored>>> {
        Ok(self.queue(streams.as_ref(), false, |restored| restored)?.1)
    }

    /// Queues the restores a layer at a time, so that compute on another stream can overlap them.
    ///
    /// Nothing is verified until the last layer has arrived. So if a restore fails, the cache
    /// refuses to store that request's state until it has been restored into again.
    pub fn launch_by_layer(
        self,
        streams: impl AsRef<[Stream]>,
    ) -> Result<(Layers, Ticket<Vec<Restored>>)> {
        self.queue(streams.as_ref(), true, |restored| restored)
    }

    fn launch_one(self, streams: &[Stream]) -> Result<Ticket<Restored>> {
        Ok(self.queue(streams, false, |mut restored| restored.swap_remove(0))?.1)
    }
}
