//! The bookkeeping: what is cached, where, for whom, and what goes next.
//!
//! It holds no device, file or clock. It takes keys and sizes, and answers with frames to fill and
//! [`Move`]s to make. Its invariants, which `check` tests:
//!
//! - A live entry has a copy in at least one tier, and its parent is live.
//! - If an entry is on the device, so is its parent.
//! - A pinned entry's parent is pinned. So every unpinned copy can be evicted, leaves first, and
//!   whether room can be made is known before anything is evicted.

mod admit;
mod candidates;
#[cfg(feature = "testing")]
mod check;
pub(crate) mod events;
mod find;
mod frames;
pub(crate) mod hit;
mod key;
mod node;
pub(crate) mod node_map;
pub(crate) mod policy;
mod retire;
mod room;
mod tenants;
mod tree;

use std::collections::{HashMap, VecDeque};
use std::num::NonZeroUsize;
use std::sync::Arc;
use std::time::Duration;

use memra_pinned::{Checksum, Extents};

pub(crate) use admit::{Admitted, Offer};
use candidates::Candidates;
pub(crate) use candidates::Hint;
pub(crate) use find::Found;
pub(crate) use frames::Frames;
pub(crate) use key::{Key, OwnedKey, Prompt};
pub(crate) use node::{Cost, Extra, Node, NodeRef, Role, Status};
pub(crate) use room::{Batch, Move, Refusal};
pub(crate) use tenants::{TenantId, Tenants};
pub(crate) use tree::Tree;

use crate::index::events::Journal;
use crate::index::node_map::NodeId;
use crate::index::policy::{Candidate, Policy, Step};
use crate::model::scope::Owner;
use crate::{Eviction, Stats, Tier};

/// One of a book's two tiers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Level {
    Device = 0,
    Host = 1,
}

impl Level {
    pub(crate) const BOTH: [Self; 2] = [Self::Device, Self::Host];

    pub(crate) fn tier(self) -> Tier {
        [Tier::Device, Tier::Host][self as usize]
    }
}

#[derive(Debug)]
pub(crate) struct Index {
    pub(crate) tree: Tree,
    pub(crate) tenants: Tenants,
    pub(crate) stats: Stats,
    pub(crate) journal: Journal,
    /// The caller's clock, as of the call under way.
    pub(crate) now: Duration,
    /// If so, a page that nothing follows any more can never hit, and goes first.
    pub(crate) pages_need_checkpoint: bool,
    tiers: [Ledger; 2],
    pub(crate) page_cost: Cost,
    /// If present, gets each entry that is discarded, children before their parents.
    pub(crate) discarded: Option<Vec<NodeId>>,
    visits: u32,
    roots: HashMap<[u8; 32], NodeId>,
    hints: HashMap<NodeId, Hint>,
    /// The moves planned by the call under way, and the sealed batches before them.
    moves: Vec<(NodeRef, Move)>,
    batches: VecDeque<Batch>,
    last_batch: u64,
    /// Kept for its allocation.
    steps: Vec<Step>,
}

/// One tier's frames.
#[derive(Debug)]
struct Ledger {
    extents: Extents,
    /// Less any that have been retired.
    frames: u32,
    /// The size that shares are of.
    budget: u64,
    evictable_frames: u64,
    candidates: Candidates,
}

/// A tier's size, and how it chooses.
pub(crate) struct TierPlan {
    pub(crate) frames: u32,
    pub(crate) budget: u64,
    pub(crate) policy: Box<dyn Policy>,
}

impl Index {
    pub(crate) fn new(
        key_len: usize,
        page_cost: Cost,
        tiers: [TierPlan; 2],
        default_share: f64,
    ) -> Self {
        let tiers = tiers.map(|TierPlan { frames, budget, policy }| Ledger {
            extents: Extents::new(frames as usize, NonZeroUsize::MIN),
            frames,
            budget,
            evictable_frames: 0,
            candidates: Candidates::new(policy),
        });
        Self {
            tree: Tree::new(key_len),
            tenants: Tenants::new(default_share),
            stats: Stats::default(),
            journal: Journal::default(),
            now: Duration::ZERO,
            pages_need_checkpoint: false,
            tiers,
            page_cost,
            discarded: None,
            visits: 0,
            roots: HashMap::new(),
            hints: HashMap::new(),
            moves: Vec::new(),
            batches: VecDeque::new(),
            last_batch: 0,
            steps: Vec::new(),
        }
    }

    /// A book with one tier, at [`Level::Host`].
    pub(crate) fn single_tier(
        key_len: usize,
        page_cost: Cost,
        tier: TierPlan,
        default_share: f64,
    ) -> Self {
        let none = TierPlan { frames: 0, budget: 0, policy: Eviction::Lru.policy(0) };
        Self::new(key_len, page_cost, [none, tier], default_share)
    }

