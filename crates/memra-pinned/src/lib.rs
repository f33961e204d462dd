//! Pinned arenas, checked transfers and waits.

mod checksum;

pub use checksum::Checksum;
