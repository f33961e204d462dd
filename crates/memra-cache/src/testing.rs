//! Ways in for tests, under the `testing` feature.

use memra_pinned::PinnedBuf;

use crate::format::Origin;
use crate::index::Ancestry;
use crate::memory::Located;
use crate::{Cache, Lease, Result, Tier};

impl Cache {
    /// Recounts the cache's index, and returns how many blocks running requests have to themselves.
    ///
    /// # Panics
    ///
    /// If an invariant is broken.
    pub fn check_books(&self) -> u64 {
        self.tiers().lock().check()
    }

    /// Has the lower tiers drop their record of each cached prompt's first entry, as they do when
    /// a read finds it damaged.
    pub fn forget_first_records(&self) {
        let tiers = self.tiers();
        for leaf in tiers.warm_leaves() {
            let Ancestry { start, entries } = tiers.lock().ancestry(leaf.id(), |_| false);
            let Err(owner) = start else { continue };
            for link in tiers.links(&Origin::of(&owner), owner.name, &entries[..1], false) {
                tiers.backends.iter().for_each(|backend| backend.forget(&link.name));
            }
        }
    }
}

impl Lease {
    /// Flips one bit of `plane` in the nearest copy of the hit's entry number `entry`, as failing
    /// memory would. Pages come first, then the checkpoint. Returns whether the entry has such bytes.
    pub fn flip_bit(&self, entry: usize, plane: usize) -> Result<bool> {
        // A copy that is being packed does not have its size yet.
        let (tiers, entries) = self.entries();
        entries
            .iter()
            .filter(|entry| entry.packed.is_reserved)
            .try_for_each(|entry| tiers.finish_moves(&entry.after))?;
        let (tiers, entries) = self.entries();
        let Some(entry) = entries.get(entry) else { return Ok(false) };
        let mut segments = tiers.memory.segments(entry.checkpoint.as_deref(), None);
        let Some(segment) = segments.find(|segment| segment.plane == plane && segment.bytes() > 0)
        else {
            return Ok(false);
        };
        tiers.finish_moves(&entry.after)?;
        let (located, offset) =
            (tiers.memory.locate_entry(entry), segment.offset + segment.bytes() / 2);
        if entry.tier == Tier::Host {
            let plain_bytes = tiers.memory.shape(entry.checkpoint.as_deref()).bytes;
            let offset = (u128::from(offset) * u128::from(entry.packed.stored_bytes(plain_bytes))
                / u128::from(plain_bytes)) as u64;
            // SAFETY: the byte is in a pinned frame, and the test has nothing in flight.
            unsafe { *(located.at(offset).0 as *mut u8) ^= 4 };
            return Ok(true);
        }
        let mut byte = PinnedBuf::zeroed(&tiers.memory.layout.devices()[0], 1)?;
        for to in [Tier::Host, Tier::Device] {
            let host = Located::contiguous(offset..offset + 1, byte.as_mut_ptr() as u64);
            tiers.copy_now(&located, &host, offset..offset + 1, to)?;
            byte[0] ^= 4;
        }
        Ok(true)
    }
}
