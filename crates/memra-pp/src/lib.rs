#![doc = include_str!("../README.md")]

mod census;
mod check;
mod config;
mod counters;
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

pub use census::Census;
pub use config::Config;
pub use counters::{Counters, Route};
pub use error::Error;
pub use payload::{Arrival, Payload, Verdict};
pub use placement::{Contexts, Entered, Placement, Stage};
pub use receiver::Receiver;
pub use schedule::Activity;
pub use sender::Sender;
