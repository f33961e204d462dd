//! Moving entries between tiers.

pub(crate) mod load;
pub(crate) mod lower;
pub(crate) mod mover;
pub(crate) mod read;
pub(crate) mod reclaim;
pub(crate) mod spill;
