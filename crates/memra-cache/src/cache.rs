//! The cache's handle, and what it does apart from any one request.

mod requests;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use crate::backend::Disk;
use crate::builder::check_share;
use crate::index::Hint;
use crate::model::Generation;
use crate::request::Runtime;
use crate::tiering::Tiers;
use crate::{Builder, CacheEvents, Error, Layout, Model, Result, Scope, Stats, WriteLimit};

/// A prefix cache over device memory, pinned host memory and the tiers below.
///
/// Clones are handles to one cache, and any thread may use one. When the last clone, lease and
/// block table have been dropped, its threads stop and its folder is given up. Its memory is freed
/// once the work in flight has run too.
///
/// Calls that move bytes take a stream, or a slice with one stream for each of the layout's devices,
/// in any order and repeated or not. They queue their work behind what is on it, and return a ticket.
/// No call waits for a device, a disk, a server or another request unless it says that it blocks.
#[derive(Clone, Debug)]
pub struct Cache {
    pub(crate) runtime: Arc<Runtime>,
    pub(crate) disk: Option<Arc<Disk>>,
    /// The current generation of each model, by name.
    pub(crate) models: Arc<Mutex<HashMap<String, Arc<Generation>>>>,
    pub(crate) layout_digest: [u8; 32],
}

impl Cache {
    /// Starts describing a cache for `layout`.
    pub fn builder(layout: &Layout) -> Builder {
        Builder::new(layout)
    }

    /// The layout that it was built for.
    pub fn layout(&self) -> &Layout {
        self.runtime.layout()
    }

    pub(crate) fn tiers(&self) -> &Arc<Tiers> {
        &self.runtime.tiers
    }

    /// Gives the scope for a model whose weights have just been loaded.
    ///
    /// This starts a new generation of that name. Earlier scopes for it miss and store nothing from
    /// now on, and their entries are dropped, those being stored too. The disk and remote tiers go
    /// by the fingerprint instead, so the same weights find their state again.
    pub fn load_model(&self, model: Model) -> Result<Scope> {
        let scope = Scope::first(model, self.layout_digest, self.runtime.id.clone());
        scope.check(&self.runtime.id)?;
        let generation = &scope.owner.generation;
        if !self.tiers().backends.is_empty() && generation.model.fingerprint.is_empty() {
            return Err(Error::NoFingerprint(generation.model.name.clone()));
        }
        let mut models = self.models.lock();
        if let Some(old) = models.insert(generation.model.name.clone(), generation.clone()) {
            let mut index = self.tiers().lock_last();
            old.end();
            index.discard_trees(|owner| owner.generation.has_ended());
        }
        drop(models);
        tracing::debug!(model = generation.model.name, "a model was loaded");
        Ok(scope)
    }

    /// Drops everything of one tenant's, in every tier, stores in flight included.
    ///
    /// It blocks until the disk has forgotten. In the remote tier the values become unreachable for
    /// every machine, and then expire. After an error, call it again.
    ///
    /// A request that is still running, and has not stored yet, may store its prompt afterwards.
    pub fn purge(&self, tenant: &str) -> Result<()> {
        self.runtime.purge(Some(tenant))
    }

    /// Drops everything in the device and host tiers. What is leased goes when its lease does.
    pub fn clear(&self) {
        self.tiers().lock_last().purge(None);
    }

    /// Drops everything in every tier, as after new weights in training. Leases and block tables
    /// from before the call store nothing more.
    ///
    /// It blocks like a [`purge`](Self::purge) of every tenant, and like one it reaches all that
    /// share the remote store, whatever their model.
    pub fn clear_all(&self) -> Result<()> {
        self.runtime.purge(None)
    }

    /// Sets the share of each tier, from 0 to 1, that one tenant may have. A tenant that is over
    /// it gives way at its next store.
    pub fn set_tenant_share(&self, tenant: &str, share: f64) -> Result<()> {
        check_share(share)?;
        self.tiers().lock().set_share(tenant, share);
        self.tiers().backends.iter().for_each(|backend| backend.set_share(tenant, share));
        Ok(())
    }

    /// Changes the disk tier's budget. It blocks while it evicts what no longer fits.
    pub fn set_disk_budget(&self, bytes: u64) -> Result<()> {
        self.disk()?.set_budget(bytes)
    }

