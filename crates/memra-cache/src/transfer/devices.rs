//! The layout's devices: queuing a checked transfer on each, and giving up on one that has faulted.

use std::sync::OnceLock;

use memra_core::{Device, Event, Stream};
use memra_pinned::wait::{Completion, CompletionPort, Completions, Watcher};
use memra_pinned::{Checksum, Copier, InFlight, Transfer};
use memra_tensor::KeepAlive;
use parking_lot::Mutex;
use smallvec::SmallVec;

use super::Launch;
use crate::error::{Error, Result};

#[derive(Debug)]
pub(crate) struct Devices {
    shards: Vec<Shard>,
    /// The transfers to a device that may still be running.
    uploads: Mutex<Vec<Completion>>,
    lost: OnceLock<memra_core::Error>,
}

#[derive(Debug)]
struct Shard {
    copier: Copier,
    completions: Completions,
}

/// Work that has been queued on some streams.
#[derive(Debug, Default)]
pub(crate) struct Flight {
    transfers: Vec<InFlight>,
    /// The device of each section that it packs.
    packed_on: Vec<usize>,
    pub(super) streams: SmallVec<[memra_core::StreamId; 1]>,
    pub(super) completions: Vec<Completion>,
}

impl Devices {
    /// `staging` gives the size of each device's staging buffer.
    pub(crate) fn open(devices: &[Device], staging: impl Fn(&Device) -> u64) -> Result<Self> {
        let watcher = Watcher::new();
        let shard = |device: &Device| -> Result<Shard> {
            let copier = Copier::with_staging(device, staging(device) as usize)?;
            Ok(Shard { copier, completions: Completions::new(device)?.with_watcher(&watcher) })
        };
        let shards = devices.iter().map(shard).collect::<Result<_>>()?;
        Ok(Self { shards, uploads: Mutex::default(), lost: OnceLock::new() })
    }

    pub(crate) fn prepare_packing(&self) -> Result<()> {
        Ok(self.shards.iter().try_for_each(|shard| shard.copier.prepare_packing())?)
    }

    /// Gives up on a device that cannot be drained. It may still touch any frame, so the cache's
    /// memory is leaked and every later call fails.
    pub(crate) fn lose(&self, error: &memra_core::Error) {
        if self.lost.set(error.clone()).is_ok() {
            tracing::error!(%error, "a device is lost, and the cache with it");
        }
    }

    pub(crate) fn check_alive(&self) -> Result<()> {
        self.lost.get().map_or(Ok(()), |error| Err(error.clone().into()))
    }

    /// Picks a stream for each device, in the layout's order. It makes no driver call.
    pub(crate) fn pick(&self, given: &[Stream]) -> Result<SmallVec<[Stream; 2]>> {
        self.check_alive()?;
        let pick = |shard: &Shard| {
            let device = shard.copier.device();
            let mut its = given.iter().filter(|stream| stream.device() == device);
            let stream = its.next().ok_or_else(|| Error::NoStream(device.id()))?;
            if its.any(|other| other.id() != stream.id()) {
                return Err(Error::TwoStreams(device.id()));
            }
            Ok(stream.clone())
        };
        self.shards.iter().map(pick).collect()
    }

    /// Like [`pick`](Self::pick), for streams that work is about to be queued on.
    pub(crate) fn streams(&self, given: &[Stream]) -> Result<SmallVec<[Stream; 2]>> {
        let streams = self.pick(given)?;
        streams.iter().try_for_each(|stream| stream.refuse_capture("use the cache"))?;
        Ok(streams)
    }

