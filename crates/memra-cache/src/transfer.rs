//! Moves bytes between the engine, the device tier and the host, and sums them on the way.
//! Nothing here knows whose bytes they are, or why they move.

mod devices;
mod entries;
mod grid;
mod job;
mod launch;
mod sections;

pub(crate) use devices::{Devices, Flight, Landed, wait_for};
pub(crate) use entries::{Route, Way};
pub(crate) use job::{Job, Jobs};
pub(crate) use launch::Launch;
pub(crate) use sections::HostCopy;
