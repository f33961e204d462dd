//! A lease before it has been written, and after.

use std::ops::{Deref, DerefMut};

use memra_core::Device;
use memra_tensor::{AllocationId, Description, Domain, Element, Provider, ProviderKind, Root};

use crate::arena::Lease;
use crate::{Arena, Error};

/// Leased memory that still holds its last user's bytes, and so cannot be read.
///
/// Recycled memory is never zeroed. Writing all of it turns it into a [`PinnedBuf`].
///
/// ```compile_fail,E0608
/// # let arena = memra_pinned::Arena::reserve(&memra_core::Device::cpu(), 4096).unwrap();
/// let stale = arena.lease(16).unwrap()[0];
/// ```
#[derive(Debug)]
pub struct Blank(Lease);

impl Blank {
    pub(crate) fn new(lease: Lease) -> Self {
        Self(lease)
    }

    /// The size in bytes.
    pub fn len(&self) -> usize {
        self.0.bytes().len()
    }

    /// Whether the size is zero.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The address of the first byte, the same for the host and for every device.
    pub fn address(&self) -> u64 {
        self.0.bytes().addr().get() as u64
    }

    /// The device that it was pinned through.
    pub fn device(&self) -> &Device {
        self.0.device()
    }

    /// Fills it from elements of exactly its size. Otherwise the lease returns to its arena.
    pub fn write<T: Element>(self, elements: &[T]) -> Result<PinnedBuf, Error> {
        // SAFETY: elements have no padding.
        let bytes: &[u8] =
            unsafe { std::slice::from_raw_parts(elements.as_ptr().cast(), size_of_val(elements)) };
        if bytes.len() != self.len() {
            return Err(Error::LengthMismatch { expected: self.len(), actual: bytes.len() });
        }
        let mut buffer = PinnedBuf(self.0);
        buffer.copy_from_slice(bytes);
        Ok(buffer)
    }

    /// Sets every byte to `value`.
    pub fn fill(self, value: u8) -> PinnedBuf {
        let mut buffer = PinnedBuf(self.0);
        buffer.deref_mut().fill(value);
        buffer
    }

    /// Declares that the memory has been written through its [`address`](Self::address).
    ///
    /// # Safety
    ///
    /// No device may still be writing it. Bytes that were not written are an earlier user's.
    pub unsafe fn assume_written(self) -> PinnedBuf {
        PinnedBuf(self.0)
    }
}

/// Pinned bytes that have been written. It dereferences to `[u8]`.
///
/// To view it as other elements or hand it to a device, turn it into a [`Root`], which keeps it
/// until the device is done.
#[derive(Debug)]
pub struct PinnedBuf(Lease);

impl PinnedBuf {
    /// Pins `bytes` zeros on their own. Pinning is slow: for repeated use, lease from an [`Arena`].
    pub fn zeroed(device: &Device, bytes: usize) -> Result<Self, Error> {
        // A new arena has had no earlier user, and the system zeroed it.
        Ok(Self(Arena::reserve(device, bytes)?.lease(bytes)?.0))
    }

    /// A root of the device that pinned the memory, with host access.
    pub fn into_root(self) -> Root {
        Root::import(self).expect("a lease has an identity and an aligned address")
    }
}

impl Deref for PinnedBuf {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the lease is ours alone, and mapped memory is always initialised.
        unsafe { self.0.bytes().as_ref() }
    }
}

impl DerefMut for PinnedBuf {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as for `deref`, and the borrow is exclusive.
        unsafe { self.0.bytes().as_mut() }
    }
}

impl AsRef<[u8]> for PinnedBuf {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl AsMut<[u8]> for PinnedBuf {
    fn as_mut(&mut self) -> &mut [u8] {
        self
    }
}

// SAFETY: the lease keeps its bytes in place, and only `&mut self` can write them.
unsafe impl Provider for PinnedBuf {
    fn describe(&mut self) -> Description {
        let device = self.0.device().id();
        Description::bytes(ProviderKind::Pinned, self.len())
            .with_domain(Domain::of(device))
            .with_allocation(AllocationId::unique())
            .with_address(device, self.as_mut_ptr() as u64)
            .with_alignment(Arena::ALIGNMENT)
            .with_host_access()
    }
}
