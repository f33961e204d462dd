//! Whether a restore verified, and whether its engine knows.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use super::Runtime;
use super::guard::Dependency;
use crate::error::{Error, Result};
use crate::index::{ByTier, Tier};
use crate::transfer::Job;

/// The result of a restore.
#[derive(Clone, Debug)]
#[cfg_attr(feature = "service", derive(serde::Serialize, serde::Deserialize))]
#[must_use = "fewer tokens may be good than were leased"]
pub struct Restored {
    pub(crate) outcome: Outcome,
    #[cfg_attr(feature = "service", serde(skip))]
    pub(crate) verdict: Arc<Verdict>,
}

#[derive(Clone, Copy, Debug, Default)]
#[cfg_attr(feature = "service", derive(serde::Serialize, serde::Deserialize))]
pub(crate) struct Outcome {
    /// The tokens of the pages that the engine had already.
    pub(crate) skipped: usize,
    pub(crate) by_tier: ByTier<usize, 4>,
    pub(crate) failure: Option<Failure>,
}

/// Where a restore went wrong, in tokens.
#[derive(Clone, Copy, Debug)]
#[cfg_attr(feature = "service", derive(serde::Serialize, serde::Deserialize))]
pub(crate) struct Failure {
    /// The first token whose memory is not as promised.
    pub(crate) start: usize,
    /// How far a prompt must agree with the restored one to make use of that memory.
    pub(crate) end: usize,
}

impl Outcome {
    pub(crate) fn tokens(&self) -> usize {
        self.skipped + self.by_tier.0.iter().sum::<usize>()
    }
}

impl Restored {
    pub(super) fn of(verdict: Arc<Verdict>) -> Self {
        Self { outcome: verdict.outcome.get().copied().unwrap_or_default(), verdict }
    }

    /// How many tokens' state is in place and verified. The engine computes from there on.
    ///
    /// At 0, state planes may hold anything, and the engine starts them afresh.
    pub fn tokens(&self) -> usize {
        self.verdict.seen.store(true, Ordering::Release);
        self.outcome.tokens()
    }

    /// How many of those tokens came from `tier`. Pages that the engine [had already](crate::Place::after)
    /// come from none.
    pub fn tokens_from(&self, tier: Tier) -> usize {
        self.outcome.by_tier[tier]
    }

    /// Whether fewer tokens are good than were leased: an entry failed its check, or was purged or
    /// replaced since the lookup or the last [`truncate`](crate::Lease::truncate).
    pub fn failed(&self) -> bool {
        self.outcome.failure.is_some()
    }
}

/// Ties what an engine later stores to the restore that it computed from.
#[derive(Debug, Default)]
pub(crate) struct Verdict {
    pub(crate) job: OnceLock<Arc<Job>>,
    pub(crate) outcome: OnceLock<Outcome>,
    /// Whether the engine has read how many tokens are good.
    seen: AtomicBool,
    /// Whether the engine asked to compute on layers before they were verified.
    pub(crate) overlapped: AtomicBool,
}

impl Verdict {
    /// After a failure: whether the engine has been told, and has computed nothing from it.
    fn is_acknowledged(&self) -> bool {
        self.seen.load(Ordering::Acquire) && !self.overlapped.load(Ordering::Acquire)
    }

    /// Whether no store need depend on it any more.
    pub(crate) fn is_harmless(&self) -> bool {
        self.outcome
            .get()
            .is_some_and(|outcome| outcome.failure.is_none() || self.is_acknowledged())
    }
}

impl Runtime {
    /// Refuses state from a restore that failed, and returns those whose result is still to come.
    pub(crate) fn check_sound(&self, mut on: Vec<Dependency>) -> Result<Vec<Dependency>> {
        if on.iter().any(|dependency| dependency.is_sound() == Some(false)) {
            self.tiers.lock().count(|counters| counters.refusals.unverified += 1);
            return Err(Error::Unverified);
        }
        on.retain(|dependency| dependency.is_sound() != Some(true));
        Ok(on)
    }
}
