#![doc = include_str!("../README.md")]

mod audit;
mod book;
mod builder;
mod cache;
mod checkpoint;
mod error;
mod events;
mod handoff;
mod hit;
mod job;
mod launch;
mod layout;
mod lease;
mod lower;
mod memory;
mod mover;
mod paged;
mod planner;
mod policy;
mod probe;
mod read;
mod reclaim;
mod record;
mod restore;
mod scope;
mod shared;
mod state;
mod stats;
mod store;
mod table;
#[cfg(feature = "testing")]
mod testing;

pub use audit::AuditDigest;
pub use builder::Builder;
pub use cache::Cache;
pub use checkpoint::{Checkpoint, Metadata, Value};
pub use error::{Error, PlaneProblem, Result};
pub use events::{CacheEvent, CacheEvents, Change, Parent};
pub use handoff::{Export, Exported, Import, Imported, Skip};
pub use layout::{Attention, Layout, Plane};
pub use lease::Lease;
#[cfg(feature = "redis")]
pub use lower::RedisStore;
pub use lower::{DiskReport, Prefetch, RemoteError, RemoteStore, inspect_disk, verify_disk};
pub use paged::{BlockTable, Pool};
pub use planner::Planner;
pub use policy::Eviction;
pub use probe::Probe;
pub use restore::{Layers, RestoreBatch, Restored};
pub use scope::{Model, Scope};
pub use state::{Arrangement, Place, State};
pub use stats::{Refusals, Stats, Tier, TierStats};
pub use store::Stored;

// So that one dependency is enough.
pub use {memra_core, memra_pinned, memra_tensor};

/// Cache work in flight. Poll it, wait for it, `.await` it or drop it: the work goes on.
pub type Ticket<T> = memra_pinned::wait::Ticket<T, Error>;
