//! One cache for all the processes of a machine. A job passes between them as 16 bytes.

mod background;
mod event;
mod lease;
mod owner;
mod rank;
mod scheduler;

pub use event::{CacheEvent, CacheEvents};
pub use lease::SharedLease;
pub use owner::Owner;
pub use rank::Rank;
pub use scheduler::Scheduler;

use memra_cache::service::Job;

use crate::arguments::exactly;
use crate::error::Result;

fn job(bytes: &[u8]) -> Result<Job> {
    exactly("a job", bytes).map(Job::from_bytes)
}
