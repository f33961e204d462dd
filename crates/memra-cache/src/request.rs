//! A request's life.

pub(crate) mod audit;
pub(crate) mod lease;
pub(crate) mod paged;
pub(crate) mod probe;
pub(crate) mod restore;
pub(crate) mod runtime;
pub(crate) mod store;
