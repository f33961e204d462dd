//! Reads an entry's bytes on the CPU, from whichever tier has them.

use std::ops::Range;

use memra_pinned::{Checksum, PinnedBuf};

use super::Tiers;
use crate::error::Result;
use crate::format::Payload;
use crate::index::{Entry, Tier};
use crate::memory::Located;
use crate::transfer::{Landed, Launch};

/// Device entries come down this much at a time.
const SCRATCH_BYTES: u64 = 4 << 20;

/// Scratch memory, which is pinned when it is first needed.
#[derive(Debug, Default)]
pub(crate) struct Reader {
    scratch: Option<PinnedBuf>,
}

impl Reader {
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
        if entry.tier == Tier::Host {
            let shape = tiers.memory.shape(entry.checkpoint.as_deref());
            // SAFETY: the frames are kept and written, and nothing writes a published entry.
            checksum =
                Payload::new(shape, &entry.packed, unsafe { located.bytes() }).plain(sink)?;
        } else {
            let total = tiers.memory.shape(entry.checkpoint.as_deref()).bytes;
            for start in (0..total).step_by(SCRATCH_BYTES as usize) {
                let Some(open) = tiers.enter() else { return Ok(false) };
                let bytes =
                    self.download(tiers, &located, start..total.min(start + SCRATCH_BYTES))?;
                drop(open);
                checksum += Checksum::of(bytes, start);
                sink(bytes)?;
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
        self.run_now(|launch| launch.across(0, device, host, bytes, to)).map(drop)
    }

    /// Runs what `list` lists on streams that wait for nothing else, and waits.
    pub(super) fn run_now(
        &self,
        list: impl FnOnce(&mut Launch<'_>) -> Result<()>,
    ) -> Result<Landed> {
        let flight = self.devices.launch(&self.mover.reading, 1, &[], std::iter::empty(), list)?;
        Ok(flight.land().inspect_err(|error| self.devices.lose(error))?)
    }
}