    /// Queues what `list` lists on `streams`, one for each device, behind `after`, and fences
    /// `roots`. After an error nothing is left in flight, or else the cache is lost.
    pub(crate) fn launch<'r>(
        &self,
        streams: &[Stream],
        slots: usize,
        after: &[Event],
        roots: impl Iterator<Item = (&'r KeepAlive, usize)>,
        list: impl FnOnce(&mut Launch<'_>) -> Result<()>,
    ) -> Result<Flight> {
        let queue = || -> Result<Flight> {
            wait_for(streams, after)?;
            let begin = |(shard, stream): (_, _)| Copier::begin(shard, stream, slots);
            let transfers = self.shards.iter().map(|shard| &shard.copier).zip(streams).map(begin);
            let mut launch = Launch::new(streams, transfers.collect::<Result<_, _>>()?);
            list(&mut launch)?;
            let finish =
                if launch.returns_sums { Transfer::finish } else { Transfer::finish_without_sums };
            let transfers = launch.transfers.into_iter().map(finish).collect::<Result<_, _>>()?;
            let flight = Flight { transfers, packed_on: launch.packed_on, ..self.mark(streams)? };
            if launch.uploads {
                self.running_uploads().extend_from_slice(&flight.completions);
            }
            Ok(flight)
        };
        let flight = queue();
        match &flight {
            Ok(flight) => {
                roots.for_each(|(root, shard)| root.fence(flight.completions[shard].event()))
            }
            Err(_) => {
                if let Err(error) = streams.iter().try_for_each(Stream::synchronize) {
                    self.lose(&error);
                    roots.for_each(|(root, _)| std::mem::forget(root.clone()));
                }
            }
        }
        flight
    }

    /// A flight of whatever has been queued on `streams`. It fails while one is being captured, or
    /// away from a per-thread stream's thread.
    pub(crate) fn mark(&self, streams: &[Stream]) -> Result<Flight> {
        let mut flight = Flight::default();
        for stream in streams {
            for shard in self.shards.iter().filter(|shard| shard.copier.device() == stream.device())
            {
                flight.completions.push(shard.completions.after(stream)?);
                flight.streams.push(stream.id());
            }
        }
        Ok(flight)
    }

    /// Whether anything that the cache has queued may still be crossing to a device.
    pub(crate) fn is_uploading(&self) -> bool {
        !self.running_uploads().is_empty()
    }

    fn running_uploads(&self) -> parking_lot::MutexGuard<'_, Vec<Completion>> {
        let mut uploads = self.uploads.lock();
        uploads.retain(|upload| !has_landed(upload));
        uploads
    }
}

/// Whether the work has run. On CUDA this only reads a word of pinned memory.
pub(super) fn has_landed(completion: &Completion) -> bool {
    if completion.event().device().is_cuda() {
        std::slice::from_ref(completion).word_arrived()
    } else {
        completion.is_complete() != Ok(false)
    }
}

pub(crate) fn wait_for(streams: &[Stream], events: &[Event]) -> Result<()> {
    Ok(streams
        .iter()
        .try_for_each(|stream| events.iter().try_for_each(|event| stream.wait(event)))?)
}

/// What a flight found.
pub(crate) struct Landed {
    /// Each slot's, over all devices.
    pub(crate) checksums: Vec<Checksum>,
    /// The size of each section that it packed, in the order that they were listed.
    pub(crate) packed_sizes: std::vec::IntoIter<u64>,
}

impl Flight {
    pub(crate) fn has_landed(&self) -> bool {
        self.completions.iter().all(has_landed)
    }

    pub(crate) fn events(&self) -> Vec<Event> {
        self.completions.iter().map(|completion| completion.event().clone()).collect()
    }

    /// Blocks until it has run.
    pub(crate) fn land(&self) -> Result<Landed, memra_core::Error> {
        let (mut totals, mut sizes) = (Vec::new(), Vec::new());
        for transfer in &self.transfers {
            let sums = transfer.checksums()?;
            totals.resize(sums.len(), Checksum::default());
            totals.iter_mut().zip(sums).for_each(|(total, &sum)| *total += sum);
            if !self.packed_on.is_empty() {
                sizes.push(transfer.packed_sizes()?.into_iter());
            }
        }
        let in_order: Vec<_> =
            self.packed_on.iter().filter_map(|&shard| sizes[shard].next()).collect();
        Ok(Landed { checksums: totals, packed_sizes: in_order.into_iter() })
    }
}
