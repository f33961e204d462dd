use std::sync::Arc;

use memra_pinned::Checksum;

use super::{Frames, Level, TenantId};
use crate::index::node_map::NodeId;
use crate::model::scope::Owner;
use crate::{Checkpoint, Tier};

/// A page, a checkpoint, or the root of a scope's tree.
#[derive(Debug, Default)]
pub(crate) struct Node {
    pub(crate) role: Role,
    pub(crate) status: Status,
    pub(crate) parent: Option<NodeId>,
    pub(super) first_child: Option<NodeId>,
    pub(super) next: Option<NodeId>,
    pub(super) previous: Option<NodeId>,
    /// Whether the index's hash table lists it.
    pub(super) hashed: bool,
    pub(super) hinted: bool,
    /// The lower tier that it was fetched from, until a restore has verified it.
    pub(crate) came_from: Option<Tier>,
    /// Whether it was computed here and has not been written to the remote tier.
    pub(crate) own_work: bool,
    /// The low bits of the number of the last visit.
    pub(super) visited: u32,
    /// Tells this node from others that have had its id.
    pub(super) serial: u32,
    pub(crate) tenant: TenantId,
    /// The pages from the root to here, this one included.
    pub(crate) depth: u32,
    /// Holds on this node, and one for each pinned child. A pin thus covers the whole prefix.
    pub(super) pins: u32,
    /// A hash of the scope and the whole prefix. It finds nodes; it never decides a match.
    pub(crate) fingerprint: u64,
    pub(crate) checksum: Checksum,
    /// The batch of moves that last wrote one of its copies.
    pub(crate) moved_in: u64,
    pub(super) frames: [Frames; 2],
    /// By level: how many children have a copy there, and whether it is offered for eviction.
    pub(super) children: [u32; 2],
    pub(super) listed: [bool; 2],
    pub(super) extra: Option<Box<Extra>>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) enum Role {
    #[default]
    Page,
    Checkpoint,
    /// A parked request: never matched, and gone once nothing holds it.
    Parked,
    Root,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Status {
    /// The id is not in use.
    #[default]
    Free,
    /// Its bytes are on their way. Whoever is writing them holds a pin.
    Writing,
    /// The same, from a lower tier. It can be hit, and a restore then waits for it.
    Loading,
    Ready,
    /// Out of the tree, and keeping its frames only until its pins go.
    Dead,
}

/// What most pages do without.
#[derive(Debug, Default)]
pub(crate) struct Extra {
    pub(crate) binding: Option<[u8; 32]>,
    /// A checkpoint's key: the tokens after its last page, and how many of them it has consumed.
    pub(crate) tail: Box<[u32]>,
    pub(crate) tail_len: u32,
    pub(crate) checkpoint: Option<Arc<Checkpoint>>,
    pub(crate) cost: Option<Cost>,
    pub(crate) owner: Option<Arc<Owner>>,
}

/// What an entry takes from a tier's frames, and from its tenant's quota.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Cost {
    /// By level. `u32::MAX` never fits.
    pub(crate) frames: [u32; 2],
    pub(crate) bytes: u64,
}

/// Names a node without holding it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct NodeRef {
    pub(super) id: NodeId,
    pub(super) serial: u32,
}

impl Node {
    pub(crate) fn frames(&self, level: Level) -> &Frames {
        &self.frames[level as usize]
    }

    /// Whether it has a copy at `level`. A root counts as being everywhere.
    pub(crate) fn is_in(&self, level: Level) -> bool {
        self.role == Role::Root || !self.frames(level).is_empty()
    }

    pub(crate) fn nearest_level(&self) -> Level {
        if self.is_in(Level::Device) { Level::Device } else { Level::Host }
    }

    pub(crate) fn is_live(&self) -> bool {
        !matches!(self.status, Status::Free | Status::Dead)
    }

    pub(crate) fn checkpoint(&self) -> Option<&Arc<Checkpoint>> {
        self.extra.as_ref()?.checkpoint.as_ref()
    }

    pub(crate) fn owner(&self) -> Option<&Arc<Owner>> {
        self.extra.as_ref()?.owner.as_ref()
    }
}
