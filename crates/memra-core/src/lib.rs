#![doc = include_str!("../README.md")]

mod abilities;
mod card;
mod cuda;
mod device;
mod dtype;
mod error;
mod event;
mod graph;
mod kernel;
mod link;
mod mapping;
mod memory;
mod numa;
mod stream;
#[cfg(feature = "testing")]
pub mod testing;

pub use device::{Bound, Device, DeviceId};
pub use dtype::DType;
pub use error::{Error, ErrorKind, Result};
pub use event::Event;
pub use graph::Graph;
pub use stream::{Stream, StreamId};
// The unchecked layer, for the other Memra crates alone.
#[doc(hidden)]
pub use {
    abilities::{Abilities, Pinning},
    card::Card,
    kernel::{Kernel, Launch, Module, Ptx, prepared::PreparedLaunch},
    link::Link,
    memory::{DeviceMemory, host::HostMemory},
    numa::{Node, Numa},
};
