//! Changing which blocks a table shares: forking, truncating and merging.

use memra_core::Stream;

use super::{BlockTable, Release, SharedStreams};
use crate::error::{Error, Result};
use crate::index::{Batches, Tier};
use crate::model::Prompt;
use crate::tiering::Holds;
use crate::transfer::wait_for;

impl BlockTable {
    /// A second table with the state of the first `tokens` tokens, for another sample or beam.
    ///
    /// The two share the full blocks, published or not, which are read-only from now on. A partial
    /// block is copied, behind the work on `streams`. Planes outside the pool are the engine's to
    /// copy. A fork is not a lookup, and no quota limits it. After an error nothing has changed.
    ///
    /// The rows kept must be right for both. With a [lookahead](crate::Layout::lookahead), that means
    /// forking so many tokens before the two differ. If the table's restore has not verified yet and
    /// then fails, both are cut by their next [`grow`](Self::grow).
    pub fn fork(&mut self, tokens: usize, streams: impl AsRef<[Stream]>) -> Result<Self> {
        let streams = self.prepare(tokens, streams.as_ref())?;
        let (rules, full) = (self.runtime.rules, tokens / self.page_tokens());
        let partial = (tokens > full * rules.page_tokens)
            .then(|| self.copy_block(full, &streams))
            .transpose()?;
        let mut index = self.runtime.tiers.lock();
        let cursor =
            self.cursor.branch(&mut index, full, full * rules.page_tokens + rules.lookahead);
        let mut blocks = self.blocks[..full].to_vec();
        blocks[cursor.pinned_pages..]
            .iter()
            .for_each(|&block| index.hold_again(Tier::Device, block));
        drop(index);
        blocks.extend(partial.into_iter().flat_map(Holds::into_frames));
        // Work on any of this table's streams may still be writing the shared blocks.
        let known = SharedStreams::default();
        known.add(&self.streams.list());
        let (scope, restore, runtime) =
            (self.scope.clone(), self.restore.clone(), self.runtime.clone());
        Ok(Self { scope, blocks, tokens, cursor, streams: known, restore, prefill: None, runtime })
    }

    /// Cuts the table to its first `tokens` tokens, as when draft tokens are rejected, and gives
    /// back the blocks beyond them.
    ///
    /// If that ends inside a block that is shared or published, the block is replaced by a copy,
    /// made behind the work on `streams`, so read [`blocks`](Self::blocks) again. After an error,
    /// such as [`Error::NoRoom`] for that copy, nothing has changed. With a lookahead, cut so many
    /// tokens before the first that was rejected, since those rows saw it.
    pub fn truncate(&mut self, tokens: usize, streams: impl AsRef<[Stream]>) -> Result<()> {
        let streams = self.prepare(tokens, streams.as_ref())?;
        let (full, blocks) = (tokens / self.page_tokens(), tokens.div_ceil(self.page_tokens()));
        let partial = self.blocks[..blocks].get(full).copied();
        let own = partial.filter(|_| full >= self.cursor.pinned_pages);
        let writable = own.and_then(|block| self.runtime.tiers.lock().writable_after(block));
        if let Some(moves) = &writable {
            wait_for(&streams, &self.runtime.tiers.after_moves(moves)?)?;
        }
        let copy = partial
            .filter(|_| writable.is_none())
            .map(|_| self.copy_block(full, &streams))
            .transpose()?;
        self.cut(tokens, if copy.is_some() { full } else { blocks });
        self.blocks.extend(copy.into_iter().flat_map(Holds::into_frames));
        self.prefill.take_if(|prefill| tokens < prefill.end);
        Ok(())
    }

    /// Gives up the blocks whose pages another request published first, for that request's blocks.
    /// Returns how many were replaced. If any were, read [`blocks`](Self::blocks) again.
    ///
    /// Work queued on `streams` from now on must use the new blocks. They hold the same tokens'
    /// state, though perhaps not the same bits.
    pub fn merge(&mut self, streams: impl AsRef<[Stream]>) -> Result<usize> {
        let streams = self.prepare(0, streams.as_ref())?;
        let (tiers, rules) = (&self.runtime.tiers, self.runtime.rules);
        let prompt = Prompt { scope: &self.scope, tokens: &self.cursor.tokens, rules };
        let (first, pages) = (self.cursor.pinned_pages, prompt.pages());
        if first == pages {
            return Ok(0);
        }
        self.runtime.reap();
        let mut index = tiers.lock();
        let Some(tip) = self.cursor.tip.and_then(|tip| index.resolve(tip)) else { return Ok(0) };
        let mut path: Vec<_> =
            index.ancestors(tip).take(index.depth(tip).saturating_sub(first)).collect();
        let (mut replaced, mut moves) = (Vec::new(), Batches::default());
        while let Some(page) = path.pop()
            && let Some(theirs) = index.block_of(page)
        {
            let ours = &mut self.blocks[self.cursor.pinned_pages];
            // Their block may still be being written, or have been promoted and not yet verified.
            if theirs != *ours && !index.is_verified(page) {
                break;
            }
            moves.add(&index.entry(page).after);
            self.cursor.pin_next(&mut index, page);
            match std::mem::replace(ours, theirs) {
                same if same == theirs => index.release(Tier::Device, same),
                other => replaced.push(other),
            }
        }
        drop(index);
        let count = replaced.len();
        self.runtime.release(Release::new(&self.runtime, replaced, None, &self.streams));
        wait_for(&streams, &tiers.after_moves(&moves)?)?;
        Ok(count)
    }

    /// Checks that the table is sound and has `tokens`, and notes the streams.
    fn prepare(
        &mut self,
        tokens: usize,
        streams: &[Stream],
    ) -> Result<smallvec::SmallVec<[Stream; 2]>> {
        let streams = self.runtime.tiers.devices.pick(streams)?;
        self.check_restore()?;
        if tokens > self.tokens {
            return Err(Error::PastTheEnd { tokens, len: self.tokens });
        }
        self.streams.add(&streams);
        self.cursor.review(&self.runtime.tiers.lock(), &self.blocks);
        Ok(streams)
    }

    /// Queues copying the table's block number `block` into a new one.
    fn copy_block(&self, block: usize, streams: &[Stream]) -> Result<Holds> {
        let (tiers, copy) = (&self.runtime.tiers, self.take_blocks(1, streams)?);
        let roots = tiers.memory.roots(std::iter::empty());
        tiers.devices.launch(streams, 1, &[], roots, |launch| {
            launch.block(&tiers.memory, self.blocks[block], copy.frames()[0])
        })?;
        Ok(copy)
    }
}
