//! Pinned arenas, checked transfers and waits.

mod checksum;
pub mod wait;

pub use checksum::Checksum;
