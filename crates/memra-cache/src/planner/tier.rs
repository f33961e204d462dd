//! One tier's index, with what a page and a checkpoint would cost there.

use std::sync::Arc;
use std::time::Duration;

use memra_core::{DType, Device};
use memra_pinned::Checksum;

use super::CheckpointSizes;
use crate::index::{
    Admission, Body, ByTier, Cost, Index, IndexPlan, NodeId, Occasion, Offer, TierPlan,
};
use crate::memory::Grid;
use crate::model::Prompt;
use crate::{Checkpoint, Eviction, Layout, Metadata, Plane, Result, Tier};

/// What the disk tier charges: whole sectors for a payload, and a little for the folder.
const SECTOR: u64 = 512;
const FOLDER_BYTES: u64 = 16 << 10;
/// What a record takes besides its payload and tokens: its header, with names of the usual length,
/// and its share of the padding of a batch of eight.
const RECORD_BYTES: u64 = 1 << 10;

#[derive(Debug)]
pub(super) struct PlannedTier {
    pub(super) index: Index,
    /// Describes a checkpoint. `None` for a model that needs none.
    checkpoint: Option<(Layout, Cost)>,
}

/// What a tier has of a prompt.
pub(super) struct Lookup {
    /// The last page that matches, or the root.
    last: Option<NodeId>,
    pub(super) matched_tokens: usize,
    pub(super) hit_tokens: usize,
    /// The checkpoint that the hit ends at.
    pub(super) checkpoint: Option<NodeId>,
}

impl PlannedTier {
    /// A host tier, cut into frames as the cache would cut it.
    pub(super) fn host(budget: u64, sizes: CheckpointSizes, eviction: Eviction) -> Result<Self> {
        let grid = Grid::new(&layout_of(sizes)?, false);
        let entry_bytes = [sizes.page_bytes, sizes.checkpoint_bytes];
        Self::new(budget, grid.host_frame, entry_bytes, sizes, eviction)
    }

    /// A disk tier, whose records have headers with `key_tokens` tokens for a page.
    pub(super) fn disk(
        budget: u64,
        sizes: CheckpointSizes,
        key_tokens: usize,
        eviction: Eviction,
    ) -> Result<Self> {
        let record = |tokens: u64, payload: u64| {
            (4 * tokens + RECORD_BYTES + payload).next_multiple_of(SECTOR)
        };
        let (page, budget) =
            (record(key_tokens as u64, sizes.page_bytes), budget.saturating_sub(FOLDER_BYTES));
        // A tier has only so many frames, so large records are counted in larger ones.
        let frame = match sizes.checkpoint_bytes {
            0 => page,
            _ => page / (page / SECTOR).min(256),
        };
        let entry_bytes = [page - page % frame, record(0, sizes.checkpoint_bytes)];
        Self::new(budget, frame, entry_bytes, sizes, eviction)
    }

    /// `entry_bytes` is what a page and a checkpoint take in this tier.
    fn new(
        budget: u64,
        mut frame: u64,
        entry_bytes: [u64; 2],
        sizes: CheckpointSizes,
        eviction: Eviction,
    ) -> Result<Self> {
        // A tier has only so many frames, so a budget beyond them is cut more coarsely.
        while u64::from(Grid::frames_in(budget, frame)) < budget / frame {
            frame *= 2;
        }
        let [page_cost, checkpoint_cost] = entry_bytes.map(|bytes| Cost {
            frames: ByTier([u32::MAX, bytes.div_ceil(frame).max(1).try_into().unwrap_or(u32::MAX)]),
            bytes: bytes.max(1),
        });
        let frames = Grid::frames_in(budget, frame);
        let tier = TierPlan {
            frames,
            budget: u64::from(frames) * frame,
            policy: eviction.policy((frames / page_cost.frames[Tier::Host]) as usize),
        };
        let pages_need_checkpoint = sizes.checkpoint_bytes > 0;
        let key_len = sizes.page_tokens;
        let plan = IndexPlan { key_len, page_cost, pages_need_checkpoint, default_share: 1.0 };
        Ok(Self {
            index: Index::single_tier(plan, tier),
            checkpoint: pages_need_checkpoint.then_some((layout_of(sizes)?, checkpoint_cost)),
        })
    }

    /// Finds the longest hit within `limit` tokens. It changes nothing.
    pub(super) fn find(&self, prompt: &Prompt<'_>, limit: usize) -> Lookup {
        let found = self.index.find(prompt);
        let checkpoints = found.checkpoints.iter().map(|(_, checkpoint)| &**checkpoint);
        let hit = prompt.rules.choose(prompt.scope, usize::MAX, found.pages, checkpoints, limit);
        Lookup {
            last: found.last,
            matched_tokens: found.pages * prompt.rules.page_tokens,
            hit_tokens: hit.tokens,
            checkpoint: hit.checkpoint.map(|chosen| found.checkpoints[chosen].0.id()),
        }
    }

    /// Tells the policy that a request used what it found at `now`.
    pub(super) fn count_use(&mut self, lookup: &Lookup, now: Duration) {
        self.index.set_time(now);
        if let Some(last) = lookup.last {
            self.index.touch(Occasion::Lookup, last, lookup.checkpoint);
        }
    }

    /// Adds as much as fits of a prompt of whole pages, with a checkpoint at its end if the model
    /// needs one. Returns how many of its tokens can now hit.
    pub(super) fn store(&mut self, prompt: Prompt<'_>, occasion: Occasion) -> usize {
        let checkpoint = self.checkpoint_at(prompt.tokens.len());
        let index = &mut self.index;
        let root =
            index.pin_root(&prompt.scope.owner).expect("the planner's model is never reloaded");
        let mut admission = Admission::after(root);
        index.admit(&Offer { prompt, checkpoint, blocks: None }, &mut admission, usize::MAX);
        let Admission { last, fresh, refused } = admission;
        fresh.iter().for_each(|entry| _ = index.publish(entry.node, Checksum::default()));
        index.touch_end(occasion, last);
        let pages = if refused && self.checkpoint.is_some() { 0 } else { index.depth(last) };
        index.unpin(last);
        pages * prompt.rules.page_tokens
    }

    fn checkpoint_at(&self, position: usize) -> Option<Body> {
        let (layout, cost) = self.checkpoint.as_ref()?;
        let planes = layout.planes().iter();
        let sizes = planes.map(|plane| (!plane.is_paged()).then_some(cost.bytes as usize));
        let checkpoint =
            Checkpoint::new(layout, position..position, sizes.collect(), Metadata::new(), false);
        Some(Body::new(Some(Arc::new(checkpoint)), *cost))
    }
}

/// A layout whose pages are one row of each plane, with a state plane if there are checkpoints.
fn layout_of(sizes: CheckpointSizes) -> Result<Layout> {
    const ROW_BYTES: u64 = 1 << 28;
    let device = Device::cpu();
    let rows = (0..sizes.page_bytes.div_ceil(ROW_BYTES)).map(|row| {
        let bytes = (sizes.page_bytes - row * ROW_BYTES).min(ROW_BYTES);
        Plane::rows(row.to_string(), &device, DType::U8, bytes as usize)
    });
    let state = (sizes.checkpoint_bytes > 0).then(|| Plane::state("state", &device, DType::U8));
    Layout::new(1, rows.chain(state))
}
