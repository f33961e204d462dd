//! Runs demotions and promotions on the cache's own streams.
//!
//! They read entries at rest, so they need not wait for the engine's work, and overlap it. A batch
//! waits only for those that touch its frames, and takes the least busy stream, so that a small
//! one passes a large one. A move is not verified: the entry's checksum stays with it, and is
//! compared when it is next restored.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use memra_core::{Device, Event, Stream};
use memra_pinned::Direction;
use parking_lot::Mutex;

use super::Tiers;
use crate::error::Result;
use crate::index::{Batch, Batches, Move, Tier};
use crate::memory::DeviceMemory;
use crate::transfer::{Flight, HostCopy, Launch};

const LANES: usize = 3;

#[derive(Debug)]
pub(super) struct Mover {
    /// Each lane has a stream on every device.
    lanes: Vec<Vec<Stream>>,
    /// Streams for reading entries out, which never wait for anything.
    pub(super) reading: Vec<Stream>,
    /// Held while launching, so that a batch is always either in the index or here.
    in_flight: Mutex<BTreeMap<u64, Launched>>,
    /// Whether the index has batches that should be launched though nobody waits for them.
    queued: AtomicBool,
    /// How many of the batches in flight are packing.
    packing: AtomicUsize,
}

#[derive(Clone, Debug)]
struct Launched {
    lane: usize,
    bytes: u64,
    promotes: bool,
    /// When it will have run, on each device.
    events: Vec<Event>,
    /// If it goes by layer, when each layer will have arrived.
    layers: Arc<BTreeMap<usize, Vec<Event>>>,
    /// If it packs, its flight and that flight's moves, which then give back their spare frames.
    packs: Option<Arc<(Flight, Vec<Move>)>>,
}

/// Batches that were still in flight when they were asked for.
#[derive(Debug, Default)]
pub(crate) struct Started(BTreeMap<u64, Launched>);

impl Started {
    /// The events after which `batches` will have moved everything, or one `layer`.
    pub(crate) fn events(&self, batches: &Batches, layer: Option<usize>) -> Vec<Event> {
        let launched = batches.iter().filter_map(|number| self.0.get(&number));
        let events = launched.flat_map(|batch| {
            layer.and_then(|layer| batch.layers.get(&layer)).unwrap_or(&batch.events)
        });
        events.cloned().collect()
    }
}

impl Mover {
    pub(super) fn new(devices: &[Device]) -> Result<Self> {
        let streams = || devices.iter().map(Device::urgent_stream).collect::<Result<Vec<_>, _>>();
        Ok(Self {
            lanes: (0..LANES).map(|_| streams()).collect::<Result<_, _>>()?,
            reading: streams()?,
            in_flight: Mutex::default(),
            queued: AtomicBool::new(false),
            packing: AtomicUsize::new(0),
        })
    }

    pub(super) fn note_queued(&self) {
        self.queued.store(true, Ordering::Release);
    }

    /// Blocks until everything that has been launched has run.
    pub(super) fn drain(&self) -> memra_core::Result<()> {
        self.lanes.iter().flatten().chain(&self.reading).try_for_each(Stream::synchronize)
    }
}

impl Tiers {
    /// Launches the moves that have been planned, `wanted` among them. Promotions that have not
    /// been launched before go a layer at a time if `by_layer`.
    pub(crate) fn start_moves(&self, wanted: &Batches, by_layer: bool) -> Result<Started> {
        if !self.mover.queued.swap(false, Ordering::AcqRel) && wanted.is_empty() {
            return Ok(Started::default());
        }
        let mut in_flight = self.mover.in_flight.lock();
        self.forget_finished(&mut in_flight);
        let (mut batches, mut result) = (self.index.lock().take_batches(wanted), Ok(()));
        while let Some(first) = batches.values().next().map(destination) {
            // Batches of one direction go in one flight, unless one must run before another.
            let mut numbers = Vec::new();
            for (&number, batch) in batches.iter().filter(|(_, batch)| destination(batch) == first)
            {
                let is_beside = |earlier| {
                    first == Some(Tier::Device)
                        && earlier >= batch.first_sibling
                        && numbers.contains(&earlier)
                };
                if batch
                    .after
                    .iter()
                    .all(|earlier| !batches.contains_key(&earlier) || is_beside(earlier))
                {
                    numbers.push(number);
                }
            }
            let flight = numbers.iter().filter_map(|number| batches.remove_entry(number)).collect();
            let launched = self.launch_moves(&mut in_flight, flight, by_layer);
            // Their entries now hold stale bytes, and will fail their checks.
            result = result.and(launched.inspect_err(|_| self.finish_batches(&numbers)));
        }
        let launched =
            wanted.iter().filter_map(|number| Some((number, in_flight.get(&number)?.clone())));
        result.map(|()| Started(launched.collect()))
    }

