//! What the index counts, and how full its tiers are.

use super::{ByTier, Index, Refusal, Tier};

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
}

/// One tier's part of [`Stats`](crate::Stats). An entry is a page or a checkpoint.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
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
    /// How much of that cannot be evicted, because of leases and work in flight.
    pub leased_bytes: u64,
}

/// Refusals by cause.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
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

    pub(super) fn count_refusal(&mut self, why: Refusal) {
        let refusals = &mut self.counters.refusals;
        *match why {
            Refusal::Full => &mut refusals.full,
            Refusal::Quota => &mut refusals.quota,
            Refusal::Stale => &mut refusals.stale,
        } += 1;
    }

    /// The counters, with the tiers' sizes filled in for frames of `frame_bytes`.
    pub(crate) fn counters(&self, frame_bytes: ByTier<u64>) -> Counters {
        let mut counters = self.counters;
        for tier in Tier::MEMORY {
            let (all, figures) = (self.capacity(tier), &mut counters.tiers[tier]);
            let frames = [all, all - self.free_frames(tier), all - self.available(tier)];
            [figures.capacity_bytes, figures.used_bytes, figures.leased_bytes] =
                frames.map(|frames| frames * frame_bytes[tier]);
        }
        counters
    }

    /// How many frames a tier has.
    pub(crate) fn capacity(&self, tier: Tier) -> u64 {
        self.tiers[tier].frames.into()
    }

    /// How many of them are free, or would be if everything unpinned were evicted.
    pub(crate) fn available(&self, tier: Tier) -> u64 {
        self.free_frames(tier) + self.tiers[tier].evictable_frames
    }

    pub(super) fn free_frames(&self, tier: Tier) -> u64 {
        self.tiers[tier].free.free() as u64
    }
}