    /// Changes the [limit on the disk tier's writes](Builder::disk_write_limit), or lifts it, as for
    /// a last flush.
    pub fn set_disk_write_limit(&self, limit: Option<WriteLimit>) -> Result<()> {
        self.disk().map(|disk| disk.set_write_limit(limit))
    }

    fn disk(&self) -> Result<&Disk> {
        self.disk
            .as_deref()
            .ok_or_else(|| Error::Configuration("this cache has no disk tier".into()))
    }

    /// Hints that this conversation is over. What no other prompt shares of it is evicted first,
    /// unless it is used again.
    pub fn hint_finished(&self, scope: &Scope, tokens: &[u32]) -> Result<()> {
        self.hint(scope, tokens, Hint::Over)
    }

    /// Hints that what is cached of this prefix will be wanted for so long. Until then it is
    /// evicted only when nothing else can be.
    pub fn hint_keep(&self, scope: &Scope, tokens: &[u32], duration: Duration) -> Result<()> {
        self.hint(scope, tokens, Hint::KeepUntil(self.tiers().now().saturating_add(duration)))
    }

    fn hint(&self, scope: &Scope, tokens: &[u32], hint: Hint) -> Result<()> {
        let prompt = self.runtime.prompt(scope, tokens)?;
        self.tiers().lock().hint(&prompt, hint);
        self.tiers().backends.iter().for_each(|backend| backend.hint(&prompt, hint));
        Ok(())
    }

    /// Blocks until the work queued so far has run and its bookkeeping is done, and the lower tiers
    /// have been written as far as they were going to be.
    pub fn settle(&self) -> Result<()> {
        self.runtime.settle()
    }

    /// Writes every resident entry that the disk and remote tiers lack, and syncs the disk.
    ///
    /// It blocks, and unlike the writes that follow each store it never gives up for being behind.
    /// If it succeeds, the disk has every one of them. A disk that is too small, or that reaches its
    /// write limit, takes the most recently used, and the result is [`Error::Unwritten`]. A remote
    /// store has taken every one, and may evict as it likes.
    pub fn flush(&self) -> Result<()> {
        self.settle()?;
        self.runtime.spillers.flush(self.tiers())
    }

    /// Empties the device tier of all that is not leased, into the host tier as far as that has
    /// room. The memory stays the cache's. Blocks while entries move.
    pub fn demote(&self) -> Result<()> {
        self.runtime.reap();
        self.tiers().demote()
    }

    /// Frees at least `bytes` on each device, or as much as is not leased, and returns how much.
    ///
    /// The policy chooses what is demoted. Memory goes in slabs of 1/256 to 1/64 of the budget.
    /// Blocks while entries move, and CUDA waits for the device when it frees memory.
    pub fn reclaim(&self, bytes: u64) -> Result<u64> {
        self.runtime.reap();
        self.tiers().reclaim(bytes)
    }

    /// Takes back up to `bytes` on each device of what [`reclaim`](Self::reclaim) freed, and
    /// returns how much.
    pub fn regrow(&self, bytes: u64) -> Result<u64> {
        self.tiers().regrow(bytes)
    }

    /// The counters and contents now. It takes time for each tenant, but holds up no lookup.
    pub fn stats(&self) -> Stats {
        self.runtime.reap();
        Stats::of(self.tiers())
    }

    /// Takes the events since the last call. There are none unless [`Builder::events`] asked.
    pub fn take_events(&self) -> CacheEvents {
        let [events, _] = self.events(false);
        events
    }

    /// Like [`take_events`](Self::take_events), and gives an event for each copy that is cached now
    /// instead. Use it to start again after a gap. Lookups wait while it lists the entries.
    pub fn snapshot_events(&self) -> CacheEvents {
        let [_, snapshot] = self.events(true);
        snapshot
    }

    /// The events since they were last taken, and if asked, the snapshot that follows them.
    pub(crate) fn events(&self, with_snapshot: bool) -> [CacheEvents; 2] {
        self.runtime.reap();
        let mut taken = self.tiers().lock().take_events(with_snapshot);
        let on_disk = self.disk.iter().flat_map(|disk| disk.take_events(with_snapshot));
        taken.iter_mut().zip(on_disk).for_each(|(taken, more)| taken.append(more));
        taken
    }
}
