//! Decides what is cached, where, for whom, and what goes next.
//!
//! The index has no device, file, lock or clock. It takes keys and sizes, and answers with frames
//! to fill and [`Move`]s to make. `check` tests its invariants:
//!
//! - A live entry has a copy in at least one tier, and its parent is live.
//! - If an entry is on the device, so is its parent.
//! - A pinned entry's parent is pinned. So every unpinned copy can be evicted, leaves first, and
//!   whether room can be made is known before anything is evicted.

mod admit;
mod ahead;
mod candidates;
#[cfg(feature = "testing")]
mod check;
mod copies;
mod counters;
mod entry;
mod events;
mod find;
mod frames;
mod hints;
mod holds;
mod latency;
mod moves;
mod node;
mod node_map;
mod packed;
mod pins;
mod policy;
mod remove;
mod retire;
mod room;
mod space;
mod tenants;
mod tier;
mod tree;

use std::collections::HashMap;
use std::time::Duration;

pub(crate) use admit::{Admission, Body, Offer};
use ahead::Ahead;
use candidates::Candidates;
pub(crate) use candidates::Hint;
pub(crate) use counters::Counters;
pub use counters::{Refusals, Skipped, TierStats};
pub(crate) use entry::{Ancestry, Entry};
pub(crate) use events::EventPlan;
use events::Journal;
pub use events::{CacheEvent, CacheEvents, Change, Parent};
pub(crate) use find::Found;
pub(crate) use frames::Frames;
use holds::Holds;
pub use latency::{Histogram, Latencies};
use moves::Moves;
pub(crate) use moves::{Batch, Batches, Move};
pub(crate) use node::{Cost, NodeRef};
pub(crate) use node_map::{NodeId, NodeMap};
use packed::PackedCopies;
pub(crate) use pins::Grip;
pub use policy::Eviction;
pub(crate) use policy::{Occasion, Optimal, Policy};
pub(crate) use room::Refusal;
use space::Space;
use tenants::Tenants;
pub(crate) use tenants::{TenantId, Usage};
pub(crate) use tier::ByTier;
pub use tier::Tier;
use tree::Tree;

#[derive(Debug)]
pub(crate) struct Index {
    tree: Tree,
    /// The root of each scope's tree, by the scope's name.
    roots: HashMap<[u8; 32], NodeId>,
    tiers: ByTier<TierState>,
    tenants: Tenants,
    hints: HashMap<NodeId, Hint>,
    holds: Holds,
    moves: Moves,
    packed: Option<PackedCopies>,
    ahead: Ahead,
    counters: Counters,
    journal: Journal,
    /// The caller's clock, as of the call under way.
    now: Duration,
    page_cost: Cost,
    pages_need_checkpoint: bool,
    /// Host frames that parked requests' pages will need when they leave the device.
    promised_host_frames: u64,
    /// If present, gets each entry that is discarded, children before their parents.
    discarded: Option<Vec<NodeId>>,
    visits: u32,
    /// Kept between visits for its allocation.
    steps: Vec<policy::Step>,
}

/// One tier's frames, and the order in which its entries go.
#[derive(Debug)]
struct TierState {
    space: Space,
    /// How many it has, less any that have been retired.
    frames: u64,
    /// The size in bytes that tenants' shares are of.
    budget: u64,
    evictable_frames: u64,
    candidates: Candidates,
}

/// A tier's size, and how it chooses what to evict.
pub(crate) struct TierPlan {
    pub(crate) frames: u32,
    pub(crate) budget: u64,
    pub(crate) policy: Box<dyn Policy>,
}

/// Everything about an index but its tiers.
#[derive(Clone, Copy)]
pub(crate) struct IndexPlan {
    /// How many tokens a page's key has.
    pub(crate) key_len: usize,
    pub(crate) page_cost: Cost,
    /// If so, a page that nothing follows any more can never hit, and goes first.
    pub(crate) pages_need_checkpoint: bool,
    pub(crate) default_share: f64,
}

impl Index {
    pub(crate) fn new(plan: IndexPlan, tiers: [TierPlan; 2]) -> Self {
        let moves = Moves::new(tiers.each_ref().map(|tier| tier.frames));
        let tiers = tiers.map(|TierPlan { frames, budget, policy }| TierState {
            space: Space::addressed(frames),
            frames: frames.into(),
            budget,
            evictable_frames: 0,
            candidates: Candidates::new(policy),
        });
        Self {
            tree: Tree::new(plan.key_len),
            roots: HashMap::new(),
            tiers: ByTier(tiers),
            tenants: Tenants::new(plan.default_share),
            hints: HashMap::new(),
            holds: Holds::default(),
            moves,
            packed: None,
            ahead: Ahead::default(),
            counters: Counters::default(),
            journal: Journal::default(),
            now: Duration::ZERO,
            page_cost: plan.page_cost,
            pages_need_checkpoint: plan.pages_need_checkpoint,
            promised_host_frames: 0,
            discarded: None,
            visits: 0,
            steps: Vec::new(),
        }
    }

    /// An index of one tier, for the planner and the disk. That tier stands as [`Tier::Host`], and
    /// its frames are only counted.
    pub(crate) fn single_tier(plan: IndexPlan, tier: TierPlan) -> Self {
        let none = TierPlan { frames: 0, budget: 0, policy: Eviction::Lru.policy(0) };
        let space = Space::Counted(tier.frames.into());
        let mut index = Self::new(plan, [none, tier]);
        index.tiers[Tier::Host].space = space;
        index
    }

    /// Sets the time that policies and hints go by. It never runs backwards.
    pub(crate) fn set_time(&mut self, now: Duration) {
        self.now = self.now.max(now);
    }

    pub(crate) fn page_cost(&self) -> Cost {
        self.page_cost
    }

    /// What a new copy of an entry takes.
    fn cost(&self, id: NodeId) -> Cost {
        self.tree[id].extra.as_ref().and_then(|extra| extra.cost).unwrap_or(self.page_cost)
    }
}
