//! Describing state: layouts, checkpoints and scopes.

pub(crate) mod checkpoint;
pub(crate) mod layout;
pub(crate) mod scope;
