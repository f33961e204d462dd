//! Recent runs, and traces of their evicted entries.

use std::collections::VecDeque;

use hashbrown::HashTable;

use super::class::{Class, Request};
use crate::index::policy::Step;

/// Small tiers remember this much anyway: it is little memory, and they have most to gain.
const FEWEST_RUNS: usize = 1 << 15;
const FEWEST_GHOST_SLOTS: usize = 1 << 18;
/// Evicted pages are remembered up to this many times the tier's size.
const REACH: usize = 8;
/// A ghost is the high bits of a fingerprint over the low bits of a run's number.
const RUN_BITS: u32 = 24;
const RUN_MASK: u64 = (1 << RUN_BITS) - 1;

/// Adjacent entries that one request used in the same way.
#[derive(Clone, Debug)]
pub(super) struct Run {
    pub(super) class: Class,
    pub(super) request: Request,
    pub(super) time: u64,
    uses: u8,
    /// Entries that no request has used since.
    pub(super) left: u32,
    /// Entries that a later request has, and after how many milliseconds most of them were.
    pub(super) reused: u32,
    pub(super) reuse_age: u32,
    /// How many of those left each side of the duel has.
    pub(super) kept: [u32; 2],
}

impl Run {
    pub(super) fn new(class: Class, request: Request, uses: u8, entries: u32, time: u64) -> Self {
        Self { class, request, time, uses, left: entries, reused: 0, reuse_age: 0, kept: [0; 2] }
    }

    pub(super) fn grow(&mut self, entries: u32, uses: u8) {
        (self.left, self.uses) = (self.left + entries, uses);
    }

    /// Passes entries to a newer run, and returns how many requests have now used them.
    pub(super) fn give_up(&mut self, entries: u32, reuse: bool, now: u64) -> u8 {
        let entries = entries.min(self.left);
        self.left -= entries;
        if reuse {
            if entries > self.reused {
                self.reuse_age = now.wrapping_sub(self.time).try_into().unwrap_or(u32::MAX);
            }
            self.reused += entries;
        }
        self.uses.saturating_add(reuse.into())
    }
}

#[derive(Debug)]
pub(super) struct History {
    runs: VecDeque<Run>,
    /// The number of the oldest run.
    first: u64,
    most_runs: usize,
    ghosts: HashTable<u64>,
    most_ghosts: usize,
    /// Only pages at multiples of this depth leave a ghost, so that a large tier's reach is cheap.
    stride: usize,
    /// Runs before this have lost their ghosts, so their reuse would go unseen.
    cutoff: u64,
}

impl History {
    pub(super) fn new(pages: usize) -> Self {
        let slots = 1usize << pages.clamp(FEWEST_GHOST_SLOTS, 1 << 30).ilog2();
        Self {
            runs: VecDeque::new(),
            first: 1,
            most_runs: 1 << (pages / 8).clamp(FEWEST_RUNS, 1 << (RUN_BITS - 2)).ilog2(),
            ghosts: HashTable::new(),
            // Below the load at which the table would double.
            most_ghosts: slots / 16 * 13,
            stride: (pages.saturating_mul(REACH) / slots).clamp(1, 2 * REACH),
            cutoff: 0,
        }
    }

    pub(super) fn numbers(&self) -> std::ops::Range<u64> {
        self.first..self.first + self.runs.len() as u64
    }

    /// The latest number with these low bits.
    pub(super) fn widen(&self, low_bits: u32) -> u64 {
        let end = self.numbers().end;
        end.saturating_sub((end as u32).wrapping_sub(low_bits).into())
    }

    pub(super) fn get(&self, number: u64) -> Option<&Run> {
        self.runs.get(number.checked_sub(self.first)? as usize)
    }

    pub(super) fn get_mut(&mut self, number: u64) -> Option<&mut Run> {
        self.runs.get_mut(number.checked_sub(self.first)? as usize)
    }

    pub(super) fn push(&mut self, run: Run) -> u64 {
        self.runs.push_back(run);
        self.numbers().end - 1
    }

    /// Drops the latest runs if a store has just taken all their entries, as it does a lookup's.
    pub(super) fn drop_superseded(&mut self) {
        while self.runs.back().is_some_and(|run| run.left + run.reused == 0 && run.kept == [0; 2]) {
            self.runs.pop_back();
        }
    }

    /// The oldest run, if it must go.
    pub(super) fn overdue(&self) -> Option<u64> {
        // Leaves room for a visit's runs, so that the ring does not double.
        let full = self.runs.len() + 64 > self.most_runs;
        (full || self.first < self.cutoff && !self.runs.is_empty()).then_some(self.first)
    }

    pub(super) fn pop(&mut self) {
        self.runs.pop_front();
        self.first += 1;
    }

    /// Notes that the entry at `depth`, or a checkpoint at 0, was evicted while in `run`.
    pub(super) fn add_ghost(&mut self, fingerprint: u64, depth: usize, run: u64) {
        if !depth.is_multiple_of(self.stride) || run < self.first.max(self.cutoff) {
            return;
        }
        if self.ghosts.len() >= self.most_ghosts {
            self.sweep();
        }
        let ghost = fingerprint & !RUN_MASK | run & RUN_MASK;
        self.ghosts.insert_unique(hash(ghost), ghost, |&ghost| hash(ghost));
    }

    /// If the first of `steps`, which start at `depth`, were evicted: how many, and from which run.
    pub(super) fn take_ghost(&mut self, steps: &[Step], depth: usize) -> Option<(usize, u64)> {
        let skipped = depth.next_multiple_of(self.stride) - depth;
        let fingerprint = steps.get(skipped)?.fingerprint;
        let found = self
            .ghosts
            .find_entry(hash(fingerprint), |&ghost| (ghost ^ fingerprint) & !RUN_MASK == 0);
        let run = found.ok()?.remove().0;
        let run = run_of(run, self.numbers().end);
        self.get(run).map(|_| (skipped + 1, run))
    }

    /// Forgets the older quarter of the ghosts. Rebuilding clears the table's tombstones too.
    fn sweep(&mut self) {
        let end = self.numbers().end;
        let mut ghosts: Vec<u64> = self.ghosts.drain().collect();
        let quarter = ghosts.len() / 4;
        let oldest_kept =
            run_of(*ghosts.select_nth_unstable_by_key(quarter, |&ghost| run_of(ghost, end)).1, end)
                + 1;
        self.cutoff = self.first.max(oldest_kept);
        for ghost in ghosts.into_iter().filter(|&ghost| run_of(ghost, end) >= self.cutoff) {
            self.ghosts.insert_unique(hash(ghost), ghost, |&ghost| hash(ghost));
        }
    }
}

fn run_of(ghost: u64, end: u64) -> u64 {
    end.saturating_sub(end.wrapping_sub(ghost) & RUN_MASK)
}

/// The table uses both ends of a hash, so both must come from the fingerprint's bits.
fn hash(ghost: u64) -> u64 {
    ghost & !RUN_MASK | ghost >> RUN_BITS & RUN_MASK
}
