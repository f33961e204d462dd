//! The radix tree: which node follows which, for which tokens.

use std::collections::BTreeMap;
use std::hash::BuildHasher;
use std::ops::{Index, IndexMut, Range};

use foldhash::quality::RandomState;
use hashbrown::HashTable;

use super::node::{Extra, Node, Status};
use super::{NodeId, NodeMap, NodeRef};
use crate::model::{Key, Role};

/// A tree for each scope, a page to an edge.
///
/// Most nodes have one child, so a step compares the first child and only then hashes. Only later
/// siblings and checkpoints are in the hash table.
#[derive(Debug)]
pub(super) struct Tree {
    nodes: NodeMap<Node>,
    page_tokens: NodeMap<u32>,
    used: usize,
    free: Vec<NodeId>,
    by_fingerprint: HashTable<NodeId>,
    /// How many checkpoints each node has with each length of tail.
    tails: BTreeMap<(NodeId, u32), u32>,
    pub(super) hasher: RandomState,
}

impl Tree {
    /// A tree whose page keys are `key_len` tokens long.
    pub(super) fn new(key_len: usize) -> Self {
        Self {
            nodes: NodeMap::default(),
            page_tokens: NodeMap::new(key_len),
            used: 0,
            free: Vec::new(),
            by_fingerprint: HashTable::new(),
            tails: BTreeMap::new(),
            hasher: RandomState::default(),
        }
    }

    #[inline]
    pub(super) fn child(&self, parent: NodeId, key: &Key<'_>) -> Option<NodeId> {
        let first = self[parent].first_child?;
        if self.key(first) == *key {
            return Some(first);
        }
        self[first].next?;
        let fingerprint = self.fingerprint(self[parent].fingerprint, key);
        let is_it = |&id: &NodeId| self[id].parent == Some(parent) && self.key(id) == *key;
        self.by_fingerprint.find(fingerprint, is_it).copied()
    }

