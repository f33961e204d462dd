//! The rate of reuse by class and age.
//!
//! The rate is a base for each age, times a factor for each of the class's features. Factors differ
//! between four eras of age, split where reuses are, so they suit any time scale. A run that has
//! not been reused counts as still at risk.
//!
//! Fitting is iterative proportional: each term moves toward observed over expected reuses. A sweep
//! of the history is spread over many visits, so no call stalls.

use super::class::{Class, FEATURES, VALUES};
use super::history::{History, Run};

/// Ages are in buckets that start at `UNIT * (GROWTH^n - 1)` milliseconds, which reaches four days.
const AGES: usize = 36;
const UNIT: f32 = 200.0;
const GROWTH: f32 = 1.5;
const ERAS: usize = 4;
const RUNS_A_VISIT: usize = 96;
/// How many reuses' worth of evidence hold a factor near 1, and an era's near its factor's.
const FACTOR_PRIOR: f32 = 4.0;
const ERA_PRIOR: f32 = 12.0;
/// All terms move at once and features overlap, so each goes only part of the way.
const STEP: f32 = 0.25;

type ByEra = [f32; ERAS];

#[derive(Debug)]
pub(super) struct Survival {
    starts: [f32; AGES + 1],
    /// Reuses a millisecond, and their sum up to each bucket's start within each era.
    base: [f32; AGES],
    accrued: [ByEra; AGES + 1],
    era_of: [usize; AGES],
    /// Later buckets have seen no reuse.
    horizon: usize,
    factors: [[ByEra; VALUES]; FEATURES],
    next_run: u64,
    tally: Box<Tally>,
}

/// What a sweep has seen so far.
#[derive(Debug)]
struct Tally {
    reuses: [f32; AGES],
    /// The factors of the samples that ended in each bucket, and their time in it.
    ended: [ByEra; AGES],
    exposure: [f32; AGES],
    observed: [[ByEra; VALUES]; FEATURES],
    expected: [[ByEra; VALUES]; FEATURES],
}

impl Default for Tally {
    fn default() -> Self {
        Self {
            reuses: [0.0; AGES],
            ended: [[0.0; ERAS]; AGES],
            exposure: [0.0; AGES],
            observed: Default::default(),
            expected: Default::default(),
        }
    }
}

impl Default for Survival {
    fn default() -> Self {
        Self {
            starts: std::array::from_fn(|age| UNIT * (GROWTH.powi(age as i32) - 1.0)),
            base: [0.0; AGES],
            accrued: [[0.0; ERAS]; AGES + 1],
            era_of: [0; AGES],
            horizon: 0,
            factors: [[[1.0; ERAS]; VALUES]; FEATURES],
            next_run: 0,
            tally: Box::default(),
        }
    }
}

impl Survival {
    /// The most hits for each millisecond of keeping that an entry of this age can still earn, if
    /// it is let go at the best time.
    pub(super) fn density(&self, class: Class, age: u64) -> f32 {
        let (factor, (first, mut elapsed)) = (self.factor(class), self.bucket(age));
        let (mut surviving, mut time, mut best) = (1.0, 0.0, 0.0f32);
        for bucket in first..self.horizon {
            let width = self.width(bucket) - std::mem::take(&mut elapsed);
            let rate = self.base[bucket] * factor[self.era_of[bucket]];
            // Close to the mean of exp(-rate * t) over the bucket, and cheaper.
            let reuses = rate * width;
            let stay =
                surviving * width * (1.0 + reuses / 2.0) / (1.0 + reuses + reuses * reuses / 2.0);
            (surviving, time) = (surviving - stay * rate, time + stay);
            best = best.max((1.0 - surviving) / time);
        }
        best
    }

    /// The chance that an entry is ever reused.
    pub(super) fn chance(&self, class: Class) -> f32 {
        let rates = self.factor(class).into_iter().zip(self.accrued[AGES]);
        1.0 - (-rates.map(|(factor, accrued)| factor * accrued).sum::<f32>()).exp()
    }

    /// Reads a few more runs, and refits at the end of the history.
    pub(super) fn study(&mut self, history: &History, now: u64) {
        self.next_run = self.next_run.max(history.numbers().start);
        for _ in 0..RUNS_A_VISIT {
            let Some(run) = history.get(self.next_run) else {
                self.next_run = 0;
                return self.refit();
            };
            self.count_run(run, now);
            self.next_run += 1;
        }
    }

