//! Turns frames and rows into addresses, on the cache's side and on the engine's.

mod grid;
mod located;
mod pool;
mod slabs;
mod state;

use memra_pinned::Blank;
use memra_tensor::KeepAlive;

pub(crate) use grid::Grid;
pub(crate) use located::Located;
pub use pool::Pool;
pub(crate) use slabs::Slabs;
pub(crate) use state::{Access, Bound, EngineSide, Footprint, Geometry, PageSlot, Run};
pub use state::{Arrangement, Place, State};

use crate::error::{Error, Result};
use crate::index::{Entry, Frames, Tier};
use crate::model::{Checkpoint, Layout, Packed, Segment, Shape};

/// The memory of the device and host tiers.
#[derive(Debug)]
pub(crate) struct Memory {
    pub(crate) layout: Layout,
    pub(crate) grid: Grid,
    pub(crate) device: DeviceMemory,
    /// Only a frame that an entry has been written to is ever read.
    pub(crate) host: Option<Blank>,
}

#[derive(Debug)]
pub(crate) enum DeviceMemory {
    Own(Slabs),
    Pool(Pool),
}

impl Memory {
    pub(crate) fn pool(&self) -> Option<&Pool> {
        match &self.device {
            DeviceMemory::Own(_) => None,
            DeviceMemory::Pool(pool) => Some(pool),
        }
    }

    /// For memory that a device may go on using.
    pub(crate) fn leak(&mut self) {
        std::mem::forget(self.host.take());
        match &mut self.device {
            DeviceMemory::Own(slabs) => std::mem::forget(std::mem::take(slabs.roots.get_mut())),
            DeviceMemory::Pool(pool) => std::mem::forget(std::mem::take(&mut pool.planes)),
        }
    }

    /// The engine's side of a copying call, or of a paged one if it has `blocks`.
    pub(crate) fn engine<'a>(
        &'a self,
        place: Place<'a>,
        blocks: Option<&'a [u32]>,
    ) -> Result<EngineSide<'a>> {
        let pool = match (self.pool(), blocks) {
            (None, Some(_)) => {
                return Err(Error::WrongEngine("block tables need a cache built on a pool"));
            }
            (Some(_), None) => {
                return Err(Error::WrongEngine(
                    "a cache built on a pool works through block tables",
                ));
            }
            (Some(_), _) if place.start > 0 => {
                return Err(Error::WrongEngine("a block table starts with the first token"));
            }
            (pool, blocks) => pool.zip(blocks),
        };
        let engine = EngineSide { layout: &self.layout, place, pool, shard: None };
        engine.check_layout()?;
        Ok(engine)
    }

    /// The root and the shard of each plane of the pool, if there is one, and of these requests.
    pub(crate) fn roots<'a>(
        &'a self,
        requests: impl Iterator<Item = EngineSide<'a>>,
    ) -> impl Iterator<Item = (&'a KeepAlive, usize)> {
        let pool = self.pool().map(|pool| &pool.planes);
        let bound = pool
            .into_iter()
            .chain(requests.filter_map(|request| Some(&request.place.state?.planes)));
        let planes = bound.flat_map(|bound| bound.iter().zip(self.layout.planes()));
        planes.filter_map(|(bound, plane)| Some((&bound.as_ref()?.root, plane.shard)))
    }

    /// The shape of a checkpoint, or with none, of a page.
    pub(crate) fn shape<'a>(&'a self, checkpoint: Option<&'a Checkpoint>) -> &'a Shape {
        checkpoint.map_or(self.layout.page(), |checkpoint| &checkpoint.shape)
    }

    /// That shape's segments, or only those of one `layer`.
    pub(crate) fn segments<'a>(
        &'a self,
        checkpoint: Option<&'a Checkpoint>,
        layer: Option<usize>,
    ) -> impl Iterator<Item = &'a Segment> {
        let segments = self.shape(checkpoint).segments.iter();
        segments.filter(move |segment| {
            layer.is_none_or(|layer| self.layout.planes()[segment.plane].layer == layer)
        })
    }

    /// The shard, address and size of each plane's part of one of the pool's blocks.
    pub(crate) fn block_parts(&self, block: u32) -> impl Iterator<Item = (usize, u64, u64)> {
        (0..self.layout.devices().len()).flat_map(move |shard| {
            let spans = self
                .pool()
                .into_iter()
                .flat_map(move |pool| pool.spans(&self.layout, shard, block));
            spans.map(move |(address, bytes)| (shard, address, bytes))
        })
    }

    /// Where an entry's copy has its stored bytes.
    pub(crate) fn locate_entry(&self, entry: &Entry) -> Located {
        let shape = self.shape(entry.checkpoint.as_deref());
        match entry.tier {
            Tier::Host => self.on_host(&entry.frames, shape, &entry.packed),
            _ => self.on_device(&entry.frames, shape),
        }
    }

    /// How much of a host copy's last frame lies beyond its stored bytes.
    pub(crate) fn spare_bytes(&self, entry: &Entry) -> u64 {
        let plain_bytes = self.shape(entry.checkpoint.as_deref()).bytes;
        let last_part = entry.packed.sizes().last().copied().unwrap_or(plain_bytes);
        last_part.next_multiple_of(self.grid.host_frame) - last_part
    }

    pub(crate) fn on_host(&self, frames: &Frames, shape: &Shape, packed: &Packed) -> Located {
        let (base, frame) = (self.host.as_ref().map_or(0, Blank::address), self.grid.host_frame);
        let runs = frames
            .runs()
            .iter()
            .map(|run| (base + u64::from(run.start) * frame, run.len() as u64 * frame));
        Located::stored(runs, frame, shape, packed)
    }

    pub(crate) fn on_device(&self, frames: &Frames, shape: &Shape) -> Located {
        let mut located = Located::default();
        for part in &shape.parts {
            let (shard, bytes, skip) = (part.shard, part.bytes.clone(), part.shard_offset);
            match &self.device {
                DeviceMemory::Own(slabs) => {
                    located.extend(
                        frames.runs().iter().flat_map(|run| slabs.spans(shard, run.clone())),
                        skip,
                        bytes,
                        shard,
                    );
                }
                DeviceMemory::Pool(pool) => {
                    located.extend(
                        frames.iter().flat_map(|block| pool.spans(&self.layout, shard, block)),
                        skip,
                        bytes,
                        shard,
                    );
                }
            }
        }
        located
    }
}
