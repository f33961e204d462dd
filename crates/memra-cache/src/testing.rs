//! Ways in for tests, under the `testing` feature.

use memra_pinned::PinnedBuf;

use crate::index::Level;
use crate::index::hit::entries_to;
use crate::memory::Located;
use crate::{Cache, Lease, Result};

impl Cache {
    /// Recounts the cache's books, and returns how many blocks running requests have to themselves.
    ///
    /// # Panics
    ///
    /// If an invariant is broken.
    pub fn check_books(&self) -> u64 {
        self.shared.book.lock().check()
    }
}

impl Lease {
    /// Flips one bit of `plane` in the nearest copy of the hit's entry number `entry`, as failing
    /// memory would. Pages come first, then the checkpoint. Returns whether the entry has such bytes.
    pub fn flip_bit(&self, entry: usize, plane: usize) -> Result<bool> {
        let shared = &self.shared;
        let entries = self
            .hold
            .as_ref()
            .map(|hold| entries_to(&shared.book.lock(), hold.node))
            .unwrap_or_default();
        let Some(entry) = entries.get(entry) else { return Ok(false) };
        let mut segments = shared.shape(entry.checkpoint.as_deref()).segments.iter();
        let Some(segment) = segments.find(|segment| segment.plane == plane && segment.bytes() > 0)
        else {
            return Ok(false);
        };
        shared.finish_moves(entry.moved_in)?;
        let (located, offset) = (shared.locate(entry), segment.offset + segment.bytes() / 2);
        if entry.level == Level::Host {
            // SAFETY: the byte is in a pinned frame, and the test has nothing in flight.
            unsafe { *(located.at(offset).0 as *mut u8) ^= 4 };
            return Ok(true);
        }
        let mut byte = PinnedBuf::zeroed(&shared.layout.devices()[0], 1)?;
        for to in [Level::Host, Level::Device] {
            let host = Located::contiguous(offset..offset + 1, byte.as_mut_ptr() as u64);
            let list = |launch: &mut crate::transfer::launch::Launch<'_>| {
                launch.across(0, &located, &host, offset..offset + 1, to)
            };
            shared.launch(&shared.mover.streams, 1, &[], std::iter::empty(), list)?.checksums()?;
            byte[0] ^= 4;
        }
        Ok(true)
    }
}
