#![doc = include_str!("../README.md")]

mod backend;
mod builder;
mod cache;
mod error;
mod format;
mod handoff;
mod index;
mod memory;
mod model;
mod planner;
mod request;
mod stats;
#[cfg(feature = "testing")]
mod testing;
mod tiering;
mod transfer;

pub use builder::Builder;
pub use cache::Cache;
pub use error::{Error, PlaneProblem, Result};
pub use handoff::{Export, Exported, Import, Imported, Skip};
pub use index::events::{CacheEvent, CacheEvents, Change, Parent};
pub use index::policy::Eviction;
pub use memory::pool::Pool;
pub use memory::state::{Arrangement, Place, State};
pub use model::checkpoint::{Checkpoint, Metadata, Value};
pub use model::layout::{Attention, Layout, Plane};
pub use model::scope::{Model, Scope};
pub use planner::Planner;
pub use request::audit::AuditDigest;
pub use request::lease::Lease;
pub use request::paged::BlockTable;
pub use request::probe::Probe;
pub use request::restore::{Layers, RestoreBatch, Restored};
pub use request::store::Stored;
pub use stats::{Refusals, Stats, Tier, TierStats};
#[cfg(feature = "redis")]
pub use tiering::lower::RedisStore;
pub use tiering::lower::{
    DiskReport, Prefetch, RemoteError, RemoteStore, inspect_disk, verify_disk,
};

// So that one dependency is enough.
pub use {memra_core, memra_pinned, memra_tensor};

/// Cache work in flight. Poll it, wait for it, `.await` it or drop it: the work goes on.
pub type Ticket<T> = memra_pinned::wait::Ticket<T, Error>;
