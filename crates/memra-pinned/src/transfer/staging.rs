//! Crossing the link on the copy engine, which needs no multiprocessors and is a little faster.
//!
//! A kernel that reads or writes host memory holds its multiprocessors for as long as the link takes,
//! and a matrix product that was tiled for the whole card waits for them. Instead, long stretches of
//! host memory are copied to or from one half of a device buffer while a brief kernel scatters or
//! gathers the other.

mod sections;

use std::ops::Range;

use memra_core::{Device, DeviceMemory, Event, Result, Stream, StreamId};

use super::Direction;
use super::piece::Entry;

/// A copy call costs about as much as this many bytes on the link. Shorter stretches are left for
/// the kernel.
const SHORTEST_STRETCH: u64 = 256 << 10;
/// The same for each copy of a batch, if the driver takes batches.
const SHORTEST_IN_BATCH: u64 = 32 << 10;
/// The copy engine stays with one stream until that has to wait, so an engine's own copies would
/// stand behind a whole transfer. Changing streams after this much lets them in, for 4 microseconds.
const TURN_BYTES: u64 = 32 << 20;
const ALIGNMENT: u64 = 256;

#[derive(Debug)]
pub(super) struct Staging {
    /// All the copies so far are on this stream, or before it.
    pub(super) stream: Stream,
    spare: Stream,
    /// How much more the stream may copy before the spare takes over.
    allowance: u64,
    /// The shortest stretch of packed bytes that is staged.
    shortest: u64,
    memory: DeviceMemory,
    /// For each half, when whatever reads it will have run.
    read: [Option<Event>; 2],
    half: usize,
    /// The stream whose work those events follow.
    user: Option<StreamId>,
    /// The stretches of the last [`plan`](Self::plan): where each is in the buffer, and on the host.
    stretches: Vec<(u64, Range<u64>)>,
}

/// The first entries of a list, pointed at the staging buffer where that pays.
pub(super) struct Batch {
    pub(super) entries: usize,
    pub(super) any_staged: bool,
    pub(super) all_staged: bool,
}

impl Staging {
    pub(super) fn new(device: &Device, bytes: usize) -> Result<Self> {
        let batches = device.abilities().is_some_and(|abilities| abilities.batched_copies);
        Ok(Self {
            stream: device.stream()?,
            spare: device.stream()?,
            allowance: TURN_BYTES,
            shortest: if batches { SHORTEST_IN_BATCH } else { SHORTEST_STRETCH },
            memory: device.alloc(bytes)?,
            read: [None, None],
            half: 0,
            user: None,
            stretches: Vec::new(),
        })
    }

    /// Whether using it now would hold `stream` back behind no other stream's work.
    pub(super) fn is_free_for(&self, stream: &Stream) -> bool {
        self.user == Some(stream.id())
            || self.read.iter().flatten().all(|read| read.is_complete() == Ok(true))
    }

    fn next_half(&self) -> Range<u64> {
        let bytes = self.memory.len() as u64 / 2 / ALIGNMENT * ALIGNMENT;
        let start = self.memory.address() + self.half as u64 * bytes;
        start..start + bytes
    }

    /// Gives places in the next half to as many of `entries` as fit.
    pub(super) fn plan(&mut self, entries: &mut [Entry], direction: Direction) -> Batch {
        let half = self.next_half();
        let (base, half_bytes) = (half.start, half.end - half.start);
        let mut batch = Batch { entries: 0, any_staged: false, all_staged: true };
        let mut used = 0;
        self.stretches.clear();
        while batch.entries < entries.len()
            && (used == 0 || half_bytes.saturating_sub(used) >= 2 * SHORTEST_STRETCH)
        {
            let rest = &mut entries[batch.entries..];
            // Keeping the host's alignment keeps the kernel's accesses wide.
            let start = used + rest[0].on_host(direction).0.start % ALIGNMENT;
            let room = half_bytes.saturating_sub(start);
            let (count, host) = stretch(rest, direction, room);
            let (members, bytes) = (&mut rest[..count], host.end - host.start);
            let wanted: u64 = members.iter().map(Entry::bytes).sum();
            batch.entries += count;
            // An upload may carry the gaps between its pieces. A download would overwrite them.
            let dense = match direction {
                Direction::Upload => wanted >= bytes / 2,
                _ => wanted == bytes && host.start != 0,
            };
            if !dense || !(SHORTEST_STRETCH..=room).contains(&bytes) {
                batch.all_staged = false;
                continue;
            }
            for entry in members {
                let address =
                    if direction == Direction::Upload { &mut entry.from } else { &mut entry.to };
                *address = base + start + (*address - host.start);
            }
            self.stretches.push((base + start, host));
            (used, batch.any_staged) = ((start + bytes).next_multiple_of(ALIGNMENT), true);
        }
        batch
    }

