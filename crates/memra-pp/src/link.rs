use memra_core::{Device, Event, HostMemory, Stream};

use crate::slot::{Slot, address};
use crate::{Config, Error, Route};

/// The first chunk goes down, and the last comes up, with nothing to overlap, so there are many.
const BOUNCE_CHUNKS: usize = 32;
/// Below this, the calls for a chunk cost more than overlapping it saves.
const LEAST_CHUNK_BYTES: usize = 1 << 20;

/// A copy stream on each side of a boundary, so that transfers overlap the stages' compute.
pub(crate) struct Link {
    pub(crate) from: Stream,
    pub(crate) to: Stream,
}

/// One copy over a link. With pinned memory to `bounce` through it takes the host route.
pub(crate) struct Crossing<'a> {
    pub(crate) from: u64,
    pub(crate) to: u64,
    pub(crate) bytes: usize,
    pub(crate) bounce: Option<&'a HostMemory>,
}

impl Link {
    /// The best route that the driver offers, and a link unless there is nothing to cross.
    pub(crate) fn between(
        from: &Device,
        to: &Device,
        config: &Config,
    ) -> Result<(Route, Option<Self>), Error> {
        if from == to && !config.host_bounce {
            return Ok((Route::SameDevice, None));
        }
        let peers = !config.host_bounce && grant_peer_access(from, to)?;
        let link = Self { from: from.stream()?, to: to.stream()? };
        Ok((if peers { Route::Peer } else { Route::Host }, Some(link)))
    }

    pub(crate) fn reversed(&self) -> Self {
        Self { from: self.to.clone(), to: self.from.clone() }
    }

    /// Memory that one CUDA context has pinned is pinned for them all.
    pub(crate) fn pinning_device(&self) -> &Device {
        if self.to.device().is_cuda() { self.to.device() } else { self.from.device() }
    }

    /// Queues moving a slot's outbox to its inbox, once the slot's last use and `packed` are over.
    pub(crate) fn deliver(
        &self,
        slot: &mut Slot,
        route: Route,
        packed: Option<&Event>,
    ) -> Result<(), Error> {
        let bounce = slot.bounce.as_ref().filter(|_| route == Route::Host);
        let inbox_writer = if bounce.is_some() { &self.to } else { &self.from };
        packed.iter().try_for_each(|packed| self.from.wait(packed))?;
        slot.busy.iter().try_for_each(|consumed| inbox_writer.wait(consumed))?;
        let from = address(slot.outbox.as_ref().expect("a slot on a link has an outbox"));
        let crossing =
            Crossing { from, to: address(&slot.inbox), bytes: slot.wire_bytes(), bounce };
        // SAFETY: the slot is held, its earlier uses are ordered first, and `busy` guards this one.
        slot.busy = Some(unsafe { self.carry(&crossing)? });
        Ok(())
    }

    /// Queues a crossing, and returns its end.
    ///
    /// # Safety
    ///
    /// All three ranges stay valid and free of races until then, or after an error until both
    /// streams are drained.
    pub(crate) unsafe fn carry(&self, crossing: &Crossing<'_>) -> Result<Event, Error> {
        let Crossing { from, to, bytes, bounce } = *crossing;
        let Some(bounce) = bounce else {
            // SAFETY: the caller vouches for the ranges.
            unsafe {
                self.from.copy_peer((self.to.device(), to), (self.from.device(), from), bytes)?
            };
            return Ok(self.from.record()?);
        };
        let chunk = bytes.div_ceil(BOUNCE_CHUNKS).max(LEAST_CHUNK_BYTES).next_multiple_of(4096);
        for start in (0..bytes).step_by(chunk) {
            let (at, len) = (start as u64, chunk.min(bytes - start));
            // SAFETY: as above, and the event orders the two copies.
            unsafe {
                self.from.copy(bounce.address() + at, from + at, len)?;
                self.to.wait(&self.from.record()?)?;
                self.to.copy(to + at, bounce.address() + at, len)?;
            }
        }
        Ok(self.to.record()?)
    }
}

/// Whether peer copies are worth probing.
fn grant_peer_access(a: &Device, b: &Device) -> Result<bool, Error> {
    // Two contexts of one card copy to each other without a grant, and the driver refuses one.
    if a.is_cuda() && a.cuda_ordinal() == b.cuda_ordinal() {
        return Ok(true);
    }
    let claimed = a.can_access_peer(b)? && b.can_access_peer(a)?;
    Ok(claimed && a.enable_peer_access(b).is_ok() && b.enable_peer_access(a).is_ok())
}
