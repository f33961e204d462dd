//! What the rest of the cache may know of an entry, as values that outlast the index's lock.

use std::ops::Range;
use std::sync::Arc;

use memra_pinned::Checksum;

use super::node::Status;
use super::{Batches, Frames, Index, NodeId, NodeRef, Tier};
use crate::model::{Binding, Checkpoint, OwnedKey, Owner, Packed, Role};

/// One copy of an entry. It stays true for as long as the entry is pinned or the copy is held.
#[derive(Clone, Debug)]
pub(crate) struct Entry {
    pub(crate) node: NodeRef,
    /// The tier that the frames are in.
    pub(crate) tier: Tier,
    /// The tier that a hit on it counts for.
    pub(crate) source: Tier,
    pub(crate) frames: Frames,
    /// Always plain on the device.
    pub(crate) packed: Packed,
    /// The moves to wait for before reading or writing the frames.
    pub(crate) after: Batches,
    /// `None` until its bytes have arrived.
    pub(crate) checksum: Option<Checksum>,
    /// Its number, if it is a page. A checkpoint's rows are not relative to a page.
    pub(crate) page: usize,
    pub(crate) checkpoint: Option<Arc<Checkpoint>>,
}

impl Entry {
    /// A host copy that another process's index has described.
    #[cfg(feature = "service")]
    pub(crate) fn foreign(
        runs: impl Iterator<Item = Range<u32>>,
        packed: Packed,
        page: usize,
        checkpoint: Option<Arc<Checkpoint>>,
    ) -> Self {
        let mut frames = Frames::None;
        runs.for_each(|run| frames.join(run));
        let (node, tier) = (NodeRef { id: NodeId::at(0), serial: 0 }, Tier::Host);
        let after = Batches::default();
        Self { node, tier, source: tier, frames, packed, after, checksum: None, page, checkpoint }
    }

    pub(crate) fn is_device_page(&self) -> bool {
        self.tier == Tier::Device && self.checkpoint.is_none()
    }

    /// How many of a prompt's `entries` are pages that come before page number `page`.
    pub(crate) fn pages_before(entries: &[Self], page: usize) -> usize {
        entries.partition_point(|entry| entry.checkpoint.is_none() && entry.page < page)
    }
}

/// What it takes to write an entry down, apart from its bytes.
#[derive(Debug)]
pub(crate) struct Description {
    pub(crate) key: OwnedKey,
    pub(crate) bindings: Vec<Binding>,
    pub(crate) pages_before: u32,
    pub(crate) checkpoint: Option<Arc<Checkpoint>>,
    /// `None` until its bytes have arrived.
    pub(crate) checksum: Option<Checksum>,
    /// Whether it was computed in this process.
    pub(crate) computed: bool,
}

/// The end of a prompt, back to an entry that the caller knows or to its scope.
#[derive(Debug)]
pub(crate) struct Ancestry {
    /// That entry, or else the scope.
    pub(crate) start: Result<NodeRef, Arc<Owner>>,
    /// The entries after it, first to last.
    pub(crate) entries: Vec<NodeRef>,
}

impl Index {
    pub(crate) fn reference(&self, id: NodeId) -> NodeRef {
        self.tree.reference(id)
    }

    /// The node, if it is still in the tree.
    pub(crate) fn resolve(&self, node: NodeRef) -> Option<NodeId> {
        self.tree.resolve(node)
    }

    pub(crate) fn is_live(&self, id: NodeId) -> bool {
        self.tree[id].is_live()
    }

    pub(crate) fn is_ready(&self, id: NodeId) -> bool {
        self.tree[id].status == Status::Ready
    }

    pub(crate) fn is_loading(&self, id: NodeId) -> bool {
        self.tree[id].status == Status::Loading
    }

    pub(crate) fn role(&self, id: NodeId) -> Role {
        self.tree[id].role
    }

    /// `None` until its bytes have arrived.
    pub(crate) fn checksum(&self, id: NodeId) -> Option<Checksum> {
        self.is_ready(id).then_some(self.tree[id].checksum)
    }

    /// How many pages lead up to `id`, counting itself if it is one.
    pub(crate) fn depth(&self, id: NodeId) -> usize {
        self.tree[id].depth as usize
    }

    pub(crate) fn checkpoint(&self, id: NodeId) -> Option<&Arc<Checkpoint>> {
        self.tree[id].checkpoint()
    }

