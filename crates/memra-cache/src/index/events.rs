//! Telling a cache-aware router what is cached.

use std::collections::VecDeque;

use foldhash::quality::RandomState;

use super::node::Status;
use super::tree::Tree;
use super::{Index, NodeId, Tier};
use crate::model::{Binding, Model, Prompt, Role};

/// A page or a checkpoint arrived in the device, host or disk tier, or left it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "service", derive(serde::Serialize, serde::Deserialize))]
#[non_exhaustive]
pub struct CacheEvent {
    /// Names the entry, in every tier of this cache, for as long as the cache lives.
    pub id: u64,
    /// The tier.
    pub tier: Tier,
    /// What happened.
    pub change: Change,
}

/// What a [`CacheEvent`] reports.
#[derive(Clone, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "service", derive(serde::Serialize, serde::Deserialize))]
#[non_exhaustive]
pub enum Change {
    /// The entry can be restored from the tier.
    #[non_exhaustive]
    Stored {
        /// What comes before it, which has been reported already and is still in some tier.
        parent: Parent,
        /// Its own tokens, and the layout's lookahead.
        tokens: Vec<u32>,
        /// Whether it is a checkpoint and not a page.
        checkpoint: bool,
        /// Whether an adapter or a media digest starts within it, so that equal tokens may not hit.
        bound: bool,
        /// Those adapters and media. Storage has only a hash of them, so this is empty for an entry
        /// that an earlier process left on disk, or that was imported.
        bindings: Vec<Binding>,
    },
    /// It no longer can.
    Removed,
}

/// What an entry follows.
#[derive(Clone, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "service", derive(serde::Serialize, serde::Deserialize))]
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
#[cfg_attr(feature = "service", derive(serde::Serialize, serde::Deserialize))]
#[non_exhaustive]
pub struct CacheEvents {
    /// Oldest first.
    pub events: Vec<CacheEvent>,
    /// How many earlier ones were lost because the queue was full. A
    /// [snapshot](crate::Cache::snapshot_events) makes up for them.
    pub missed: u64,
    /// Whether these describe all that is cached, in place of every earlier event.
    pub is_snapshot: bool,
}

/// How many events an index keeps. Indexes that have clones of one plan give an entry the same id.
#[derive(Clone, Debug, Default)]
pub(crate) struct EventPlan {
    pub(crate) capacity: usize,
    hasher: RandomState,
}

/// A bounded queue that loses its oldest events. With no capacity it costs nothing.
#[derive(Debug, Default)]
pub(super) struct Journal {
    capacity: usize,
    events: VecDeque<CacheEvent>,
    missed: u64,
}

impl CacheEvents {
    /// Adds those of another index.
    pub(crate) fn append(&mut self, other: Self) {
        self.events.extend(other.events);
        self.missed += other.missed;
    }
}

impl Index {
    /// Call it while the index is empty.
    pub(crate) fn with_events(mut self, plan: &EventPlan) -> Self {
        (self.journal.capacity, self.tree.hasher) = (plan.capacity, plan.hasher.clone());
        self
    }

    /// The events since the last call, and if asked, a snapshot that follows them with no gap.
    pub(crate) fn take_events(&mut self, with_snapshot: bool) -> [CacheEvents; 2] {
        let Journal { events, missed, .. } = &mut self.journal;
        let (events, missed) = (std::mem::take(events).into(), std::mem::take(missed));
        let mut snapshot = CacheEvents { is_snapshot: true, ..CacheEvents::default() };
        let roots = self.roots.values().filter(|_| with_snapshot);
        let mut next: Vec<_> = roots.flat_map(|&root| self.tree.children(root)).collect();
        while let Some(id) = next.pop() {
            if self.tree[id].is_announced {
                let tiers = Tier::MEMORY.into_iter().filter(|&tier| self.tree[id].is_in(tier));
                snapshot.events.extend(tiers.map(|tier| stored(&self.tree, id, tier)));
                next.extend(self.tree.children(id));
            }
        }
        [CacheEvents { events, missed, is_snapshot: false }, snapshot]
    }

    /// Reports an entry that has been written, and those after it that were written first. It waits
    /// for its own parent likewise.
    #[inline]
    pub(super) fn announce(&mut self, id: NodeId) {
        let parent = &self.tree[self.tree[id].parent.unwrap_or(id)];
        if self.journal.capacity == 0 || !parent.is_announced && parent.role != Role::Root {
            return;
        }
        let mut next = vec![id];
        while let Some(id) = next.pop() {
            let node = &mut self.tree[id];
            if node.status == Status::Ready && node.role != Role::Parked && !node.is_announced {
                node.is_announced = true;
                for tier in Tier::MEMORY.into_iter().filter(|&tier| self.tree[id].is_in(tier)) {
                    self.journal.stored(&self.tree, id, tier);
                }
                next.extend(self.tree.children(id));
            }
        }
    }

    /// Remembers which of `prompt`'s adapters and media start within a new entry, for its events.
    pub(crate) fn note_bindings(&mut self, id: NodeId, prompt: &Prompt<'_>) {
        let node = &self.tree[id];
        let start =
            (node.depth as usize - usize::from(node.role == Role::Page)) * prompt.rules.page_tokens;
        self.set_bindings(
            id,
            prompt.scope.bindings_in(start..start + self.tree.key(id).tokens.len()),
        );
    }

    pub(crate) fn set_bindings(&mut self, id: NodeId, bindings: &[Binding]) {
        if self.journal.capacity > 0 && !bindings.is_empty() {
            self.tree[id].extra.get_or_insert_default().bindings = bindings.into();
        }
    }
}

impl Journal {
    #[inline]
    pub(super) fn stored(&mut self, tree: &Tree, id: NodeId, tier: Tier) {
        if tree[id].is_announced {
            self.push(stored(tree, id, tier));
        }
    }

    #[inline]
    pub(super) fn removed(&mut self, tree: &Tree, id: NodeId, tier: Tier) {
        if tree[id].is_announced {
            self.push(CacheEvent { id: tree[id].fingerprint, tier, change: Change::Removed });
        }
    }

    fn push(&mut self, event: CacheEvent) {
        if self.events.len() == self.capacity {
            self.events.pop_front();
            self.missed += 1;
        }
        self.events.push_back(event);
    }
}

fn stored(tree: &Tree, id: NodeId, tier: Tier) -> CacheEvent {
    let (key, above) = (tree.key(id), &tree[tree[id].parent.unwrap_or(id)]);
    let parent = above.owner().map_or(Parent::Page(above.fingerprint), |owner| Parent::Scope {
        model: owner.generation.model.clone(),
        tenant: owner.tenant.clone(),
        namespace: owner.namespace.clone(),
    });
    let change = Change::Stored {
        parent,
        tokens: key.tokens.to_vec(),
        checkpoint: key.role == Role::Checkpoint,
        bound: key.binding.is_some(),
        bindings: tree[id].bindings().to_vec(),
    };
    CacheEvent { id: tree[id].fingerprint, tier, change }
}