    fn count_run(&mut self, run: &Run, now: u64) {
        // A long run is one observation, but more hits hang on it: it counts for somewhat more.
        let entries = (run.left + run.reused) as f32;
        let weight = |part: u32| part as f32 / entries * entries.sqrt().min(8.0) / 3.0;
        if run.reused > 0 {
            self.count(run.class, weight(run.reused), run.reuse_age.into(), true);
        }
        if run.left > 0 {
            self.count(run.class, weight(run.left), now.wrapping_sub(run.time), false);
        }
    }

    fn count(&mut self, class: Class, weight: f32, age: u64, reused: bool) {
        let (factor, (bucket, elapsed)) =
            (self.factor(class).map(|factor| factor * weight), self.bucket(age));
        let (tally, era) = (&mut *self.tally, self.era_of[bucket]);
        let (mut accrued, mut observed) = (self.accrued[bucket], [0.0; ERAS]);
        accrued[era] += self.base[bucket] * elapsed;
        observed[era] = if reused { weight } else { 0.0 };
        tally.reuses[bucket] += observed[era];
        tally.exposure[bucket] += factor[era] * elapsed;
        add(&mut tally.ended[bucket], factor);
        let expected = std::array::from_fn(|era| factor[era] * accrued[era]);
        for (feature, value) in class.values().into_iter().enumerate() {
            add(&mut tally.observed[feature][value], observed);
            add(&mut tally.expected[feature][value], expected);
        }
    }

    fn refit(&mut self) {
        let tally = std::mem::take(&mut *self.tally);
        // An error common to all classes is the base's to mend. Were every feature to mend it too,
        // they would overshoot together.
        let total = |counts: &[ByEra; VALUES], era: usize| {
            counts.iter().map(|count| count[era]).sum::<f32>() + 1.0
        };
        let common: ByEra = std::array::from_fn(|era| {
            total(&tally.observed[0], era) / total(&tally.expected[0], era)
        });
        let terms = self
            .factors
            .iter_mut()
            .flatten()
            .zip(tally.observed.iter().flatten().zip(tally.expected.iter().flatten()));
        for (factor, (observed, expected)) in
            terms.filter(|(_, (_, expected))| **expected != [0.0; ERAS])
        {
            let without: ByEra =
                std::array::from_fn(|era| expected[era] * common[era] / factor[era]);
            let overall = (observed.iter().sum::<f32>() + FACTOR_PRIOR)
                / (without.iter().sum::<f32>() + FACTOR_PRIOR);
            for era in 0..ERAS {
                let target = (observed[era] + ERA_PRIOR) / (without[era] + ERA_PRIOR / overall);
                factor[era] = (factor[era] * (target / factor[era]).powf(STEP)).clamp(1e-3, 1e3);
            }
        }

        let mut outlasting = [0.0; ERAS];
        for bucket in (0..AGES).rev() {
            let exposure =
                tally.exposure[bucket] + outlasting[self.era_of[bucket]] * self.width(bucket);
            // One more sample that outlasts the bucket keeps a thin one from looking certain.
            let target = tally.reuses[bucket] / (exposure + self.width(bucket));
            self.base[bucket] += (target - self.base[bucket]) / 2.0;
            add(&mut outlasting, tally.ended[bucket]);
        }
        self.horizon =
            tally.reuses.iter().rposition(|&reuses| reuses > 0.0).map_or(0, |last| last + 1);

        let (total, mut before) = (tally.reuses.iter().sum::<f32>().max(1.0), 0.0);
        for bucket in 0..AGES {
            let era = (((before + tally.reuses[bucket] / 2.0) / total * ERAS as f32) as usize)
                .min(ERAS - 1);
            before += tally.reuses[bucket];
            self.era_of[bucket] = era;
            self.accrued[bucket + 1] = self.accrued[bucket];
            self.accrued[bucket + 1][era] += self.base[bucket] * self.width(bucket);
        }
    }

    #[inline]
    fn factor(&self, class: Class) -> ByEra {
        let factors = self.factors.iter().zip(class.values()).map(|(values, value)| values[value]);
        factors.fold([1.0; ERAS], |product, factor| {
            std::array::from_fn(|era| product[era] * factor[era])
        })
    }

    /// The bucket of an age, and how far into it the age is.
    #[inline]
    fn bucket(&self, age: u64) -> (usize, f32) {
        let age = (age as f32).min(self.starts[AGES] * 0.999);
        let bucket = self.starts.partition_point(|&start| start <= age) - 1;
        (bucket, age - self.starts[bucket])
    }

    fn width(&self, bucket: usize) -> f32 {
        self.starts[bucket + 1] - self.starts[bucket]
    }
}

#[inline]
fn add(totals: &mut ByEra, terms: ByEra) {
    totals.iter_mut().zip(terms).for_each(|(total, term)| *total += term);
}
