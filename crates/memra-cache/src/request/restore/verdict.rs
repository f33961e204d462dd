//! Whether a restore verified, and whether its engine knows.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use memra_pinned::wait::Completion;

use super::Dependency;
use crate::request::runtime::Runtime;
use crate::transfer::job::Job;
use crate::{Error, Result, Tier};

/// The result of a restore.
#[derive(Clone, Debug)]
#[must_use = "fewer tokens may be good than were leased"]
pub struct Restored {
    pub(crate) outcome: Outcome,
    pub(crate) verdict: Arc<Verdict>,
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Outcome {
    pub(crate) by_tier: [usize; 4],
    pub(crate) failure: Option<Failure>,
}

/// Where a restore went wrong, in tokens.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Failure {
    /// The first token whose memory is not as promised.
    pub(crate) start: usize,
    /// How far a prompt must agree with the restored one to make use of that memory.
    pub(crate) end: usize,
}

impl Outcome {
    pub(crate) fn tokens(&self) -> usize {
        self.by_tier.iter().sum()
    }
}

impl Restored {
    /// How many tokens' state is in place and verified. The engine computes from there on.
    ///
    /// At 0, state planes may hold anything, and the engine starts them afresh.
    pub fn tokens(&self) -> usize {
        self.verdict.seen.store(true, Ordering::Release);
        self.outcome.tokens()
    }

    /// How many of those tokens came from `tier`.
    pub fn tokens_from(&self, tier: Tier) -> usize {
        self.outcome.by_tier[tier as usize]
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
    /// The engine has read how many tokens are good.
    seen: AtomicBool,
    /// The engine asked to compute on layers before they were verified.
    pub(crate) overlapped: AtomicBool,
}

impl Verdict {
    /// After a failure: whether the engine has been told, and has computed nothing from it.
    pub(crate) fn is_acknowledged(&self) -> bool {
        self.seen.load(Ordering::Acquire) && !self.overlapped.load(Ordering::Acquire)
    }

    /// What a store must wait for before it can know whether its state is sound.
    pub(crate) fn pending(&self) -> &[Completion] {
        self.job.get().map_or(&[], |job| &job.completions)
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
            return Err(self.refuse_unverified());
        }
        on.retain(|dependency| dependency.is_sound() != Some(true));
        Ok(on)
    }

    pub(crate) fn refuse_unverified(&self) -> Error {
        self.book.lock().stats.refusals.unverified += 1;
        Error::Unverified
    }
}
