//! Moving and checking bytes.

pub(crate) mod job;
pub(crate) mod launch;
