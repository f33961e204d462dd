//! The index of a folder's records.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use hashbrown::HashTable;

use super::DiskPlan;
use super::folder::BLOCK;
use crate::backend::{Chain, Match, Query, Records};
use crate::format::{Header, Name};
use crate::index::{
    Body, ByTier, Cost, Index, IndexPlan, NodeId, NodeMap, Occasion, Refusal, Tier, TierPlan,
};
use crate::model::Checkpoint;

/// Set aside for the folder itself, and for each file's entry in it.
const FOLDER_BYTES: u64 = 16 << 10;
const ENTRY_BYTES: u64 = 160;
/// The limits on prompts that are kept open for more pages.
const MOST_OPEN: usize = 1024;
const LONGEST_OPEN: Duration = Duration::from_secs(1);

pub(super) struct Catalog {
    pub(super) index: Index,
    names: NodeMap<Name>,
    by_name: HashTable<NodeId>,
    /// Files that the index no longer has, children before their parents.
    pub(super) doomed: Vec<Name>,
    /// The last record of each prompt that has just grown, and since when it has been open.
    ///
    /// Pinning a prompt and telling the policy of it take time for every page that it has. So it
    /// stays pinned for a moment, and the pages that follow cost only themselves.
    open: VecDeque<(NodeId, Instant)>,
}

impl Catalog {
    pub(super) fn new(budget: u64, plan: &DiskPlan) -> Self {
        let layout = &plan.layout;
        let key_len = layout.page_tokens() + layout.lookahead();
        let page_cost = cost((key_len * 4 + 512).next_multiple_of(BLOCK), layout.page_bytes());
        let page_blocks = page_cost.frames[Tier::Host];
        let blocks = budget.saturating_sub(FOLDER_BYTES) as f64
            / (page_cost.bytes + ENTRY_BYTES) as f64
            * f64::from(page_blocks);
        let frames = (blocks as u32).min(u32::MAX - 1);
        let tier = TierPlan {
            frames,
            budget,
            policy: plan.eviction.policy((frames / page_blocks) as usize),
        };
        let (pages_need_checkpoint, default_share) = (layout.needs_checkpoint(), plan.tenant_share);
        let plan = IndexPlan { key_len, page_cost, pages_need_checkpoint, default_share };
        Self {
            index: Index::single_tier(plan, tier).with_discards(),
            names: NodeMap::default(),
            by_name: HashTable::new(),
            doomed: Vec::new(),
            open: VecDeque::new(),
        }
    }

    /// The hit for a prompt, whose `records` are given back with it. It counts as a use.
    pub(super) fn find(&mut self, query: &Query<'_>, records: Arc<dyn Records>) -> Option<Match> {
        let Self { index, names, .. } = self;
        index.set_time(query.now);
        let mut found = index.find(&query.prompt);
        let (last, hit) = (found.last?, found.best(&query.prompt));
        let checkpoint = hit.checkpoint.map(|chosen| found.checkpoints.swap_remove(chosen));
        index.touch(Occasion::Lookup, last, checkpoint.as_ref().map(|(node, _)| node.id()));
        (hit.tokens > query.resident_tokens).then(|| Match {
            tokens: hit.tokens,
            pages: index
                .path(index.page_at(last, hit.pages))
                .into_iter()
                .map(|id| names[id])
                .collect(),
            checkpoint: checkpoint.map(|(node, checkpoint)| (names[node.id()], checkpoint)),
            records,
        })
    }

    pub(super) fn resolve(&mut self, name: &Name) -> Option<NodeId> {
        self.note_discards();
        self.by_name.find(hash(name), |&id| self.names[id] == *name).copied()
    }

    /// Pins the record that `chain` follows, or its root. Also returns since when it has been open.
    pub(super) fn open(&mut self, chain: &Chain) -> Option<(NodeId, Instant)> {
        self.index.set_time(chain.now);
        let parent = if chain.parent == chain.owner.name {
            self.index.pin_root(&chain.owner).ok()?
        } else {
            self.resolve(&chain.parent).inspect(|&parent| self.index.pin(parent))?
        };
        let earlier = self.open.iter().rposition(|&(last, _)| last == parent);
        let Some((_, since)) = earlier.and_then(|place| self.open.remove(place)) else {
            return Some((parent, Instant::now()));
        };
        self.index.unpin(parent);
        Some((parent, since))
    }

    /// Takes over the pin on the last record of a prompt that has been open `since` then.
    pub(super) fn keep_open(&mut self, last: NodeId, since: Instant) {
        self.open.insert(self.open.partition_point(|&(_, other)| other <= since), (last, since));
    }

    /// Closes a prompt that has been open for too long. Returns whether there was one.
    pub(super) fn close_overdue(&mut self) -> bool {
        let is_old = self.open.front().is_some_and(|(_, since)| since.elapsed() > LONGEST_OPEN);
        (is_old || self.open.len() > MOST_OPEN) && self.close_oldest()
    }

    pub(super) fn close_oldest(&mut self) -> bool {
        let Some((last, _)) = self.open.pop_front() else { return false };
        self.index.touch_end(Occasion::Store { reply_tokens: 0 }, last);
        self.index.unpin(last);
        true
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
        let body = Body { checkpoint, cost: cost(header_bytes, header.payload_bytes) };
        let id = loop {
            match self.index.admit_to_host(parent, &header.key(), &body) {
                Err(Refusal::Full | Refusal::Quota) if self.close_oldest() => {}
                admitted => break admitted?,
            }
        };
        // The new entry may have the id of one that was evicted for it.
        self.note_discards();
        self.names.grow_to(id)[0] = name;
        self.by_name.insert_unique(hash(&name), id, |&id| hash(&self.names[id]));
        Ok(id)
    }

    pub(super) fn take_doomed(&mut self) -> Vec<Name> {
        self.note_discards();
        std::mem::take(&mut self.doomed)
    }

    fn note_discards(&mut self) {
        for id in self.index.take_discarded() {
            if let Ok(entry) = self.by_name.find_entry(hash(&self.names[id]), |&other| other == id)
            {
                entry.remove();
            }
            self.doomed.push(self.names[id]);
        }
    }
}

/// A name is a SHA-256 digest already.
fn hash(name: &Name) -> u64 {
    u64::from_le_bytes(name.as_chunks().0[0])
}

fn cost(header_bytes: usize, payload_bytes: u64) -> Cost {
    let blocks = (header_bytes as u64 + payload_bytes).div_ceil(BLOCK as u64);
    Cost {
        frames: ByTier([u32::MAX, blocks.try_into().unwrap_or(u32::MAX)]),
        bytes: blocks * BLOCK as u64,
    }
}
