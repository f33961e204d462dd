use memra_core::{Device, DeviceId, DeviceMemory};

use crate::{Description, Error, Provider, ProviderKind, Root};

impl Root {
    /// Allocates `bytes` on `device`, to be viewed as any dtype. The contents are unspecified.
    pub fn alloc(device: &Device, bytes: usize) -> Result<Self, Error> {
        Ok(Self::import(device.alloc(bytes)?)?)
    }

    /// Registers `bytes` at `address` on `device`, which the caller goes on owning.
    ///
    /// # Safety
    ///
    /// The memory is initialised, and stays allocated until the root and its last
    /// [`KeepAlive`](crate::KeepAlive) have been dropped. While it is borrowed through the root, or
    /// work fenced on the root is in flight, the caller's own use of it does not race with that.
    pub unsafe fn from_raw(device: &Device, address: u64, bytes: usize) -> Result<Self, Error> {
        // SAFETY: the caller keeps the memory allocated.
        unsafe { Self::from_raw_owned(device, address, bytes, ()) }
    }

    /// Like [`from_raw`](Self::from_raw), for memory that `owner` keeps allocated, such as another
    /// framework's tensor. The owner is dropped once the root and the work fenced on it are gone.
    ///
    /// # Safety
    ///
    /// As for `from_raw`, but the memory need only stay allocated for as long as `owner` lives.
    pub unsafe fn from_raw_owned(
        device: &Device,
        address: u64,
        bytes: usize,
        owner: impl Send + Sync + 'static,
    ) -> Result<Self, Error> {
        let description = describe(device, address, bytes);
        Ok(Self::import(Raw { description, _owner: Box::new(owner), _device: device.clone() })?)
    }
}

// SAFETY: the allocation is owned, and only `unsafe` code can use the address it tells.
unsafe impl Provider for DeviceMemory {
    fn describe(&mut self) -> Description {
        describe(self.device(), self.address(), self.len())
    }
}

struct Raw {
    description: Description,
    _owner: Box<dyn Send + Sync>,
    _device: Device,
}

// SAFETY: the caller of `Root::from_raw_owned` promised it.
unsafe impl Provider for Raw {
    fn describe(&mut self) -> Description {
        self.description.clone()
    }
}

pub(crate) fn describe(device: &Device, address: u64, bytes: usize) -> Description {
    let kind = match device.id() {
        DeviceId::CPU => ProviderKind::Cpu,
        _ if device.is_cuda() => ProviderKind::Cuda,
        _ => ProviderKind::Other("host device"),
    };
    let description = Description::bytes(kind, bytes)
        .allocated_at(device.id(), address)
        .with_alignment(1 << address.trailing_zeros().min(8));
    if kind == ProviderKind::Cpu { description.with_host_access() } else { description }
}
