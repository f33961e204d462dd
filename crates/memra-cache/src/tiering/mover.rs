//! Runs demotions and promotions on the cache's own streams.
//!
//! They read entries at rest, so they need not wait for the engine's work, and overlap it. They run
//! in the order planned. Whatever writes a frame waits for all of them, and whatever reads an entry
//! waits for the batch that last moved it. A move is not verified: the entry's checksum stays with
//! it, and is compared when it is next restored.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicU64, Ordering};

use memra_core::{Event, Stream};
use memra_pinned::{Direction, Piece};
use parking_lot::Mutex;

use crate::Result;
use crate::index::{Batch, Level, Move};
use crate::memory::DeviceMemory;
use crate::request::runtime::Runtime;
use crate::transfer::launch::Launch;

#[derive(Debug)]
pub(crate) struct Mover {
    pub(crate) streams: Vec<Stream>,
    /// Each batch in flight, by number. Held while launching, which keeps batches in order.
    in_flight: Mutex<VecDeque<(u64, Vec<Event>)>>,
    /// Every batch up to this one has run.
    finished: AtomicU64,
}

impl Mover {
    pub(crate) fn new(streams: Vec<Stream>) -> Self {
        Self { streams, in_flight: Mutex::default(), finished: AtomicU64::new(0) }
    }
}

impl Runtime {
    /// Launches the planned moves, and returns the events after which batch `number` has run.
    pub(crate) fn moves_through(&self, number: u64) -> Result<Vec<Event>> {
        let Mover { streams, in_flight, finished } = &self.mover;
        if number <= finished.load(Ordering::Acquire) {
            return Ok(Vec::new());
        }
        let mut in_flight = in_flight.lock();
        while let Some(Batch { number, mut moves }) = { self.book.lock().next_batch() } {
            // Leaves go first, so demotions come backwards. In order, they make longer copies.
            let demoted_to = |planned: &Move| match planned {
                Move::Entry { to: Level::Host, host, .. } => host.iter().next(),
                _ => None,
            };
            let demotions = moves.partition_point(|planned| demoted_to(planned).is_some());
            moves[..demotions].sort_unstable_by_key(demoted_to);
            // One device's stream is in order by itself. Host frames pass between devices.
            let before = in_flight
                .back()
                .filter(|_| streams.len() > 1)
                .map_or(&[][..], |(_, events)| events);
            let list = |launch: &mut Launch<'_>| {
                moves.iter().try_for_each(|planned| self.list_move(launch, planned))
            };
            // If this fails, the entries hold stale bytes and will fail their checks.
            let flight = self.launch(streams, 1, before, std::iter::empty(), list)?;
            in_flight.push_back((number, flight.events()));
        }
        while let Some((number, events)) = in_flight.front()
            && events.iter().all(|event| event.is_complete() == Ok(true))
        {
            finished.store(*number, Ordering::Release);
            in_flight.pop_front();
        }
        let last_needed = in_flight.iter().take_while(|(batch, _)| *batch <= number).last();
        Ok(last_needed.map(|(_, events)| events.clone()).unwrap_or_default())
    }

    /// Blocks until batch `number` has run.
    pub(crate) fn finish_moves(&self, number: u64) -> Result<()> {
        let events = self.moves_through(number)?;
        Ok(events.iter().try_for_each(Event::synchronize).inspect_err(|error| self.lose(error))?)
    }

    fn list_move(&self, launch: &mut Launch<'_>, planned: &Move) -> Result<()> {
        match (planned, &self.memory.device) {
            (Move::Entry { to, device, host, checkpoint }, _) => {
                let shape = self.shape(checkpoint.as_deref());
                let device = self.memory.locate(&self.layout, Level::Device, device, shape);
                let host = self.memory.locate(&self.layout, Level::Host, host, shape);
                launch.across(0, &device, &host, 0..shape.bytes, *to)
            }
            (Move::Frames { from, to }, DeviceMemory::Own(slabs)) => {
                for shard in 0..self.shards.len() {
                    // The source is within one slab, and the destination may not be.
                    let mut source =
                        slabs.spans(shard, from.clone()).next().map_or(0, |(address, _)| address);
                    for (address, bytes) in slabs.spans(shard, *to..to + from.len() as u32) {
                        launch.push(
                            shard,
                            Direction::Local,
                            Piece::new(0, 0, source, bytes as usize).to(address),
                        )?;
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
