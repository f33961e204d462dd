//! Copying hits into the engine's memory, and verifying them.

mod guard;
mod landing;
mod layers;
mod verdict;

use std::collections::{BTreeSet, HashSet};
use std::sync::Arc;
use std::sync::atomic::Ordering;

use guard::Guard;
pub(crate) use guard::{Dependency, Guards};
use landing::Landing;
pub use layers::Layers;
use memra_core::{DeviceId, Stream};
pub use verdict::Restored;
pub(crate) use verdict::{Failure, Outcome, Verdict};

use crate::index::hit::entries_to;
use crate::memory::Located;
use crate::memory::state::{Access, EngineSide};
use crate::request::runtime::Runtime;
use crate::transfer::launch::{Action, Launch, Way};
use crate::{BlockTable, Cache, Error, Lease, Place, Result, Ticket};

/// Several requests' restores, to go in one launch.
///
/// Each needs memory of its own. Two that start in the same place are refused. Two that overlap only
/// further on would both verify, and one be lost.
#[derive(Debug)]
#[must_use = "nothing is restored until the batch is launched"]
pub struct RestoreBatch<'a> {
    shared: Arc<Runtime>,
    requests: Vec<Request<'a>>,
    /// Where the copying requests' memory starts.
    memories: HashSet<(DeviceId, u64)>,
    /// The batch of moves to wait for.
    moved_in: u64,
}

#[derive(Debug)]
struct Request<'a> {
    place: Place<'a>,
    /// A paged request's blocks.
    table: Option<Vec<u32>>,
    landing: Landing,
}

impl Cache {
    /// Starts a batch of restores.
    ///
    /// ```
    /// # use memra_cache::{Cache, Result, Scope, State};
    /// # use memra_core::Stream;
    /// # fn admit(cache: &Cache, scope: &Scope, requests: &[(Vec<u32>, State)], stream: &Stream) -> Result<()> {
    /// let mut batch = cache.batch();
    /// for (prompt, state) in requests {
    ///     batch.add(&mut cache.lookup(scope, prompt)?, state)?; // the batch pins the hit too
    /// }
    /// for (restored, (prompt, _)) in batch.launch(stream)?.wait()?.iter().zip(requests) {
    ///     let to_prefill = &prompt[restored.tokens()..];
    /// }
    /// # Ok(()) }
    /// ```
    pub fn batch<'a>(&self) -> RestoreBatch<'a> {
        RestoreBatch::new(&self.shared)
    }
}

impl Lease {
    /// Queues copying the hit into the engine's memory, behind the work on `streams`.
    ///
    /// If part of the hit is still being read from a lower tier, this call blocks until it is.
    ///
    /// The memory is checked first, and the lease is still good after a refusal. The ticket tells
    /// how many tokens verified. Until then, whatever is computed from them is provisional, and a
    /// [`store`](Cache::store) of it depends on the result. A host hit is then promoted.
    pub fn restore<'a>(
        &mut self,
        place: impl Into<Place<'a>>,
        streams: impl AsRef<[Stream]>,
    ) -> Result<Ticket<Restored>> {
        let mut batch = RestoreBatch::new(&self.shared);
        batch.add(self, place)?;
        batch.launch_one(streams.as_ref())
    }

    /// Restores and waits. If a checkpoint fails its check, falls back to the one before it.
    ///
    /// Where checkpoints differ in size, the fall-back can be refused with
    /// [`PlaneProblem::Size`](crate::PlaneProblem::Size). The lease then tells the sizes to bind.
    pub fn restore_and_wait<'a>(
        &mut self,
        place: impl Into<Place<'a>>,
        streams: impl AsRef<[Stream]>,
    ) -> Result<Restored> {
        let (place, mut failed) = (place.into(), None);
        loop {
            let mut restored = self.restore(place, &streams)?.wait()?;
            if !restored.failed() || self.truncate(usize::MAX) <= restored.outcome.tokens() {
                restored.outcome.failure = restored.outcome.failure.or(failed);
                return Ok(restored);
            }
            failed = restored.outcome.failure;
        }
    }

    /// For a paged engine: turns the hit into a block table, and queues bringing it into the pool.
    ///
    /// Blocks that are already there are shared and only verified. `place` has the planes that are
    /// not in the pool, or is [`Place::NONE`].
    pub fn into_table<'a>(
        self,
        place: impl Into<Place<'a>>,
        streams: impl AsRef<[Stream]>,
    ) -> Result<(BlockTable, Ticket<Restored>)> {
        let mut batch = RestoreBatch::new(&self.shared);
        let mut lease = self;
        let table = batch.add_paged(&mut lease, place)?;
        Ok((table, batch.launch_one(streams.as_ref())?))
    }
}

impl<'a> RestoreBatch<'a> {
    fn new(shared: &Arc<Runtime>) -> Self {
        Self { shared: shared.clone(), requests: Vec::new(), memories: HashSet::new(), moved_in: 0 }
    }

    /// Adds what [`Lease::restore`] would do. A refusal leaves the batch as it was.
    pub fn add(&mut self, lease: &mut Lease, place: impl Into<Place<'a>>) -> Result<()> {
        let place = place.into();
        let landing = self.plan(lease, place, None)?;
        self.requests.push(Request { place, table: None, landing });
        Ok(())
    }

