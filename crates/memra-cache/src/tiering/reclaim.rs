//! Emptying device memory, handing it back to the engine, and taking it again.

use crate::index::Level;
use crate::memory::{DeviceMemory, Slabs};
use crate::{Cache, Error, Result};

impl Cache {
    /// Empties the device tier of all that is not leased, into the host tier as far as that has
    /// room. The memory stays the cache's. Blocks while entries move.
    pub fn demote(&self) -> Result<()> {
        self.shared.check_alive()?;
        self.shared.reap();
        let mut book = self.shared.book();
        let (_, free, evictable) = book.frame_counts(Level::Device);
        book.evict_until_free(Level::Device, (free + evictable) as u32);
        let last_batch = book.seal();
        drop(book);
        self.shared.finish_moves(last_batch)
    }

    /// Frees at least `bytes` on each device, or as much as is not leased, and returns how much.
    ///
    /// The policy chooses what is demoted. Memory goes in slabs of 1/256 to 1/64 of the budget.
    /// Blocks while entries move, and CUDA waits for the device when it frees memory.
    pub fn reclaim(&self, bytes: u64) -> Result<u64> {
        let slabs = self.slabs()?;
        self.shared.reap();
        let mut roots = slabs.roots.lock();
        let mut freed = 0;
        // The last slab may be short, so it can take a second round.
        while freed < bytes {
            let held: Vec<usize> =
                (0..roots.len()).filter(|&slab| !roots[slab].is_empty()).collect();
            let frames: Vec<_> = held.iter().map(|&slab| slabs.frames_of(slab)).collect();
            let wanted =
                (bytes - freed).div_ceil(slabs.least_bytes(slabs.frames_of(0).len()).max(1));
            let (retired, last_batch) = {
                let mut book = self.shared.book();
                (book.retire(&frames, wanted as usize), book.seal())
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
            while let Err(error) = self.shared.finish_moves(last_batch) {
                if self.shared.check_alive().is_err() {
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

    /// Takes back up to `bytes` on each device of what [`reclaim`](Self::reclaim) freed, and
    /// returns how much.
    pub fn regrow(&self, bytes: u64) -> Result<u64> {
        let slabs = self.slabs()?;
        let mut taken = 0;
        for (slab, roots) in
            slabs.roots.lock().iter_mut().enumerate().filter(|(_, roots)| roots.is_empty())
        {
            let size = slabs.least_bytes(slabs.frames_of(slab).len());
            if size <= bytes - taken {
                *roots = slabs.allocate_slab(slab)?;
                self.shared.book().reinstate(slabs.frames_of(slab));
                taken += size;
            }
        }
        Ok(taken)
    }

    fn slabs(&self) -> Result<&Slabs> {
        self.shared.check_alive()?;
        match &self.shared.memory.device {
            DeviceMemory::Own(slabs) => Ok(slabs),
            DeviceMemory::Pool(_) => {
                Err(Error::WrongEngine("a pool is the engine's memory already"))
            }
        }
    }
}
