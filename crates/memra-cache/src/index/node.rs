use std::sync::Arc;

use memra_pinned::Checksum;

use super::{ByTier, Frames, NodeId, TenantId, Tier};
use crate::model::{Binding, Checkpoint, Owner, Role};

/// A page, a checkpoint, a parked request, or the root of a scope's tree.
#[derive(Debug, Default)]
pub(super) struct Node {
    pub(super) role: Role,
    pub(super) status: Status,
    pub(super) parent: Option<NodeId>,
    pub(super) first_child: Option<NodeId>,
    pub(super) next: Option<NodeId>,
    pub(super) previous: Option<NodeId>,
    /// Whether the tree's hash table lists it.
    pub(super) hashed: bool,
    pub(super) hinted: bool,
    /// Whether events report its copies.
    pub(super) is_announced: bool,
    /// The lower tier that it was loaded from, until a restore has verified it.
    pub(super) came_from: Option<Tier>,
    /// Whether it was computed in this process, and not loaded or imported.
    pub(super) computed: bool,
    /// Whether its device copy was moved there and no restore has verified it since.
    pub(super) unverified: bool,
    pub(super) standing: Standing,
    /// Whether it is on the list of entries whose host copy is redundant.
    pub(super) listed_redundant: bool,
    /// The low bits of the number of the last visit.
    pub(super) visited: u32,
    /// Tells this node from others that have had its id.
    pub(super) serial: u32,
    pub(super) tenant: TenantId,
    /// How many pages there are from the root to here, this one included.
    pub(super) depth: u32,
    /// The pins on this node, and one more for each pinned child. So a pin covers the whole prefix.
    pub(super) pins: u32,
    /// The same for parked requests, which let a copy leave the device but not the cache.
    pub(super) parks: u32,
    /// A hash of the scope and the whole prefix. It finds nodes, and never decides a match.
    pub(super) fingerprint: u64,
    pub(super) checksum: Checksum,
    pub(super) frames: ByTier<Frames>,
    /// How many children have a copy in each tier. Outgoing ones do not count on the device.
    pub(super) children: ByTier<u32>,
    /// Whether each copy is on offer to the tier's policy.
    pub(super) listed: ByTier<bool>,
    /// Whether each copy's frames have a hold, so that evicting it would free nothing.
    pub(super) held: ByTier<bool>,
    pub(super) extra: Option<Box<Extra>>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Status {
    /// The id is not in use.
    #[default]
    Free,
    /// Its bytes are on their way from the engine, and lookups miss it.
    Writing,
    /// Its bytes are on their way from a lower tier, and lookups hit it.
    Loading,
    Ready,
    /// It is out of the tree, and keeps its frames only until its pins go.
    Dead,
}

/// How near a device copy is to being evicted.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Standing {
    /// The policy has not chosen it.
    #[default]
    Active,
    /// The policy has chosen it ahead of need. It can be hit until its frames are wanted.
    Outgoing,
    /// It is outgoing, and the host tier has already evicted its copy. It is not demoted again.
    Rejected,
}

/// The fields that an ordinary page does without.
#[derive(Debug, Default)]
pub(super) struct Extra {
    pub(super) binding: Option<[u8; 32]>,
    /// What that is a digest of, if events need it and it is known.
    pub(super) bindings: Box<[Binding]>,
    /// A checkpoint's key: the tokens after its last page, and how many of them it has consumed.
    pub(super) tail: Box<[u32]>,
    pub(super) tail_len: u32,
    pub(super) checkpoint: Option<Arc<Checkpoint>>,
    pub(super) cost: Option<Cost>,
    pub(super) owner: Option<Arc<Owner>>,
}

/// What an entry takes from a tier's frames, and from its tenant's quota.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Cost {
    /// `u32::MAX` never fits.
    pub(crate) frames: ByTier<u32>,
    pub(crate) bytes: u64,
}

impl Cost {
    /// The cost of a host copy that has so many frames, with its bytes in proportion.
    #[inline]
    pub(super) fn on_host(self, frames: u32) -> Self {
        let ByTier([device, usual]) = self.frames;
        if frames == usual {
            return self;
        }
        let bytes = u128::from(self.bytes) * u128::from(frames) / u128::from(usual);
        Self { frames: ByTier([device, frames]), bytes: bytes as u64 }
    }

    /// The cost of a copy whose frames are already taken.
    pub(super) fn without_frames(self) -> Self {
        Self { frames: ByTier::default(), ..self }
    }
}

/// Names a node without pinning it. It never resolves to a later node with the same id.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct NodeRef {
    pub(super) id: NodeId,
    pub(super) serial: u32,
}

impl NodeRef {
    /// The id, which another node may have by now.
    pub(crate) fn id(self) -> NodeId {
        self.id
    }
}

impl Node {
    /// Whether it has a copy in `tier`. A root counts as being everywhere.
    pub(super) fn is_in(&self, tier: Tier) -> bool {
        self.role == Role::Root || !self.frames[tier].is_empty()
    }

    pub(super) fn nearest_tier(&self) -> Tier {
        if self.is_in(Tier::Device) { Tier::Device } else { Tier::Host }
    }

    pub(super) fn is_live(&self) -> bool {
        !matches!(self.status, Status::Free | Status::Dead)
    }

    /// Whether it has a copy in `tier` that nothing keeps there.
    #[inline]
    pub(super) fn may_leave(&self, tier: Tier) -> bool {
        self.pins == 0 && (tier == Tier::Device || self.parks == 0) && !self.frames[tier].is_empty()
    }

    pub(super) fn checkpoint(&self) -> Option<&Arc<Checkpoint>> {
        self.extra.as_ref()?.checkpoint.as_ref()
    }

    pub(super) fn bindings(&self) -> &[Binding] {
        self.extra.as_ref().map_or(&[], |extra| &extra.bindings)
    }

    pub(super) fn owner(&self) -> Option<&Arc<Owner>> {
        self.extra.as_ref()?.owner.as_ref()
    }
}
