//! The addresses of one copy of an entry.

use std::ops::Range;

use smallvec::SmallVec;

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

    pub(crate) fn stretches(&self) -> &[Stretch] {
        &self.0
    }
}
