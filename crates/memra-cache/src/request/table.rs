//! The cache as a paged engine's block manager.

mod branch;
mod publish;
mod release;

use std::sync::Arc;

use memra_core::Stream;
pub(super) use release::{Release, SharedStreams};

use super::cursor::Cursor;
use super::guard::Dependency;
use super::prefills::Prefill;
use super::verdict::Verdict;
use super::{Lease, Runtime};
use crate::error::{Error, Result};
use crate::index::{Batches, Index, Tier};
use crate::model::Scope;
use crate::tiering::Holds;
use crate::transfer::wait_for;

/// A running request's blocks of the [`Pool`](crate::Pool): its hit, shared and read-only, then its own.
///
/// A table keeps only its own blocks from being evicted. Dropping it frees its unpublished blocks
/// and lets the rest be evicted, once the work queued so far on every stream that it has been
/// given has run.
#[derive(Debug)]
pub struct BlockTable {
    scope: Scope,
    /// The cursor pins the pages that are in the first of these. The table holds the rest.
    blocks: Vec<u32>,
    tokens: usize,
    cursor: Cursor,
    streams: SharedStreams,
    /// Its restore, until that has verified or the table has been cut to what did.
    restore: Option<Arc<Verdict>>,
    /// Its prompt, until that has been published.
    prefill: Option<Arc<Prefill>>,
    runtime: Arc<Runtime>,
}

impl BlockTable {
    /// A table for a lease's hit. Its first `shared` blocks are the tree's, and it takes over the
    /// caller's holds on the rest.
    pub(super) fn new(
        lease: &Lease,
        index: &mut Index,
        blocks: Vec<u32>,
        shared: usize,
        restore: Arc<Verdict>,
    ) -> Self {
        let (runtime, rules) = (&lease.runtime, lease.runtime.rules);
        let whole_pages = rules.tokens_in_pages(
            &lease.scope,
            lease.prompt.len().saturating_sub(rules.lookahead) / rules.page_tokens,
            usize::MAX,
        );
        let end = lease.planned_checkpoints.last().copied().unwrap_or(whole_pages);
        let prefill = (end > lease.tokens()).then(|| {
            let (scope, tokens, checkpoints) =
                (lease.scope.clone(), lease.prompt.clone(), lease.planned_checkpoints.clone());
            runtime.prefills.add(Prefill { scope, tokens, checkpoints, end })
        });
        Self {
            scope: lease.scope.clone(),
            blocks,
            tokens: lease.tokens(),
            cursor: Cursor::after(lease, index, shared),
            streams: SharedStreams::default(),
            restore: Some(restore),
            prefill,
            runtime: runtime.clone(),
        }
    }

    pub(super) fn streams(&self) -> SharedStreams {
        self.streams.clone()
    }

    /// The blocks, in the order of their tokens.
    pub fn blocks(&self) -> &[u32] {
        &self.blocks
    }

    /// How many tokens it covers: its hit, or as many as it has been grown or truncated to.
    pub fn tokens(&self) -> usize {
        self.tokens
    }

    /// Adds writable blocks until the table covers `tokens`. Work queued on `streams` from now on
    /// may write them.
    ///
    /// It evicts what it must, or fails with [`Error::NoRoom`] having evicted nothing. After a
    /// restore that [failed](crate::Restored::failed), it first cuts the table to the tokens that
    /// were good, so call it before computing.
    pub fn grow(&mut self, tokens: usize, streams: impl AsRef<[Stream]>) -> Result<()> {
        let streams = self.runtime.tiers.devices.pick(streams.as_ref())?;
        self.streams.add(&streams);
        let failed = self
            .restore
            .take_if(|verdict| verdict.is_harmless())
            .and_then(|verdict| verdict.outcome.get().copied());
        if let Some(outcome) = failed.filter(|outcome| outcome.failure.is_some()) {
            let good = outcome.tokens().min(self.tokens);
            self.cut(good, good.div_ceil(self.page_tokens()));
        }
        self.check_restore()?;
        let missing = tokens.div_ceil(self.page_tokens()).saturating_sub(self.blocks.len());
        if missing > 0 {
            let fresh = self.take_blocks(missing, &streams)?;
            self.blocks.extend(fresh.into_frames());
        }
        self.tokens = self.tokens.max(tokens);
        Ok(())
    }

    /// Takes writable blocks, and holds back `streams` until whatever was in them has left.
    fn take_blocks(&self, count: usize, streams: &[Stream]) -> Result<Holds> {
        let (tiers, mut vacating) = (&self.runtime.tiers, Batches::default());
        tiers.devices.streams(streams)?;
        self.runtime.reap();
        let blocks = tiers.lock().take_blocks(&self.scope.owner.tenant, count, &mut vacating);
        let blocks =
            Holds::own(tiers, Tier::Device, blocks.ok_or_else(|| self.runtime.no_blocks(count))?);
        wait_for(streams, &tiers.after_moves(&vacating)?)?;
        Ok(blocks)
    }

    /// Keeps the first `blocks` blocks as they are, for `tokens` tokens, and releases the rest.
    fn cut(&mut self, tokens: usize, blocks: usize) {
        let (rules, held_from) = (self.runtime.rules, self.cursor.pinned_pages);
        let pages = blocks.min(tokens / rules.page_tokens);
        let stored_pages =
            self.cursor.tokens.len().saturating_sub(rules.lookahead) / rules.page_tokens;
        let pin = (pages < stored_pages).then(|| {
            let mut shorter = self.cursor.branch(
                &mut self.runtime.tiers.lock(),
                pages,
                pages * rules.page_tokens + rules.lookahead,
            );
            std::mem::swap(&mut self.cursor, &mut shorter);
            shorter.finish()
        });
        let held = self.blocks[held_from.max(blocks).min(self.blocks.len())..].to_vec();
        self.runtime.release(Release::new(&self.runtime, held, pin.flatten(), &self.streams));
        self.blocks.truncate(blocks);
        self.tokens = tokens;
    }

    /// How many tokens a block holds.
    pub fn page_tokens(&self) -> usize {
        self.runtime.rules.page_tokens
    }

    /// Refuses a table whose restore failed, and returns the restore if its result is still to come.
    fn check_restore(&mut self) -> Result<Vec<Dependency>> {
        let pending =
            self.runtime.check_sound(self.restore.iter().map(Dependency::on).collect())?;
        self.restore.take_if(|_| pending.is_empty());
        Ok(pending)
    }
}

impl Drop for BlockTable {
    fn drop(&mut self) {
        let held = self.blocks.split_off(self.cursor.pinned_pages);
        self.runtime.release(Release::new(
            &self.runtime,
            held,
            self.cursor.finish(),
            &self.streams,
        ));
    }
}

impl Runtime {
    pub(super) fn no_blocks(&self, count: usize) -> Error {
        Error::NoRoom {
            tier: Tier::Device,
            bytes: (count as u64).saturating_mul(self.layout().page_bytes()),
        }
    }
}
