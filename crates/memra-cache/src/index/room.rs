//! Making room: evicting, demoting and promoting.

use super::moves::Kind;
use super::node::{Standing, Status};
use super::{Cost, Frames, Index, Move, NodeId, TenantId, Tier};
use crate::model::{Packed, Role};

/// Why something was not admitted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Refusal {
    Full,
    Quota,
    Stale,
}

/// What a tenant could have of a tier, if everything unpinned were evicted.
#[derive(Clone, Copy, Debug)]
pub(super) struct Room {
    tier: Tier,
    frames: u64,
    bytes: u64,
}

impl Room {
    /// Sets `cost` aside, if it fits.
    pub(super) fn reserve(&mut self, cost: Cost) -> Result<(), Refusal> {
        let frames = self.frames.checked_sub(cost.frames[self.tier].into()).ok_or(Refusal::Full)?;
        self.bytes = self.bytes.checked_sub(cost.bytes).ok_or(Refusal::Quota)?;
        self.frames = frames;
        Ok(())
    }
}

impl Index {
    pub(super) fn room(&self, tier: Tier, tenant: TenantId) -> Room {
        let account = &self.tenants[tenant];
        let pinned_bytes = account.bytes[tier] - account.evictable_bytes[tier];
        let promised = if tier == Tier::Host { self.promised_host_frames } else { 0 };
        Room {
            tier,
            frames: self.available(tier).saturating_sub(promised),
            bytes: self.quota(tier, tenant).saturating_sub(pinned_bytes),
        }
    }

    pub(super) fn quota(&self, tier: Tier, tenant: TenantId) -> u64 {
        let share =
            if self.tenants.are_shares_suspended { 1.0 } else { self.tenants[tenant].share };
        // Tokens are charged but take no frames, so a whole share must not count as a limit.
        if share >= 1.0 { u64::MAX } else { (self.tiers[tier].budget as f64 * share) as u64 }
    }

    /// Evicts until `cost` fits, and takes the frames for a copy in the form `packed`. The tenant must have the [`Room`].
    pub(super) fn make_room(
        &mut self,
        tier: Tier,
        tenant: TenantId,
        cost: Cost,
        packed: &Packed,
    ) -> Frames {
        let quota = self.quota(tier, tenant);
        // Parked requests' pages may have come down beyond the quota, and cannot be evicted.
        while self.tenants[tenant].bytes[tier].saturating_add(cost.bytes) > quota
            && self.tenants[tenant].evictable_bytes[tier] > 0
        {
            self.evict(tier, Some(tenant));
        }
        self.take_frames(tier, tenant, cost.frames[tier], packed)
    }

    pub(super) fn take_frames(
        &mut self,
        tier: Tier,
        tenant: TenantId,
        count: u32,
        packed: &Packed,
    ) -> Frames {
        self.evict_until_free(tier, count);
        self.tenants[tenant].frames[tier] += u64::from(count);
        if tier == Tier::Host {
            self.take_host_frames(count, packed)
        } else {
            self.tiers[tier].space.take(count)
        }
    }

    /// At least that many frames must be [`available`](Self::available).
    pub(crate) fn evict_until_free(&mut self, tier: Tier, frames: u32) {
        while self.free_frames(tier) < frames.into() {
            if tier == Tier::Device || !self.drop_redundant_copy() {
                self.evict(tier, None);
            }
        }
    }

    pub(super) fn evict(&mut self, tier: Tier, tenant: Option<TenantId>) {
        self.expire_hints(tier);
        let outgoing = (tier == Tier::Device).then(|| self.first_outgoing(tenant)).flatten();
        let victim = outgoing.or_else(|| self.tiers[tier].candidates.victim(tenant, self.now));
        let victim = victim.expect("unpinned copies always include a leaf");
        self.counters.tiers[tier].evictions += 1;
        let node = &mut self.tree[victim];
        match (tier, node.standing) {
            (Tier::Host, Standing::Outgoing) => node.standing = Standing::Rejected,
            (Tier::Device, Standing::Active | Standing::Outgoing) if !node.is_in(Tier::Host) => {
                self.demote(victim);
            }
            _ => {}
        }
        if Tier::MEMORY.iter().all(|&tier| self.tree[victim].is_in(tier)) {
            self.drop_copy(victim, tier)
        } else {
            self.discard(victim)
        }
    }

    /// Gives a device entry a host copy, if the host has room for it.
    pub(super) fn demote(&mut self, id: NodeId) -> bool {
        let (tenant, cost) = (self.tree[id].tenant, self.cost(id));
        let (frames, packed) = (
            cost.frames[Tier::Host],
            self.worst_case(self.tree[id].checkpoint().map(|its| &**its)),
        );
        // A parked request's page has had its room, and its tenant's consent, since it was parked.
        let frames = if self.tree[id].parks > 0 && self.available(Tier::Host) >= frames.into() {
            self.take_frames(Tier::Host, tenant, frames, &packed)
        } else if self.room(Tier::Host, tenant).reserve(cost).is_ok() {
            self.make_room(Tier::Host, tenant, cost, &packed)
        } else {
            return false;
        };
        self.set_packed(id, packed);
        self.copy_across(id, Tier::Host, frames, Kind::Demotion);
        true
    }

    /// Copies to the device as much as fits of the path to `id`, which is pinned. It stops at an
    /// entry that is still loading. The restore that it is for, if there is one, launches the moves.
    pub(crate) fn promote(&mut self, id: NodeId, for_restore: bool) {
        let path: Vec<_> = self.host_only_ancestors(id).collect();
        for &id in path.iter().rev() {
            let (node, cost) = (&self.tree[id], self.cost(id));
            if node.status != Status::Ready
                || node.role == Role::Parked
                || self.room(Tier::Device, node.tenant).reserve(cost).is_err()
            {
                break;
            }
            let frames = self.make_room(Tier::Device, node.tenant, cost, &Packed::default());
            self.copy_across(id, Tier::Device, frames, Kind::Promotion { for_restore });
            self.tree[id].unverified = true;
        }
    }

    /// `id` and the entries before it, as far as they are not on the device.
    pub(super) fn host_only_ancestors(&self, id: NodeId) -> impl Iterator<Item = NodeId> {
        self.tree.ancestors(id).take_while(|&id| !self.tree[id].is_in(Tier::Device))
    }

    fn copy_across(&mut self, id: NodeId, to: Tier, frames: Frames, kind: Kind) {
        self.occupy(id, to, frames);
        let node = &self.tree[id];
        let (frames, checkpoint) = (node.frames.clone(), node.checkpoint().cloned());
        let planned = Move::Entry {
            node: self.reference(id),
            to,
            frames,
            checkpoint,
            packed: self.packed(id),
        };
        self.plan(id, kind, planned, self.cost(id).bytes);
    }
}
