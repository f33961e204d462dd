#![doc = include_str!("../README.md")]

mod backend;
mod builder;
mod cache;
mod error;
mod format;
mod handoff;
mod index;
#[cfg(feature = "kv-events")]
mod kv_events;
mod lock;
mod memory;
mod model;
mod planner;
mod request;
#[cfg(feature = "service")]
pub mod service;
mod stats;
#[cfg(feature = "testing")]
mod testing;
mod tiering;
mod transfer;

#[cfg(feature = "redis")]
pub use backend::RedisStore;
pub use backend::{DiskReport, RemoteError, RemoteStore, WriteLimit, inspect_disk, verify_disk};
pub use builder::Builder;
pub use cache::Cache;
pub use error::{Error, PlaneProblem, Result};
pub use handoff::{Export, Exported, Import, Imported, Skip};
pub use index::{
    CacheEvent, CacheEvents, Change, Eviction, Histogram, Latencies, Parent, Refusals, Skipped,
    Tier, TierStats,
};
#[cfg(feature = "kv-events")]
pub use kv_events::KvEvents;
pub use memory::{Arrangement, Place, Pool, State};
pub use model::{Attention, Binding, Checkpoint, Layout, Metadata, Model, Plane, Scope, Value};
#[cfg(feature = "model-config")]
pub use model::{ConfigError, Heads, ModelConfig, ModelLayer, Recurrent};
pub use planner::{CheckpointPlanner, CheckpointSizes, PlannedRequest, Planner};
pub use request::{
    AuditDigest, BlockTable, Layers, Lease, Prefetch, Probe, RestoreBatch, Restored, Sharing,
    Stored, Ticket,
};
pub use stats::Stats;
pub use tiering::LoadStatus;

// So that one dependency is enough.
pub use {memra_core, memra_pinned, memra_tensor};

/// Compiles the engine guide's code. The `testing` feature is on only in the repository's own
/// tests, where the guide is.
#[cfg(all(doctest, feature = "testing"))]
#[doc = include_str!("../../../docs/engine-guide.md")]
struct EngineGuide;

/// Likewise for the shared cache's page.
#[cfg(all(doctest, feature = "service", feature = "testing"))]
#[doc = include_str!("../../../docs/shared-cache.md")]
struct SharedCacheGuide;
