//! The addresses of one copy of an entry.

use std::ops::Range;

use smallvec::SmallVec;

use crate::model::{Packed, Shape};

/// Where one copy of an entry lies, in the order of its bytes.
#[derive(Debug, Default)]
pub(crate) struct Located(SmallVec<[Stretch; 1]>);

/// Bytes of an entry that are contiguous in memory.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Stretch {
    pub(crate) offset: u64,
    pub(crate) address: u64,
    pub(crate) bytes: u64,
    /// Meaningful on the device only.
    pub(crate) shard: usize,
}

impl Located {
    /// All of an entry, at one host address.
    pub(crate) fn contiguous(bytes: Range<u64>, address: u64) -> Self {
        Self(
            [Stretch { offset: bytes.start, address, bytes: bytes.end - bytes.start, shard: 0 }]
                .into(),
        )
    }

    /// An entry's stored bytes in `spans` of host memory, each an address and a size. Each packed part
    /// starts at a multiple of `frame` bytes into them.
    pub(crate) fn stored(
        spans: impl Iterator<Item = (u64, u64)> + Clone,
        frame: u64,
        shape: &Shape,
        packed: &Packed,
    ) -> Self {
        let (mut located, mut skip, mut offset) = (Self::default(), 0, 0);
        for &size in
            if packed.is_plain() { std::slice::from_ref(&shape.bytes) } else { packed.sizes() }
        {
            located.extend(spans.clone(), skip, offset..offset + size, 0);
            (skip, offset) = (skip + size.next_multiple_of(frame), offset + size);
        }
        located
    }

    /// The same memory, once the parts that were `reserved` have turned out to be `packed`.
    pub(crate) fn shrunk(&self, reserved: &Packed, packed: &Packed) -> Self {
        let (mut located, mut skip, mut offset) = (Self::default(), 0, 0);
        for (&most, &size) in reserved.sizes().iter().zip(packed.sizes()) {
            let spans = self.0.iter().map(|stretch| (stretch.address, stretch.bytes));
            located.extend(spans, skip, offset..offset + size, 0);
            (skip, offset) = (skip + most, offset + size);
        }
        located
    }

    /// Adds the `bytes` that follow it in memory.
    pub(crate) fn lengthened(mut self, bytes: u64) -> Self {
        self.0.last_mut().into_iter().for_each(|last| last.bytes += bytes);
        self
    }

    /// How many bytes it has, and the address after the last. `None` if it has none.
    pub(crate) fn end(&self) -> Option<(u64, u64)> {
        self.0.last().map(|last| (last.offset + last.bytes, last.address + last.bytes))
    }

    /// Lays `bytes` over `spans` of memory, each an address and a size, less their first `skip`.
    pub(super) fn extend(
        &mut self,
        spans: impl Iterator<Item = (u64, u64)>,
        mut skip: u64,
        mut bytes: Range<u64>,
        shard: usize,
    ) {
        for (address, size) in spans {
            if bytes.is_empty() {
                return;
            }
            let skipped = skip.min(size);
            let taken = (size - skipped).min(bytes.end - bytes.start);
            if taken > 0 {
                self.0.push(Stretch {
                    offset: bytes.start,
                    address: address + skipped,
                    bytes: taken,
                    shard,
                });
            }
            (skip, bytes.start) = (skip - skipped, bytes.start + taken);
        }
        assert!(bytes.is_empty(), "an entry's frames hold all its bytes");
    }

    /// The address of the byte at `offset`, and how many contiguous bytes start there.
    #[inline]
    pub(crate) fn at(&self, offset: u64) -> (u64, u64) {
        let stretch = match &*self.0 {
            [only] => only,
            all => &all[all.partition_point(|stretch| stretch.offset <= offset) - 1],
        };
        (stretch.address + (offset - stretch.offset), stretch.bytes - (offset - stretch.offset))
    }

    /// The parts of the stretches that lie within `bytes`.
    pub(crate) fn within(&self, bytes: Range<u64>) -> impl Iterator<Item = Stretch> {
        let first = self.0.partition_point(|stretch| stretch.offset + stretch.bytes <= bytes.start);
        self.0[first..].iter().take_while(move |stretch| stretch.offset < bytes.end).map(
            move |stretch| {
                let (start, end) = (
                    stretch.offset.max(bytes.start),
                    (stretch.offset + stretch.bytes).min(bytes.end),
                );
                Stretch {
                    offset: start,
                    address: stretch.address + (start - stretch.offset),
                    bytes: end - start,
                    ..*stretch
                }
            },
        )
    }

    /// The memory of a host copy.
    ///
    /// # Safety
    ///
    /// Nothing else may touch it, and it must stay allocated, while the slices are in use.
    pub(crate) unsafe fn slices<'a>(&self) -> Vec<&'a mut [u8]> {
        // SAFETY: host frames are mapped memory, and the caller vouches for the rest.
        self.0
            .iter()
            .map(|stretch| unsafe {
                std::slice::from_raw_parts_mut(stretch.address as *mut u8, stretch.bytes as usize)
            })
            .collect()
    }

    /// The bytes of a host copy.
    ///
    /// # Safety
    ///
    /// Nothing may write it, and it must stay allocated, while the slices are in use.
    pub(crate) unsafe fn bytes<'a>(&self) -> Vec<&'a [u8]> {
        // SAFETY: host frames are mapped memory, and the caller vouches for the rest.
        let slice = |stretch: &Stretch| unsafe {
            std::slice::from_raw_parts(stretch.address as *const u8, stretch.bytes as usize)
        };
        self.0.iter().map(slice).collect()
    }
}
