//! How far a running request has stored, so that its next store costs only what is new.

use std::sync::Arc;

use super::Lease;
use crate::error::{Error, Result};
use crate::index::{Index, NodeId, NodeRef, Occasion, Tier};
use crate::model::Prompt;
use crate::tiering::{Pin, Tiers};
use crate::transfer::Job;

/// After a request's first store, only this many tokens at each end of what it has stored are
/// compared with those that it gives.
const CHECKED_TOKENS: usize = 256;

#[derive(Debug)]
pub(super) struct Cursor {
    tiers: Arc<Tiers>,
    /// The tokens of the pages that it has hit or stored, with their lookahead.
    pub(super) tokens: Vec<u32>,
    pub(super) has_stored: bool,
    /// On the last of the request's own pages. For a block table, those are the pages whose device
    /// copies are its first blocks.
    pub(super) pin: Option<Pin>,
    pub(super) pinned_pages: usize,
    /// The last page that it has hit or stored, which may be beyond the pin and so may have gone.
    pub(super) tip: Option<NodeRef>,
    /// The length of the reply, if the policies have not been told of the pinned pages yet. They
    /// need not be until those can be evicted, and telling them takes time for the whole context.
    pub(super) unvisited: Option<usize>,
    /// Its stores that may not have landed.
    pub(super) stores: Vec<Arc<Job>>,
    /// As for a lease.
    pub(super) clears: Option<u64>,
}

impl Cursor {
    /// Starts after the pages of a lease's hit, of which the first `pinned_pages` are its own.
    pub(super) fn after(lease: &Lease, index: &mut Index, pinned_pages: usize) -> Self {
        let (tiers, rules, pages) = (&lease.runtime.tiers, lease.runtime.rules, lease.hit.pages);
        let page = |pages| {
            lease.pin.as_ref().filter(|_| pages > 0).map(|pin| index.page_at(pin.node(), pages))
        };
        let (tip, pinned) = (page(pages), page(pinned_pages));
        let tokens = if pages > 0 { pages * rules.page_tokens + rules.lookahead } else { 0 };
        Self {
            tiers: tiers.clone(),
            tokens: lease.prompt[..tokens].to_vec(),
            has_stored: false,
            tip: tip.map(|tip| index.reference(tip)),
            pin: pinned.map(|page| tiers.pin(index, page)),
            pinned_pages,
            unvisited: None,
            stores: Vec::new(),
            clears: lease.clears,
        }
    }

    /// Another cursor, on the first `pages` pages of this one's prompt.
    pub(super) fn branch(&self, index: &mut Index, pages: usize, prompt_tokens: usize) -> Self {
        let pinned_pages = self.pinned_pages.min(pages);
        let pinned = self
            .pin
            .as_ref()
            .filter(|_| pinned_pages > 0)
            .map(|pin| index.page_at(pin.node(), pinned_pages));
        let tip = self.tip.and_then(|tip| index.resolve(tip)).filter(|_| pages > 0);
        Self {
            tiers: self.tiers.clone(),
            tokens: self.tokens[..self.tokens.len().min(if pages > 0 { prompt_tokens } else { 0 })]
                .to_vec(),
            has_stored: self.has_stored,
            tip: tip.map(|tip| index.reference(index.page_at(tip, pages))),
            pin: pinned.map(|page| self.tiers.pin(index, page)),
            pinned_pages,
            unvisited: None,
            stores: self.stores.clone(),
            clears: self.clears,
        }
    }

    /// Refuses a prompt that does not go on from what has been stored.
    pub(super) fn check(&self, prompt: &Prompt<'_>) -> Result<()> {
        let (page_tokens, lookahead) = (prompt.rules.page_tokens, prompt.rules.lookahead);
        let pages = prompt.pages();
        let len =
            self.tokens.len().min(if pages > 0 { pages * page_tokens + lookahead } else { 0 });
        let (ours, theirs) = (&self.tokens[..len], &prompt.tokens[..len]);
        let ends = if self.has_stored { CHECKED_TOKENS.min(len) } else { len };
        if ours[..ends] == theirs[..ends]
            && ours[(len - ends).max(ends)..] == theirs[(len - ends).max(ends)..]
        {
            return Ok(());
        }
        let first = ours.iter().zip(theirs).position(|(ours, theirs)| ours != theirs).unwrap_or(0);
        Err(Error::Diverged {
            position: first.saturating_sub(lookahead) / page_tokens * page_tokens,
        })
    }

    /// Ends the request's storing for good if any of its pages or `blocks` has been dropped or has
    /// failed a check, since what it computed from them must not be cached either.
    pub(super) fn review(&mut self, index: &Index, blocks: &[u32]) {
        let is_dropped = self.pin.as_ref().is_some_and(|pin| !index.is_live(pin.node()));
        let held = blocks.get(self.pinned_pages..).unwrap_or_default();
        self.clears.take_if(|_| is_dropped || index.has_damage(held));
    }

    /// Where a store of `pages` pages can start from.
    pub(super) fn start(&mut self, index: &Index, pages: usize) -> Option<NodeId> {
        self.has_stored = true;
        let pinned = self.pin.as_ref().map(Pin::node);
        let tip = self.tip.and_then(|tip| index.resolve(tip));
        tip.or(pinned).map(|last| index.page_at(last, pages))
    }

    /// Notes that the prompt is now in the tree as far as `page`, which is pinned.
    pub(super) fn advance(
        &mut self,
        index: &mut Index,
        prompt: &Prompt<'_>,
        page: NodeId,
        blocks: Option<&[u32]>,
    ) {
        let (pages, rules) = (index.depth(page), prompt.rules);
        if pages <= self.pinned_pages || !index.is_live(page) {
            return;
        }
        let end = pages * rules.page_tokens + rules.lookahead;
        if end >= self.tokens.len() {
            self.tokens.extend_from_slice(&prompt.tokens[self.tokens.len()..end]);
            self.tip = Some(index.reference(page));
        }
        let mut path: Vec<_> = index.ancestors(page).take(pages - self.pinned_pages).collect();
        // A page that another request published first is in that request's block, not in ours.
        while let Some(page) = path.pop_if(|page| {
            blocks.is_none_or(|blocks| index.block_of(*page) == Some(blocks[self.pinned_pages]))
        }) {
            let block = blocks.map(|blocks| blocks[self.pinned_pages]);
            self.pin_next(index, page);
            block.into_iter().for_each(|block| index.release(Tier::Device, block));
        }
    }

    /// Extends the pin to the page after the pinned ones.
    pub(super) fn pin_next(&mut self, index: &mut Index, page: NodeId) {
        match &mut self.pin {
            Some(pin) => pin.move_to(index, page),
            None => self.pin = Some(self.tiers.pin(index, page)),
        }
        self.pinned_pages += 1;
    }

    pub(super) fn note_store(&mut self, job: &Arc<Job>) {
        self.stores.retain(|earlier| !earlier.is_settled());
        self.stores.push(job.clone());
    }

    /// Tells the policies of the pinned pages, and gives up the pin on them.
    pub(super) fn finish(&mut self) -> Option<Pin> {
        if let Some((pin, reply_tokens)) = self.pin.as_ref().zip(self.unvisited.take()) {
            self.tiers.lock().touch_end(Occasion::Store { reply_tokens }, pin.node());
        }
        self.pin.take()
    }
}

impl Drop for Cursor {
    fn drop(&mut self) {
        self.finish();
    }
}
