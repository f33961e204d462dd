//! What the cache has done, and what it holds.

mod prometheus;

use std::collections::BTreeMap;
use std::fmt;

/// A place where the cache keeps state, nearest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Tier {
    /// The devices' own memory.
    Device,
    /// Pinned host memory.
    Host,
    /// A folder on a local disk.
    Disk,
    /// A store shared with other machines.
    Remote,
}

impl Tier {
    /// Every tier, nearest first.
    pub const ALL: &[Self] = &[Self::Device, Self::Host, Self::Disk, Self::Remote];
}

impl fmt::Display for Tier {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(["device", "host", "disk", "remote"][*self as usize])
    }
}

/// A snapshot of a cache's counters and contents.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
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
    /// Entries that failed their check and were dropped.
    pub checksum_failures: u64,
    /// Stores and growths that were refused, wholly or in part.
    pub refusals: Refusals,
    /// For each tenant that has anything cached, the bytes charged to it in each tier.
    pub tenants: BTreeMap<String, BTreeMap<Tier, u64>>,
}

/// One tier's part of [`Stats`]. An entry is a page or a checkpoint.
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

impl Stats {
    /// One tier's figures.
    pub fn tier(&self, tier: Tier) -> &TierStats {
        [&self.device, &self.host, &self.disk, &self.remote][tier as usize]
    }

    pub(crate) fn tier_mut(&mut self, tier: Tier) -> &mut TierStats {
        match tier {
            Tier::Device => &mut self.device,
            Tier::Host => &mut self.host,
            Tier::Disk => &mut self.disk,
            Tier::Remote => &mut self.remote,
        }
    }
}
