//! A scheduler's hold on a hit, and the jobs that it makes of it.

use std::sync::Arc;

use serde::de::DeserializeOwned;

use super::connection::Connection;
use super::pending::{Pending, pending};
use crate::model::{HitRules, Kind, Prompt};
use crate::service::protocol::{
    CheckpointDescription, Hit, Job, LeaseRequest, Offer, Request, Tokens,
};
use crate::{
    Checkpoint, Error, Layout, LoadStatus, Metadata, Plane, Restored, Result, Scope, Stored,
};

/// The cached start of a prompt, which the owner keeps until this is dropped or its process dies.
///
/// It is the shared cache's form of [`crate::Lease`]. It belongs to one connection: once that is
/// lost, restores and stores give [`Error::Disconnected`], and the prompt must be looked up again.
///
/// [`truncate`](Self::truncate), [`restore`](Self::restore) and the stores block for a round trip to
/// the owner. What the owner refuses arrives as [`Error::Owner`], whichever variant an in-process
/// cache would give, so match on [`Error::kind`].
#[derive(Debug)]
pub struct Lease {
    layout: Layout,
    scope: Scope,
    /// The tokens that the owner was last sent.
    sent: Vec<u32>,
    prompt_tokens: usize,
    /// The connection and the lease's number there, unless the lookup found no owner.
    held: Option<(Arc<Connection>, u64)>,
    tokens: usize,
    matched_tokens: usize,
    checkpoint: Option<Checkpoint>,
    status: LoadStatus,
    /// The hit that the load will leave.
    loaded: Option<Pending<Hit>>,
    metadata: Metadata,
    reply_tokens: usize,
}

impl Lease {
    pub(super) fn miss(layout: &Layout, scope: &Scope, prompt: &[u32]) -> Self {
        Self {
            layout: layout.clone(),
            scope: scope.clone(),
            sent: prompt.to_vec(),
            prompt_tokens: prompt.len(),
            held: None,
            tokens: 0,
            matched_tokens: 0,
            checkpoint: None,
            status: LoadStatus::Resident,
            loaded: None,
            metadata: Metadata::new(),
            reply_tokens: 0,
        }
    }

    pub(super) fn look_up(&mut self, connection: Arc<Connection>, lookup: &Request) -> Result<()> {
        let (number, hit) = connection.numbered_call(lookup)?;
        self.held = Some((connection, number));
        self.update(Ok(hit));
        Ok(())
    }

    fn held(&self) -> Result<(&Connection, u64)> {
        self.held
            .as_ref()
            .map(|(connection, number)| (&**connection, *number))
            .ok_or(Error::Disconnected)
    }

    /// An error leaves no hit.
    fn update(&mut self, hit: Result<Hit>) {
        if hit.and_then(|hit| self.adopt(hit)).is_err() {
            (self.tokens, self.checkpoint) = (0, None);
            (self.status, self.loaded) = (LoadStatus::GaveUp, None);
        }
    }

    fn adopt(&mut self, hit: Hit) -> Result<()> {
        self.checkpoint =
            hit.checkpoint.map(|checkpoint| checkpoint.build(&self.layout)).transpose()?;
        (self.tokens, self.matched_tokens, self.status) =
            (hit.tokens, hit.matched_tokens, hit.status);
        let (connection, number) = self.held()?;
        let wait = || connection.start(&Request::Lease(number, LeaseRequest::Wait));
        self.loaded = (hit.status == LoadStatus::Loading).then(wait).transpose()?;
        Ok(())
    }

    /// The length of the hit. It can change until a load has [ended](Self::poll).
    pub fn tokens(&self) -> usize {
        self.tokens
    }

    /// See [`crate::Lease::matched_tokens`].
    pub fn matched_tokens(&self) -> usize {
        self.matched_tokens
    }

    /// The checkpoint that the hit ends at.
    pub fn checkpoint(&self) -> Option<&Checkpoint> {
        self.checkpoint.as_ref()
    }

    /// The positions in this prompt at which a checkpoint is worth storing, chosen as by
    /// [`crate::Lease::plan_checkpoints`]. It takes no round trip.
    ///
    /// The owner is not told of them, so they do not count in
    /// [`Probe::upcoming_tokens`](crate::Probe::upcoming_tokens).
    pub fn plan_checkpoints(&mut self, dropped_suffix: usize) -> Vec<usize> {
        let rules = HitRules::of(&self.layout, false);
        rules.plan_checkpoints(
            &self.scope,
            self.prompt_tokens,
            self.tokens,
            self.matched_tokens,
            dropped_suffix,
        )
    }

    /// How far the hit has loaded from the disk or the remote tier. It takes no round trip.
    ///
    /// Once that is no longer [`LoadStatus::Loading`], the hit is what arrived, and can be restored.
    pub fn poll(&mut self) -> LoadStatus {
        if let Some(hit) = self.loaded.as_mut().and_then(Pending::poll) {
            self.update(hit);
        }
        self.status
    }

    /// Blocks until the load has ended, and says how.
    pub fn wait(&mut self) -> LoadStatus {
        while let Some(loaded) = self.loaded.take() {
            self.update(loaded.wait());
        }
        self.status
    }

