//! Which records each file holds, and how the files must change as records go.
//!
//! A file holds a run of records, each following the one before. Only leaves are evicted, so a run
//! always loses its end: the file is shortened, and nothing is ever moved.

use std::collections::{HashMap, HashSet};
use std::time::{Duration, Instant, SystemTime};

use super::files::{BLOCK, FileName, padded};
use crate::index::NodeId;

/// A run this long takes no more records.
const FULL_RUN: u64 = 16 << 20;
/// How often the times of use are saved, while anything is being written.
const SAVE_TIMES_EVERY: Duration = Duration::from_secs(10);

pub(super) type RunId = u64;

pub(super) struct Runs {
    all: HashMap<RunId, Run>,
    next: RunId,
    /// Runs whose files are out of date, and whether each must be shortened.
    changed: HashMap<RunId, bool>,
    /// Runs that have been used since their times were saved.
    used: HashSet<RunId>,
    times_saved: Instant,
}

pub(super) struct Run {
    pub(super) file: FileName,
    /// How many pages come before its first record.
    pages_before: u32,
    /// When a request last ended in it. The file's modification time keeps this.
    used: SystemTime,
    /// Whether a batch may be added. A file that has been shortened still lists the records that
    /// were cut off, and growing it would bring them back.
    pub(super) may_grow: bool,
    /// `None` for a record that the catalog does not have. The last is never that.
    slots: Vec<Option<Slot>>,
}

/// One record's payload.
#[derive(Clone, Copy)]
pub(super) struct Slot {
    pub(super) node: NodeId,
    pub(super) offset: u64,
    pub(super) bytes: u64,
}

#[derive(Clone, Copy, Default)]
pub(super) struct Place {
    pub(super) run: RunId,
    pub(super) position: usize,
}

/// What to do to a file.
pub(super) struct Change {
    pub(super) file: FileName,
    /// Its new length, if that changes. At zero it is removed.
    pub(super) len: Option<u64>,
    pub(super) used: SystemTime,
}

impl Run {
    /// The first of its records that a file of `len` bytes does not hold.
    pub(super) fn first_beyond(&self, len: u64) -> Option<NodeId> {
        let is_padded = matches!(self.file, FileName::Run(_));
        let end =
            |slot: &Slot| slot.offset + if is_padded { padded(slot.bytes) } else { slot.bytes };
        self.slots.iter().flatten().find(|slot| end(slot) > len).map(|slot| slot.node)
    }

    /// Where its last record's room ends.
    pub(super) fn end(&self) -> u64 {
        self.last().map_or(0, |last| last.offset + padded(last.bytes))
    }

    pub(super) fn last(&self) -> Option<&Slot> {
        self.slots.last()?.as_ref()
    }
}

impl Runs {
    pub(super) fn new() -> Self {
        let (all, changed, used) = Default::default();
        Self { all, next: 0, changed, used, times_saved: Instant::now() }
    }

    pub(super) fn start(&mut self, file: FileName, pages_before: u32, used: SystemTime) -> RunId {
        self.next += 1;
        self.all
            .insert(self.next, Run { file, pages_before, used, may_grow: true, slots: Vec::new() });
        self.next
    }

    pub(super) fn get(&self, id: RunId) -> Option<&Run> {
        self.all.get(&id)
    }

    pub(super) fn get_mut(&mut self, id: RunId) -> &mut Run {
        self.all.get_mut(&id).expect("a run lasts as long as its records")
    }

    pub(super) fn slot(&self, Place { run, position }: Place) -> &Slot {
        self.all[&run].slots[position].as_ref().expect("a record has its slot")
    }

    /// If a batch can follow the record at `place` in its own file, its first place and its offset.
    pub(super) fn after(&self, Place { run: id, position }: Place) -> Option<(Place, u64)> {
        let run = &self.all[&id];
        (run.may_grow && position + 1 == run.slots.len() && run.end() < FULL_RUN)
            .then(|| (Place { run: id, position: position + 1 }, run.end().next_multiple_of(BLOCK)))
    }

    pub(super) fn fill(&mut self, Place { run, position }: Place, slot: Slot) {
        let slots = &mut self.get_mut(run).slots;
        slots.resize(slots.len().max(position + 1), None);
        slots[position] = Some(slot);
    }

    pub(super) fn empty(&mut self, Place { run, position }: Place) {
        let slots = &mut self.get_mut(run).slots;
        slots[position] = None;
        while slots.pop_if(|slot| slot.is_none()).is_some() {}
        self.shorten(run);
    }

    /// Has whatever follows a run's last record cut off.
    pub(super) fn shorten(&mut self, id: RunId) {
        self.get_mut(id).may_grow = false;
        self.changed.insert(id, true);
    }

    /// Forgets a run that has no records, and leaves its file alone.
    pub(super) fn abandon(&mut self, id: RunId) {
        self.all.remove(&id);
    }

    /// Notes that a request ended at `place`. One that leaves a run part of the way along starts
    /// another, whose time then keeps the part that they share.
    pub(super) fn note_use(&mut self, Place { run: id, position }: Place) {
        let run = self.get_mut(id);
        // A prompt's last page may be followed by its checkpoint.
        if position + 2 >= run.slots.len() {
            run.used = SystemTime::now();
            self.used.insert(id);
        }
    }

    pub(super) fn save_times(&mut self) {
        self.used.drain().for_each(|id| _ = self.changed.entry(id).or_default());
        self.times_saved = Instant::now();
    }

    /// Children come before their parents, so that no record is an orphan at any moment.
    pub(super) fn take_changes(&mut self) -> Vec<Change> {
        if self.times_saved.elapsed() > SAVE_TIMES_EVERY {
            self.save_times();
        }
        let mut changed: Vec<_> = std::mem::take(&mut self.changed).into_iter().collect();
        changed.sort_by_cached_key(|(id, _)| std::cmp::Reverse(self.all[id].pages_before));
        let change = |(id, shortened): (RunId, bool)| {
            let run = &self.all[&id];
            let len = shortened.then(|| run.end());
            let change = Change { file: run.file.clone(), len, used: run.used };
            self.used.remove(&id);
            if run.slots.is_empty() {
                self.all.remove(&id);
            }
            change
        };
        changed.into_iter().map(change).collect()
    }
}
