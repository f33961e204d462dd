//! Reads an entry's bytes on the CPU, from whichever tier has them.

use std::ops::Range;
use std::sync::Arc;

use memra_pinned::{Checksum, PinnedBuf};

use super::{Holds, Tiers};
use crate::error::Result;
use crate::index::{Entry, NodeRef, Tier};
use crate::memory::Located;
use crate::transfer::Launch;

/// Device entries come down this much at a time.
const SCRATCH_BYTES: u64 = 4 << 20;

/// Scratch memory, which is pinned when it is first needed.
#[derive(Debug, Default)]
pub(crate) struct Reader {
    scratch: Option<PinnedBuf>,
}

impl Reader {
    /// Like [`read`](Self::read), for an entry that is not pinned and may have gone. It holds only
    /// the frames that it reads, so it costs nothing for the entries before.
    pub(crate) fn read_node(
        &mut self,
        tiers: &Arc<Tiers>,
        node: NodeRef,
        sink: impl FnMut(&[u8]) -> Result<()>,
    ) -> Result<bool> {
        let mut index = tiers.lock_last();
        let Some(id) = index.resolve(node) else { return Ok(false) };
        // A lower tier's copy is not known to be bad just because this one is.
        let entry = index.farthest_copy(id);
        let entry = Entry { source: entry.tier, ..entry };
        let held = index.hold_copy(id, entry.tier);
        drop(index);
        let _held = Holds::own(tiers, entry.tier, vec![held]);
        self.read(tiers, &entry, sink)
    }

    /// Gives `sink` a pinned entry's bytes in order, and returns whether they verified. If they did
    /// not, the entry has been dropped. It also returns false once the cache has closed.
    pub(crate) fn read(
        &mut self,
        tiers: &Tiers,
        entry: &Entry,
        mut sink: impl FnMut(&[u8]) -> Result<()>,
    ) -> Result<bool> {
        let (Some(expected), Some(open)) = (entry.checksum, tiers.enter()) else {
            return Ok(false);
        };
        tiers.finish_moves(&entry.after)?;
        drop(open);
        let (located, mut checksum) = (tiers.memory.locate_entry(entry), Checksum::default());
        let mut take = |offset: u64, bytes: &[u8]| {
            checksum += Checksum::of(bytes, offset);
            sink(bytes)
        };
        if entry.tier == Tier::Host {
            for stretch in located.stretches() {
                // SAFETY: the frames are kept and written, and nothing writes a published entry.
                let bytes = unsafe {
                    std::slice::from_raw_parts(stretch.address as *const u8, stretch.bytes as usize)
                };
                take(stretch.offset, bytes)?;
            }
        } else {
            let total = tiers.memory.shape(entry.checkpoint.as_deref()).bytes;
            for start in (0..total).step_by(SCRATCH_BYTES as usize) {
                let Some(open) = tiers.enter() else { return Ok(false) };
                let bytes =
                    self.download(tiers, &located, start..total.min(start + SCRATCH_BYTES))?;
                drop(open);
                take(start, bytes)?;
            }
        }
        if checksum != expected {
            tiers.discard_corrupt(entry);
        }
        Ok(checksum == expected)
    }

    fn download(&mut self, tiers: &Tiers, device: &Located, bytes: Range<u64>) -> Result<&[u8]> {
        let mut scratch = match self.scratch.take() {
            Some(scratch) => scratch,
            None => PinnedBuf::zeroed(&tiers.memory.layout.devices()[0], SCRATCH_BYTES as usize)?,
        };
        let host = Located::contiguous(bytes.clone(), scratch.as_mut_ptr() as u64);
        if let Err(error) = tiers.copy_now(device, &host, bytes.clone(), Tier::Host) {
            if tiers.devices.check_alive().is_err() {
                std::mem::forget(scratch);
            }
            return Err(error);
        }
        Ok(&self.scratch.insert(scratch)[..(bytes.end - bytes.start) as usize])
    }
}

impl Tiers {
    /// Copies `bytes` of an entry between the device and pinned memory, `to` one of them, and waits.
    pub(crate) fn copy_now(
        &self,
        device: &Located,
        host: &Located,
        bytes: Range<u64>,
        to: Tier,
    ) -> Result<()> {
        let list = |launch: &mut Launch<'_>| launch.across(0, device, host, bytes, to);
        let flight = self.devices.launch(&self.mover.reading, 1, &[], std::iter::empty(), list)?;
        Ok(flight.checksums().map(drop).inspect_err(|error| self.devices.lose(error))?)
    }
}
