//! Tests of the cache, through its public API.

#![allow(clippy::undocumented_unsafe_blocks, reason = "each test uses only its tables' blocks")]

mod arrangements;
mod checkpoints;
mod engine;
mod failures;
mod model;
mod observability;
mod ordering;
mod paged;
mod policies;
mod recurrent;
mod scopes;
mod shards;
mod stress;
mod tiers;
