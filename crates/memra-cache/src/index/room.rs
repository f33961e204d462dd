//! Making room: evicting, demoting and promoting.

use std::ops::Range;
use std::sync::Arc;

use super::{Cost, Frames, Index, Level, Status, TenantId};
use crate::Checkpoint;
use crate::index::node_map::NodeId;

/// Why something was not admitted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Refusal {
    Full,
    Quota,
    Stale,
}

/// What a tenant could have of a tier, were everything unpinned evicted.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Room {
    level: Level,
    frames: u64,
    bytes: u64,
}

impl Room {
    /// Sets `cost` aside, if it fits.
    pub(crate) fn reserve(&mut self, cost: Cost) -> Result<(), Refusal> {
        let frames = self
            .frames
            .checked_sub(cost.frames[self.level as usize].into())
            .ok_or(Refusal::Full)?;
        self.bytes = self.bytes.checked_sub(cost.bytes).ok_or(Refusal::Quota)?;
        self.frames = frames;
        Ok(())
    }
}

/// Bytes to copy between frames. The book already shows them as copied.
#[derive(Debug)]
pub(crate) enum Move {
    /// An entry, to the other tier.
    Entry { to: Level, device: Frames, host: Frames, checkpoint: Option<Arc<Checkpoint>> },
    /// Whole frames, within the device tier.
    Frames { from: Range<u32>, to: u32 },
}

/// The moves of one call. Batches must run in order, and before anything else writes a frame.
#[derive(Debug)]
pub(crate) struct Batch {
    pub(crate) number: u64,
    /// Demotions first, since the rest may overwrite their sources.
    pub(crate) moves: Vec<Move>,
}

impl Index {
    pub(crate) fn room(&self, level: Level, tenant: TenantId) -> Room {
        let (tier, account) = (&self.tiers[level as usize], &self.tenants[tenant]);
        let held = account.bytes[level as usize] - account.evictable_bytes[level as usize];
        let frames = tier.extents.free() as u64 + tier.evictable_frames;
        Room { level, frames, bytes: self.quota(level, tenant).saturating_sub(held) }
    }

    fn quota(&self, level: Level, tenant: TenantId) -> u64 {
        let share = self.tenants[tenant].share;
        // Tokens are charged but take no frames, so a whole share must not count as a limit.
        if share >= 1.0 {
            u64::MAX
        } else {
            (self.tiers[level as usize].budget as f64 * share) as u64
        }
    }

    /// Evicts until `cost` fits, and takes its frames. The tenant must have the [`Room`].
    pub(super) fn make_room(&mut self, level: Level, tenant: TenantId, cost: Cost) -> Frames {
        let quota = self.quota(level, tenant);
        while self.tenants[tenant].bytes[level as usize].saturating_add(cost.bytes) > quota {
            self.evict(level, Some(tenant));
        }
        self.take_frames(level, cost.frames[level as usize])
    }

    /// Device frames for a running request to write, which no quota covers. Evicts nothing unless
    /// it can give them all.
    pub(crate) fn take_blocks(&mut self, count: usize) -> Option<Frames> {
        let (_, free, evictable) = self.frame_counts(Level::Device);
        if count as u64 > free + evictable {
            self.stats.refusals.full += 1;
            return None;
        }
        Some(self.take_frames(Level::Device, count as u32))
    }

    pub(crate) fn give_back_block(&mut self, block: u32) {
        Frames::one(block).give_back(&mut self.tiers[Level::Device as usize].extents);
    }

    fn take_frames(&mut self, level: Level, count: u32) -> Frames {
        self.evict_until_free(level, count);
        Frames::take(&mut self.tiers[level as usize].extents, count)
    }

    pub(crate) fn evict_until_free(&mut self, level: Level, frames: u32) {
        while self.tiers[level as usize].extents.free() < frames as usize {
            self.evict(level, None);
        }
    }

