//! Finds the size at which a tier reaches some number of hits, in few plays of the trace.

use std::collections::BTreeMap;

use anyhow::Result;

/// The search stops within one part in this many of the size.
const PRECISION: u64 = 50;
/// A curve that so many estimates have not settled has steps in it, and is bisected instead.
const MOST_ESTIMATES: usize = 8;

/// Hits by size, which are taken to grow with it. Each size is played once.
pub(super) struct Search<F> {
    known: BTreeMap<u64, u64>,
    /// The hits of a tier that never evicts.
    pub(super) most_hits: u64,
    play: F,
}

impl<F: FnMut(u64) -> Result<u64>> Search<F> {
    /// A tier of the `ample` size has room for everything, and then has `most_hits`.
    pub(super) fn new(ample: u64, most_hits: u64, play: F) -> Self {
        Self { known: [(0, 0), (ample, most_hits)].into(), most_hits, play }
    }

    /// About the smallest size that reaches `wanted` hits, if any does. It tries `guess` first.
    pub(super) fn smallest(&mut self, wanted: u64, guess: u64) -> Result<Option<u64>> {
        let margin = |size: u64| (size / PRECISION).max(1);
        let mut plays = 0;
        while let Some((&enough, _)) = self.known.iter().find(|&(_, &hits)| hits >= wanted) {
            let short = self.known.range(..enough).next_back().map_or(0, |(&size, _)| size);
            if enough - short <= margin(enough) {
                return Ok(Some(enough));
            }
            let estimate = if plays == 0 { Some(guess) } else { self.estimate(wanted) };
            let next = estimate
                .filter(|size| plays < MOST_ESTIMATES && (short..=enough).contains(size))
                .unwrap_or(short.midpoint(enough));
            // A good estimate is soon next to a known size, and one margin past it ends the search.
            let next = next.max(short.saturating_add(margin(short))).min(enough - margin(enough));
            self.known.insert(next, (self.play)(next)?);
            plays += 1;
        }
        Ok(None)
    }

    /// Misses fall about exponentially with size, so this draws a line through the logarithms of
    /// the two counts of misses that are nearest to the wanted one.
    fn estimate(&self, wanted: u64) -> Option<u64> {
        let log_misses = |hits: u64| (self.most_hits.saturating_sub(hits) as f64).ln();
        let point =
            |(&size, &hits): (&u64, &u64)| (size as f64, log_misses(hits) - log_misses(wanted));
        let mut points: Vec<_> = self.known.iter().map(point).collect();
        points.retain(|(_, error)| error.is_finite());
        points.sort_by(|a, b| a.1.abs().total_cmp(&b.1.abs()));
        let &[(size, error), (other_size, other_error)] = points.first_chunk()?;
        let estimate = size - error * (other_size - size) / (other_error - error);
        estimate.is_finite().then_some(estimate as u64)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const AMPLE: u64 = 1 << 20;

    #[test]
    fn any_guess_finds_a_size_that_is_enough_and_barely_so() {
        let curves: [fn(u64) -> u64; 3] =
            [|size| size, |size| size.isqrt() << 10, |size| size - size % 4096];
        for (curve, guess) in curves.into_iter().flat_map(|c| [0, 700, u64::MAX].map(|g| (c, g))) {
            let mut search = Search::new(AMPLE, AMPLE, |size| Ok(curve(size)));
            for wanted in [1, 7, 1000, 900_000, AMPLE] {
                let size = search.smallest(wanted, guess).unwrap().unwrap();
                let less = size - (size / PRECISION).max(1);
                assert!(curve(size) >= wanted && curve(less) < wanted, "{wanted}: {size}");
            }
            assert_eq!(search.smallest(AMPLE + 1, guess).unwrap(), None);
        }
    }

    #[test]
    fn a_smooth_curve_takes_few_plays() {
        let mut plays = 0;
        let mut search = Search::new(AMPLE, AMPLE, |size| {
            plays += 1;
            Ok(AMPLE - (AMPLE as f64 * (-(size as f64 / 1e4).powf(0.7)).exp()) as u64)
        });
        search.smallest(AMPLE * 9 / 10, AMPLE / 16).unwrap();
        assert!(plays <= 5, "{plays}");
    }
}
