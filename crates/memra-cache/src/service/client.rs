//! The processes that use a shared cache.

mod admin;
mod connection;
mod lander;
mod lease;
mod link;
mod pending;
mod rank;
mod scheduler;

pub use admin::Admin;
pub use lease::Lease;
pub use pending::Pending;
pub use rank::Rank;
pub use scheduler::Scheduler;
