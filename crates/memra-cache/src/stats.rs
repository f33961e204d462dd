//! What the cache has done, and what it holds.

mod prometheus;

use std::collections::BTreeMap;

use crate::tiering::Tiers;
use crate::{Latencies, Refusals, Tier, TierStats};

/// A snapshot of a cache's counters and contents.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "service", derive(serde::Serialize, serde::Deserialize))]
#[non_exhaustive]
pub struct Stats {
    /// Calls to [`lookup`](crate::Cache::lookup).
    pub lookups: u64,
    /// The tokens in their prompts.
    pub prompt_tokens: u64,
    /// The device tier.
    pub device: TierStats,
    /// The pinned host tier.
    pub host: TierStats,
    /// The disk tier.
    pub disk: TierStats,
    /// The remote tier.
    pub remote: TierStats,
    /// Entries copied from the host to the device.
    pub promotions: u64,
    /// Entries copied from the device to the host.
    pub demotions: u64,
    /// How many of those copies were [made ahead of need](crate::Builder::write_ahead).
    pub written_ahead: u64,
    /// Stores that left no checkpoint, where a hit needs one. The usual cause is a position that is
    /// not aligned: see [`Lease::plan_checkpoints`](crate::Lease::plan_checkpoints).
    pub stores_without_checkpoint: u64,
    /// Entries that failed their check and were dropped.
    pub checksum_failures: u64,
    /// Stores and growths that were refused, wholly or in part.
    pub refusals: Refusals,
    /// How long lookups, loads, restores and stores have taken.
    pub latency: Latencies,
    /// For each tenant that has anything cached, the bytes charged to it in each tier.
    pub tenants: BTreeMap<String, BTreeMap<Tier, u64>>,
    /// For each tenant that has any, the blocks of a pool that its block tables and leases keep from
    /// being evicted. A block that several share counts once.
    pub running_blocks: BTreeMap<String, u64>,
}

impl Stats {
    /// One tier's figures.
    pub fn tier(&self, tier: Tier) -> &TierStats {
        [&self.device, &self.host, &self.disk, &self.remote][tier as usize]
    }

    pub(crate) fn of(tiers: &Tiers) -> Self {
        let (mut index, mut usage) = (tiers.lock_last(), Vec::new());
        let mut counters =
            index.counters(tiers.memory.grid.frame_bytes(), tiers.memory.layout.page_bytes());
        index.in_steps(|index, numbers| index.usage(numbers, &mut usage));
        drop(index);

        let (mut tenants, mut running_blocks) =
            (BTreeMap::<_, BTreeMap<_, _>>::new(), BTreeMap::new());
        let mut charge = |tenant: &str, tier, bytes| {
            if bytes > 0 {
                tenants.entry(tenant.to_owned()).or_default().insert(tier, bytes);
            }
        };
        for usage in usage {
            Tier::MEMORY
                .into_iter()
                .for_each(|tier| charge(&usage.tenant, tier, usage.bytes[tier]));
            if usage.busy_frames > 0 && tiers.memory.pool().is_some() {
                running_blocks.insert(usage.tenant.to_string(), usage.busy_frames);
            }
        }
        for (tier, (held, usage)) in
            tiers.backends.iter().filter_map(|backend| Some((backend.tier(), backend.contents()?)))
        {
            let TierStats { hits, hit_tokens, errors, written_bytes, skipped, .. } =
                counters.tiers[tier];
            let errors = errors + held.errors;
            counters.tiers[tier] =
                TierStats { hits, hit_tokens, errors, written_bytes, skipped, ..held };
            usage.iter().for_each(|usage| charge(&usage.tenant, tier, usage.bytes[Tier::Host]));
        }
        let [device, host, disk, remote] = counters.tiers.0;
        Self {
            lookups: counters.lookups,
            prompt_tokens: counters.prompt_tokens,
            device,
            host,
            disk,
            remote,
            promotions: counters.promotions,
            demotions: counters.demotions,
            written_ahead: counters.written_ahead,
            stores_without_checkpoint: counters.stores_without_checkpoint,
            checksum_failures: counters.checksum_failures,
            refusals: counters.refusals,
            latency: counters.latency,
            tenants,
            running_blocks,
        }
    }
}
