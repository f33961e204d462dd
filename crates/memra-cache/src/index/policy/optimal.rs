use std::time::Duration;

use super::{Candidate, Occasion, Policy, Ranked, Step, Visit};
use crate::index::TenantId;
use crate::index::{NodeId, NodeMap};

/// Belady's rule, for planning only: evicts the leaf whose next use is furthest off.
#[derive(Debug)]
pub(crate) struct Optimal {
    /// For each request and each of its pages, how soon that page is next used. 0 is never.
    future: std::vec::IntoIter<Vec<u32>>,
    urgency: NodeMap<u32>,
    leaves: Ranked<u32>,
}

impl Optimal {
    pub(crate) fn new(future: Vec<Vec<u32>>) -> Self {
        Self { future: future.into_iter(), urgency: NodeMap::default(), leaves: Ranked::default() }
    }
}

impl Policy for Optimal {
    fn visit(&mut self, visit: &Visit<'_>) {
        if visit.occasion != Occasion::Lookup {
            for (id, urgency) in visit.entries().zip(self.future.next().unwrap_or_default()) {
                self.urgency.grow_to(id)[0] = urgency;
            }
        }
    }

    fn offer(&mut self, candidate: Candidate) {
        self.leaves.insert(self.urgency.grow_to(candidate.id)[0], candidate);
    }

    fn withdraw(&mut self, candidate: Candidate) {
        self.leaves.remove(self.urgency[candidate.id], candidate);
    }

    fn victim(&mut self, tenant: Option<TenantId>, _now: Duration) -> Option<NodeId> {
        self.leaves.first(tenant).map(|(_, id)| id)
    }

    fn forget(&mut self, _step: Step, _depth: usize) {}
}
