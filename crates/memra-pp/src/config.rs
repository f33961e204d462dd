use std::time::Duration;

use crate::Error;
use crate::error::in_range;
use crate::label::MOST_BYTES;

const MOST_SLOTS: u64 = 256;

/// How a boundary is built.
#[derive(Clone, Debug)]
#[must_use]
pub struct Config {
    pub(crate) slots: usize,
    pub(crate) planned_bytes: usize,
    pub(crate) host_bounce: bool,
    pub(crate) probe_every: u64,
    pub(crate) timeout: Duration,
}

impl Config {
    /// Two slots of 4 MiB, the best route, a probe every 8,192 copies, and a timeout of a minute.
    pub const fn new() -> Self {
        Self {
            slots: 2,
            planned_bytes: 4 << 20,
            host_bounce: false,
            probe_every: 8192,
            timeout: Duration::from_secs(60),
        }
    }

    /// How many payloads the sender may be ahead, from 1 to 256.
    pub const fn slots(self, slots: usize) -> Self {
        Self { slots, ..self }
    }

    /// The size of each slot at first. A larger payload, of up to 64 GiB, makes its slot grow.
    pub const fn planned_bytes(self, planned_bytes: usize) -> Self {
        Self { planned_bytes, ..self }
    }

    /// Sends everything through the host. No peer copy is ever issued, and NCCL is not loaded.
    pub const fn host_bounce(self, host_bounce: bool) -> Self {
        Self { host_bounce, ..self }
    }

    /// How many copies pass between run-time probes. Zero turns them off.
    pub const fn probe_every(self, copies: u64) -> Self {
        Self { probe_every: copies, ..self }
    }

    /// The longest that a call waits for the other end, or for a probe's copy. A copy is always
    /// given two seconds.
    pub const fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    pub(crate) fn check(&self) -> Result<(), Error> {
        in_range("the number of slots", self.slots, 1, MOST_SLOTS)?;
        in_range("the planned bytes", self.planned_bytes, 0, MOST_BYTES)
    }
}

impl Default for Config {
    fn default() -> Self {
        Self::new()
    }
}
