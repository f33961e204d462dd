//! The cache's own device memory, in slabs so that some can be handed back.

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};

use memra_core::{DType, Device};
use memra_tensor::Root;
use parking_lot::Mutex;

use crate::error::Result;

/// CUDA rounds each allocation up to 2 MiB, so slabs are at least this large unless that would
/// leave too few of them.
const PREFERRED_BYTES: u64 = 32 << 20;
const FEWEST_SLABS: u32 = 64;
const MOST_SLABS: u32 = 256;

#[derive(Debug)]
pub(crate) struct Slabs {
    /// Each device, with its frame's size.
    shards: Vec<(Device, u64)>,
    frames: u32,
    slab_frames: u32,
    /// By slab, then shard. The index's lock orders a change before any use of the slab's frames.
    addresses: Vec<AtomicU64>,
    /// By slab: an allocation on each device, or none while it is handed back.
    pub(crate) roots: Mutex<Vec<Vec<Root>>>,
}

impl Slabs {
    pub(crate) fn allocate(devices: &[Device], frame_bytes: &[u64], frames: u32) -> Result<Self> {
        let preferred =
            PREFERRED_BYTES.div_ceil(frame_bytes.iter().copied().max().unwrap_or(1)) as u32;
        let slab_frames =
            preferred.clamp(frames.div_ceil(MOST_SLABS), frames.div_ceil(FEWEST_SLABS)).max(1);
        let count = frames.div_ceil(slab_frames) as usize;
        let slabs = Self {
            shards: devices.iter().cloned().zip(frame_bytes.iter().copied()).collect(),
            frames,
            slab_frames,
            addresses: (0..count * devices.len()).map(|_| AtomicU64::new(0)).collect(),
            roots: Mutex::default(),
        };
        *slabs.roots.lock() =
            (0..count).map(|slab| slabs.allocate_slab(slab)).collect::<Result<_>>()?;
        Ok(slabs)
    }

    pub(crate) fn allocate_slab(&self, slab: usize) -> Result<Vec<Root>> {
        let allocate = |(shard, (device, frame)): (usize, &(Device, u64))| {
            let root = Root::alloc(device, self.frames_of(slab).len() * *frame as usize)?;
            let address = root.view(DType::U8, &[0])?.address();
            self.addresses[slab * self.shards.len() + shard].store(address, Ordering::Relaxed);
            Ok(root)
        };
        self.shards.iter().enumerate().map(allocate).collect()
    }

    pub(crate) fn frames_of(&self, slab: usize) -> Range<u32> {
        let start = slab as u32 * self.slab_frames;
        start..(start + self.slab_frames).min(self.frames)
    }

    /// The size of `frames` frames on the device where they are smallest.
    pub(crate) fn least_bytes(&self, frames: usize) -> u64 {
        frames as u64 * self.shards.iter().map(|&(_, frame)| frame).min().unwrap_or(0)
    }

    /// The address and size of each contiguous part of `frames` on one device.
    pub(crate) fn spans(
        &self,
        shard: usize,
        mut frames: Range<u32>,
    ) -> impl Iterator<Item = (u64, u64)> {
        let frame = self.shards[shard].1;
        std::iter::from_fn(move || {
            if frames.is_empty() {
                return None;
            }
            let (slab, within) = (frames.start / self.slab_frames, frames.start % self.slab_frames);
            let count = (self.slab_frames - within).min(frames.len() as u32);
            frames.start += count;
            let base =
                self.addresses[slab as usize * self.shards.len() + shard].load(Ordering::Relaxed);
            Some((base + u64::from(within) * frame, u64::from(count) * frame))
        })
    }
}