    /// The events after which `batches` will have run.
    pub(crate) fn after_moves(&self, batches: &Batches) -> Result<Vec<Event>> {
        Ok(self.start_moves(batches, false)?.events(batches, None))
    }

    /// Blocks until `batches` have run.
    pub(crate) fn finish_moves(&self, batches: &Batches) -> Result<()> {
        let events = self.after_moves(batches)?;
        events
            .iter()
            .try_for_each(Event::synchronize)
            .inspect_err(|error| self.devices.lose(error))?;
        if !batches.is_empty() {
            self.forget_finished(&mut self.mover.in_flight.lock());
        }
        Ok(())
    }

    /// Frees the frames that demotions which have run did not need. It never waits.
    pub(crate) fn reap_moves(&self) {
        if self.mover.packing.load(Ordering::Relaxed) > 0
            && let Some(mut in_flight) = self.mover.in_flight.try_lock()
        {
            for Launched { packs, .. } in in_flight.values_mut() {
                packs
                    .take_if(|packs| packs.0.has_landed())
                    .into_iter()
                    .for_each(|packs| self.shrink(&packs.0, &packs.1));
            }
        }
    }

    /// Whether any move that has been launched is still running.
    pub(super) fn is_moving(&self) -> bool {
        let mut in_flight = self.mover.in_flight.lock();
        self.forget_finished(&mut in_flight);
        !in_flight.is_empty()
    }

    fn forget_finished(&self, in_flight: &mut BTreeMap<u64, Launched>) {
        let (mut finished, mut busy) = (Vec::new(), [false; LANES]);
        in_flight.retain(|&number, Launched { lane, events, packs, .. }| {
            // A lane runs in order, so the driver is asked only as far as its first busy batch.
            busy[*lane] =
                busy[*lane] || events.iter().any(|event| event.is_complete() == Ok(false));
            finished.extend((!busy[*lane]).then_some(number));
            if let Some(packs) = packs.take_if(|_| !busy[*lane]) {
                self.shrink(&packs.0, &packs.1);
            }
            busy[*lane]
        });
        self.finish_batches(&finished);
    }

    fn shrink(&self, flight: &Flight, moves: &[Move]) {
        self.mover.packing.fetch_sub(1, Ordering::Relaxed);
        let Ok(mut landed) = flight.land() else { return };
        let mut index = self.index.lock();
        for planned in moves {
            if let Move::Entry { node, frames, packed, .. } = planned {
                index.shrink(*node, &frames[Tier::Host], packed.settled(&mut landed.packed_sizes));
                index.pause();
            }
        }
    }

    fn finish_batches(&self, numbers: &[u64]) {
        if !numbers.is_empty() {
            let mut index = self.index.lock();
            numbers.iter().for_each(|&number| index.finish_batch(number));
        }
    }

