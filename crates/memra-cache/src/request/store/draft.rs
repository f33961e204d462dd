//! Giving a prompt's new entries their frames, and publishing them once they are written.

use std::sync::Arc;
use std::time::Instant;

use memra_pinned::Checksum;

use super::Stored;
use crate::error::Result;
use crate::index::{Admission, Body, Entry, NodeRef, Occasion, Offer};
use crate::memory::{Access, EngineSide};
use crate::model::{Checkpoint, Prompt};
use crate::request::Runtime;
use crate::request::cursor::Cursor;
use crate::tiering::{Growth, Pin, Spillers, Tiers};

/// How many pages a store adds, or follows down the tree, before it lets a waiting lookup in.
const NEW_PAGES_A_STEP: usize = 8;
const KNOWN_PAGES_A_STEP: usize = 512;

/// Where a store's state comes from.
pub(in crate::request) struct Origin<'a> {
    /// `None` if other processes have the memory, and check it themselves.
    pub(in crate::request) engine: Option<&'a EngineSide<'a>>,
    pub(in crate::request) checkpoint: Option<Checkpoint>,
    /// Whether the engine meant to leave a checkpoint, if a hit needs one.
    pub(in crate::request) wants_checkpoint: bool,
    pub(in crate::request) reply_tokens: usize,
}

/// What the index made of a store.
pub(crate) enum Outcome {
    /// There is nothing to copy, or to tell the lower tiers.
    Done(Stored),
    Draft(Draft),
}

/// Entries that have their frames, and wait for their bytes.
pub(crate) struct Draft {
    /// On the last entry of the prompt that is in the tree.
    pub(in crate::request) pin: Pin,
    pub(in crate::request) fresh: Vec<Entry>,
    /// The entry that they follow, unless they are not for the lower tiers.
    pub(super) spill_from: Option<NodeRef>,
    /// Whether some of the prompt did not fit.
    pub(super) refused: bool,
    pub(super) start: Instant,
}

impl Outcome {
    pub(super) fn draft(&self) -> Option<&Draft> {
        match self {
            Self::Draft(draft) => Some(draft),
            Self::Done(_) => None,
        }
    }

    /// Whether all the whole pages of `prompt` will be cached.
    pub(crate) fn covers(&self, prompt: &Prompt<'_>) -> bool {
        match self {
            Self::Draft(draft) => !draft.refused,
            Self::Done(stored) => stored.tokens == prompt.pages() * prompt.rules.page_tokens,
        }
    }
}

impl Runtime {
    /// Checks the engine's memory, then makes room for what the cache lacks of `prompt`.
    pub(in crate::request) fn draft(
        &self,
        prompt: &Prompt<'_>,
        engine: &EngineSide<'_>,
        cursor: Option<&mut Cursor>,
    ) -> Result<Outcome> {
        let origin = Origin {
            engine: Some(engine),
            checkpoint: engine.checkpoint(prompt.tail(), false)?,
            wants_checkpoint: !self.rules.paged || engine.has_checkpoint_planes(),
            reply_tokens: engine.place.state.map_or(0, |state| state.reply_tokens),
        };
        self.draft_from(prompt, origin, cursor)
    }

