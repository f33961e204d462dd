#![doc = include_str!("../README.md")]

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
mod stream;
#[cfg(feature = "testing")]
pub mod testing;

pub use device::{Bound, Device, DeviceId};
pub use dtype::DType;
pub use error::{Error, ErrorKind, Result};
pub use event::Event;
pub use graph::Graph;
pub use kernel::prepared::PreparedLaunch;
pub use kernel::{Kernel, Launch, Module, Ptx};
pub use link::Link;
pub use memory::{DeviceMemory, HostMemory};
pub use stream::{Stream, StreamId};