    fn launch_moves(
        &self,
        in_flight: &mut BTreeMap<u64, Launched>,
        mut batches: Vec<(u64, Batch)>,
        by_layer: bool,
    ) -> Result<()> {
        let promoting = destination(&batches[0].1) == Some(Tier::Device);
        let lane =
            choose_lane(in_flight, promoting, batches.iter().map(|(_, batch)| batch.bytes).sum());
        let earlier: BTreeSet<u64> =
            batches.iter().flat_map(|(_, batch)| batch.after.iter()).collect();
        let after = earlier.iter().filter_map(|number| in_flight.get(number));
        let after: Vec<Event> = after.flat_map(|batch| batch.events.clone()).collect();
        // Leaves are evicted first, so entries come in any order. In the host's they make long copies.
        for (_, batch) in &mut batches {
            batch.moves.sort_by_key(|planned| match planned {
                Move::Entry { frames, .. } => frames[Tier::Host].first(),
                Move::Frames { .. } => None,
            });
        }

        let (mut layers, mut ends) = (BTreeMap::new(), Vec::new());
        let list = |launch: &mut Launch<'_>| -> Result<()> {
            launch.discard_sums();
            let moves = || batches.iter().flat_map(|(_, batch)| &batch.moves);
            if promoting && by_layer {
                for layer in self.memory.layout.layers() {
                    moves().try_for_each(|planned| self.list_move(launch, planned, Some(layer)))?;
                    layers.insert(layer, launch.mark()?);
                }
            } else if promoting {
                for (_, batch) in &batches {
                    batch
                        .moves
                        .iter()
                        .try_for_each(|planned| self.list_move(launch, planned, None))?;
                    ends.push(launch.mark()?);
                }
            } else {
                moves().try_for_each(|planned| self.list_move(launch, planned, None))?;
            }
            Ok(())
        };
        let flight =
            self.devices.launch(&self.mover.lanes[lane], 1, &after, std::iter::empty(), list);
        // Whoever waits for these batches counts on the earlier ones having run too.
        let flight = flight.inspect_err(|_| {
            after
                .iter()
                .try_for_each(Event::synchronize)
                .unwrap_or_else(|error| self.devices.lose(&error));
        })?;
        ends.resize(batches.len(), flight.events());
        let moves = batches.iter_mut().flat_map(|(_, batch)| std::mem::take(&mut batch.moves));
        let packed = |planned: &Move| matches!(planned, Move::Entry { to: Tier::Host, packed, .. } if packed.is_reserved);
        let moves: Vec<_> = moves.filter(packed).collect();
        // The first batch has them, so that none of the flight is finished before they are shrunk.
        let mut packs = (!moves.is_empty()).then(|| Arc::new((flight, moves)));
        self.mover.packing.fetch_add(packs.is_some().into(), Ordering::Relaxed);
        let layers = Arc::new(layers);
        for ((number, batch), events) in batches.into_iter().zip(ends) {
            let (layers, packs) = (layers.clone(), packs.take());
            in_flight.insert(
                number,
                Launched { lane, bytes: batch.bytes, promotes: promoting, events, layers, packs },
            );
        }
        Ok(())
    }

    fn list_move(
        &self,
        launch: &mut Launch<'_>,
        planned: &Move,
        layer: Option<usize>,
    ) -> Result<()> {
        match (planned, &self.memory.device) {
            (Move::Entry { to, frames, checkpoint, packed, .. }, _) => {
                let (checkpoint, memory) = (checkpoint.as_deref(), &self.memory);
                let shape = memory.shape(checkpoint);
                let device = memory.on_device(&frames[Tier::Device], shape);
                let host = HostCopy {
                    shape,
                    packed,
                    located: &memory.on_host(&frames[Tier::Host], shape, packed),
                };
                let direction =
                    if *to == Tier::Host { Direction::Download } else { Direction::Upload };
                launch.with_host_copy(0, host, direction, |launch, bytes, host| {
                    if layer.is_none() {
                        return launch.across(0, &device, host, bytes, *to);
                    }
                    let segments = memory.segments(checkpoint, layer);
                    segments.filter(|segment| bytes.contains(&segment.offset)).try_for_each(
                        |segment| {
                            launch.across(
                                0,
                                &device,
                                host,
                                segment.offset..segment.offset + segment.bytes(),
                                *to,
                            )
                        },
                    )
                })
            }
            (Move::Frames { from, to }, DeviceMemory::Own(slabs)) => {
                for shard in 0..self.memory.layout.devices().len() {
                    // The source is within one slab, and the destination may not be.
                    let mut source =
                        slabs.spans(shard, from.clone()).next().map_or(0, |(address, _)| address);
                    for (address, bytes) in slabs.spans(shard, *to..to + from.len() as u32) {
                        launch.within_device(shard, source, address, bytes)?;
                        source += bytes;
                    }
                }
                Ok(())
            }
            (Move::Frames { .. }, DeviceMemory::Pool(_)) => {
                unreachable!("a pool has no slabs to retire")
            }
        }
    }
}

/// The least busy lane. But one stream has the staging buffer at a time, so a promotion of `bytes`
/// goes behind smaller ones instead of beside them.
fn choose_lane(in_flight: &BTreeMap<u64, Launched>, promoting: bool, bytes: u64) -> usize {
    let rank = |&lane: &usize| {
        let batches = || in_flight.values().filter(|batch| batch.lane == lane);
        let load: u64 = batches().map(|batch| batch.bytes).sum();
        let follows =
            promoting && (1..bytes / 2).contains(&load) && batches().all(|batch| batch.promotes);
        (!follows, load)
    };
    (0..LANES).min_by_key(rank).unwrap_or(0)
}

/// The tier that a batch's entries go to, unless they stay within the device.
fn destination(batch: &Batch) -> Option<Tier> {
    match batch.moves.first() {
        Some(&Move::Entry { to, .. }) => Some(to),
        _ => None,
    }
}
