//! The candidates, ready for either rule.

use std::collections::HashMap;

use super::lottery::Lottery;
use crate::index::NodeId;
use crate::index::TenantId;
use crate::index::policy::{Candidate, Ranked};

#[derive(Debug, Default)]
pub(super) struct Leaves {
    by_recency: Ranked<u64>,
    all: Lottery<NodeId>,
    /// Built when a tenant first reaches a quota.
    by_tenant: Option<HashMap<TenantId, Lottery<NodeId>>>,
    streak: Option<Streak>,
}

/// A victim's parent is usually of the same run, and so is the next victim. It then waits here,
/// and never enters the sets.
#[derive(Debug)]
struct Streak {
    run: u64,
    among: Option<TenantId>,
    next: Option<Candidate>,
}

impl Leaves {
    pub(super) fn insert(&mut self, candidate: Candidate, run: u64) {
        if let Some(streak) =
            self.streak.as_mut().filter(|streak| streak.run == run && streak.next.is_none())
        {
            streak.next = Some(candidate);
            return;
        }
        self.by_recency.insert(run, candidate);
        self.all.insert(candidate.id);
        if let Some(by_tenant) = &mut self.by_tenant {
            by_tenant.entry(candidate.tenant).or_default().insert(candidate.id);
        }
    }

    pub(super) fn remove(&mut self, candidate: Candidate, run: u64) {
        if self
            .streak
            .as_mut()
            .and_then(|streak| streak.next.take_if(|next| next.id == candidate.id))
            .is_some()
        {
            return;
        }
        self.by_recency.remove(run, candidate);
        self.all.remove(candidate.id);
        if let Some(by_tenant) = &mut self.by_tenant
            && let Some(theirs) = by_tenant.get_mut(&candidate.tenant)
        {
            theirs.remove(candidate.id);
            if theirs.is_empty() {
                by_tenant.remove(&candidate.tenant);
            }
        }
    }

    /// The leaf with a low `score`, or with none, the least recent.
    pub(super) fn choose(
        &mut self,
        among: Option<TenantId>,
        score: Option<impl Fn(NodeId) -> super::lottery::Score>,
    ) -> Option<NodeId> {
        if let Some(next) = self
            .streak
            .as_ref()
            .filter(|streak| streak.among == among)
            .and_then(|streak| streak.next)
        {
            return Some(next.id);
        }
        self.end_streak();
        let Some(score) = score else { return self.by_recency.first(among).map(|(_, id)| id) };
        let Some(tenant) = among else { return self.all.lowest(score) };
        let by_tenant = self.by_tenant.get_or_insert_with(|| {
            let mut by_tenant = HashMap::<_, Lottery<_>>::new();
            self.by_recency
                .iter()
                .for_each(|(id, tenant)| by_tenant.entry(tenant).or_default().insert(id));
            by_tenant
        });
        by_tenant.get_mut(&tenant)?.lowest(score)
    }

    pub(super) fn start_streak(&mut self, run: u64, among: Option<TenantId>) {
        self.streak.get_or_insert(Streak { run, among, next: None });
    }

    pub(super) fn end_streak(&mut self) {
        if let Some(Streak { run, next: Some(next), .. }) = self.streak.take() {
            self.insert(next, run);
        }
    }
}
