//! The book of a folder's records.

use std::sync::Arc;

use super::DiskPlan;
use super::folder::BLOCK;
use crate::Checkpoint;
use crate::format::{Header, Name};
use crate::index::node_map::{NodeId, NodeMap};
use crate::index::{Cost, Index, Refusal, TierPlan};
use crate::tiering::lower::Chain;

/// Set aside for the folder itself, and for each file's entry in it.
const FOLDER_BYTES: u64 = 16 << 10;
const ENTRY_BYTES: u64 = 160;

pub(super) struct Catalog {
    pub(super) book: Index,
    pub(super) names: NodeMap<Name>,
    /// Files that the book no longer has, children before their parents.
    pub(super) doomed: Vec<Name>,
}

impl Catalog {
    pub(super) fn new(budget: u64, plan: &DiskPlan<'_>) -> Self {
        let layout = plan.layout;
        let key_len = layout.page_tokens() + layout.lookahead();
        let page_cost = cost((key_len * 4 + 512).next_multiple_of(BLOCK), layout.page_bytes());
        let blocks = budget.saturating_sub(FOLDER_BYTES) as f64
            / (page_cost.bytes + ENTRY_BYTES) as f64
            * f64::from(page_cost.frames[1]);
        let frames = (blocks as u32).min(u32::MAX - 1);
        let tier = TierPlan {
            frames,
            budget,
            policy: plan.eviction.policy((frames / page_cost.frames[1]) as usize),
        };
        let mut book = Index::single_tier(key_len, page_cost, tier, plan.tenant_share);
        (book.pages_need_checkpoint, book.discarded) =
            (layout.needs_checkpoint(), Some(Vec::new()));
        Self { book, names: NodeMap::default(), doomed: Vec::new() }
    }

    /// Pins the last of `chain` that the disk has, or the root. Returns how many links that is.
    pub(super) fn follow(&mut self, chain: &Chain) -> Option<(usize, NodeId, Name)> {
        let root = self.book.pin_root(&chain.owner).ok()?;
        let (mut known, mut last) = (0, root);
        while let Some(child) =
            chain.links.get(known).and_then(|(_, header)| self.book.tree.child(last, &header.key()))
        {
            // A checkpoint that has gained its logits replaces the one without.
            if self.book.tree[child]
                .checkpoint()
                .is_some_and(|old| chain.links[known].1.has_planes_beyond(old))
            {
                self.book.discard(child);
                break;
            }
            (known, last) = (known + 1, child);
        }
        self.book.move_pin(root, last);
        Some((known, last, if known == 0 { chain.owner.name } else { self.names[last] }))
    }

    /// Makes room for a record after `parent`, whose pin passes to it.
    pub(super) fn add(
        &mut self,
        parent: NodeId,
        header: &Header,
        header_bytes: usize,
        checkpoint: Option<Arc<Checkpoint>>,
        name: Name,
    ) -> Result<NodeId, Refusal> {
        if !self.book.tree[parent].is_live() {
            return Err(Refusal::Stale);
        }
        let cost = cost(header_bytes, header.payload_bytes);
        let special =
            (checkpoint.is_some() || cost != self.book.page_cost).then_some((checkpoint, cost));
        let id = self.book.admit_to_host(parent, &header.key(), special)?;
        // The new entry may have the id of one that was evicted for it.
        self.note_discards();
        self.names.grow_to(id)[0] = name;
        Ok(id)
    }

    pub(super) fn note_discards(&mut self) {
        let discarded = self.book.discarded.iter_mut().flat_map(|discarded| discarded.drain(..));
        self.doomed.extend(discarded.map(|id| self.names[id]));
    }
}

fn cost(header_bytes: usize, payload_bytes: u64) -> Cost {
    let blocks = (header_bytes as u64 + payload_bytes).div_ceil(BLOCK as u64);
    Cost { frames: [u32::MAX, blocks.try_into().unwrap_or(u32::MAX)], bytes: blocks * BLOCK as u64 }
}
