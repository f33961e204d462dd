use std::collections::{BTreeMap, BTreeSet};

use super::Candidate;
use crate::index::NodeId;
use crate::index::TenantId;

/// Candidates in the order of a rank, overall and for each tenant.
#[derive(Debug, Default)]
pub(crate) struct Ranked<R> {
    all: BTreeMap<(R, NodeId), TenantId>,
    /// Built when a tenant first reaches a quota, so that caches without quotas do not pay for it.
    by_tenant: Option<BTreeSet<(TenantId, R, NodeId)>>,
}

/// The default rank must be the lowest.
impl<R: Copy + Default + Ord> Ranked<R> {
    pub(crate) fn insert(&mut self, rank: R, Candidate { id, tenant, .. }: Candidate) {
        self.all.insert((rank, id), tenant);
        if let Some(by_tenant) = &mut self.by_tenant {
            by_tenant.insert((tenant, rank, id));
        }
    }

    pub(crate) fn remove(&mut self, rank: R, Candidate { id, tenant, .. }: Candidate) {
        self.all.remove(&(rank, id));
        if let Some(by_tenant) = &mut self.by_tenant {
            by_tenant.remove(&(tenant, rank, id));
        }
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = (NodeId, TenantId)> {
        self.all.iter().map(|(&(_, id), &tenant)| (id, tenant))
    }

    pub(crate) fn last(&self) -> Option<NodeId> {
        self.all.keys().next_back().map(|&(_, id)| id)
    }

    pub(crate) fn first(&mut self, tenant: Option<TenantId>) -> Option<(R, NodeId)> {
        let Some(tenant) = tenant else { return self.all.keys().next().copied() };
        let sort = || self.all.iter().map(|(&(rank, id), &tenant)| (tenant, rank, id)).collect();
        let by_tenant = self.by_tenant.get_or_insert_with(sort);
        let &(owner, rank, id) = by_tenant.range((tenant, R::default(), NodeId::FIRST)..).next()?;
        (owner == tenant).then_some((rank, id))
    }
}
