//! Ways to wait. This file uses only `core`.

use core::time::Duration;

/// Naps are this fraction of the time waited so far, so that lateness stays in proportion.
const NAP_DIVISOR: u32 = 64;
const SHORTEST_NAP: Duration = Duration::from_micros(10);
/// A core that idles longer goes cold, and the next launch from it takes five times as long.
const LONGEST_NAP: Duration = Duration::from_micros(120);
/// Beside a sleep this long a cold core costs nothing, so it is taken in one piece.
const LONG_SLEEP: Duration = Duration::from_millis(20);

/// Work that a [`Plan`] can wait for.
pub trait CompletionPort {
    /// A device fault.
    type Error;

    /// Whether the word in memory says that the work is done. Costs a load.
    fn word_arrived(&self) -> bool;

    /// Asks the driver whether the work is done, without blocking.
    fn query(&self) -> Result<bool, Self::Error>;

    /// Sleeps until the work is done.
    fn block(&self) -> Result<(), Self::Error>;
}

/// Time, as a [`Plan`] sees it.
pub trait Clock {
    /// The time since some fixed moment. It never goes back.
    fn now(&self) -> Duration;

    /// Gives up the core for at least `duration`.
    fn sleep(&self, duration: Duration);
}

/// How a [`Plan`] learns that the work is done.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Method {
    /// Sleep until woken. The driver's sleep has no timeout, so a plan with one naps instead.
    Block,
    /// Ask the driver over and over.
    Poll,
    /// Watch the word, and ask the driver now and then as a backstop.
    Watch,
}

/// One wait: an optional sleep, then a [`Method`], within an optional timeout.
///
/// The default watches the word, and starts napping after a millisecond.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct Plan {
    method: Method,
    sleep: Duration,
    spin: Duration,
    backstop: Duration,
    timeout: Option<Duration>,
}

/// How a wait ended, short of a fault.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Outcome {
    /// The work finished after this long.
    Finished(Duration),
    /// The work finished at some time during the plan's sleep.
    Overslept,
    /// The work had not finished when this timeout ran out.
    TimedOut(Duration),
}

impl Plan {
    /// Waits by `method`, with no sleep, no naps and no timeout.
    pub const fn new(method: Method) -> Self {
        let backstop = Duration::from_micros(500);
        Self { method, sleep: Duration::ZERO, spin: Duration::MAX, backstop, timeout: None }
    }

    /// Sleeps this long first, in naps that keep the core warm, unless the work ends sooner.
    pub const fn after_sleep(self, sleep: Duration) -> Self {
        Self { sleep, ..self }
    }

    /// Spins for only this long, then takes naps of at most 120 microseconds between looks.
    pub const fn spin_for(self, spin: Duration) -> Self {
        Self { spin, ..self }
    }

    /// How often [`Method::Watch`] asks the driver. The default is 500 microseconds.
    pub const fn backstop_every(self, backstop: Duration) -> Self {
        Self { backstop, ..self }
    }

    /// Gives up after this long, the sleep included.
    pub const fn timeout(self, timeout: Duration) -> Self {
        Self { timeout: Some(timeout), ..self }
    }

    /// Waits for `port`.
    pub fn run<P: CompletionPort + ?Sized>(
        &self,
        port: &P,
        clock: &impl Clock,
    ) -> Result<Outcome, P::Error> {
        if port.word_arrived() {
            return Ok(Outcome::Finished(Duration::ZERO));
        }
        let start = clock.now();
        let elapsed = || clock.now().saturating_sub(start);
        let limit = self.timeout.unwrap_or(Duration::MAX);
        while let Some(left) = self.sleep.min(limit).checked_sub(elapsed())
            && !left.is_zero()
        {
            clock.sleep(if left >= LONG_SLEEP {
                left - LONG_SLEEP / 16
            } else {
                left.min(LONGEST_NAP)
            });
            if self.look(port)? {
                return Ok(Outcome::Overslept);
            }
        }
        // With a lost write, a sleep that is too long would pass for work, and be predicted longer.
        if self.method == Method::Watch && !self.sleep.is_zero() && port.query()? {
            return Ok(Outcome::Overslept);
        }
        let spin_until = match self.method {
            Method::Block if self.timeout.is_none() => {
                return port.block().map(|()| Outcome::Finished(elapsed()));
            }
            Method::Block => Duration::ZERO,
            Method::Poll | Method::Watch => elapsed().saturating_add(self.spin),
        };
        let mut asked_at = elapsed();
        while !self.look(port)? {
            let now = elapsed();
            // The driver has the last word on a timeout, in case the write was lost.
            if now >= limit || now.saturating_sub(asked_at) >= self.backstop {
                if port.query()? {
                    break;
                }
                asked_at = now;
            }
            if now >= limit {
                return Ok(Outcome::TimedOut(limit));
            } else if now >= spin_until {
                clock.sleep((now / NAP_DIVISOR).clamp(SHORTEST_NAP, LONGEST_NAP).min(limit - now));
            } else {
                core::hint::spin_loop();
            }
        }
        Ok(Outcome::Finished(elapsed()))
    }

    fn look<P: CompletionPort + ?Sized>(&self, port: &P) -> Result<bool, P::Error> {
        if self.method == Method::Watch { Ok(port.word_arrived()) } else { port.query() }
    }
}

impl Default for Plan {
    fn default() -> Self {
        Self::new(Method::Watch).spin_for(Duration::from_millis(1))
    }
}
