//! Devices, streams and events.

mod dtype;

pub use dtype::DType;
