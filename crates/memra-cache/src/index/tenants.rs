use std::collections::HashMap;
use std::ops::{Index, IndexMut};

/// A tenant's number, reused once it has nothing left.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) struct TenantId(u32);

/// What each tenant holds, and may hold.
#[derive(Debug)]
pub(crate) struct Tenants {
    accounts: Vec<Account>,
    by_name: HashMap<String, TenantId>,
    free: Vec<TenantId>,
    default_share: f64,
    shares: HashMap<String, f64>,
}

#[derive(Debug, Default)]
pub(crate) struct Account {
    pub(crate) name: String,
    pub(super) share: f64,
    pub(super) trees: usize,
    /// By level.
    pub(crate) bytes: [u64; 2],
    pub(super) evictable_bytes: [u64; 2],
}

impl Tenants {
    pub(super) fn new(default_share: f64) -> Self {
        Self {
            accounts: Vec::new(),
            by_name: HashMap::new(),
            free: Vec::new(),
            default_share,
            shares: HashMap::new(),
        }
    }

    /// Counts one more tree for the tenant.
    pub(super) fn open(&mut self, name: &str) -> TenantId {
        let id = self.by_name.get(name).copied().unwrap_or_else(|| {
            let id = self.free.pop().unwrap_or_else(|| {
                self.accounts.push(Account::default());
                TenantId(self.accounts.len() as u32 - 1)
            });
            let share = self.shares.get(name).copied().unwrap_or(self.default_share);
            self[id] = Account { name: name.to_owned(), share, ..Account::default() };
            self.by_name.insert(name.to_owned(), id);
            id
        });
        self[id].trees += 1;
        id
    }

    pub(super) fn close(&mut self, id: TenantId) {
        self[id].trees -= 1;
        if self[id].trees == 0 {
            let name = std::mem::take(&mut self[id].name);
            self.by_name.remove(&name);
            self.free.push(id);
        }
    }

    pub(crate) fn set_share(&mut self, name: &str, share: f64) {
        self.shares.insert(name.to_owned(), share);
        if let Some(&id) = self.by_name.get(name) {
            self[id].share = share;
        }
    }

    pub(crate) fn accounts(&self) -> impl Iterator<Item = &Account> {
        self.accounts.iter().filter(|account| account.trees > 0)
    }
}

impl Index<TenantId> for Tenants {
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
