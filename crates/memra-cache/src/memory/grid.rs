//! How large a frame is, and how many an entry takes.

use std::sync::Arc;

use crate::index::{Body, ByTier, Cost, Tier};
use crate::model::{Checkpoint, Layout, Packed, Packing};

/// The kernel's widest access.
const ALIGNMENT: u64 = 16;
/// Where checkpoints share a tier with pages, frames are between these sizes: small enough that a
/// checkpoint's last one wastes little, and large enough to move well and to read with direct I/O.
const SMALL_FRAME: u64 = 4 << 10;
const LARGE_FRAME: u64 = 256 << 10;
/// Leaves enough node ids for both tiers to be full of one-frame entries.
const MOST_FRAMES: u64 = 1 << 30;

/// A device frame is one number on every device, and has its own size on each.
#[derive(Debug)]
pub(crate) struct Grid {
    pub(crate) host_frame: u64,
    /// By shard.
    pub(crate) device_frames: Vec<u64>,
    pub(crate) page_cost: Cost,
    pub(crate) packing: Option<Packing>,
    page_bytes: u64,
}

impl Grid {
    /// In a `paged` cache a device frame is a block of the engine's pool.
    pub(crate) fn new(layout: &Layout, paged: bool) -> Self {
        let page = layout.page();
        let only_pages = layout.planes().iter().all(|plane| plane.is_paged());
        let host_frame = if page.bytes == 0 {
            SMALL_FRAME
        } else if only_pages || page.bytes <= SMALL_FRAME {
            page.bytes.next_multiple_of(ALIGNMENT)
        } else {
            (1 << page.bytes.trailing_zeros()).clamp(SMALL_FRAME, LARGE_FRAME)
        };
        let host_frames = page.bytes.div_ceil(host_frame).max(1);
        let mut device_frames = page.shard_bytes.clone();
        if !paged {
            device_frames
                .iter_mut()
                .for_each(|bytes| *bytes = bytes.div_ceil(host_frames).next_multiple_of(ALIGNMENT));
            // A device with no rows still needs frames for its part of checkpoints.
            let largest = device_frames
                .iter()
                .copied()
                .max()
                .filter(|&bytes| bytes > 0)
                .unwrap_or(SMALL_FRAME);
            device_frames
                .iter_mut()
                .filter(|bytes| **bytes == 0)
                .for_each(|bytes| *bytes = largest);
        }
        let frames = ByTier([if paged { 1 } else { host_frames }, host_frames].map(narrow));
        let bytes = page.bytes + token_bytes(layout.page_tokens() + layout.lookahead());
        Self {
            host_frame,
            device_frames,
            page_cost: Cost { frames, bytes },
            packing: None,
            page_bytes: page.bytes,
        }
    }

    /// Packs what the layout allows, in a host tier of `budget` bytes.
    pub(crate) fn with_packing(mut self, layout: &Layout, budget: u64) -> Self {
        let least_frame = budget.div_ceil(MOST_FRAMES).next_power_of_two().max(ALIGNMENT);
        self.packing = Packing::new(layout, self.host_frame, least_frame);
        if let Some(packing) = &self.packing {
            self.host_frame = packing.frame;
            self.page_cost.frames[Tier::Host] =
                narrow(self.worst_case(None).frames(self.page_bytes, self.host_frame));
        }
        self
    }

    /// The form that an entry has on its way off the device.
    pub(crate) fn worst_case(&self, checkpoint: Option<&Checkpoint>) -> Packed {
        self.packing.as_ref().map(|packing| packing.worst_case(checkpoint)).unwrap_or_default()
    }

    /// The size of a frame in each tier, over all devices.
    pub(crate) fn frame_bytes(&self) -> ByTier<u64> {
        ByTier([self.device_frames.iter().sum(), self.host_frame])
    }

    /// A checkpoint whose key has so many `tokens`, or with none, a page.
    pub(crate) fn body(&self, checkpoint: Option<Arc<Checkpoint>>, tokens: usize) -> Body {
        let cost =
            checkpoint.as_ref().map_or(self.page_cost, |checkpoint| self.cost(checkpoint, tokens));
        Body::new(checkpoint, cost)
    }

    /// Like [`body`](Self::body), for a record that is stored as `packed`. It stays so if this cache
    /// would pack it too, and otherwise must be unpacked on its way in.
    pub(crate) fn record(
        &self,
        checkpoint: Option<Arc<Checkpoint>>,
        tokens: usize,
        packed: &Packed,
    ) -> Body {
        let plain_bytes =
            checkpoint.as_ref().map_or(self.page_bytes, |checkpoint| checkpoint.shape.bytes);
        let is_kept = !self.worst_case(checkpoint.as_deref()).is_plain();
        let packed = if is_kept { packed.clone() } else { Packed::default() };
        self.body(checkpoint, tokens)
            .arriving(narrow(packed.frames(plain_bytes, self.host_frame)), packed)
    }

    fn cost(&self, checkpoint: &Checkpoint, tokens: usize) -> Cost {
        let shards = checkpoint.shape.shard_bytes.iter().zip(&self.device_frames);
        let device = shards.map(|(&bytes, &frame)| match frame {
            0 if bytes > 0 => u64::MAX,
            _ => bytes.div_ceil(frame.max(1)),
        });
        let host =
            self.worst_case(Some(checkpoint)).frames(checkpoint.shape.bytes, self.host_frame);
        let frames = [device.max().unwrap_or(0), host];
        let described = token_bytes(tokens) + checkpoint.metadata.bytes() as u64;
        Cost {
            frames: ByTier(frames.map(|frames| narrow(frames.max(1)))),
            bytes: checkpoint.shape.bytes.saturating_add(described),
        }
    }

    /// How many frames of `frame` bytes a budget holds.
    pub(crate) fn frames_in(budget: u64, frame: u64) -> u32 {
        (budget / frame).min(MOST_FRAMES) as u32
    }
}

fn token_bytes(tokens: usize) -> u64 {
    (tokens * size_of::<u32>()) as u64
}

fn narrow(frames: u64) -> u32 {
    frames.try_into().unwrap_or(u32::MAX)
}
