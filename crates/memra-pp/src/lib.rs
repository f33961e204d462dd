#![doc = include_str!("../README.md")]

mod census;
mod check;
mod config;
mod deadline;
mod error;
mod label;
mod link;
mod payload;
mod placement;
mod probe;
mod receiver;
#[cfg(feature = "nccl")]
mod remote;
mod ring;
mod schedule;
mod sender;
mod slot;
mod stage;
mod stats;

pub use census::Census;
pub use config::Config;
pub use error::{Error, Result};
pub use payload::{Arrival, Payload, Verdict};
pub use placement::{Contexts, Placement};
pub use receiver::Receiver;
pub use schedule::Activity;
pub use sender::Sender;
pub use stage::{Entered, Stage};
pub use stats::{Route, Stats};

// So that one dependency is enough.
pub use {memra_core, memra_pinned, memra_tensor};
