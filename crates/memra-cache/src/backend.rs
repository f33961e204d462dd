//! Finding, reading and writing records.

pub(crate) mod disk;
pub(crate) mod remote;
