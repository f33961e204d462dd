//! What the index counts, and how full its tiers are.

use super::{ByTier, Index, Latencies, NodeId, Refusal, Tier};

/// The running totals behind `Stats`.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Counters {
    pub(crate) lookups: u64,
    pub(crate) prompt_tokens: u64,
    pub(crate) tiers: ByTier<TierStats, 4>,
    pub(crate) promotions: u64,
    pub(crate) demotions: u64,
    pub(crate) written_ahead: u64,
    pub(crate) checksum_failures: u64,
    pub(crate) stores_without_checkpoint: u64,
    pub(crate) refusals: Refusals,
    pub(crate) latency: Latencies,
    /// How many of each tier's entries are checkpoints.
    checkpoints: ByTier<u64>,
}

/// One tier's part of [`Stats`](crate::Stats). An entry is a page or a checkpoint.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "service", derive(serde::Serialize, serde::Deserialize))]
#[non_exhaustive]
pub struct TierStats {
    /// Restores that took tokens from this tier.
    pub hits: u64,
    /// The tokens that they took, and that verified.
    pub hit_tokens: u64,
    /// Entries evicted to make room.
    pub evictions: u64,
    /// Reads and writes that failed or ran out of time.
    pub errors: u64,
    /// Entries held now.
    pub entries: u64,
    /// The tier's size, over all devices.
    pub capacity_bytes: u64,
    /// How much of it is taken.
    pub used_bytes: u64,
    /// The size of its entries as the engine has them. With [packing](crate::Builder::packing), it
    /// is more than they take.
    pub plain_bytes: u64,
    /// How much of what is taken cannot be evicted, because of leases and work in flight.
    pub leased_bytes: u64,
    /// For the disk and remote tiers, the bytes written to it.
    pub written_bytes: u64,
    /// For the disk and remote tiers, the entries that were stored and not written to it.
    pub skipped: Skipped,
}

/// Entries that a lower tier did not get when they were stored, by cause. A later store of the same
/// prompt, or a flush, writes those that are still in memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "service", derive(serde::Serialize, serde::Deserialize))]
#[non_exhaustive]
pub struct Skipped {
    /// Stores outran the tier: the entry left memory before its turn, or the queue was full.
    pub behind: u64,
    /// The tier, or the tenant's share of it, had no room.
    pub full: u64,
    /// The [write limit](crate::WriteLimit) held it back.
    pub limit: u64,
    /// The write failed, or the tier was not answering.
    pub failed: u64,
}

/// Refusals by cause.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "service", derive(serde::Serialize, serde::Deserialize))]
#[non_exhaustive]
pub struct Refusals {
    /// No tier could make the room.
    pub full: u64,
    /// The tenant's share could not.
    pub quota: u64,
    /// The model had been reloaded.
    pub stale: u64,
    /// The state came from a restore that failed its check.
    pub unverified: u64,
}

impl Index {
    /// Changes the counters that the index's callers keep.
    pub(crate) fn count(&mut self, change: impl FnOnce(&mut Counters)) {
        change(&mut self.counters);
    }

    /// Adds a copy to a tier's totals, or takes it away. The pages' sizes are added when they are read.
    #[inline]
    pub(super) fn count_copy(&mut self, id: NodeId, tier: Tier, apply: impl Fn(u64, u64) -> u64) {
        let Counters { tiers, checkpoints, .. } = &mut self.counters;
        tiers[tier].entries = apply(tiers[tier].entries, 1);
        if let Some(checkpoint) = self.tree[id].checkpoint() {
            checkpoints[tier] = apply(checkpoints[tier], 1);
            tiers[tier].plain_bytes = apply(tiers[tier].plain_bytes, checkpoint.shape.bytes);
        }
    }

    pub(super) fn count_refusal(&mut self, why: Refusal) {
        let refusals = &mut self.counters.refusals;
        *match why {
            Refusal::Full => &mut refusals.full,
            Refusal::Quota => &mut refusals.quota,
            Refusal::Stale => &mut refusals.stale,
        } += 1;
    }

    /// The counters, with the tiers' sizes filled in for frames and pages of these sizes.
    pub(crate) fn counters(&self, frame_bytes: ByTier<u64>, page_bytes: u64) -> Counters {
        let mut counters = self.counters;
        for tier in Tier::MEMORY {
            let (all, figures) = (self.capacity(tier), &mut counters.tiers[tier]);
            let frames =
                [all, self.used(tier), self.used(tier) - self.tiers[tier].evictable_frames];
            [figures.capacity_bytes, figures.used_bytes, figures.leased_bytes] =
                frames.map(|frames| frames * frame_bytes[tier]);
            figures.plain_bytes += (figures.entries - self.counters.checkpoints[tier]) * page_bytes;
        }
        counters
    }

    pub(crate) fn evictions(&self, tier: Tier) -> u64 {
        self.counters.tiers[tier].evictions
    }

    /// How many frames a tier has.
    pub(crate) fn capacity(&self, tier: Tier) -> u64 {
        self.tiers[tier].frames
    }

    pub(crate) fn used(&self, tier: Tier) -> u64 {
        self.capacity(tier).saturating_add_signed(-self.tiers[tier].space.free())
    }

    /// How many of them are free, or would be if everything unpinned were evicted.
    pub(crate) fn available(&self, tier: Tier) -> u64 {
        self.tiers[tier].evictable_frames.saturating_add_signed(self.tiers[tier].space.free())
    }

    pub(crate) fn free_frames(&self, tier: Tier) -> u64 {
        self.tiers[tier].space.free().max(0) as u64
    }
}
