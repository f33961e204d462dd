//! Telling a cache-aware router what is cached.

use std::collections::VecDeque;

use super::node::Status;
use super::tree::Tree;
use super::{NodeId, Tier};
use crate::model::{Model, Role};

/// A page or a checkpoint arrived in the device or host tier, or left it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct CacheEvent {
    /// Names the entry, in this cache, for as long as the cache lives.
    pub id: u64,
    /// The tier.
    pub tier: Tier,
    /// What happened.
    pub change: Change,
}

/// What a [`CacheEvent`] reports.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Change {
    /// The entry can be restored from the tier.
    #[non_exhaustive]
    Stored {
        /// What comes before it.
        parent: Parent,
        /// Its own tokens, and the layout's lookahead.
        tokens: Vec<u32>,
        /// Whether it is a checkpoint and not a page.
        checkpoint: bool,
        /// Whether an adapter or a media digest starts within it, so that equal tokens may not hit.
        bound: bool,
    },
    /// It no longer can.
    Removed,
}

/// What an entry follows.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Parent {
    /// The page with this id.
    Page(u64),
    /// Nothing: it starts a prompt in this scope.
    #[non_exhaustive]
    Scope {
        /// The model.
        model: Model,
        /// The tenant.
        tenant: String,
        /// The namespace.
        namespace: String,
    },
}

/// The events since they were last taken.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct CacheEvents {
    /// Oldest first.
    pub events: Vec<CacheEvent>,
    /// How many earlier ones were lost because the queue was full.
    pub missed: u64,
}

/// A bounded queue that loses its oldest events. With no capacity it costs nothing.
#[derive(Debug, Default)]
pub(super) struct Journal {
    pub(super) capacity: usize,
    events: VecDeque<CacheEvent>,
    missed: u64,
}

impl Journal {
    #[inline]
    pub(super) fn stored(&mut self, tree: &Tree, id: NodeId, tier: Tier) {
        self.note(tree, id, tier, || {
            let (key, above) = (tree.key(id), &tree[tree[id].parent.unwrap_or(id)]);
            let parent =
                above.owner().map_or(Parent::Page(above.fingerprint), |owner| Parent::Scope {
                    model: owner.generation.model.clone(),
                    tenant: owner.tenant.clone(),
                    namespace: owner.namespace.clone(),
                });
            let (checkpoint, bound) = (key.role == Role::Checkpoint, key.binding.is_some());
            Change::Stored { parent, tokens: key.tokens.to_vec(), checkpoint, bound }
        });
    }

    #[inline]
    pub(super) fn removed(&mut self, tree: &Tree, id: NodeId, tier: Tier) {
        self.note(tree, id, tier, || Change::Removed);
    }

    #[inline]
    fn note(&mut self, tree: &Tree, id: NodeId, tier: Tier, change: impl FnOnce() -> Change) {
        let node = &tree[id];
        if self.capacity == 0 || node.status != Status::Ready || node.role == Role::Parked {
            return;
        }
        if self.events.len() == self.capacity {
            self.events.pop_front();
            self.missed += 1;
        }
        self.events.push_back(CacheEvent { id: node.fingerprint, tier, change: change() });
    }

    pub(super) fn take(&mut self) -> CacheEvents {
        CacheEvents {
            events: std::mem::take(&mut self.events).into(),
            missed: std::mem::take(&mut self.missed),
        }
    }
}
