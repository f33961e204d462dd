//! How memory from anywhere becomes a root.

#[cfg(feature = "cudarc-0-19")]
pub(crate) mod cudarc;
mod device;
mod vec;

use std::any::Any;
use std::fmt;

use memra_core::{DType, DeviceId};

use crate::{Access, AllocationId, CheckedRequest, Domain, Error};

/// A buffer that can become a [`Root`](crate::Root), through [`import`](crate::Root::import).
///
/// The root drops the provider once all fenced work has finished, on whichever thread lets go of
/// it last. It leaks the provider if the device cannot say that the work has finished.
///
/// # Safety
///
/// If the [`Description`] has an address, then until the root drops the provider or gives it back,
/// the bytes described stay at that address and nothing else writes them, not even through `&self`
/// or [`vec_mut`](Self::vec_mut), after which the root may live on. Unless they are described as
/// read-only, nothing else reads them either, except through `&self`. Bytes with host access are
/// initialised, and the CPU can use them at that same address.
pub unsafe trait Provider: Any + Send + Sync {
    /// Says what the buffer is. Called once for each import.
    fn describe(&mut self) -> Description;

    /// Serves a request that the root has already checked, so the provider need not.
    ///
    /// The default answers with the first element's address, for memory that has one and is not
    /// ordinary host memory.
    fn access(&self, request: &CheckedRequest<'_>) -> Result<Access, Error> {
        request.by_address()
    }

    /// The `Vec<T>` behind the buffer, for a provider described
    /// [`with_export`](Description::with_export). The root takes it, then drops the provider.
    fn vec_mut(&mut self) -> Option<&mut dyn Any> {
        None
    }
}

/// Who supplied a root's memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ProviderKind {
    /// Ordinary host memory.
    Cpu,
    /// Page-locked host memory.
    Pinned,
    /// CUDA device memory.
    Cuda,
    /// A WebGPU buffer.
    WebGpu,
    /// Anything else, by name.
    Other(&'static str),
}

impl fmt::Display for ProviderKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Cpu => "CPU",
            Self::Pinned => "pinned",
            Self::Cuda => "CUDA",
            Self::WebGpu => "WebGPU",
            Self::Other(name) => name,
        })
    }
}

/// What the CPU may do with a root's bytes in place.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum HostAccess {
    /// Nothing: slices and byte mappings are refused.
    None,
    /// Read them.
    Read,
    /// Read and write them.
    ReadWrite,
}

/// What a [`Provider`] says of its buffer. It offers nothing that it does not add here.
#[derive(Clone, Debug)]
#[must_use]
pub struct Description {
    pub(crate) kind: ProviderKind,
    elements: usize,
    pub(crate) dtype: Option<DType>,
    pub(crate) domain: Option<Domain>,
    pub(crate) allocation: Option<AllocationId>,
    pub(crate) location: Option<(DeviceId, u64)>,
    pub(crate) alignment: usize,
    pub(crate) host_access: bool,
    pub(crate) read_only: bool,
    pub(crate) export: bool,
}

impl Description {
    /// `len` bytes that can be viewed as any dtype.
    pub fn bytes(kind: ProviderKind, len: usize) -> Self {
        Self {
            kind,
            elements: len,
            dtype: None,
            domain: None,
            allocation: None,
            location: None,
            alignment: 1,
            host_access: false,
            read_only: false,
            export: false,
        }
    }

    /// `count` elements that can be viewed only as `dtype`, or as its complex or real partner.
    pub fn elements(kind: ProviderKind, dtype: DType, count: usize) -> Self {
        Self { dtype: Some(dtype), ..Self::bytes(kind, count) }
    }

    /// Where the buffer was allocated. Required.
    pub fn with_domain(self, domain: Domain) -> Self {
        Self { domain: Some(domain), ..self }
    }

    /// Which allocation it is. Required, and never to be given to another buffer.
    pub fn with_allocation(self, allocation: AllocationId) -> Self {
        Self { allocation: Some(allocation), ..self }
    }

    /// The address at which `device` sees the first byte. Views need one.
    pub fn with_address(self, device: DeviceId, address: u64) -> Self {
        Self { location: Some((device, address)), ..self }
    }

    /// The alignment that the allocator guarantees, a power of two. Import checks it.
    pub fn with_alignment(self, alignment: usize) -> Self {
        Self { alignment, ..self }
    }

    /// Offers slices and byte mappings at the buffer's address.
    pub fn with_host_access(self) -> Self {
        Self { host_access: true, ..self }
    }

    /// Offers export and recycling through [`Provider::vec_mut`].
    pub fn with_export(self) -> Self {
        Self { export: true, ..self }
    }

    /// Refuses every way of writing.
    pub fn read_only(self) -> Self {
        Self { read_only: true, ..self }
    }

    /// A new allocation at `address` on `device`, in that device's domain.
    pub(crate) fn allocated_at(self, device: DeviceId, address: u64) -> Self {
        self.with_domain(Domain::of(device))
            .with_allocation(AllocationId::unique())
            .with_address(device, address)
    }

    /// The length in bytes, once it and the address are known to make sense together.
    pub(crate) fn checked_len(&self) -> Result<usize, Error> {
        let len = self.elements.checked_mul(self.dtype.map_or(1, DType::size));
        let len = len.filter(|&len| isize::try_from(len).is_ok());
        let len = len.ok_or(Error::Overflow("buffer's byte length"))?;
        let address = self.location.map_or(0, |(_, address)| address);
        if !self.alignment.is_power_of_two() || !address.is_multiple_of(self.alignment as u64) {
            return Err(Error::Misaligned { address, alignment: self.alignment });
        }
        if address == 0 && len > 0 && (self.location.is_some() || self.host_access) {
            return Err(Error::NullAddress);
        }
        address.checked_add(len as u64).ok_or(Error::Overflow("buffer's last address"))?;
        Ok(len)
    }
}
