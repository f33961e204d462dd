//! Predicting how long a wait can sleep. This file uses only `core`.

use core::time::Duration;

use super::Outcome;

const WINDOW: usize = 16;
/// Covers a timer's slack and the time that an idle core takes to wake.
const LEAST_MARGIN: Duration = Duration::from_micros(250);
/// After each wait that woke in time, the margin loses this fraction of its excess.
const RECOVERY_DIVISOR: u32 = 8;

/// Predicts, for one call site, how long the next wait can sleep without being late.
///
/// The prediction is the shortest of the last sixteen waits, less a margin. Oversleeping doubles
/// the margin, and makes the next wait stay awake to measure the work afresh.
#[derive(Clone, Debug)]
pub struct Estimator {
    recent: [Option<Duration>; WINDOW],
    next: usize,
    margin: Duration,
    stay_awake: bool,
}

impl Estimator {
    /// An estimator that has seen nothing, and so predicts no sleep.
    pub const fn new() -> Self {
        Self { recent: [None; WINDOW], next: 0, margin: LEAST_MARGIN, stay_awake: true }
    }

    /// How long to sleep first. Zero when a sleep would not be worth its risk.
    pub fn predict(&self) -> Duration {
        let shortest = self.recent.iter().flatten().min().copied().unwrap_or_default();
        let sleep = shortest.saturating_sub(self.margin);
        if self.stay_awake || sleep < LEAST_MARGIN / 2 { Duration::ZERO } else { sleep }
    }

    /// Learns from a wait that followed the prediction.
    pub fn observe(&mut self, outcome: Outcome) {
        self.stay_awake = !matches!(outcome, Outcome::Finished(_));
        match outcome {
            Outcome::Finished(waited) => {
                self.recent[self.next] = Some(waited);
                self.next = (self.next + 1) % WINDOW;
                self.margin -= (self.margin - LEAST_MARGIN) / RECOVERY_DIVISOR;
            }
            Outcome::Overslept => self.margin = self.margin.saturating_mul(2),
            Outcome::TimedOut(_) => {}
        }
    }
}

impl Default for Estimator {
    fn default() -> Self {
        Self::new()
    }
}
