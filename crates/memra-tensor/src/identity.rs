use std::fmt;
use std::sync::atomic::{AtomicU64, Ordering};

use memra_core::DeviceId;

/// The identity of a [`Root`](crate::Root): where it was allocated, and which allocation it is.
///
/// Unlike an address, it is never given to another allocation in this process.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RootId {
    pub(crate) domain: Domain,
    pub(crate) allocation: AllocationId,
}

impl RootId {
    /// Where the allocation came from.
    pub fn domain(self) -> Domain {
        self.domain
    }

    /// Which allocation it is.
    pub fn allocation(self) -> AllocationId {
        self.allocation
    }
}

impl fmt::Display for RootId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "allocation {}", self.allocation.0)
    }
}

/// A source of allocations: a device, or an allocator that Memra does not know.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Domain(Source);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Source {
    Device(DeviceId),
    Other(u64),
}

impl Domain {
    /// The domain of a device's memory.
    pub fn of(device: DeviceId) -> Self {
        Self(Source::Device(device))
    }

    /// A domain that differs from every other.
    pub fn unique() -> Self {
        Self(Source::Other(next_number()))
    }
}

/// Names one allocation.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct AllocationId(u64);

impl AllocationId {
    /// An id that differs from every other, in any domain.
    pub fn unique() -> Self {
        Self(next_number())
    }
}

fn next_number() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(1);
    NEXT.fetch_add(1, Ordering::Relaxed)
}
