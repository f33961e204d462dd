use std::collections::BTreeMap;
use std::time::Duration;

use super::{Candidate, Occasion, Policy, Ranked, Step, Visit};
use crate::index::TenantId;
use crate::index::{NodeId, NodeMap};

/// An entry starts on probation, and a lookup that reaches it protects it. Leaves on probation go
/// first. When too many are protected, those visited longest ago return to probation.
///
/// A visit's entries return together, as a group, so that costs nothing for each entry.
#[derive(Debug)]
pub(super) struct Segmented {
    visits: u64,
    entries: NodeMap<Entry>,
    /// How many entries each visit is the last to have protected, while they stay so.
    groups: BTreeMap<u64, usize>,
    protected: usize,
    most_protected: usize,
    /// Leaves that were never reused, and the rest, by last visit.
    leaves: [Ranked<u64>; 2],
}

#[derive(Clone, Copy, Debug, Default)]
struct Entry {
    last_visit: u64,
    reused: bool,
}

impl Segmented {
    pub(super) fn new(pages: usize) -> Self {
        Self {
            visits: 0,
            entries: NodeMap::default(),
            groups: BTreeMap::new(),
            protected: 0,
            most_protected: pages * 4 / 5,
            leaves: Default::default(),
        }
    }

    /// Clears an entry's record, and returns whether it had been reused.
    fn take(&mut self, id: NodeId) -> bool {
        let Entry { last_visit, reused } = std::mem::take(&mut self.entries.grow_to(id)[0]);
        if reused && let Some(count) = self.groups.get_mut(&last_visit) {
            (*count, self.protected) = (*count - 1, self.protected - 1);
            if *count == 0 {
                self.groups.remove(&last_visit);
            }
        }
        reused
    }
}

impl Policy for Segmented {
    fn resize(&mut self, pages: usize) {
        self.most_protected = Self::new(pages).most_protected;
    }

    fn visit(&mut self, visit: &Visit<'_>) {
        self.visits += 1;
        let mut count = 0;
        for id in visit.entries() {
            let reused = self.take(id) || visit.occasion == Occasion::Lookup;
            self.entries[id] = Entry { last_visit: self.visits, reused };
            count += usize::from(reused);
        }
        if count > 0 {
            self.groups.insert(self.visits, count);
            self.protected += count;
        }
        while self.protected > self.most_protected
            && let Some((_, count)) = self.groups.pop_first()
        {
            self.protected -= count;
        }
    }

    fn offer(&mut self, candidate: Candidate) {
        let entry = self.entries.grow_to(candidate.id)[0];
        self.leaves[usize::from(entry.reused)].insert(entry.last_visit, candidate);
    }

    fn withdraw(&mut self, candidate: Candidate) {
        let entry = self.entries[candidate.id];
        self.leaves[usize::from(entry.reused)].remove(entry.last_visit, candidate);
    }

    fn victim(&mut self, tenant: Option<TenantId>, _now: Duration) -> Option<NodeId> {
        let [fresh, reused] = self.leaves.each_mut().map(|leaves| leaves.first(tenant));
        let unprotected = reused.filter(|(visit, _)| !self.groups.contains_key(visit));
        fresh.into_iter().chain(unprotected).min().or(reused).map(|(_, id)| id)
    }

    fn forget(&mut self, step: Step, _depth: usize) {
        self.take(step.id);
    }
}
