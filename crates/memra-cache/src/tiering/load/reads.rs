//! The reads of one load.

use std::fmt;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock, Weak};
use std::time::Instant;

use memra_pinned::Checksum;
use parking_lot::Mutex;

use super::Progress;
use super::threads::{Expires, Task};
use crate::backend::{Record, Records, Wanted};
use crate::error::Result;
use crate::format::Payload;
use crate::index::{Batches, Entry, Index, NodeRef};
use crate::tiering::{Pin, Tiers};

/// The most that a thread reads before the next load has its turn.
const TURN_BYTES: u64 = 8 << 20;
const TURN_ENTRIES: usize = 256;
/// A short load is split into this many turns, so that they are read side by side.
const FEWEST_TURNS: usize = 4;

pub(super) struct Reads {
    tiers: Weak<Tiers>,
    progress: Weak<Progress>,
    records: Arc<dyn Records>,
    entries: Vec<(Record, Entry)>,
    /// For each entry, once it is known: the checksum that it came with, or `None` if it will not come.
    outcomes: Vec<OnceLock<Option<Checksum>>>,
    start: Instant,
    deadline: Instant,
    per_turn: usize,
    next: AtomicUsize,
    unsettled: AtomicUsize,
    /// The tier's own pin on the records, and the pins of prefetches. They go when every entry is
    /// settled.
    kept: Mutex<Vec<Box<dyn Send>>>,
}

/// One entry that is on its way from a lower tier.
#[derive(Clone)]
pub(crate) struct Arrival {
    reads: Arc<Reads>,
    place: usize,
}

impl Arrival {
    pub(crate) fn node(&self) -> NodeRef {
        self.reads.entries[self.place].1.node
    }

    /// `None` while it is on its way, and `Some(None)` if it will not come.
    pub(crate) fn outcome(&self) -> Option<Option<Checksum>> {
        self.reads.outcomes[self.place].get().copied()
    }

    pub(super) fn is_read_with(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.reads, &other.reads)
    }

    /// Keeps `pin` until this entry, and all that are read with it, are settled.
    pub(super) fn keep(&self, pin: Pin) {
        self.reads.kept.lock().push(Box::new(pin));
    }
}

impl Reads {
    /// Call it under the index's lock, with entries that are loading.
    pub(super) fn new(
        tiers: &Arc<Tiers>,
        progress: &Arc<Progress>,
        records: Arc<dyn Records>,
        entries: Vec<(Record, Entry)>,
        deadline: Instant,
    ) -> Arc<Self> {
        let in_a_turn = (TURN_BYTES / tiers.memory.layout.page_bytes().max(1)) as usize;
        let kept = entries.last().and_then(|(last, _)| records.clone().keep(&last.name));
        let reads = Arc::new(Self {
            tiers: Arc::downgrade(tiers),
            progress: Arc::downgrade(progress),
            records,
            outcomes: entries.iter().map(|_| OnceLock::new()).collect(),
            start: Instant::now(),
            deadline,
            per_turn: in_a_turn.min(entries.len().div_ceil(FEWEST_TURNS)).clamp(1, TURN_ENTRIES),
            next: AtomicUsize::new(0),
            unsettled: AtomicUsize::new(entries.len()),
            kept: Mutex::new(kept.into_iter().collect()),
            entries,
        });
        let arrivals =
            (0..reads.entries.len()).map(|place| Arrival { reads: reads.clone(), place });
        progress.arrivals.lock().extend(arrivals.map(|arrival| (arrival.node(), arrival)));
        reads
    }

    /// Reads the entries in `places` that are still wanted.
    fn read(&self, tiers: &Arc<Tiers>, places: std::ops::Range<usize>) {
        let mut index = tiers.lock_last();
        let is_wanted = |(_, entry): &&(Record, Entry)| index.resolve(entry.node).is_some();
        let entries: Vec<_> = self.entries[places.clone()].iter().take_while(is_wanted).collect();
        let mut pin = entries.last().map(|(_, entry)| tiers.pin(&mut index, entry.node.id()));
        drop(index);

        let (mut moves, mut next) = (Batches::default(), places.start);
        entries.iter().for_each(|(_, entry)| moves.add(&entry.after));
        let mut read = || -> Result<()> {
            let Some(open) = tiers.enter().filter(|_| !entries.is_empty()) else { return Ok(()) };
            tiers.finish_moves(&moves)?;
            drop(open);
            self.fill(tiers, &entries, &mut |checksums| {
                let arrived = next..next + checksums.len();
                next = arrived.end;
                // Whoever sees the last of them arrive finds nothing of this read still pinned.
                let pin = pin.take_if(|_| next == places.start + entries.len());
                self.settle(tiers, arrived, checksums, None, pin);
            })
        };
        let failure = read().err();
        self.settle(tiers, next..places.end, &[], failure.as_ref().map(|error| error as _), pin);
    }

