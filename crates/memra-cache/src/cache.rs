use std::sync::Arc;
use std::time::Duration;

use crate::builder::check_share;
use crate::index::{Hint, Index, Level, Prompt};
use crate::request::runtime::Runtime;
use crate::{Builder, CacheEvents, Layout, Model, Result, Scope, Stats};

/// A prefix cache over device memory, pinned host memory and the tiers below.
///
/// Clones are handles to one cache, and any thread may use one. Its memory is freed when the last
/// handle, lease and ticket have gone.
///
/// Calls that move bytes take a stream, or a slice with one stream for each of the layout's devices,
/// in any order and repeated or not. They queue their work behind what is on it, and return a ticket.
#[derive(Clone, Debug)]
pub struct Cache {
    pub(crate) shared: Arc<Runtime>,
}

impl Cache {
    /// Starts describing a cache for `layout`.
    pub fn builder(layout: &Layout) -> Builder {
        Builder::new(layout)
    }

    /// The layout that it was built for.
    pub fn layout(&self) -> &Layout {
        &self.shared.layout
    }

    /// Gives the scope for a model whose weights have just been loaded.
    ///
    /// This starts a new generation of that name. Earlier scopes for it miss and store nothing from
    /// now on, and their entries are dropped, those being stored too. The disk and remote tiers go
    /// by the fingerprint instead, so the same weights find their state again.
    pub fn load_model(&self, model: Model) -> Result<Scope> {
        let shared = &self.shared;
        let scope = Scope::first(model, shared.layout_digest, shared.id.clone());
        scope.check(&shared.id)?;
        let generation = &scope.owner.generation;
        if shared.lower.exists() && generation.model.fingerprint.is_empty() {
            return Err(crate::Error::NoFingerprint(generation.model.name.clone()));
        }
        let mut models = shared.models.lock();
        if let Some(old) = models.insert(generation.model.name.clone(), generation.clone()) {
            let mut book = shared.book();
            old.end();
            book.discard_trees(|owner| owner.generation.has_ended());
        }
        drop(models);
        tracing::debug!(model = generation.model.name, "a model was loaded");
        Ok(scope)
    }

    /// Drops everything of one tenant's, in every tier, stores in flight included.
    ///
    /// It blocks until the disk has forgotten. In the remote tier the values become unreachable for
    /// every machine, and then expire. After an error, call it again.
    pub fn purge(&self, tenant: &str) -> Result<()> {
        let purge_memory = || self.shared.book().discard_trees(|owner| owner.tenant == tenant);
        purge_memory();
        let purged = self.shared.purge_lower(tenant);
        purge_memory();
        purged
    }

    /// Drops everything in the device and host tiers. What is leased goes when its lease does.
    pub fn clear(&self) {
        self.shared.book().discard_trees(|_| true);
    }

    /// Sets the share of each tier, from 0 to 1, that one tenant may have. A tenant that is over
    /// it gives way at its next store.
    pub fn set_tenant_share(&self, tenant: &str, share: f64) -> Result<()> {
        check_share(share)?;
        self.each_book(|book| book.tenants.set_share(tenant, share));
        Ok(())
    }

    /// Hints that this conversation is over. What no other prompt shares of it is evicted first,
    /// unless it is used again.
    pub fn hint_finished(&self, scope: &Scope, tokens: &[u32]) -> Result<()> {
        self.hint(scope, tokens, |_| Hint::Over)
    }

    /// Hints that what is cached of this prefix will be wanted for so long. Until then it is
    /// evicted only when nothing else can be.
    pub fn hint_keep(&self, scope: &Scope, tokens: &[u32], duration: Duration) -> Result<()> {
        self.hint(scope, tokens, |now| Hint::KeepUntil(now.saturating_add(duration)))
    }

    fn hint(
        &self,
        scope: &Scope,
        tokens: &[u32],
        hint: impl FnOnce(Duration) -> Hint,
    ) -> Result<()> {
        let prompt = self.prompt(scope, tokens)?;
        let hint = hint((self.shared.clock)());
        self.each_book(|book| book.hint(&prompt, hint));
        Ok(())
    }

    fn each_book(&self, change: impl Fn(&mut Index)) {
        change(&mut self.shared.book());
        self.shared.lower.disk.iter().for_each(|(disk, _)| disk.with_book(&change));
    }

    /// Blocks until the work queued so far has run and its bookkeeping is done, and the lower tiers
    /// have been written as far as they were going to be.
    pub fn settle(&self) -> Result<()> {
        let shared = &self.shared;
        shared.retry_releases();
        shared.settle_jobs();
        let last_batch = shared.book().seal();
        shared.finish_moves(last_batch)?;
        shared.finish_spills();
        shared.check_alive()
    }

    /// The counters and contents now.
    pub fn stats(&self) -> Stats {
        self.shared.reap();
        let (grid, book) = (&self.shared.memory.grid, self.shared.book.lock());
        let mut stats = book.stats.clone();
        for (level, frame_bytes) in
            Level::BOTH.into_iter().zip([grid.device_frames.iter().sum(), grid.host_frame])
        {
            book.describe(level, level.tier(), frame_bytes, &mut stats);
        }
        drop(book);
        self.shared.lower.disk.iter().for_each(|(disk, _)| disk.describe(&mut stats));
        stats
    }

    /// Takes the events since the last call. There are none unless [`Builder::events`] asked.
    pub fn take_events(&self) -> CacheEvents {
        self.shared.reap();
        self.shared.book.lock().journal.take()
    }

    pub(crate) fn prompt<'a>(&self, scope: &'a Scope, tokens: &'a [u32]) -> Result<Prompt<'a>> {
        self.shared.prompt(scope, tokens)
    }
}

impl Runtime {
    /// The longest prompt, in tokens.
    pub(crate) const MAX_TOKENS: usize = 1 << 30;

    pub(crate) fn prompt<'a>(&self, scope: &'a Scope, tokens: &'a [u32]) -> Result<Prompt<'a>> {
        self.check_alive()?;
        scope.check(&self.id)?;
        crate::Error::check_limit("a prompt's length in tokens", tokens.len(), Self::MAX_TOKENS)?;
        Ok(Prompt::new(&self.layout, scope, tokens))
    }
}