    /// Queues the planned copies, and after them `scatter` on `stream`.
    ///
    /// # Safety
    ///
    /// The sources must lie in one allocation, be written by now or by what the staging stream has
    /// been made to wait for, and outlive the copies.
    pub(super) unsafe fn upload(
        &mut self,
        stream: &Stream,
        scatter: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        self.read[self.half].iter().try_for_each(|read| self.stream.wait(read))?;
        // SAFETY: the caller vouches for the sources.
        unsafe { self.copy(Direction::Upload)? };
        stream.wait(&self.stream.record()?)?;
        scatter()?;
        self.turn(stream, stream.record()?);
        Ok(())
    }

    /// Queues `gather` on `stream`, and after it the planned copies. Returns when they will have run.
    ///
    /// # Safety
    ///
    /// The destinations must lie in one allocation that outlives the copies.
    pub(super) unsafe fn download(
        &mut self,
        stream: &Stream,
        gather: impl FnOnce() -> Result<()>,
    ) -> Result<Event> {
        self.read[self.half].iter().try_for_each(|read| stream.wait(read))?;
        gather()?;
        self.stream.wait(&stream.record()?)?;
        // SAFETY: the caller vouches for the destinations, and the pieces cover them whole.
        unsafe { self.copy(Direction::Download)? };
        let landed = self.stream.record()?;
        self.turn(stream, landed.clone());
        Ok(landed)
    }

    /// # Safety
    ///
    /// The planned stretches of host memory must be valid until the copies have run.
    unsafe fn copy(&mut self, direction: Direction) -> Result<()> {
        let mut copies = Vec::new();
        for (mut staged, mut host) in self.stretches.drain(..) {
            while !host.is_empty() {
                if self.allowance == 0 {
                    // SAFETY: the caller vouches for the host's side, and the stretches fit in this half.
                    unsafe { self.stream.copy_all(&std::mem::take(&mut copies))? };
                    self.spare.wait(&self.stream.record()?)?;
                    std::mem::swap(&mut self.stream, &mut self.spare);
                    self.allowance = TURN_BYTES;
                }
                let bytes = self.allowance.min(host.end - host.start);
                let (to, from) = if direction == Direction::Upload {
                    (staged, host.start)
                } else {
                    (host.start, staged)
                };
                copies.push((to, from, bytes as usize));
                (staged, host.start) = (staged + bytes, host.start + bytes);
                self.allowance -= bytes;
            }
        }
        // SAFETY: as above.
        unsafe { self.stream.copy_all(&copies) }
    }

    fn turn(&mut self, user: &Stream, read: Event) {
        (self.read[self.half], self.user) = (Some(read), Some(user.id()));
        self.half ^= 1;
    }
}

/// How many of the first entries, at least one, lie in one stretch of at most `room` host bytes.
fn stretch(entries: &[Entry], direction: Direction, room: u64) -> (usize, Range<u64>) {
    let (mut host, _) = entries[0].on_host(direction);
    let joins = entries[1..].iter().take_while(|entry| {
        let (next, stride) = entry.on_host(direction);
        let end = host.end.max(next.end);
        let joins =
            (host.start..=host.end + stride).contains(&next.start) && end - host.start <= room;
        if joins {
            host.end = end;
        }
        joins
    });
    (1 + joins.count(), host)
}