    /// A tier's frames: in all, free, and unpinned.
    pub(crate) fn frame_counts(&self, level: Level) -> (u64, u64, u64) {
        let tier = &self.tiers[level as usize];
        (tier.frames.into(), tier.extents.free() as u64, tier.evictable_frames)
    }

    /// Fills in what `level` holds, as `tier`'s part of `stats`.
    pub(crate) fn describe(&self, level: Level, tier: Tier, frame_bytes: u64, stats: &mut Stats) {
        let (frames, free, evictable) = self.frame_counts(level);
        let sizes =
            [frames, frames - free, frames - free - evictable].map(|frames| frames * frame_bytes);
        let figures = stats.tier_mut(tier);
        [figures.capacity_bytes, figures.used_bytes, figures.leased_bytes] = sizes;
        for account in self.tenants.accounts().filter(|account| account.bytes[level as usize] > 0) {
            stats
                .tenants
                .entry(account.name.clone())
                .or_default()
                .insert(tier, account.bytes[level as usize]);
        }
    }

    pub(crate) fn cost(&self, id: NodeId) -> Cost {
        self.tree[id].extra.as_ref().and_then(|extra| extra.cost).unwrap_or(self.page_cost)
    }

    pub(crate) fn root(&self, owner: &Owner) -> Option<NodeId> {
        self.roots.get(&owner.name).copied().filter(|_| !owner.generation.has_ended())
    }

    /// Pins the root of `owner`'s tree, which lasts for as long as it has a pin or a child.
    pub(crate) fn pin_root(&mut self, owner: &Arc<Owner>) -> Result<NodeId, Refusal> {
        if owner.generation.has_ended() {
            self.count_refusal(Refusal::Stale);
            return Err(Refusal::Stale);
        }
        let root = self.root(owner).unwrap_or_else(|| {
            let extra = Extra { owner: Some(owner.clone()), ..Extra::default() };
            let key = Key { binding: Some(owner.name), ..Key::bare(Role::Root, &[]) };
            let root = self.tree.insert(None, &key, Some(Box::new(extra)));
            self.tree[root].status = Status::Ready;
            self.tree[root].tenant = self.tenants.open(&owner.tenant);
            self.roots.insert(owner.name, root);
            root
        });
        self.pin(root);
        Ok(root)
    }

    /// Keeps `id` and everything before it in place until [`unpin`](Self::unpin).
    pub(crate) fn pin(&mut self, id: NodeId) {
        let mut next = Some(id);
        while let Some(id) = next {
            self.tree[id].pins += 1;
            if self.tree[id].pins > 1 {
                return;
            }
            self.count_evictable(id, Level::BOTH, u64::wrapping_sub);
            self.relist(id);
            next = self.tree[id].parent;
        }
    }

    pub(crate) fn unpin(&mut self, id: NodeId) {
        let mut next = Some(id);
        while let Some(id) = next {
            self.tree[id].pins -= 1;
            if self.tree[id].pins > 0 {
                return;
            }
            next = self.tree[id].parent;
            self.count_evictable(id, Level::BOTH, u64::wrapping_add);
            match (self.tree[id].status, self.tree[id].role) {
                (Status::Dead, _) => self.free(id),
                (Status::Writing | Status::Loading, _) | (_, Role::Parked) => self.discard(id),
                _ => self.tidy(id),
            }
        }
    }

    /// Makes an entry that has been written visible, unless it was discarded meanwhile.
    pub(crate) fn publish(&mut self, id: NodeId, checksum: Checksum) -> bool {
        if !self.tree[id].is_live() {
            return false;
        }
        (self.tree[id].status, self.tree[id].checksum) = (Status::Ready, checksum);
        self.journal.stored(&self.tree, id, self.tree[id].nearest_level());
        true
    }

    /// Removes `top` and everything after it. What is pinned keeps its frames until it is not.
    pub(crate) fn discard(&mut self, top: NodeId) {
        if !self.tree[top].is_live() {
            return;
        }
        let (above, mut id) = (self.tree[top].parent, top);
        loop {
            while let Some(child) = self.tree[id].first_child {
                id = child;
            }
            let parent = self.tree[id].parent;
            self.discard_leaf(id);
            match parent {
                Some(parent) if id != top => id = parent,
                _ => break,
            }
        }
        let Some(above) = above else { return };
        if self.pages_need_checkpoint
            && let Node { role: Role::Page, first_child: None, hinted: false, .. } =
                self.tree[above]
        {
            self.set_hint(above, Some(Hint::Over));
        }
        self.tidy(above);
    }

    /// Discards every tree whose owner `doomed` picks.
    pub(crate) fn discard_trees(&mut self, doomed: impl Fn(&Owner) -> bool) {
        let is_doomed = |&root: &NodeId| self.tree[root].owner().is_some_and(|owner| doomed(owner));
        let mut roots: Vec<NodeId> = self.roots.values().copied().filter(is_doomed).collect();
        roots.sort_unstable();
        roots.into_iter().for_each(|root| self.discard(root));
    }

