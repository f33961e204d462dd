//! Choosing which leaf to evict.

mod adaptive;
mod lru;
mod optimal;
mod ranked;
mod segmented;

use std::fmt;
use std::time::Duration;

pub(crate) use optimal::Optimal;
pub(crate) use ranked::Ranked;

use crate::index::NodeId;
use crate::index::TenantId;

/// How a tier chooses what to evict. Only leaves are ever chosen, so a prefix outlives what follows
/// it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Eviction {
    /// The one least likely to be hit soon, as learned from the requests so far. It needs no
    /// tuning, and makes LRU's choices whenever it is not beating them.
    #[default]
    Adaptive,
    /// The least recently used.
    Lru,
    /// The least recently used of those that were never reused, while those that were may
    /// keep four fifths of the tier. It resists scans.
    Segmented,
}

impl Eviction {
    /// A policy for a tier that has room for about `pages` pages.
    pub(crate) fn policy(self, pages: usize) -> Box<dyn Policy> {
        match self {
            Self::Adaptive => Box::new(adaptive::Adaptive::new(pages)),
            Self::Lru => Box::<lru::Lru>::default(),
            Self::Segmented => Box::new(segmented::Segmented::new(pages)),
        }
    }
}

/// One tier's eviction order.
///
/// The index guarantees that an entry is not on offer while it is visited or forgotten, that it is
/// withdrawn as it was offered, and that time does not run backwards. A policy owes it a victim
/// whenever a candidate is on offer.
pub(crate) trait Policy: fmt::Debug + Send {
    /// A request used these entries, whether or not this tier has them.
    fn visit(&mut self, visit: &Visit<'_>);

    /// An entry is now an unpinned leaf of this tier.
    fn offer(&mut self, candidate: Candidate);

    /// It no longer is.
    fn withdraw(&mut self, candidate: Candidate);

    /// The candidate to evict next, from among `tenant`'s if one is named. It stays on offer.
    fn victim(&mut self, tenant: Option<TenantId>, now: Duration) -> Option<NodeId>;

    /// An entry, `depth` pages into its prompt, has left every tier. Its id may be given to another.
    fn forget(&mut self, step: Step, depth: usize);

    /// The tier now has room for about `pages` pages.
    fn resize(&mut self, _pages: usize) {}

    /// The chance that a later request uses an entry, if the policy has an opinion.
    fn chance(&self, _id: NodeId) -> Option<f32> {
        None
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Candidate {
    pub(crate) id: NodeId,
    pub(crate) tenant: TenantId,
}

#[derive(Debug)]
pub(crate) struct Visit<'a> {
    pub(crate) occasion: Occasion,
    pub(crate) now: Duration,
    /// From the prompt's first.
    pub(crate) pages: &'a [Step],
    pub(crate) checkpoint: Option<Step>,
    /// In pages.
    pub(crate) checkpoint_size: f32,
}

impl Visit<'_> {
    pub(crate) fn entries(&self) -> impl Iterator<Item = NodeId> {
        self.pages.iter().chain(&self.checkpoint).map(|step| step.id)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Occasion {
    Lookup,
    Store { reply_tokens: usize },
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Step {
    pub(crate) id: NodeId,
    /// The same if the entry is evicted and stored again.
    pub(crate) fingerprint: u64,
}
