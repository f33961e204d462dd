pub(crate) mod host;

use crate::cuda::{call, output};
use crate::device::Backend;
use crate::mapping::Mapping;
use crate::{Device, Error, Result};

const OUT_OF_MEMORY: u32 = 2;

/// One allocation of a device's memory, aligned to 256 bytes, with unspecified contents.
///
/// It tracks no work in flight, so only `unsafe` code can use it. `memra-tensor` wraps it safely.
#[derive(Debug)]
pub struct DeviceMemory {
    device: Device,
    address: u64,
    len: usize,
    host: Option<Mapping>,
}

impl Device {
    /// Allocates `bytes` bytes of this device's memory. Zero is allowed.
    #[doc(hidden)]
    pub fn alloc(&self, bytes: usize) -> Result<DeviceMemory> {
        let (address, host) = match self.backend() {
            Backend::Cuda(context) => {
                // SAFETY: the call writes one address.
                let allocate = || unsafe { output(|out| call!(cuMemAlloc_v2(out, bytes.max(1)))) };
                (context.beside_capture(allocate).map_err(name_size("device", bytes))?, None)
            }
            _ => {
                let mapping = self.map("cuMemAlloc", bytes)?;
                (mapping.start().as_ptr() as u64, Some(mapping))
            }
        };
        Ok(DeviceMemory { device: self.clone(), address, len: bytes, host })
    }

    fn map(&self, _call: &'static str, bytes: usize) -> Result<Mapping> {
        #[cfg(feature = "testing")]
        if let Backend::Simulated(simulator) = self.backend() {
            simulator.call(_call, self.id())?;
        }
        Mapping::new(bytes)
    }

    /// CUDA may wait for the device when it frees memory. The simulator does, and stays sound.
    fn before_free(&self) {
        #[cfg(feature = "testing")]
        if let Backend::Simulated(simulator) = self.backend() {
            simulator.drain();
        }
    }
}

impl DeviceMemory {
    /// The device address of the first byte.
    pub fn address(&self) -> u64 {
        self.address
    }

    /// The size in bytes.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether the size is zero.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The device that owns the memory.
    pub fn device(&self) -> &Device {
        &self.device
    }
}

impl Drop for DeviceMemory {
    fn drop(&mut self) {
        self.device.before_free();
        if let (Ok(context), None) = (self.device.context(), &self.host) {
            // SAFETY: the allocation is ours.
            let _ = context.beside_capture(|| unsafe { call!(cuMemFree_v2(self.address)) });
        }
    }
}

fn name_size(what: &'static str, bytes: usize) -> impl Fn(Error) -> Error {
    move |error| match error {
        Error::Driver { code: OUT_OF_MEMORY, .. } => Error::OutOfMemory { what, bytes },
        other => other,
    }
}
