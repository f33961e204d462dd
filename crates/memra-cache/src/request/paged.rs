//! The cache as a paged engine's block manager.

mod blocks;

use std::sync::Arc;

pub(crate) use blocks::Blocks;
use blocks::Claim;
use memra_core::Stream;

use crate::index::node_map::NodeId;
use crate::index::{Frames, Index, Prompt, Role};
use crate::request::restore::{Dependency, Verdict};
use crate::request::runtime::{Entry, Runtime};
use crate::transfer::launch::wait_for;
use crate::{Error, Lease, Place, Result, Scope, Stored, Ticket, Tier};

/// A running request's blocks of the [`Pool`]: its hit, shared and read-only, then its own.
///
/// Dropping it frees its unpublished blocks and lets the rest be evicted, once the work queued so
/// far on every stream that it has been given has run.
#[derive(Debug)]
pub struct BlockTable {
    shared: Arc<Runtime>,
    scope: Scope,
    blocks: Vec<u32>,
    owned: Arc<Blocks>,
    /// Until it has been verified, or the table has been cut to what was.
    restore: Option<Arc<Verdict>>,
}

impl BlockTable {
    /// Also returns the batch of moves that must run before the table's own blocks are written.
    pub(crate) fn for_hit(
        lease: &Lease,
        entries: &[Entry],
        restore: &Arc<Verdict>,
    ) -> Result<(Self, u64)> {
        let shared = &lease.shared;
        let in_pool = entries.iter().take_while(|entry| entry.is_device_page());
        let mut blocks: Vec<u32> = in_pool.flat_map(|entry| entry.frames.iter()).collect();
        let missing = lease.tokens().div_ceil(shared.layout.page_tokens()) - blocks.len();
        let (fresh, last_batch) = shared.take_blocks(missing)?;
        blocks.extend(fresh.iter());
        let last_page = lease.hold.as_ref().and_then(|hold| {
            let mut book = shared.book.lock();
            let page = Some(book.page_at(hold.node, usize::MAX))
                .filter(|&id| book.tree[id].role == Role::Page)?;
            book.pin(page);
            Some(page)
        });
        let owned = Blocks::new(
            shared,
            Claim { private: fresh.iter().collect(), last_page, abandoned: Vec::new() },
        );
        let (shared, scope, restore) = (shared.clone(), lease.scope.clone(), Some(restore.clone()));
        Ok((Self { shared, scope, blocks, owned, restore }, last_batch))
    }

    pub(crate) fn owned(&self) -> &Arc<Blocks> {
        &self.owned
    }

    /// The blocks, in the order of their tokens.
    pub fn blocks(&self) -> &[u32] {
        &self.blocks
    }

    /// Adds writable blocks until the table covers `tokens`. Work queued on `streams` from now on
    /// may write them.
    ///
    /// It evicts what it must, or fails with [`Error::NoRoom`] having evicted nothing. After a
    /// restore that [failed](crate::Restored::failed), it first cuts the table to the tokens that
    /// were good, so call it before computing.
    pub fn grow(&mut self, tokens: usize, streams: impl AsRef<[Stream]>) -> Result<()> {
        let streams = self.shared.streams(streams.as_ref())?;
        self.owned.used_on(&streams);
        self.check_restore(true)?;
        let missing =
            tokens.div_ceil(self.shared.layout.page_tokens()).saturating_sub(self.blocks.len());
        if missing == 0 {
            return Ok(());
        }
        let (fresh, last_batch) = self.shared.take_blocks(missing)?;
        if let Err(error) =
            self.shared.moves_through(last_batch).and_then(|moves| wait_for(&streams, &moves))
        {
            let mut book = self.shared.book.lock();
            fresh.iter().for_each(|block| book.give_back_block(block));
            return Err(error);
        }
        self.owned.claim.lock().private.extend(fresh.iter());
        self.blocks.extend(fresh.iter());
        Ok(())
    }

