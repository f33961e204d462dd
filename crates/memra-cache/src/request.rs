//! A request's life: its lookup, its load, its restore, its block table and its stores.

mod audit;
mod cursor;
#[cfg(feature = "service")]
mod delegate;
mod guard;
mod lease;
mod prefetch;
mod prefills;
mod probe;
mod restore;
mod runtime;
mod share;
mod store;
mod table;
mod verdict;

pub use audit::AuditDigest;
#[cfg(feature = "service")]
pub(crate) use delegate::{DelegatedRestore, DelegatedStore, Offered};
pub use lease::Lease;
#[cfg(feature = "service")]
pub(crate) use lease::Preview;
pub use prefetch::Prefetch;
pub use probe::Probe;
pub use restore::{Layers, RestoreBatch};
pub(crate) use runtime::Runtime;
pub use share::Sharing;
pub use store::Stored;
pub use table::BlockTable;
pub use verdict::Restored;

/// Cache work in flight. Poll it, wait for it, `.await` it or drop it: the work goes on.
pub type Ticket<T> = memra_pinned::wait::Ticket<T, crate::error::Error>;