    /// `id`, its parent, and so on up to the root.
    pub(crate) fn ancestors(&self, id: NodeId) -> impl Iterator<Item = NodeId> {
        self.tree.ancestors(id)
    }

    /// The entries from just below the root down to `id`.
    pub(crate) fn path(&self, id: NodeId) -> Vec<NodeId> {
        self.tree.path(id)
    }

    /// An entry's nearest copy.
    pub(crate) fn entry(&self, id: NodeId) -> Entry {
        self.copy_in(id, self.tree[id].nearest_tier())
    }

    /// The nearest copy of each entry up to `last`.
    pub(crate) fn entries_to(&self, last: NodeId) -> Vec<Entry> {
        self.tree.path(last).into_iter().map(|id| self.entry(id)).collect()
    }

    /// The copy that the CPU can read with least work.
    pub(crate) fn farthest_copy(&self, id: NodeId) -> Entry {
        self.copy_in(id, if self.tree[id].is_in(Tier::Host) { Tier::Host } else { Tier::Device })
    }

    fn copy_in(&self, id: NodeId, tier: Tier) -> Entry {
        let (node, mut after) = (&self.tree[id], Batches::default());
        self.moves.touching(tier, &node.frames[tier], &mut after);
        let checkpoint = node.checkpoint().cloned();
        Entry {
            node: self.tree.reference(id),
            tier,
            source: node.came_from.unwrap_or(tier),
            frames: node.frames[tier].clone(),
            packed: if tier == Tier::Host { self.packed(id) } else { Packed::default() },
            after,
            checksum: self.checksum(id),
            page: if checkpoint.is_some() { 0 } else { node.depth as usize - 1 },
            checkpoint,
        }
    }

    pub(crate) fn describe(&self, id: NodeId) -> Description {
        let node = &self.tree[id];
        Description {
            key: OwnedKey::new(self.tree.key(id)),
            bindings: node.bindings().to_vec(),
            pages_before: node.depth - u32::from(node.role == Role::Page),
            checkpoint: node.checkpoint().cloned(),
            checksum: self.checksum(id),
            computed: node.computed,
        }
    }

    /// The chance that a later request uses the entry, if the host tier's policy has an opinion.
    pub(crate) fn chance(&self, id: NodeId) -> Option<f32> {
        self.tiers[Tier::Host].candidates.policy.chance(id)
    }

    /// A number that changes whenever a request uses the entry.
    pub(crate) fn last_visit(&self, id: NodeId) -> u32 {
        self.tree[id].visited
    }

    /// Walks back from `last` only as far as the first entry that is `known`.
    pub(crate) fn ancestry(&self, last: NodeId, known: impl Fn(NodeRef) -> bool) -> Ancestry {
        let mut entries = Vec::new();
        let start = self.tree.ancestors(last).find_map(|id| {
            let node = self.tree.reference(id);
            match self.tree[id].owner() {
                Some(owner) => return Some(Err(owner.clone())),
                None if known(node) => return Some(Ok(node)),
                None => entries.push(node),
            }
            None
        });
        entries.reverse();
        Ancestry { start: start.expect("every tree has a root"), entries }
    }

    /// Adds each entry with one of these numbers that ends a cached prompt, with the number of
    /// visits since its last. Returns whether there are higher numbers.
    pub(crate) fn leaves(&self, numbers: Range<usize>, leaves: &mut Vec<(u32, NodeRef)>) -> bool {
        let is_entry = |id| {
            self.tree[id].is_live() && matches!(self.tree[id].role, Role::Page | Role::Checkpoint)
        };
        let ids = self.tree.ids_in(numbers.clone());
        let ends = ids.filter(|&id| is_entry(id) && !self.tree.children(id).any(is_entry));
        let age = |id| self.visits.wrapping_sub(self.tree[id].visited);
        leaves.extend(ends.map(|id| (age(id), self.tree.reference(id))));
        numbers.end < self.tree.id_limit()
    }

    /// A leaf and the pages before it, last first, such that no two leaves' branches overlap.
    pub(crate) fn branch(&self, leaf: NodeRef) -> Vec<NodeRef> {
        let tree = &self.tree;
        let first_entry = |parent| tree.children(parent).find(|&id| tree[id].role != Role::Parked);
        let up = |&id: &NodeId| {
            let parent = tree[id].parent?;
            (tree[parent].role == Role::Page && first_entry(parent) == Some(id)).then_some(parent)
        };
        std::iter::successors(tree.resolve(leaf), up).map(|id| tree.reference(id)).collect()
    }
}