    /// Adds what [`Lease::into_table`] would do. A refusal leaves the batch as it was.
    pub fn add_paged(
        &mut self,
        lease: &mut Lease,
        place: impl Into<Place<'a>>,
    ) -> Result<BlockTable> {
        let place = place.into();
        let mut landing = self.plan(lease, place, Some(&[]))?;
        let (table, last_batch) = BlockTable::for_hit(lease, &landing.entries, &landing.verdict)?;
        self.moved_in = self.moved_in.max(last_batch);
        landing.blocks = Some((table.owned().clone(), table.blocks().to_vec()));
        self.requests.push(Request { place, table: Some(table.blocks().to_vec()), landing });
        Ok(table)
    }

    fn plan(
        &mut self,
        lease: &mut Lease,
        place: Place<'_>,
        table: Option<&[u32]>,
    ) -> Result<Landing> {
        let shared = &self.shared;
        if !Arc::ptr_eq(shared, &lease.shared) {
            return Err(Error::Foreign("lease"));
        }
        let engine = shared.engine(place, table)?;
        let mut book = shared.book.lock();
        let released = lease.cut(&mut book, usize::MAX);
        let last = lease.hold.as_ref().map(|hold| hold.node);
        let entries = last.map(|last| entries_to(&book, last)).unwrap_or_default();
        let hold = last.inspect(|&last| book.pin(last)).map(|last| shared.hold(last));
        drop((book, released));
        engine.check(
            lease.hit.pages,
            lease.checkpoint(),
            Access::Write { logits: lease.is_whole_prompt() },
        )?;
        let memory = engine.identity().filter(|_| table.is_none());
        if !entries.is_empty() && memory.is_some_and(|memory| !self.memories.insert(memory)) {
            return Err(Error::SameMemory);
        }
        self.moved_in = entries.iter().map(|entry| entry.moved_in).fold(self.moved_in, u64::max);
        let verdict = Arc::default();
        let guard =
            table.is_none().then(|| Guard::new(&lease.scope, &lease.prompt, &engine, &verdict));
        Ok(Landing {
            entries,
            tokens: lease.tokens(),
            promised: lease.promised,
            hold,
            verdict,
            guard,
            blocks: None,
        })
    }

    /// Queues the restores. The ticket has a result for each, in the order added.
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

    fn queue<T: Send + 'static>(
        self,
        streams: &[Stream],
        by_layer: bool,
        present: fn(Vec<Restored>) -> T,
    ) -> Result<(Layers, Ticket<T>)> {
        let (shared, streams) = (&self.shared, self.shared.streams(streams)?);
        let sides = self
            .requests
            .iter()
            .map(|request| shared.engine(request.place, request.table.as_deref()));
        let sides = sides.collect::<Result<Vec<_>>>()?;
        for Request { landing, .. } in &self.requests {
            landing.verdict.overlapped.store(by_layer, Ordering::Release);
            landing.blocks.iter().for_each(|(blocks, _)| blocks.used_on(&streams));
        }
        let mut layers = Layers::default();
        let slots = self.requests.iter().map(|request| request.landing.entries.len()).sum();
        let flight = if slots == 0 {
            Default::default()
        } else {
            let after = shared.moves_through(self.moved_in)?;
            let roots = sides.iter().flat_map(|side| side.roots());
            shared.launch(&streams, slots, &after, roots, |launch| {
                self.list(launch, &sides, by_layer.then_some(&mut layers))
            })?
        };
        let landings = self.requests.into_iter().map(|request| request.landing).collect();
        Ok((layers, landing::await_landing(&self.shared, flight, landings, present)))
    }

    fn list(
        &self,
        launch: &mut Launch<'_>,
        sides: &[EngineSide<'_>],
        layers: Option<&mut Layers>,
    ) -> Result<()> {
        let (shared, planes) = (&*self.shared, self.shared.layout.planes());
        let page_slots: Vec<_> = sides.iter().map(EngineSide::page_slots).collect();
        let (mut work, mut first_slot) = (Vec::new(), 0);
        for (request, (side, parts)) in self.requests.iter().zip(sides.iter().zip(&page_slots)) {
            let entries = &request.landing.entries;
            let listed = match (parts, &layers) {
                (Some(parts), None) => {
                    launch.device_pages(shared, first_slot, entries, parts, Way::Restore)?
                }
                _ => 0,
            };
            for (slot, entry) in (first_slot..).zip(entries).skip(listed) {
                let in_place = side.pool.is_some() && entry.is_device_page();
                work.push((slot, entry, (side, parts), (!in_place).then(|| shared.locate(entry))));
            }
            first_slot += entries.len();
        }
        // Each change of direction is another launch.
        work.sort_by_key(|(_, entry, ..)| entry.level as usize);
        let list_layer = |launch: &mut Launch<'_>, layer: Option<usize>| -> Result<()> {
            for (slot, entry, (side, parts), located) in &work {
                // What has arrived from a lower tier goes up while the rest is read.
                if shared.await_arrival(entry, || launch.mark().map(drop))?.is_none() {
                    continue;
                }
                let action = located
                    .as_ref()
                    .map_or(Action::Sum, |located: &Located| Action::Restore(entry.level, located));
                if let (Some(parts), None, None) = (parts, layer, &entry.checkpoint) {
                    launch.page(*slot, entry.page, parts, action)?;
                    continue;
                }
                let segments = shared.shape(entry.checkpoint.as_deref()).segments.iter();
                let wanted = segments.filter(|segment| {
                    layer.is_none_or(|layer| planes[segment.plane].layer == layer)
                });
                launch.segments(*slot, entry.page, wanted, side, action)?;
            }
            Ok(())
        };
        let Some(layers) = layers else { return list_layer(launch, None) };
        for layer in planes.iter().map(|plane| plane.layer).collect::<BTreeSet<_>>() {
            list_layer(launch, Some(layer))?;
            layers.arrivals.insert(layer, launch.mark()?);
        }
        Ok(())
    }
}
