//! Empties device memory, hands it back to the engine, and takes it again.

use super::Tiers;
use crate::error::{Error, Result};
use crate::index::Tier;
use crate::memory::{DeviceMemory, Slabs};

impl Tiers {
    /// Evicts all that is not pinned from the device, and waits for the demotions.
    pub(crate) fn demote(&self) -> Result<()> {
        self.devices.check_alive()?;
        let mut index = self.lock_last();
        let frames = index.available(Tier::Device) as u32;
        index.evict_until_free(Tier::Device, frames);
        let moves = index.unfinished_batches();
        drop(index);
        self.finish_moves(&moves)
    }

    /// Frees whole slabs until they come to `bytes` on each device, and returns how much that was.
    pub(crate) fn reclaim(&self, bytes: u64) -> Result<u64> {
        let slabs = self.slabs()?;
        let mut roots = slabs.roots.lock();
        let mut freed = 0;
        // The last slab may be short, so it can take a second round.
        while freed < bytes {
            let held: Vec<usize> =
                (0..roots.len()).filter(|&slab| !roots[slab].is_empty()).collect();
            let frames: Vec<_> = held.iter().map(|&slab| slabs.frames_of(slab)).collect();
            let wanted =
                (bytes - freed).div_ceil(slabs.least_bytes(slabs.frames_of(0).len()).max(1));
            let (retired, moves) = {
                let mut index = self.lock_last();
                (index.retire(&frames, wanted as usize), index.unfinished_batches())
            };
            if retired.is_empty() {
                break;
            }
            let retired: Vec<_> = retired
                .into_iter()
                .map(|place| (frames[place].len(), std::mem::take(&mut roots[held[place]])))
                .collect();
            // A batch that cannot be queued is given up, and its entries will fail their checks.
            // The rest may read these slabs, so they must run before the memory goes.
            while let Err(error) = self.finish_moves(&moves) {
                if self.devices.check_alive().is_err() {
                    std::mem::forget(retired);
                    return Err(error);
                }
                tracing::warn!(%error, "entries could not be moved out of the way");
            }
            freed += slabs.least_bytes(retired.iter().map(|(frames, _)| frames).sum());
        }
        tracing::debug!(asked = bytes, freed, "device memory was handed back");
        Ok(freed)
    }

    /// Allocates again the reclaimed slabs that fit in `bytes`, and returns their size.
    pub(crate) fn regrow(&self, bytes: u64) -> Result<u64> {
        let slabs = self.slabs()?;
        let mut taken = 0;
        for (slab, roots) in
            slabs.roots.lock().iter_mut().enumerate().filter(|(_, roots)| roots.is_empty())
        {
            let size = slabs.least_bytes(slabs.frames_of(slab).len());
            if size <= bytes - taken {
                *roots = slabs.allocate_slab(slab)?;
                self.lock().reinstate(slabs.frames_of(slab));
                taken += size;
            }
        }
        Ok(taken)
    }

    fn slabs(&self) -> Result<&Slabs> {
        self.devices.check_alive()?;
        match &self.memory.device {
            DeviceMemory::Own(slabs) => Ok(slabs),
            DeviceMemory::Pool(_) => {
                Err(Error::WrongEngine("a pool is the engine's memory already"))
            }
        }
    }
}