    pub(in crate::request) fn draft_from(
        &self,
        prompt: &Prompt<'_>,
        Origin { engine, checkpoint, wants_checkpoint, reply_tokens }: Origin<'_>,
        mut cursor: Option<&mut Cursor>,
    ) -> Result<Outcome> {
        let (tiers, rules, pages) = (&self.tiers, self.rules, prompt.pages());
        let (called, checkpoint) = (Instant::now(), self.body_of(prompt, checkpoint));
        let wants_checkpoint = wants_checkpoint && rules.needs_checkpoint;
        let blocks = engine.and_then(|engine| engine.pool).map(|(_, table)| table);

        let mut index = tiers.lock_last();
        if let Some(cursor) = &mut cursor {
            cursor.review(&index, blocks.unwrap_or_default());
            if cursor.clears != Some(self.clears()) {
                return Ok(Outcome::Done(Stored::default()));
            }
        }
        let start = cursor.as_mut().and_then(|cursor| cursor.start(&index, pages));
        if cursor.is_some()
            && checkpoint.is_none()
            && start.map_or(0, |page| index.depth(page)) == pages
        {
            index.count(|counters| {
                counters.stores_without_checkpoint += u64::from(wants_checkpoint)
            });
            return Ok(Outcome::Done(Stored {
                tokens: pages * rules.page_tokens,
                ..Stored::default()
            }));
        }
        let start = start.inspect(|&page| index.pin(page));
        let Some(mut known) = start.or_else(|| index.pin_root(&prompt.scope.owner).ok()) else {
            return Ok(Outcome::Done(Stored::default()));
        };
        while let next = index.descend(known, prompt, KNOWN_PAGES_A_STEP)
            && next != known
        {
            index.move_pin(std::mem::replace(&mut known, next), next);
            index.pause();
        }
        let (known_pages, spill_from) = (index.depth(known), Some(index.reference(known)));
        drop(index);

        let mut pin = tiers.own_pin(known);
        let new_checkpoint = checkpoint.as_ref().and_then(|body| body.checkpoint.as_deref());
        let new_pages = known_pages.min(pages.saturating_sub(1))..pages;
        engine.map_or(Ok(()), |engine| engine.check(new_pages, new_checkpoint, Access::Read))?;
        let offer = Offer { prompt: *prompt, checkpoint, blocks };
        let (mut index, mut admission) = (tiers.lock_last(), Admission::after(known));
        while index.admit(&offer, &mut admission, NEW_PAGES_A_STEP) {
            index.pause();
        }
        let Admission { last, fresh, refused } = admission;
        pin.passed_to(last);

        let page = index.page_at(last, usize::MAX);
        index.count(|counters| {
            counters.stores_without_checkpoint += u64::from(wants_checkpoint && page == last)
        });
        cursor.iter_mut().for_each(|cursor| cursor.advance(&mut index, prompt, page, offer.blocks));
        match cursor {
            Some(cursor) if page == last && index.depth(page) <= cursor.pinned_pages => {
                cursor.unvisited = Some(reply_tokens)
            }
            cursor => {
                index.touch_end(Occasion::Store { reply_tokens }, last);
                cursor
                    .into_iter()
                    .filter(|cursor| index.depth(page) >= cursor.pinned_pages)
                    .for_each(|cursor| cursor.unvisited = None);
            }
        }
        drop(index);
        Ok(Outcome::Draft(Draft { pin, fresh, spill_from, refused, start: called }))
    }

    /// What storing `checkpoint` at the prompt's end takes, if a hit may end there.
    fn body_of(&self, prompt: &Prompt<'_>, checkpoint: Option<Checkpoint>) -> Option<Body> {
        let position = prompt.position();
        let usable = checkpoint.filter(|_| {
            position > 0 && self.rules.boundary(prompt.scope, position, 1) == position
        })?;
        let key_len = prompt.checkpoint_key(position).tokens.len();
        Some(self.tiers.memory.grid.body(Some(Arc::new(usable)), key_len))
    }
}

impl Draft {
    /// Gives back the frames that its packed entries did not need.
    pub(in crate::request) fn shrink(&self, tiers: &Tiers, sizes: &mut impl Iterator<Item = u64>) {
        let mut index = None;
        for entry in self.fresh.iter().filter(|entry| entry.packed.is_reserved) {
            let index = index.get_or_insert_with(|| tiers.lock_last());
            index.shrink(entry.node, &entry.frames, entry.packed.settled(sizes));
            index.pause();
        }
    }

    pub(in crate::request) fn publish(
        self,
        tiers: &Tiers,
        spillers: &Spillers,
        checksums: &[Checksum],
    ) -> Stored {
        let mut index = tiers.lock_last();
        let published = self
            .fresh
            .iter()
            .zip(checksums)
            .filter(|&(entry, &checksum)| index.publish(entry.node, checksum));
        let (new_entries, last) = (published.count(), self.pin.node());
        if new_entries > 0 {
            index.count(|counters| counters.latency.store.add(self.start.elapsed()));
        }
        if !index.is_live(last) {
            return Stored { new_entries, ..Stored::default() };
        }
        let checkpoint = index.checkpoint(last).map(|checkpoint| checkpoint.position());
        let tokens = checkpoint.unwrap_or(index.depth(last) * tiers.memory.layout.page_tokens());
        let last = index.reference(last);
        drop(index);
        if let Some(known) = self.spill_from.filter(|_| tokens > 0) {
            let fresh = || self.fresh.iter().map(|entry| entry.node).collect();
            spillers.spill(|| Growth { known, fresh: fresh(), last });
        }
        tracing::debug!(tokens, new_entries, "a store landed");
        Stored { tokens, checkpoint: checkpoint.is_some(), new_entries }
    }

    pub(in crate::request) fn abandon(&self, tiers: &Tiers) {
        let mut index = tiers.lock();
        for entry in &self.fresh {
            index.resolve(entry.node).into_iter().for_each(|id| index.discard(id));
        }
    }
}