    #[inline]
    pub(super) fn key(&self, id: NodeId) -> Key<'_> {
        let Node { role, extra, .. } = &self[id];
        let mut key = Key::bare(*role, self.page_tokens.row(id));
        if let Some(extra) = extra {
            (key.binding, key.tail_len) = (extra.binding, extra.tail_len);
            if *role != Role::Page {
                key.tokens = &extra.tail;
            }
        }
        key
    }

    /// The lengths of tail that `parent`'s checkpoints have, shortest first.
    pub(super) fn tail_lengths(&self, parent: NodeId) -> impl Iterator<Item = usize> {
        self.tails.range((parent, 0)..=(parent, u32::MAX)).map(|(&(_, len), _)| len as usize)
    }

    pub(super) fn has_checkpoints(&self) -> bool {
        !self.tails.is_empty()
    }

    /// `id`, its parent, and so on up to the root.
    pub(super) fn ancestors(&self, id: NodeId) -> impl Iterator<Item = NodeId> {
        std::iter::successors(Some(id), |&id| self[id].parent)
    }

    /// The entries from just below the root down to `id`.
    pub(super) fn path(&self, id: NodeId) -> Vec<NodeId> {
        let mut path = Vec::with_capacity(self[id].depth as usize + 2);
        path.extend(self.ancestors(id));
        path.pop();
        path.reverse();
        path
    }

    pub(super) fn children(&self, id: NodeId) -> impl Iterator<Item = NodeId> {
        std::iter::successors(self[id].first_child, |&child| self[child].next)
    }

    /// Every node that is not free.
    pub(super) fn ids(&self) -> impl Iterator<Item = NodeId> {
        self.ids_in(0..self.used)
    }

    /// Those of them whose [numbers](NodeId::index) are in `range`.
    pub(super) fn ids_in(&self, range: Range<usize>) -> impl Iterator<Item = NodeId> {
        let numbers = range.start..range.end.min(self.used);
        numbers.map(NodeId::at).filter(|&id| self[id].status != Status::Free)
    }

    /// One more than the highest number that a node has had.
    pub(super) fn id_limit(&self) -> usize {
        self.used
    }

    pub(super) fn reference(&self, id: NodeId) -> NodeRef {
        NodeRef { id, serial: self[id].serial }
    }

    /// The node, if it is still in the tree.
    pub(super) fn resolve(&self, NodeRef { id, serial }: NodeRef) -> Option<NodeId> {
        (self[id].serial == serial && self[id].is_live()).then_some(id)
    }

    /// Adds a node that is being written. A root has no parent.
    pub(super) fn insert(
        &mut self,
        parent: Option<NodeId>,
        key: &Key<'_>,
        mut extra: Option<Box<Extra>>,
    ) -> NodeId {
        let id = self.free.pop().unwrap_or_else(|| {
            self.used += 1;
            NodeId::at(self.used - 1)
        });
        let tokens = self.page_tokens.grow_to(id);
        if key.role == Role::Page {
            tokens.copy_from_slice(key.tokens);
        } else {
            let extra = extra.get_or_insert_default();
            (extra.tail, extra.tail_len) = (key.tokens.into(), key.tail_len);
        }
        if key.binding.is_some() {
            extra.get_or_insert_default().binding = key.binding;
        }
        let above = parent.map(|parent| &self[parent]);
        let (tenant, depth, seed) =
            above.map_or_else(Default::default, |node| (node.tenant, node.depth, node.fingerprint));
        let fingerprint = self.fingerprint(seed, key);
        let node = &mut self.nodes.grow_to(id)[0];
        (node.role, node.status, node.parent, node.extra) =
            (key.role, Status::Writing, parent, extra);
        (node.tenant, node.depth, node.fingerprint) =
            (tenant, depth + u32::from(key.role == Role::Page), fingerprint);
        if let Some(parent) = parent {
            self.link(parent, id);
            if key.role == Role::Checkpoint {
                *self.tails.entry((parent, key.tail_len)).or_default() += 1;
            }
        }
        id
    }

    /// The first child keeps its place, since it may not be in the hash table.
    fn link(&mut self, parent: NodeId, id: NodeId) {
        let Some(first) = self[parent].first_child else {
            return self[parent].first_child = Some(id);
        };
        let second = self[first].next.replace(id);
        (self[id].previous, self[id].next) = (Some(first), second);
        if let Some(second) = second {
            self[second].previous = Some(id);
        }
        if self[id].role != Role::Parked {
            self[id].hashed = true;
            self.by_fingerprint
                .insert_unique(self.nodes[id].fingerprint, id, |&id| self.nodes[id].fingerprint);
        }
    }

    /// Takes a childless node out of its tree. It keeps its parent, for its pins to find.
    pub(super) fn detach(&mut self, id: NodeId) {
        let Node { parent, previous, next, hashed, fingerprint, role, .. } = self[id];
        self[id].status = Status::Dead;
        let Some(parent) = parent else { return };
        match previous {
            Some(previous) => self[previous].next = next,
            None => self[parent].first_child = next,
        }
        if let Some(next) = next {
            self[next].previous = previous;
        }
        if hashed
            && let Ok(entry) = self.by_fingerprint.find_entry(fingerprint, |&other| other == id)
        {
            entry.remove();
        }
        if role == Role::Checkpoint {
            let tail = (parent, self.key(id).tail_len);
            match self.tails.get_mut(&tail) {
                Some(count @ 2..) => *count -= 1,
                _ => drop(self.tails.remove(&tail)),
            }
        }
    }

    /// Gives up a detached node's id.
    pub(super) fn release(&mut self, id: NodeId) {
        self[id] = Node { serial: self[id].serial.wrapping_add(1), ..Node::default() };
        self.free.push(id);
    }

    /// Panics unless the hash table and the counts of tails describe just the live nodes.
    #[cfg(feature = "testing")]
    pub(super) fn check(&self) {
        let (mut hashed, mut tails) = (0, BTreeMap::new());
        for node in self.ids().map(|id| &self[id]).filter(|node| node.is_live()) {
            hashed += usize::from(node.hashed);
            if let (Role::Checkpoint, Some(parent), Some(extra)) =
                (node.role, node.parent, &node.extra)
            {
                *tails.entry((parent, extra.tail_len)).or_default() += 1;
            }
        }
        assert_eq!((self.by_fingerprint.len(), &self.tails), (hashed, &tails));
    }

    fn fingerprint(&self, parent: u64, key: &Key<'_>) -> u64 {
        self.hasher.hash_one((parent, key.role, key.tail_len, key.binding, key.tokens))
    }
}

impl Index<NodeId> for Tree {
    type Output = Node;

    #[inline]
    fn index(&self, id: NodeId) -> &Node {
        &self.nodes[id]
    }
}

impl IndexMut<NodeId> for Tree {
    #[inline]
    fn index_mut(&mut self, id: NodeId) -> &mut Node {
        &mut self.nodes[id]
    }
}