    fn discard_leaf(&mut self, id: NodeId) {
        for level in Level::BOTH {
            if !self.tree[id].frames(level).is_empty() {
                self.leave(id, level);
            }
        }
        if let Some(owner) = self.tree[id].owner() {
            self.roots.remove(&owner.name);
        } else if let Some(discarded) = &mut self.discarded {
            discarded.push(id);
        }
        self.tree.detach(id);
        self.set_hint(id, None);
        self.relist(id);
        if self.tree[id].pins == 0 {
            self.free(id);
        }
    }

    fn free(&mut self, id: NodeId) {
        for level in Level::BOTH {
            self.vacate(id, level);
            let tier = &mut self.tiers[level as usize];
            if tier.budget > 0 {
                let node = &self.tree[id];
                tier.candidates
                    .policy
                    .forget(Step { id, fingerprint: node.fingerprint }, node.depth as usize);
            }
        }
        if self.tree[id].role == Role::Root {
            self.tenants.close(self.tree[id].tenant);
        }
        self.tree.release(id);
    }

    /// Gives an entry a copy at `level`.
    fn occupy(&mut self, id: NodeId, level: Level, frames: Frames) {
        let (bytes, node) = (self.cost(id).bytes, &mut self.tree[id]);
        node.frames[level as usize] = frames;
        self.tenants[node.tenant].bytes[level as usize] += bytes;
        self.stats.tier_mut(level.tier()).entries += 1;
        let (parent, pinned) = (node.parent.expect("a root has no copies"), node.pins > 0);
        if !pinned {
            self.count_evictable(id, [level], u64::wrapping_add);
        }
        self.tree[parent].children[level as usize] += 1;
        self.relist(parent);
        self.relist(id);
        self.journal.stored(&self.tree, id, level);
    }

    /// The first half of losing a copy: the tree no longer counts it.
    fn leave(&mut self, id: NodeId, level: Level) {
        self.journal.removed(&self.tree, id, level);
        let parent = self.tree[id].parent.expect("a root has no copies");
        self.tree[parent].children[level as usize] -= 1;
    }

    /// The second half, for an entry that is not pinned: its frames are free.
    fn vacate(&mut self, id: NodeId, level: Level) {
        if self.tree[id].frames(level).is_empty() {
            return;
        }
        self.count_evictable(id, [level], u64::wrapping_sub);
        self.tenants[self.tree[id].tenant].bytes[level as usize] -= self.cost(id).bytes;
        self.stats.tier_mut(level.tier()).entries -= 1;
        std::mem::take(&mut self.tree[id].frames[level as usize])
            .give_back(&mut self.tiers[level as usize].extents);
    }

    #[inline]
    fn count_evictable<const N: usize>(
        &mut self,
        id: NodeId,
        levels: [Level; N],
        change: impl Fn(u64, u64) -> u64,
    ) {
        let (cost, node) = (self.cost(id), &self.tree[id]);
        for level in levels.into_iter().filter(|&level| !node.frames(level).is_empty()) {
            let frames = &mut self.tiers[level as usize].evictable_frames;
            *frames = change(*frames, cost.frames[level as usize].into());
            let bytes = &mut self.tenants[node.tenant].evictable_bytes[level as usize];
            *bytes = change(*bytes, cost.bytes);
        }
    }

    /// Follows up on a live node that has lost a pin or a child.
    #[inline]
    fn tidy(&mut self, id: NodeId) {
        match self.tree[id] {
            Node { role: Role::Root, pins: 0, first_child: None, .. } => self.discard_leaf(id),
            _ => self.relist(id),
        }
    }

    /// Offers each copy for eviction, or withdraws it, as its state now requires.
    #[inline]
    fn relist(&mut self, id: NodeId) {
        for level in Level::BOTH {
            let node = &self.tree[id];
            let evictable = node.pins == 0
                && node.children[level as usize] == 0
                && node.is_live()
                && !node.frames(level).is_empty();
            if evictable != node.listed[level as usize] {
                self.set_listed(id, level, evictable);
            }
        }
    }

    fn set_listed(&mut self, id: NodeId, level: Level, listed: bool) {
        let node = &self.tree[id];
        let candidate = Candidate { id, tenant: node.tenant };
        let hint = node.hinted.then(|| self.hints[&id]);
        let candidates = &mut self.tiers[level as usize].candidates;
        if listed {
            candidates.offer(candidate, hint)
        } else {
            candidates.withdraw(candidate, hint)
        }
        self.tree[id].listed[level as usize] = listed;
    }

    fn set_hint(&mut self, id: NodeId, hint: Option<Hint>) {
        if !self.tree[id].hinted && hint.is_none() {
            return;
        }
        for level in Level::BOTH {
            if self.tree[id].listed[level as usize] {
                self.set_listed(id, level, false);
            }
        }
        self.tree[id].hinted = hint.is_some();
        match hint {
            Some(hint) => self.hints.insert(id, hint),
            None => self.hints.remove(&id),
        };
        self.relist(id);
    }
}
