//! The order in which a tier's unpinned leaves go: the engine's hints first, then the policy.

use std::time::Duration;

use super::policy::{Candidate, Policy, Ranked};
use super::{NodeId, TenantId};

/// What the engine has said of an entry's future.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Hint {
    /// Its conversation has ended.
    Over,
    KeepUntil(Duration),
}

#[derive(Debug)]
pub(super) struct Candidates {
    pub(super) policy: Box<dyn Policy>,
    over: Ranked<()>,
    kept: Ranked<Duration>,
}

impl Candidates {
    pub(super) fn new(policy: Box<dyn Policy>) -> Self {
        Self { policy, over: Ranked::default(), kept: Ranked::default() }
    }

    pub(super) fn offer(&mut self, candidate: Candidate, hint: Option<Hint>) {
        match hint {
            None => self.policy.offer(candidate),
            Some(Hint::Over) => self.over.insert((), candidate),
            Some(Hint::KeepUntil(until)) => self.kept.insert(until, candidate),
        }
    }

    /// `hint` is the one that the candidate was offered with.
    pub(super) fn withdraw(&mut self, candidate: Candidate, hint: Option<Hint>) {
        match hint {
            None => self.policy.withdraw(candidate),
            Some(Hint::Over) => self.over.remove((), candidate),
            Some(Hint::KeepUntil(until)) => self.kept.remove(until, candidate),
        }
    }

    /// A candidate that need be kept no longer.
    pub(super) fn expired(&mut self, now: Duration) -> Option<NodeId> {
        self.kept.first(None).filter(|&(until, _)| until <= now).map(|(_, id)| id)
    }

    /// The next to go of those that the engine has not asked to keep.
    pub(super) fn willing(&mut self, tenant: Option<TenantId>, now: Duration) -> Option<NodeId> {
        let over = self.over.first(tenant).map(|((), id)| id);
        over.or_else(|| self.policy.victim(tenant, now))
    }

    /// The next to go. What is being kept goes only when nothing else can.
    pub(super) fn victim(&mut self, tenant: Option<TenantId>, now: Duration) -> Option<NodeId> {
        self.willing(tenant, now).or_else(|| Some(self.kept.first(tenant)?.1))
    }
}
