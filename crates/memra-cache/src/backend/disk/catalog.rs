//! The index of a folder's records.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use hashbrown::HashTable;

use super::DiskPlan;
use super::files::{SECTOR, padded};
use super::runs::{Change, Place, RunId, Runs, Slot};
use crate::backend::{Chain, Match, Query, Record, Records};
use crate::format::{Header, Name};
use crate::index::{
    Body, ByTier, Cost, Index, IndexPlan, NodeId, NodeMap, Occasion, Refusal, Tier, TierPlan,
};
use crate::model::{Checkpoint, Packed, Role};

/// Set aside for the folders themselves and the manifest.
const FOLDER_BYTES: u64 = 16 << 10;
/// The limits on prompts that are kept open for more pages.
const MOST_OPEN: usize = 1024;
const LONGEST_OPEN: Duration = Duration::from_secs(1);
/// How long after finding the file system full the tier tries to grow again.
const CEILING_LASTS: Duration = Duration::from_secs(60);
const STORED: Occasion = Occasion::Store { reply_tokens: 0 };

pub(super) struct Catalog {
    pub(super) index: Index,
    pub(super) runs: Runs,
    records: NodeMap<(Record, Place)>,
    by_name: HashTable<NodeId>,
    budget: u64,
    /// The sectors that the file system had room for when it was found full, and when that was.
    ceiling: Option<(u64, Instant)>,
    /// The last record of each prompt that has just grown, and since when it has been open.
    ///
    /// Pinning a prompt and telling the policy of it take time for every page that it has. So it
    /// stays pinned for a moment, and the pages that follow cost only themselves.
    open: VecDeque<(NodeId, Instant)>,
    /// The last record of each prompt that the flush under way has written, the hottest first. They
    /// are pinned, so that colder ones cannot displace them.
    flushed: Vec<NodeId>,
    /// How many more it had written to a folder that has since been lost.
    pub(super) flushed_in_vain: u64,
}

impl Catalog {
    pub(super) fn new(
        budget: u64,
        DiskPlan { layout, eviction, tenant_share, events, .. }: &DiskPlan,
    ) -> Self {
        let page_cost = cost(padded(layout.page_bytes()));
        let plan = IndexPlan {
            key_len: layout.page_tokens() + layout.lookahead(),
            page_cost,
            pages_need_checkpoint: layout.needs_checkpoint(),
            default_share: *tenant_share,
        };
        let policy = eviction.policy((budget / page_cost.bytes) as usize);
        let mut catalog = Self {
            index: Index::single_tier(plan, TierPlan { frames: 0, budget, policy })
                .with_discards()
                .with_events(events),
            runs: Runs::new(),
            records: NodeMap::default(),
            by_name: HashTable::new(),
            budget,
            ceiling: None,
            open: VecDeque::new(),
            flushed: Vec::new(),
            flushed_in_vain: 0,
        };
        catalog.set_budget(budget);
        catalog
    }

    pub(super) fn set_budget(&mut self, budget: u64) {
        self.budget = budget;
        let sectors = budget.saturating_sub(FOLDER_BYTES) / SECTOR;
        self.index.resize(self.ceiling.map_or(sectors, |(most, _)| sectors.min(most)), budget);
    }

    pub(super) fn free_bytes(&self) -> u64 {
        self.index.free_frames(Tier::Host) * SECTOR
    }

    /// Holds the tier to a little less than it has now, because the file system is full.
    pub(super) fn lower_ceiling(&mut self) {
        let used = self.index.used(Tier::Host).min(self.index.capacity(Tier::Host));
        self.ceiling = Some((used - used / 32, Instant::now()));
        self.set_budget(self.budget);
    }

    pub(super) fn lift_ceiling(&mut self) {
        self.ceiling = None;
        self.set_budget(self.budget);
    }

    pub(super) fn has_ceiling(&self) -> bool {
        self.ceiling.is_some()
    }

    /// The hit for a prompt, whose `records` are given back with it. It counts as a use.
    pub(super) fn find(&mut self, query: &Query<'_>, records: Arc<dyn Records>) -> Option<Match> {
        self.index.set_time(query.now);
        let mut found = self.index.find(&query.prompt);
        let (last, hit) = (found.last?, found.best(&query.prompt));
        let checkpoint = hit.checkpoint.map(|chosen| found.checkpoints.swap_remove(chosen));
        let checkpoint_id = checkpoint.as_ref().map(|(node, _)| node.id());
        self.index.touch(Occasion::Lookup, last, checkpoint_id);
        self.note_use(checkpoint_id.unwrap_or(last));
        let pages = || self.index.path(self.index.page_at(last, hit.pages)).into_iter();
        (hit.tokens > query.resident_tokens).then(|| Match {
            tokens: hit.tokens,
            pages: pages().map(|id| self.record(id)).collect(),
            checkpoint: checkpoint.map(|(node, checkpoint)| (self.record(node.id()), checkpoint)),
            records,
        })
    }

    pub(super) fn record(&self, id: NodeId) -> Record {
        self.records[id].0.clone()
    }

    pub(super) fn resolve(&mut self, name: &Name) -> Option<NodeId> {
        self.note_discards();
        self.by_name.find(hash(name), |&id| self.records[id].0.name == *name).copied()
    }

    /// `None` for a root, and for a record that has been discarded.
    pub(super) fn place(&self, id: NodeId) -> Option<Place> {
        (self.index.is_live(id) && self.index.role(id) != Role::Root).then(|| self.records[id].1)
    }

