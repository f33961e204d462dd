//! How long cache calls hold the scheduler's thread.

use std::time::Instant;

/// The time of each call, in microseconds.
#[derive(Default)]
pub(super) struct Calls(Vec<f32>);

/// Times in microseconds.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Percentiles {
    pub(super) p50: f32,
    pub(super) p99: f32,
    pub(super) max: f32,
}

impl Calls {
    pub(super) fn time<T>(&mut self, call: impl FnOnce() -> T) -> T {
        let start = Instant::now();
        let result = call();
        self.0.push(start.elapsed().as_secs_f32() * 1e6);
        result
    }

    pub(super) fn percentiles(&mut self) -> Percentiles {
        self.0.sort_unstable_by(f32::total_cmp);
        let at = |percent: usize| {
            let rank = (self.0.len() * percent).div_ceil(100);
            self.0.get(rank.saturating_sub(1)).copied().unwrap_or(0.0)
        };
        Percentiles { p50: at(50), p99: at(99), max: at(100) }
    }
}

#[test]
fn percentiles_go_by_rank() {
    let percentiles = Calls((1..=200u8).rev().map(f32::from).collect()).percentiles();
    assert_eq!(percentiles, Percentiles { p50: 100.0, p99: 198.0, max: 200.0 });
    assert_eq!(Calls::default().percentiles().max, 0.0);
}
