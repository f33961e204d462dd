//! Tests of the driver layer, through its public API.

#![allow(clippy::undocumented_unsafe_blocks, reason = "each test owns its memory and drains it")]

mod adoption;
mod machines;
mod simulator;
mod streams;

use memra_core::{Device, HostMemory};

fn filled(device: &Device, value: u8, bytes: usize) -> HostMemory {
    let memory = HostMemory::new(device, bytes).unwrap();
    unsafe { memory.as_ptr().write_bytes(value, bytes) };
    memory
}

fn read(memory: &HostMemory) -> Vec<u8> {
    unsafe { std::slice::from_raw_parts(memory.as_ptr().as_ptr(), memory.len()) }.to_vec()
}

// Which types can cross threads is part of the API.
const _: () = {
    use memra_core::*;
    const fn shared<T: Send + Sync>() {}
    shared::<Device>();
    shared::<DeviceId>();
    shared::<Stream>();
    shared::<StreamId>();
    shared::<Event>();
    shared::<Graph>();
    shared::<Error>();
};