    /// Reads records into their entries' frames, which are pinned and have no moves to wait for.
    fn fill(
        &self,
        tiers: &Tiers,
        entries: &[&(Record, Entry)],
        arrived: &mut dyn FnMut(&[Checksum]),
    ) -> Result<()> {
        let room =
            |entry| tiers.memory.locate_entry(entry).lengthened(tiers.memory.spare_bytes(entry));
        // SAFETY: the frames are this read's alone.
        let frames = |entry| unsafe { room(entry).slices() };
        let plain_bytes = |entry: &Entry| tiers.memory.shape(entry.checkpoint.as_deref()).bytes;
        let size =
            |(record, entry): &(Record, Entry)| record.packed.stored_bytes(plain_bytes(entry));
        let is_kept = |(record, entry): &(Record, Entry)| record.packed == entry.packed;
        for alike in entries.chunk_by(|a, b| is_kept(a) && is_kept(b)) {
            if is_kept(alike[0]) {
                let wanted = alike.iter().map(|&pair| Wanted {
                    record: &pair.0,
                    bytes: size(pair),
                    memory: frames(&pair.1),
                });
                self.records.read(&mut wanted.collect::<Vec<_>>(), self.deadline, arrived)?;
                continue;
            }
            // Another cache packed it, and this one keeps such entries plain.
            let ((record, entry), bytes) = (alike[0], size(alike[0]));
            let (mut stored, mut checksums) = (vec![0; bytes as usize], Vec::new());
            let wanted = Wanted { record, bytes, memory: vec![&mut stored] };
            self.records.read(&mut [wanted], self.deadline, &mut |sums| checksums.extend(sums))?;
            let shape = tiers.memory.shape(entry.checkpoint.as_deref());
            Payload::new(shape, &record.packed, vec![&stored]).unpack_into(&mut frames(entry));
            arrived(&checksums);
        }
        Ok(())
    }

    /// Publishes those of `places` that have `checksums` and discards the others, unless they have
    /// been settled already, and wakes whoever waits.
    fn settle(
        &self,
        tiers: &Tiers,
        places: std::ops::Range<usize>,
        checksums: &[Checksum],
        cause: Option<&dyn fmt::Display>,
        pin: Option<Pin>,
    ) {
        let Some(progress) = self.progress.upgrade().filter(|_| !places.is_empty()) else { return };
        let (mut index, mut cause, mut kept) = (tiers.lock_last(), cause, Vec::new());
        for place in places.clone().filter(|&place| self.outcomes[place].get().is_none()) {
            let (entry, checksum) =
                (&self.entries[place].1, checksums.get(place - places.start).copied());
            let arrived = checksum.filter(|&checksum| index.publish(entry.node, checksum));
            if arrived.is_none() {
                give_up(&mut index, entry, &mut cause);
            }
            progress.arrivals.lock().remove(&entry.node);
            let _ = self.outcomes[place].set(arrived);
            if self.unsettled.fetch_sub(1, Ordering::Relaxed) == 1 {
                index.count(|counters| counters.latency.load.add(self.start.elapsed()));
                kept = std::mem::take(&mut *self.kept.lock());
            }
        }
        pin.into_iter().for_each(|pin| pin.release(&mut index));
        drop((index, kept));
        progress.signal.notify();
    }
}

/// Discards an entry that will not come. The first that was still wanted counts the error.
fn give_up(index: &mut Index, entry: &Entry, cause: &mut Option<&dyn fmt::Display>) {
    let Some(id) = index.resolve(entry.node) else { return };
    if let Some(cause) = cause.take() {
        tracing::warn!(tier = %entry.source, %cause, "a load was cut short");
        index.count(|counters| counters.tiers[entry.source].errors += 1);
    }
    index.discard(id);
}

impl Task for Reads {
    fn take_turn(self: Arc<Self>, requeue: &dyn Fn(Arc<dyn Task>)) {
        let start = self.next.fetch_add(self.per_turn, Ordering::Relaxed);
        let end = self.entries.len().min(start + self.per_turn);
        if end < self.entries.len() {
            requeue(self.clone());
        }
        if let Some(tiers) = self.tiers.upgrade() {
            self.read(&tiers, start..end);
        }
    }
}

impl Expires for Reads {
    fn expire(&self) {
        if let Some(tiers) = self.tiers.upgrade() {
            self.settle(&tiers, 0..self.entries.len(), &[], Some(&"it did not end in time"), None);
        }
    }
}

impl fmt::Debug for Arrival {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Arrival").field("outcome", &self.outcome()).finish_non_exhaustive()
    }
}
