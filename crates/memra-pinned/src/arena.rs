use std::cmp::Reverse;
use std::num::NonZeroUsize;
use std::ops::Range;
use std::os::fd::BorrowedFd;
use std::ptr::NonNull;
use std::sync::Arc;
use std::time::{Duration, Instant};

use memra_core::{Device, HostMemory};
use parking_lot::Mutex;

use crate::{Blank, Error, Extents, Headroom};

/// Pinned host memory, reserved once and leased out in pieces.
///
/// The memory is cacheable, mapped into every CUDA context, and on huge pages where the system
/// allows. Clones are handles to one arena, which lives until its last lease has returned.
///
/// A GPU's arena comes from that GPU's NUMA node while the node has room. It is not inherited
/// across `fork`: a child that touches it is killed.
#[derive(Clone, Debug)]
pub struct Arena(Arc<Inner>);

#[derive(Debug)]
struct Inner {
    memory: HostMemory,
    extents: Mutex<Extents>,
    reserve_time: Duration,
}

/// How an [`Arena`]'s bytes are used.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ArenaStats {
    /// The budget.
    pub capacity: usize,
    /// Bytes in leases, with their padding.
    pub leased: usize,
    /// The rest.
    pub free: usize,
    /// How long [`Arena::reserve`] took.
    pub reserve_time: Duration,
}

impl Arena {
    /// Every lease starts at a multiple of this many bytes.
    pub const ALIGNMENT: usize = 256;

    /// Pins `budget` bytes through `device`, if the system has the [`Headroom`].
    ///
    /// For a host device nothing is locked, and pages are committed as they are first written.
    pub fn reserve(device: &Device, budget: usize) -> Result<Self, Error> {
        let start = Instant::now();
        Headroom::check(budget)?;
        Ok(Self::of(HostMemory::new(device, budget)?, start))
    }

    /// Pins the first `budget` bytes of a memory file, such as a memfd, that other processes map too.
    ///
    /// The first process to pin the file commits its pages, and should [check](Headroom::check) that
    /// there is room for them.
    ///
    /// # Safety
    ///
    /// The file must stay at least that long. No other process may write bytes that this one reads
    /// through a reference, or touch those that it writes through one.
    pub unsafe fn share(
        device: &Device,
        file: BorrowedFd<'_>,
        budget: usize,
    ) -> Result<Self, Error> {
        let start = Instant::now();
        // SAFETY: the caller vouches for the file.
        Ok(Self::of(unsafe { HostMemory::shared(device, file, budget) }?, start))
    }

    fn of(memory: HostMemory, start: Instant) -> Self {
        const GRANULE: NonZeroUsize = NonZeroUsize::new(Arena::ALIGNMENT).unwrap();
        let extents = Mutex::new(Extents::new(memory.len(), GRANULE));
        Self(Arc::new(Inner { memory, extents, reserve_time: start.elapsed() }))
    }

    /// Leases `bytes` bytes, which may be zero. They return to the arena on drop.
    pub fn lease(&self, bytes: usize) -> Result<Blank, Error> {
        let mut extents = self.0.extents.lock();
        let range = extents.take(bytes).ok_or_else(|| full(bytes, &extents))?;
        Ok(self.blank(range, bytes))
    }

    /// Leases every size, in order, or none of them.
    pub fn lease_all(&self, sizes: &[usize]) -> Result<Vec<Blank>, Error> {
        let mut largest_first: Vec<usize> = (0..sizes.len()).collect();
        largest_first.sort_by_key(|&index| Reverse(sizes[index]));
        let mut ranges = vec![0..0; sizes.len()];
        let mut extents = self.0.extents.lock();
        for index in largest_first {
            let Some(range) = extents.take(sizes[index]) else {
                ranges.into_iter().for_each(|range| extents.give_back(range));
                return Err(full(sizes.iter().copied().fold(0, usize::saturating_add), &extents));
            };
            ranges[index] = range;
        }
        drop(extents);
        Ok(ranges.into_iter().zip(sizes).map(|(range, &len)| self.blank(range, len)).collect())
    }

    /// How the bytes are used now.
    pub fn stats(&self) -> ArenaStats {
        let (capacity, free) = (self.0.memory.len(), self.0.extents.lock().free());
        ArenaStats { capacity, leased: capacity - free, free, reserve_time: self.0.reserve_time }
    }

    /// The device that the memory was pinned through.
    pub fn device(&self) -> &Device {
        self.0.memory.device()
    }

    fn blank(&self, range: Range<usize>, len: usize) -> Blank {
        Blank::new(Lease { arena: self.clone(), range, len })
    }
}

fn full(wanted: usize, extents: &Extents) -> Error {
    Error::ArenaFull { wanted, free: extents.free(), largest: extents.largest() }
}

/// Sole use of part of an arena.
#[derive(Debug)]
pub(crate) struct Lease {
    arena: Arena,
    range: Range<usize>,
    len: usize,
}

impl Lease {
    pub(crate) fn bytes(&self) -> NonNull<[u8]> {
        // SAFETY: the range is inside the arena's memory.
        let start = unsafe { self.arena.0.memory.as_ptr().add(self.range.start) };
        NonNull::slice_from_raw_parts(start, self.len)
    }

    pub(crate) fn device(&self) -> &Device {
        self.arena.device()
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.arena.0.extents.lock().give_back(self.range.clone());
    }
}