    fn evict(&mut self, level: Level, tenant: Option<TenantId>) {
        while let Some(id) = self.tiers[level as usize].candidates.expired(self.now) {
            self.set_hint(id, None);
        }
        let victim = self.tiers[level as usize].candidates.victim(tenant, self.now);
        let victim = victim.expect("unpinned copies always include a leaf");
        self.stats.tier_mut(level.tier()).evictions += 1;
        if level == Level::Device && !self.tree[victim].is_in(Level::Host) {
            self.copy_across(victim, Level::Host);
        }
        if !Level::BOTH.iter().all(|&level| self.tree[victim].is_in(level)) {
            return self.discard(victim);
        }
        self.leave(victim, level);
        self.vacate(victim, level);
        self.relist(victim);
        self.tree[victim].parent.into_iter().for_each(|parent| self.relist(parent));
    }

    /// Copies to the device as much of the path to `id`, which is pinned, as fits.
    pub(crate) fn promote(&mut self, id: NodeId) {
        for id in self.host_only_path(id) {
            if self.tree[id].status != Status::Ready || !self.copy_across(id, Level::Device) {
                return;
            }
        }
    }

    /// The entries on the way to `id` that are not on the device, first to last.
    pub(super) fn host_only_path(&self, id: NodeId) -> Vec<NodeId> {
        let mut path: Vec<_> =
            self.tree.ancestors(id).take_while(|&id| !self.tree[id].is_in(Level::Device)).collect();
        path.reverse();
        path
    }

    /// Makes a block that already holds a pinned page's bytes its device copy, if the rules allow.
    pub(crate) fn adopt(&mut self, id: NodeId, block: u32) -> bool {
        let (node, cost) = (&self.tree[id], Cost { frames: [0; 2], ..self.cost(id) });
        let allowed = node.is_live()
            && !node.is_in(Level::Device)
            && node.parent.is_some_and(|parent| self.tree[parent].is_in(Level::Device))
            && self.room(Level::Device, node.tenant).reserve(cost).is_ok();
        if allowed {
            self.make_room(Level::Device, node.tenant, cost);
            self.occupy(id, Level::Device, Frames::one(block));
            self.stats.promotions += 1;
        }
        allowed
    }

    fn copy_across(&mut self, id: NodeId, to: Level) -> bool {
        let (tenant, cost) = (self.tree[id].tenant, self.cost(id));
        if self.room(to, tenant).reserve(cost).is_err() {
            return false;
        }
        let frames = self.make_room(to, tenant, cost);
        self.occupy(id, to, frames);
        let node = &self.tree[id];
        let [device, host] = node.frames.clone();
        self.plan(id, Move::Entry { to, device, host, checkpoint: node.checkpoint().cloned() });
        true
    }

    pub(super) fn plan(&mut self, id: NodeId, planned: Move) {
        self.tree[id].moved_in = self.last_batch + 1;
        self.moves.push((self.tree.reference(id), planned));
    }

    /// Closes the batch of moves that this call planned, and returns the latest batch's number.
    pub(crate) fn seal(&mut self) -> u64 {
        if self.moves.is_empty() {
            return self.last_batch;
        }
        // A page that was demoted and then evicted by the same call has lost its frames to another.
        let wanted = self.moves.drain(..).filter(|&(node, _)| self.tree.resolve(node).is_some());
        let mut moves: Vec<Move> = wanted.map(|(_, planned)| planned).collect();
        let goes_to =
            |planned: &Move, level| matches!(planned, Move::Entry { to, .. } if *to == level);
        moves.sort_by_key(|planned| !goes_to(planned, Level::Host));
        let [promotions, demotions] =
            Level::BOTH.map(|level| moves.iter().filter(|planned| goes_to(planned, level)).count());
        self.stats.promotions += promotions as u64;
        self.stats.demotions += demotions as u64;
        self.last_batch += 1;
        self.batches.push_back(Batch { number: self.last_batch, moves });
        self.last_batch
    }

    pub(crate) fn next_batch(&mut self) -> Option<Batch> {
        self.batches.pop_front()
    }
}
