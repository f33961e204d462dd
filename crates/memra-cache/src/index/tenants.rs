//! What each tenant holds, and may hold.

use std::collections::{BTreeSet, HashMap};
use std::ops::{IndexMut, Range};
use std::sync::Arc;

use super::{ByTier, Index, NodeId, Tier};

/// A tenant's number, which is reused once it has nothing left.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) struct TenantId(u32);

#[derive(Debug)]
pub(super) struct Tenants {
    accounts: Vec<Account>,
    by_name: HashMap<Arc<str>, TenantId>,
    free: Vec<TenantId>,
    default_share: f64,
    shares: HashMap<String, f64>,
    pub(super) are_shares_suspended: bool,
    /// The root of each live tree, so that a purge need not look at other tenants'.
    pub(super) roots: BTreeSet<(TenantId, NodeId)>,
}

#[derive(Debug, Default)]
pub(super) struct Account {
    name: Arc<str>,
    pub(super) share: f64,
    /// How many trees and holds refer to it.
    pub(super) users: usize,
    pub(super) bytes: ByTier<u64>,
    pub(super) evictable_bytes: ByTier<u64>,
    /// The frames of its entries and of its block tables.
    pub(super) frames: ByTier<u64>,
    pub(super) evictable_frames: ByTier<u64>,
}

/// What one tenant has.
pub(crate) struct Usage {
    pub(crate) tenant: Arc<str>,
    pub(crate) bytes: ByTier<u64>,
    /// The device frames that it keeps from being evicted.
    pub(crate) busy_frames: u64,
}

impl Tenants {
    pub(super) fn new(default_share: f64) -> Self {
        Self {
            accounts: Vec::new(),
            by_name: HashMap::new(),
            free: Vec::new(),
            default_share,
            shares: HashMap::new(),
            are_shares_suspended: false,
            roots: BTreeSet::new(),
        }
    }

    /// Counts one more user of the tenant's account.
    pub(super) fn open(&mut self, name: &str) -> TenantId {
        let id = self.by_name.get(name).copied().unwrap_or_else(|| {
            let id = self.free.pop().unwrap_or_else(|| {
                self.accounts.push(Account::default());
                TenantId(self.accounts.len() as u32 - 1)
            });
            let share = self.shares.get(name).copied().unwrap_or(self.default_share);
            self[id] = Account { name: name.into(), share, ..Account::default() };
            self.by_name.insert(self[id].name.clone(), id);
            id
        });
        self[id].users += 1;
        id
    }

    pub(super) fn close(&mut self, id: TenantId) {
        self[id].users -= 1;
        if self[id].users == 0 {
            let name = std::mem::take(&mut self[id].name);
            self.by_name.remove(&name);
            self.free.push(id);
        }
    }

    pub(super) fn roots_of(&self, name: &str) -> Vec<NodeId> {
        let Some(&tenant) = self.by_name.get(name) else { return Vec::new() };
        let from_its_first = self.roots.range((tenant, NodeId::FIRST)..);
        from_its_first.take_while(|(owner, _)| *owner == tenant).map(|&(_, root)| root).collect()
    }

    #[cfg(feature = "testing")]
    pub(super) fn ids(&self) -> impl Iterator<Item = TenantId> {
        self.by_name.values().copied()
    }
}

impl Index {
    pub(crate) fn set_share(&mut self, tenant: &str, share: f64) {
        self.tenants.shares.insert(tenant.to_owned(), share);
        if let Some(&id) = self.tenants.by_name.get(tenant) {
            self.tenants[id].share = share;
        }
    }

    /// While this is set, no tenant is held to its share.
    pub(crate) fn suspend_shares(&mut self, suspended: bool) {
        self.tenants.are_shares_suspended = suspended;
    }

    /// Adds the tenants with these numbers to `usage`. Returns whether there are higher numbers.
    pub(crate) fn usage(&self, numbers: Range<usize>, usage: &mut Vec<Usage>) -> bool {
        let accounts = self.tenants.accounts.iter().take(numbers.end).skip(numbers.start);
        usage.extend(accounts.filter(|account| account.users > 0).map(|account| Usage {
            tenant: account.name.clone(),
            bytes: account.bytes,
            busy_frames: account.frames[Tier::Device] - account.evictable_frames[Tier::Device],
        }));
        numbers.end < self.tenants.accounts.len()
    }
}

impl std::ops::Index<TenantId> for Tenants {
    type Output = Account;

    fn index(&self, id: TenantId) -> &Account {
        &self.accounts[id.0 as usize]
    }
}

impl IndexMut<TenantId> for Tenants {
    fn index_mut(&mut self, id: TenantId) -> &mut Account {
        &mut self.accounts[id.0 as usize]
    }
}
