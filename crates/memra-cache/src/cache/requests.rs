//! The calls that a scheduler makes for its requests.

use std::time::Duration;

use memra_core::Stream;

use crate::{
    BlockTable, Cache, Lease, Place, Prefetch, Probe, RestoreBatch, Result, Scope, Sharing, Stored,
    Ticket, Tier,
};

impl Cache {
    /// Finds the longest hit for `prompt`, and leases it. A miss is a lease of no tokens.
    ///
    /// It never waits for a device or a disk. What only the disk has starts on its way to the host
    /// tier, and is part of the hit as far as that tier has room. [`Lease::poll`] tells when it is
    /// there.
    pub fn lookup(&self, scope: &Scope, prompt: &[u32]) -> Result<Lease> {
        Ok(self.runtime.lookup(&self.runtime.prompt(scope, prompt)?, None, |_| ()))
    }

    /// Like [`lookup`](Self::lookup), and also asks the remote tier, in the background and for at
    /// most `timeout`. What that delivers joins the hit when [`Lease::poll`] says the load has ended.
    pub fn lookup_remote(&self, scope: &Scope, prompt: &[u32], timeout: Duration) -> Result<Lease> {
        Ok(self.runtime.lookup(&self.runtime.prompt(scope, prompt)?, Some(timeout), |_| ()))
    }

    /// What [`lookup`](Self::lookup) would find now, for a scheduler. It pins nothing, counts
    /// nothing and changes no eviction order.
    pub fn probe(&self, scope: &Scope, prompt: &[u32]) -> Result<Probe> {
        Ok(self.runtime.probe(&self.runtime.prompt(scope, prompt)?))
    }

    /// Starts bringing the longest hit for `prompt` from the disk and remote tiers into the host
    /// tier, for a later [`lookup`](Self::lookup). The remote tier is given up on after `timeout`.
    ///
    /// Unlike a lease, it does not keep what has arrived from being evicted.
    pub fn prefetch(&self, scope: &Scope, prompt: &[u32], timeout: Duration) -> Result<Prefetch> {
        Ok(self.runtime.prefetch(&self.runtime.prompt(scope, prompt)?, timeout))
    }

    /// Starts making sure that the remote tier has what memory has of one prompt, as a machine that
    /// prefills does before another decodes. Call it once the prompt's store has landed.
    ///
    /// The prompt cannot be evicted meanwhile. It waits its turn behind earlier stores' writes, and
    /// unlike a [`flush`](Self::flush) it asks about no other prompt.
    ///
    /// ```
    /// # async fn hand_over(cache: &memra_cache::Cache, scope: &memra_cache::Scope, prompt: &[u32]) -> memra_cache::Result<()> {
    /// let shared = cache.share(scope, prompt)?.await?;
    /// // Now `lookup_remote` on the other machine finds that many tokens.
    /// # Ok(()) }
    /// ```
    pub fn share(&self, scope: &Scope, tokens: &[u32]) -> Result<Sharing> {
        self.runtime.share(&self.runtime.prompt(scope, tokens)?)
    }

    /// Starts a batch of restores.
    ///
    /// ```
    /// # use memra_cache::{Cache, Result, Scope, State};
    /// # use memra_core::Stream;
    /// # fn admit(cache: &Cache, scope: &Scope, requests: &[(Vec<u32>, State)], stream: &Stream) -> Result<()> {
    /// let mut batch = cache.batch();
    /// for (prompt, state) in requests {
    ///     batch.add(&mut cache.lookup(scope, prompt)?, state)?; // the batch pins the hit too
    /// }
    /// for (restored, (prompt, _)) in batch.launch(stream)?.wait()?.iter().zip(requests) {
    ///     let to_prefill = &prompt[restored.tokens()..];
    /// }
    /// # Ok(()) }
    /// ```
    pub fn batch<'a>(&self) -> RestoreBatch<'a> {
        RestoreBatch::new(&self.runtime)
    }

    /// Queues storing the state of `tokens`, behind the work on `streams`.
    ///
    /// It copies the whole pages that the cache lacks, as many as fit. If a state, window or logits
    /// plane is bound and the position is aligned, it stores a checkpoint too. Where a hit needs
    /// that checkpoint and it cannot fit, nothing is stored or evicted.
    ///
    /// `tokens` ends with the layout's [lookahead](crate::Layout::lookahead): tokens that are known
    /// and not yet consumed. Later work on the same streams may reuse the memory. The entries show
    /// once the copy has run, whatever becomes of the ticket.
    ///
    /// To find what is new it must match all of `tokens`, which takes about as long as a lookup.
    /// A request that stores as it grows is spared that by [`Lease::store`].
    pub fn store<'a>(
        &self,
        scope: &Scope,
        tokens: &[u32],
        place: impl Into<Place<'a>>,
        streams: impl AsRef<[Stream]>,
    ) -> Result<Ticket<Stored>> {
        self.runtime.store(&self.runtime.prompt(scope, tokens)?, place.into(), streams.as_ref())
    }

    /// [`BlockTable::publish`] for every request of a step, each with its tokens, in one launch and
    /// with no checkpoints. The ticket has a result for each. If one is refused, none is published.
    pub fn publish<'a>(
        &self,
        tables: impl IntoIterator<Item = (&'a mut BlockTable, &'a [u32])>,
        streams: impl AsRef<[Stream]>,
    ) -> Result<Ticket<Vec<Stored>>> {
        let tables = tables.into_iter().map(|(table, tokens)| (table, tokens, Place::NONE));
        self.runtime.publish(tables.collect(), streams.as_ref(), |stored| stored)
    }

    /// Queues saving a preempted request's whole state, partial page included, in the host tier.
    ///
    /// The ticket gives a lease, which resumes the request like any hit. Nothing else can hit it,
    /// and its memory is freed with the lease. `position` is how many tokens the state has consumed.
    pub fn park<'a>(
        &self,
        scope: &Scope,
        position: usize,
        place: impl Into<Place<'a>>,
        streams: impl AsRef<[Stream]>,
    ) -> Result<Ticket<Lease>> {
        self.runtime.park(scope, position, place.into(), streams.as_ref())
    }

    /// How many of the pool's blocks a table could [`grow`](BlockTable::grow) by now: those that are
    /// free, and those whose pages can be evicted. It takes constant time. Without a pool, it is how
    /// many pages the device tier could take.
    pub fn free_blocks(&self) -> usize {
        self.runtime.reap();
        let index = self.tiers().lock();
        (index.available(Tier::Device) / u64::from(index.page_cost().frames[Tier::Device])) as usize
    }
}
