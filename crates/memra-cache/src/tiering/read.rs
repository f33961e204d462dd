//! Reading an entry's bytes on the host, from whichever tier has them.

use memra_pinned::{Checksum, PinnedBuf};

use crate::Result;
use crate::index::Level;
use crate::memory::Located;
use crate::request::runtime::{Entry, Runtime};

/// Device entries come down this much at a time.
const SCRATCH_BYTES: u64 = 4 << 20;

/// Scratch memory, pinned when it is first needed.
#[derive(Debug, Default)]
pub(crate) struct Reader {
    scratch: Option<PinnedBuf>,
}

impl Reader {
    /// Gives `sink` a pinned entry's bytes in order, and returns whether they verified. If they did
    /// not, the entry has been dropped.
    pub(crate) fn read(
        &mut self,
        shared: &Runtime,
        entry: &Entry,
        mut sink: impl FnMut(&[u8]) -> Result<()>,
    ) -> Result<bool> {
        let Some(expected) = shared.await_arrival(entry, || Ok(()))? else { return Ok(false) };
        shared.finish_moves(entry.moved_in)?;
        let (located, mut checksum) = (shared.locate(entry), Checksum::default());
        let mut take = |offset: u64, bytes: &[u8]| {
            checksum += Checksum::of(bytes, offset);
            sink(bytes)
        };
        match entry.level {
            Level::Host => located.stretches().iter().try_for_each(|stretch| {
                // SAFETY: the frames are pinned and written, and nothing writes a published entry.
                take(stretch.offset, unsafe {
                    std::slice::from_raw_parts(stretch.address as *const u8, stretch.bytes as usize)
                })
            })?,
            Level::Device => {
                let total = shared.shape(entry.checkpoint.as_deref()).bytes;
                for start in (0..total).step_by(SCRATCH_BYTES as usize) {
                    take(
                        start,
                        self.download(shared, &located, start..total.min(start + SCRATCH_BYTES))?,
                    )?;
                }
            }
        }
        if checksum != expected {
            shared.discard_corrupt(entry);
        }
        Ok(checksum == expected)
    }

    fn download(
        &mut self,
        shared: &Runtime,
        device: &Located,
        bytes: std::ops::Range<u64>,
    ) -> Result<&[u8]> {
        let mut scratch = match self.scratch.take() {
            Some(scratch) => scratch,
            None => PinnedBuf::zeroed(&shared.layout.devices()[0], SCRATCH_BYTES as usize)?,
        };
        let host = Located::contiguous(bytes.clone(), scratch.as_mut_ptr() as u64);
        let list = |launch: &mut crate::transfer::launch::Launch<'_>| {
            launch.across(0, device, &host, bytes.clone(), Level::Host)
        };
        let landed = shared
            .launch(&shared.mover.streams, 1, &[], std::iter::empty(), list)
            .and_then(|flight| Ok(flight.checksums().inspect_err(|error| shared.lose(error))?));
        if let Err(error) = landed {
            if shared.check_alive().is_err() {
                std::mem::forget(scratch);
            }
            return Err(error);
        }
        Ok(&self.scratch.insert(scratch)[..(bytes.end - bytes.start) as usize])
    }
}
