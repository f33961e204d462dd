use std::time::{Duration, Instant};

use super::{Clock, Completion, Error, Estimator, Outcome, Plan};

/// How one call site waits: a [`Plan`], and perhaps a sleep predicted from its earlier waits.
///
/// ```
/// use memra_pinned::wait::{Error, Plan, Ticket, Waiter};
///
/// let mut decode_step = Waiter::predicting(Plan::default());
/// for step in 0..3 {
///     let mut ticket: Ticket<u32> = Ticket::ready(step);
///     assert_eq!(ticket.wait_with(&mut decode_step)?, step);
/// }
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone, Debug, Default)]
pub struct Waiter {
    plan: Plan,
    estimator: Option<Estimator>,
}

impl Waiter {
    /// Follows `plan` as it is.
    pub const fn new(plan: Plan) -> Self {
        Self { plan, estimator: None }
    }

    /// Follows `plan` after a sleep that an [`Estimator`] predicts.
    pub const fn predicting(plan: Plan) -> Self {
        Self { plan, estimator: Some(Estimator::new()) }
    }

    pub(super) fn wait(&mut self, completions: &[Completion]) -> Result<(), Error> {
        let mut plan = self.plan;
        if let Some(estimator) = &self.estimator {
            plan = plan.after_sleep(estimator.predict());
        }
        if !completions.iter().all(Completion::runs_unasked) {
            plan = plan.backstop_every(Duration::ZERO);
        }
        let outcome = plan.run(completions, &SystemClock::new())?;
        if let Some(estimator) = &mut self.estimator {
            estimator.observe(outcome);
        }
        match outcome {
            Outcome::TimedOut(timeout) => Err(Error::Timeout(timeout)),
            Outcome::Finished(_) | Outcome::Overslept => Ok(()),
        }
    }
}

/// The operating system's monotonic [`Clock`].
#[derive(Clone, Copy, Debug)]
pub struct SystemClock(Instant);

impl SystemClock {
    /// A clock that reads zero now.
    pub fn new() -> Self {
        Self(Instant::now())
    }
}

impl Default for SystemClock {
    fn default() -> Self {
        Self::new()
    }
}

impl Clock for SystemClock {
    fn now(&self) -> Duration {
        self.0.elapsed()
    }

    fn sleep(&self, duration: Duration) {
        std::thread::sleep(duration);
    }
}