    /// Like [`wait`](Self::wait), on any executor. Dropping the future cancels nothing.
    pub async fn loaded(&mut self) -> LoadStatus {
        while let Some(loaded) = &mut self.loaded {
            let hit = loaded.arrival().await;
            self.update(hit);
        }
        self.status
    }

    /// Cuts the lease to its longest hit of at most `tokens`, and returns that length.
    ///
    /// It blocks for a round trip. If that fails, as when the owner has gone, the hit is 0 tokens.
    pub fn truncate(&mut self, tokens: usize) -> usize {
        let hit = self.held().and_then(|(connection, number)| {
            connection.call(&Request::Lease(number, LeaseRequest::Truncate(tokens)))
        });
        self.update(hit);
        self.tokens
    }

    /// Makes the job that restores the hit, for an engine that has its first `after` tokens already.
    /// The job keeps the hit even if the lease is dropped.
    ///
    /// It [polls](Self::poll) the lease, and gives [`Error::Loading`] until the load has ended.
    ///
    /// Give the job to every [rank](super::Rank::restore). The hit is good as far as all of them
    /// verified it. An error means that none of it is, and that a rank may still be writing to the
    /// request's blocks: that rank's own result says when it has stopped.
    pub fn restore(&mut self, after: usize) -> Result<(Job, Pending<Restored>)> {
        if self.poll() == LoadStatus::Loading {
            return Err(Error::Loading);
        }
        self.job(|verdict| LeaseRequest::Restore { start: after, verdict })
    }

    /// Makes the job that stores the whole pages of `tokens` that the cache lacks, as many as fit.
    /// The entries show once every [rank](super::Rank::store) has stored its part. If the job fails,
    /// a later store makes up for it.
    ///
    /// There is no job if there is nothing to copy, and the result is then ready at once.
    /// [`Stored::tokens`] is all the whole pages if they are cached already. It is fewer if there is
    /// no room, another store has yet to finish them, or the request's state has been purged.
    ///
    /// `tokens` must go on from the hit, and from what the lease has stored. A lease whose restore
    /// has not verified whole is refused: look the prompt up again once it has been recomputed.
    pub fn store(&mut self, tokens: &[u32]) -> Result<(Option<Job>, Pending<Stored>)> {
        self.offer(tokens, None)
    }

    /// Like [`store`](Self::store), with a checkpoint at the end of `tokens` if that is aligned.
    ///
    /// The checkpoint has the windows, and each state or logits plane that `bytes` gives a size.
    pub fn store_with_checkpoint(
        &mut self,
        tokens: &[u32],
        bytes: impl Fn(&Plane) -> Option<usize>,
    ) -> Result<(Option<Job>, Pending<Stored>)> {
        let prompt =
            Prompt { scope: &self.scope, tokens, rules: HitRules::of(&self.layout, false) };
        let size = |plane: &Plane| (plane.kind != Kind::Rows).then(|| bytes(plane)).flatten();
        let sizes = self.layout.planes().iter().map(size).collect();
        let checkpoint =
            Checkpoint::new(&self.layout, prompt.tail(), sizes, self.metadata.clone(), false);
        self.offer(tokens, Some(CheckpointDescription::of(&checkpoint)))
    }

    /// Sets what later checkpoints are stored with.
    pub fn set_metadata(&mut self, metadata: Metadata) {
        self.metadata = metadata;
    }

    /// See [`State::set_reply_tokens`](crate::State::set_reply_tokens).
    pub fn set_reply_tokens(&mut self, tokens: usize) {
        self.reply_tokens = tokens;
    }

    fn offer(
        &mut self,
        tokens: &[u32],
        checkpoint: Option<CheckpointDescription>,
    ) -> Result<(Option<Job>, Pending<Stored>)> {
        Tokens::check_len(tokens.len())?;
        let page_tokens = self.layout.page_tokens();
        let pages = self.sent.chunks_exact(page_tokens).zip(tokens.chunks_exact(page_tokens));
        let unchanged = pages.take_while(|(sent, given)| sent == given).count() * page_tokens;
        let rest = Tokens::new(&self.layout, &tokens[unchanged..])?;
        self.sent.truncate(unchanged);
        self.sent.extend_from_slice(&tokens[unchanged..]);
        let offer = Offer { unchanged, rest, checkpoint, reply_tokens: self.reply_tokens };
        self.job(|verdict| LeaseRequest::Store { offer, verdict })
    }

    /// Sends the `request` for a job, whose verdict is to come under the number that it is given.
    fn job<J: DeserializeOwned, T: DeserializeOwned>(
        &self,
        request: impl FnOnce(u64) -> LeaseRequest,
    ) -> Result<(J, Pending<T>)> {
        let ((connection, number), (slot, verdict)) = (self.held()?, pending());
        let call = connection.expect(slot);
        let job = connection.call(&Request::Lease(number, request(call)));
        Ok((job.inspect_err(|_| drop(connection.take(call)))?, verdict))
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        if let Some((connection, number)) = &self.held {
            connection.tell(&Request::Lease(*number, LeaseRequest::Release));
        }
    }
}
