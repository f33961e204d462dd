//! What the requests of one cache have in common.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use parking_lot::Mutex;

use super::guard::Guards;
use super::prefills::Prefills;
use super::table::Release;
use crate::error::{Error, Result};
use crate::model::{CacheId, HitRules, Layout, Prompt, Scope};
use crate::tiering::{Loader, Spillers, Tiers};
use crate::transfer::Jobs;

/// The longest prompt, in tokens.
pub(super) const MAX_TOKENS: usize = 1 << 30;

/// Only the engine's own handles keep this alive: clones of the cache, leases and block tables.
/// Work in flight and background threads keep just the parts that they use. So dropping the last
/// handle closes the cache there and then.
pub(crate) struct Runtime {
    pub(crate) id: CacheId,
    pub(crate) tiers: Arc<Tiers>,
    pub(crate) spillers: Arc<Spillers>,
    pub(super) rules: HitRules,
    pub(super) loader: Arc<Loader>,
    pub(super) jobs: Jobs,
    pub(super) guards: Guards,
    pub(super) prefills: Prefills,
    /// Blocks of dropped tables whose streams could not be marked at the time.
    pub(super) unreleased: Mutex<Vec<Release>>,
    /// How many times every tier has been cleared.
    clears: AtomicU64,
}

impl Runtime {
    /// `io_timeout` bounds a load.
    pub(crate) fn start(tiers: Arc<Tiers>, io_timeout: Duration) -> Result<Self> {
        Ok(Self {
            id: CacheId::default(),
            rules: HitRules::of(&tiers.memory.layout, tiers.memory.pool().is_some()),
            loader: Loader::start(&tiers, io_timeout)?,
            spillers: Arc::new(Spillers::start(&tiers)?),
            tiers,
            jobs: Jobs::default(),
            guards: Guards::default(),
            prefills: Prefills::default(),
            unreleased: Mutex::default(),
            clears: AtomicU64::new(0),
        })
    }

    pub(crate) fn layout(&self) -> &Layout {
        &self.tiers.memory.layout
    }

    pub(crate) fn prompt<'a>(&self, scope: &'a Scope, tokens: &'a [u32]) -> Result<Prompt<'a>> {
        self.tiers.devices.check_alive()?;
        scope.check(&self.id)?;
        Error::check_limit("a prompt's length in tokens", tokens.len(), MAX_TOKENS)?;
        Ok(Prompt { scope, tokens, rules: self.rules })
    }

    /// Does the bookkeeping of all work that has landed. It never waits for a device.
    pub(crate) fn reap(&self) {
        self.retry_releases();
        self.jobs.reap();
        self.tiers.reap_moves();
    }

    /// Blocks until the work queued so far has run and been written through.
    pub(crate) fn settle(&self) -> Result<()> {
        self.retry_releases();
        self.jobs.settle();
        self.tiers.settle()?;
        self.spillers.drain();
        self.tiers.devices.check_alive()
    }

    /// Drops everything of one tenant's, or with none, of everyone's, in every tier.
    pub(crate) fn purge(&self, tenant: Option<&str>) -> Result<()> {
        self.clears.fetch_add(tenant.is_none().into(), Ordering::SeqCst);
        self.tiers.lock_last().purge(tenant);
        let purged = self.loader.purge(tenant);
        self.tiers.lock_last().purge(tenant);
        purged
    }

    pub(super) fn clears(&self) -> u64 {
        self.clears.load(Ordering::SeqCst)
    }
}

impl Drop for Runtime {
    fn drop(&mut self) {
        self.tiers.close();
    }
}

impl fmt::Debug for Runtime {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.tiers.fmt(f)
    }
}