    pub(super) fn note_use(&mut self, id: NodeId) {
        self.place(id).into_iter().for_each(|place| self.runs.note_use(place));
    }

    /// Pins the record that `chain` follows, or its root. Also returns since when it has been open,
    /// if it was.
    pub(super) fn open(&mut self, chain: &Chain) -> Option<(NodeId, Option<Instant>)> {
        self.index.set_time(chain.now);
        if self.ceiling.is_some_and(|(_, since)| since.elapsed() > CEILING_LASTS) {
            self.lift_ceiling();
        }
        let parent = if chain.parent == chain.owner.name {
            self.index.pin_root(&chain.owner).ok()?
        } else {
            self.resolve(&chain.parent).inspect(|&parent| self.index.pin(parent))?
        };
        let earlier = self.open.iter().rposition(|&(last, _)| last == parent);
        let Some((_, since)) = earlier.and_then(|place| self.open.remove(place)) else {
            return Some((parent, None));
        };
        self.index.unpin(parent);
        Some((parent, Some(since)))
    }

    /// Ends a write of `chain`, and takes over the pin on its `last` record. What was not written
    /// gives its room back.
    pub(super) fn finish(&mut self, chain: &Chain, last: NodeId, since: Instant) {
        let written = self.index.ancestors(last).find(|&id| self.index.is_ready(id));
        written.into_iter().for_each(|id| self.index.pin(id));
        self.index.unpin(last);
        match written {
            Some(id) if chain.flushing => self.flushed.push(id),
            Some(id) => self
                .open
                .insert(self.open.partition_point(|&(_, other)| other <= since), (id, since)),
            None => {}
        }
    }

    /// Closes a prompt that has been open for too long. Returns whether there was one.
    pub(super) fn close_overdue(&mut self) -> bool {
        let is_old = self.open.front().is_some_and(|(_, since)| since.elapsed() > LONGEST_OPEN);
        (is_old || self.open.len() > MOST_OPEN) && self.close_oldest()
    }

    pub(super) fn close_oldest(&mut self) -> bool {
        self.open.pop_front().map(|(last, _)| self.close(last)).is_some()
    }

    /// Lets go of the coldest prompt of a flush, so that the hottest ends as the last used.
    pub(super) fn release_coldest(&mut self) -> bool {
        self.flushed.pop().map(|last| self.close(last)).is_some()
    }

    fn close(&mut self, last: NodeId) {
        self.note_use(last);
        self.index.touch_end(STORED, last);
        self.index.unpin(last);
    }

    /// Makes `room` bytes for a record after `parent`, whose pin passes to it. It must be
    /// [listed](Self::list) before the catalog is unlocked.
    pub(super) fn admit(
        &mut self,
        parent: NodeId,
        header: &Header,
        checkpoint: Option<Arc<Checkpoint>>,
        room: u64,
    ) -> Result<NodeId, Refusal> {
        let its = cost(room);
        let usual = if checkpoint.is_some() { its } else { self.index.page_cost() };
        let body = Body::new(checkpoint, usual).arriving(its.frames[Tier::Host], Packed::default());
        let admitted = loop {
            match self.index.admit_to_host(parent, &header.key(), &body) {
                Err(Refusal::Full | Refusal::Quota) if self.close_oldest() => {}
                admitted => break admitted,
            }
        };
        // The new entry may have the id of one that was evicted for it.
        self.note_discards();
        admitted
    }

    pub(super) fn list(&mut self, record: Record, place: Place, slot: Slot) {
        let name = record.name;
        self.records.grow_to(slot.node)[0] = (record, place);
        self.by_name.insert_unique(hash(&name), slot.node, |&id| hash(&self.records[id].0.name));
        self.runs.fill(place, slot);
    }

    /// Discards the records of a run that lie beyond the `len` bytes that its file turns out to have.
    /// Returns whether there were any.
    pub(super) fn cut(&mut self, run: RunId, len: u64) -> bool {
        self.note_discards();
        let lost = self.runs.get(run).and_then(|run| run.first_beyond(len));
        lost.into_iter().for_each(|id| {
            self.count_error();
            self.index.discard(id);
        });
        lost.is_some()
    }

    /// Forgets every record, and leaves the files alone.
    pub(super) fn lose_everything(&mut self) {
        self.index.purge(None);
        self.flushed_in_vain += self.flushed.len() as u64;
        while self.close_oldest() || self.release_coldest() {}
        self.take_changes();
        self.count_error();
    }

    pub(super) fn count_error(&mut self) {
        self.index.count(|counters| counters.tiers[Tier::Host].errors += 1);
    }

    pub(super) fn take_changes(&mut self) -> Vec<Change> {
        self.note_discards();
        self.runs.take_changes()
    }

    pub(super) fn note_discards(&mut self) {
        for id in self.index.take_discarded() {
            let (Record { name, .. }, place) = self.records[id];
            if let Ok(entry) = self.by_name.find_entry(hash(&name), |&other| other == id) {
                entry.remove();
            }
            self.runs.empty(place);
        }
    }
}

/// A name is a SHA-256 digest already.
fn hash(name: &Name) -> u64 {
    u64::from_le_bytes(name.as_chunks().0[0])
}

fn cost(room: u64) -> Cost {
    Cost { frames: ByTier([u32::MAX, (room / SECTOR).try_into().unwrap_or(u32::MAX)]), bytes: room }
}