    /// Publishes the full blocks of `tokens` with no copy, behind the work on `streams`. They are
    /// read-only from now on. Otherwise like [`Cache::store`](crate::Cache::store): `place` may have
    /// a checkpoint's planes, or be [`Place::NONE`].
    pub fn publish<'a>(
        &mut self,
        tokens: &[u32],
        place: impl Into<Place<'a>>,
        streams: impl AsRef<[Stream]>,
    ) -> Result<Ticket<Stored>> {
        let verdict = self.check_restore(false)?;
        let (shared, streams) = (&self.shared, self.shared.streams(streams.as_ref())?);
        let (prompt, engine) =
            (shared.prompt(&self.scope, tokens)?, shared.engine(place.into(), Some(&self.blocks))?);
        self.check_covers(prompt.position())?;
        self.owned.used_on(&streams);
        let last_page = self.owned.claim.lock().last_page;
        if let Some(last_page) = last_page {
            check_continues(&shared.book.lock(), last_page, &prompt)?;
        }
        let draft = shared.draft(prompt, &engine, last_page)?;
        if let Some(draft) = &draft {
            let (mut claim, mut book) = (self.owned.claim.lock(), shared.book.lock());
            for entry in draft.fresh.iter().filter(|entry| entry.is_device_page()) {
                claim.private.remove(&self.blocks[entry.page]);
            }
            let page = book.page_at(draft.hold.node, usize::MAX);
            if book.tree[page].depth > last_page.map_or(0, |last| book.tree[last].depth) {
                book.pin(page);
                claim.last_page.replace(page).into_iter().for_each(|earlier| book.unpin(earlier));
            }
        }
        shared.write(draft, &engine, &streams, verdict)
    }

    /// Like [`Cache::park`](crate::Cache::park). The table can be dropped as soon as this returns.
    pub fn park<'a>(
        &mut self,
        position: usize,
        place: impl Into<Place<'a>>,
        streams: impl AsRef<[Stream]>,
    ) -> Result<Ticket<Lease>> {
        let verdict = self.check_restore(false)?;
        let (shared, streams) = (&self.shared, self.shared.streams(streams.as_ref())?);
        self.check_covers(position)?;
        self.owned.used_on(&streams);
        shared.park(
            &self.scope,
            position,
            &shared.engine(place.into(), Some(&self.blocks))?,
            &streams,
            verdict,
        )
    }

    fn check_covers(&self, tokens: usize) -> Result<()> {
        let blocks = self.blocks.len();
        if tokens > blocks * self.shared.layout.page_tokens() {
            Err(Error::TableTooShort { tokens, blocks })
        } else {
            Ok(())
        }
    }

    /// Returns the restore's verdict if it is still to come. `may_cut` lets a failure that the
    /// engine knows of shorten the table, instead of being an error.
    fn check_restore(&mut self, may_cut: bool) -> Result<Vec<Dependency>> {
        let failure = self
            .restore
            .as_ref()
            .filter(|verdict| may_cut && verdict.is_acknowledged())
            .and_then(|verdict| verdict.outcome.get());
        if let Some(outcome) = failure.filter(|outcome| outcome.failure.is_some()) {
            let pages = outcome.tokens().div_ceil(self.shared.layout.page_tokens());
            self.blocks.truncate(pages);
            let (mut claim, mut book) = (self.owned.claim.lock(), self.shared.book.lock());
            if let Some(old) = claim.last_page.take() {
                claim.abandoned.push(old);
                claim.last_page = Some(book.page_at(old, pages))
                    .filter(|_| pages > 0)
                    .inspect(|&page| book.pin(page));
            }
            self.restore = None;
        }
        self.shared.check_sound(self.restore.iter().map(Dependency::on).collect())
    }
}

impl Drop for BlockTable {
    fn drop(&mut self) {
        self.owned.clone().release();
    }
}

/// Refuses a prompt that does not agree with the pages up to `last`.
fn check_continues(book: &Index, last: NodeId, prompt: &Prompt<'_>) -> Result<()> {
    let mut pages = book.tree.path(last).into_iter().take(prompt.pages()).enumerate();
    match pages.find(|&(page, id)| book.tree.key(id) != prompt.page_key(page)) {
        Some((page, _)) => Err(Error::Diverged { position: page * prompt.page_tokens }),
        None => Ok(()),
    }
}

impl Runtime {
    /// Takes writable blocks, and returns the batch of moves that vacates them.
    fn take_blocks(&self, count: usize) -> Result<(Frames, u64)> {
        if count == 0 {
            return Ok((Frames::None, 0));
        }
        self.retry_releases();
        self.reap();
        let mut book = self.book();
        let no_room = || Error::NoRoom {
            tier: Tier::Device,
            bytes: (count as u64).saturating_mul(self.layout.page_bytes()),
        };
        Ok((book.take_blocks(count).ok_or_else(no_room)?, book.seal()))
    }
}
