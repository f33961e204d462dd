//! Tests of the cache, through its public API.

#![allow(clippy::undocumented_unsafe_blocks, reason = "each test uses only its tables' blocks")]

mod arrangements;
mod blocks;
mod checkpoints;
#[cfg(feature = "cli")]
mod cli;
mod disk;
mod durability;
mod engine;
mod failures;
mod format;
mod guards;
mod handoff;
mod hints;
mod index;
mod keys;
#[cfg(feature = "cli")]
mod kv_events;
mod lifetimes;
mod loads;
mod model;
mod mounts;
mod moves;
mod observability;
mod ordering;
mod packing;
mod paged;
mod policies;
mod recurrent;
#[cfg(feature = "redis")]
mod redis;
mod remote;
mod scheduling;
mod scopes;
#[cfg(feature = "cli")]
mod service;
mod shards;
mod sharing;
mod stress;
mod tiers;
mod write_limit;
