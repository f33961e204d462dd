use std::time::Duration;

use super::{Candidate, Policy, Ranked, Step, Visit};
use crate::index::TenantId;
use crate::index::{NodeId, NodeMap};

/// Evicts the leaf that was visited longest ago.
#[derive(Debug, Default)]
pub(super) struct Lru {
    visits: u64,
    last_visit: NodeMap<u64>,
    leaves: Ranked<u64>,
}

impl Policy for Lru {
    fn visit(&mut self, visit: &Visit<'_>) {
        self.visits += 1;
        visit.entries().for_each(|id| self.last_visit.grow_to(id)[0] = self.visits);
    }

    fn offer(&mut self, candidate: Candidate) {
        self.leaves.insert(self.last_visit.grow_to(candidate.id)[0], candidate);
    }

    fn withdraw(&mut self, candidate: Candidate) {
        self.leaves.remove(self.last_visit[candidate.id], candidate);
    }

    fn victim(&mut self, tenant: Option<TenantId>, _now: Duration) -> Option<NodeId> {
        self.leaves.first(tenant).map(|(_, id)| id)
    }

    fn forget(&mut self, _step: Step, _depth: usize) {}
}
