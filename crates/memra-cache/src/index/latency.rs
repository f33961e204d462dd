//! How long the cache's work takes.

use std::time::Duration;

const BOUNDS: usize = 25;

/// A histogram of each kind of work's duration.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "service", derive(serde::Serialize, serde::Deserialize))]
#[non_exhaustive]
pub struct Latencies {
    /// Calls to [`lookup`](crate::Cache::lookup).
    pub lookup: Histogram,
    /// Loads from a lower tier, from the hit being found until its last entry came or was given up.
    pub load: Histogram,
    /// Restores that verified any tokens, from the call until the cache saw their result.
    pub restore: Histogram,
    /// Stores that added any entries, from the call until those could be hit.
    pub store: Histogram,
}

/// Durations, in buckets whose bounds double from a microsecond to 17 seconds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "service", derive(serde::Serialize, serde::Deserialize))]
pub struct Histogram {
    counts: [u64; BOUNDS + 1],
    sum: Duration,
}

impl Histogram {
    /// Each bound, and how many durations were at most that.
    pub fn buckets(&self) -> impl Iterator<Item = (Duration, u64)> {
        (0..BOUNDS).zip(self.counts).scan(0, |total, (bucket, count)| {
            *total += count;
            Some((Duration::from_micros(1 << bucket), *total))
        })
    }

    /// How many durations there were, those beyond the last bound included.
    pub fn count(&self) -> u64 {
        self.counts.iter().sum()
    }

    /// Their sum.
    pub fn sum(&self) -> Duration {
        self.sum
    }

    pub(crate) fn add(&mut self, duration: Duration) {
        let bucket = duration.as_nanos().div_ceil(1000).next_power_of_two().ilog2() as usize;
        self.counts[bucket.min(BOUNDS)] += 1;
        self.sum = self.sum.saturating_add(duration);
    }
}
