//! Two make-believe tiers, one under each rule, that hold runs instead of pages.

use super::Stretch;
use super::history::History;
use super::lottery::Lottery;
use super::survival::Survival;

const LRU: usize = 0;
const LEARNED: usize = 1;
/// The number of visits that each lead is over. The short one notices a change of workload.
const LONG: f64 = 8000.0;
const SHORT: f64 = 400.0;
/// In standard deviations of the lead.
const TO_TAKE_OVER: f64 = 1.6;
const TO_STAY: f64 = 0.8;
const TO_BE_THROWN_OUT: f64 = -2.5;

#[derive(Debug)]
pub(super) struct Duel {
    pub(super) capacity: u64,
    held: [u64; 2],
    /// LRU has nothing of runs before this.
    oldest: u64,
    /// The runs that the learned rule has some of.
    runs: Lottery<u64>,
    /// Those of the visit under way, which neither rule may evict.
    arriving: Vec<u64>,
    long: Lead,
    short: Lead,
    learned_is_ahead: bool,
}

/// A fading sum of the learned rule's hits less LRU's.
#[derive(Debug, Default)]
struct Lead {
    sum: f64,
    squares: f64,
}

impl Lead {
    /// Returns the lead in standard deviations.
    fn add(&mut self, gain: f64, visits: f64) -> f64 {
        let fade = 1.0 - 1.0 / visits;
        (self.sum, self.squares) =
            (self.sum * fade + gain, self.squares * fade * fade + gain * gain);
        self.sum / self.squares.sqrt().max(1.0)
    }
}

impl Duel {
    pub(super) fn new(pages: usize) -> Self {
        Self {
            capacity: pages as u64,
            held: [0; 2],
            oldest: 0,
            runs: Lottery::default(),
            arriving: Vec::new(),
            long: Lead::default(),
            short: Lead::default(),
            learned_is_ahead: false,
        }
    }

    pub(super) fn learned_is_ahead(&self) -> bool {
        self.learned_is_ahead
    }

    /// Counts what each side would have hit of a visit's pages, and takes those pages from it.
    pub(super) fn score(&mut self, history: &mut History, stretches: &[Stretch]) {
        let hits = [LRU, LEARNED].map(|side| {
            let (mut hits, mut unbroken) = (0, true);
            for stretch in stretches {
                let found =
                    stretch.run.map_or(0, |run| self.take(history, side, run, stretch.entries));
                hits += if unbroken && stretch.reuse { found } else { 0 };
                unbroken &= found == stretch.entries;
            }
            f64::from(hits)
        });
        let gain = hits[LEARNED] - hits[LRU];
        let (long, short) = (self.long.add(gain, LONG), self.short.add(gain, SHORT));
        if short < TO_BE_THROWN_OUT {
            self.long = Lead::default();
        }
        let needed = if self.learned_is_ahead { TO_STAY } else { TO_TAKE_OVER };
        self.learned_is_ahead = long > needed && short >= TO_BE_THROWN_OUT;
    }

    /// Allows for run numbers being used again.
    pub(super) fn rewind(&mut self, history: &History) {
        self.oldest = self.oldest.min(history.numbers().end);
    }

    pub(super) fn admit(&mut self, history: &mut History, number: u64) {
        if let Some(run) = history.get_mut(number) {
            run.kept = [run.left; 2];
            self.held = self.held.map(|held| held + u64::from(run.left));
            self.arriving.push(number);
        }
    }

    pub(super) fn drop_run(&mut self, history: &mut History, number: u64) {
        [LRU, LEARNED].into_iter().for_each(|side| _ = self.take(history, side, number, u32::MAX));
    }

    /// Brings both sides back within the capacity.
    pub(super) fn evict(&mut self, history: &mut History, survival: &Survival, now: u64) {
        self.oldest = self.oldest.max(history.numbers().start);
        while let excess @ 1.. = self.excess(LRU) {
            self.oldest += u64::from(self.take(history, LRU, self.oldest, excess) < excess);
        }
        while let excess @ 1.. = self.excess(LEARNED) {
            let score = |number| {
                (
                    history
                        .get(number)
                        .map_or(0.0, |run| survival.density(run.class, now.wrapping_sub(run.time))),
                    number,
                )
            };
            let Some(victim) = self.runs.lowest(score) else { break };
            self.take(history, LEARNED, victim, excess);
        }
        for number in self.arriving.drain(..).filter(|&number| history.get(number).is_some()) {
            self.runs.insert(number);
        }
    }

    fn excess(&self, side: usize) -> u32 {
        self.held[side].saturating_sub(self.capacity).try_into().unwrap_or(u32::MAX)
    }

    /// Takes up to `pages` of a run from one side, and returns how many it had.
    fn take(&mut self, history: &mut History, side: usize, number: u64, pages: u32) -> u32 {
        let Some(kept) = history.get_mut(number).map(|run| &mut run.kept[side]) else { return 0 };
        let taken = pages.min(*kept);
        *kept -= taken;
        self.held[side] -= u64::from(taken);
        if side == LEARNED && taken > 0 && *kept == 0 {
            self.runs.remove(number);
        }
        taken
    }
}
