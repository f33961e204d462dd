//! Turning entries into pieces of a checked transfer, one transfer for each device.

use std::ops::Range;

use memra_core::{Event, Stream};
use memra_pinned::wait::Completion;
use memra_pinned::{Checksum, InFlight, Piece, Route, Transfer};
use memra_tensor::KeepAlive;

use crate::Result;
use crate::book::Level;
use crate::layout::Segment;
use crate::memory::Located;
use crate::shared::Shared;
use crate::state::EngineSide;

/// Transfers being listed. Each entry has a slot, which is its page number in all of them.
///
/// Its methods are safe because of who calls them: the frames are pinned or ordered by the mover,
/// and the engine's side has been checked and will be fenced.
pub(crate) struct Launch<'a> {
    transfers: Vec<Transfer<'a>>,
}

/// Transfers that have been queued.
#[derive(Debug, Default)]
pub(crate) struct Flight {
    transfers: Vec<InFlight>,
    pub(crate) completions: Vec<Completion>,
}

/// What to do with one segment of an entry.
#[derive(Clone, Copy)]
pub(crate) enum Action<'a> {
    Restore(Level, &'a Located),
    Store(Level, &'a Located),
    /// Sum the engine's copy where it is.
    Sum,
}

impl Shared {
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
            let transfers = self
                .shards
                .iter()
                .zip(streams)
                .map(|(shard, stream)| shard.copier.begin(stream, slots));
            let mut launch = Launch { transfers: transfers.collect::<Result<_, _>>()? };
            list(&mut launch)?;
            let transfers =
                launch.transfers.into_iter().map(Transfer::finish).collect::<Result<_, _>>()?;
            let completions = self
                .shards
                .iter()
                .zip(streams)
                .map(|(shard, stream)| shard.completions.after(stream));
            Ok(Flight { transfers, completions: completions.collect::<Result<_, _>>()? })
        };
        let flight = queue();
        match &flight {
            Ok(flight) => {
                let mut last = None;
                for (root, shard) in roots.filter(|&(root, shard)| {
                    last.replace((root.id(), shard)) != Some((root.id(), shard))
                }) {
                    root.fence(&streams[shard], flight.completions[shard].event());
                }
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
}

pub(crate) fn wait_for(streams: &[Stream], events: &[Event]) -> Result<()> {
    Ok(streams
        .iter()
        .try_for_each(|stream| events.iter().try_for_each(|event| stream.wait(event)))?)
}

impl Flight {
    /// Each slot's checksum, over all devices. Blocks until they are known.
    pub(crate) fn checksums(&self) -> Result<Vec<Checksum>, memra_core::Error> {
        let mut totals = Vec::new();
        for transfer in &self.transfers {
            let sums = transfer.checksums()?;
            totals.resize(sums.len(), Checksum::default());
            totals.iter_mut().zip(sums).for_each(|(total, &sum)| *total += sum);
        }
        Ok(totals)
    }

    pub(crate) fn events(&self) -> Vec<Event> {
        self.completions.iter().map(|completion| completion.event().clone()).collect()
    }
}

impl Launch<'_> {
    /// Moves a segment's `rows` between the engine and the cache. Restoring a plane that the engine
    /// has not bound only sums it.
    #[inline]
    pub(crate) fn segment(
        &mut self,
        slot: usize,
        segment: &Segment,
        rows: Range<usize>,
        engine: &EngineSide<'_>,
        action: Action<'_>,
    ) -> Result<()> {
        let (route, located) = match action {
            Action::Restore(Level::Host, located) => (Route::Upload, Some(located)),
            Action::Store(Level::Host, located) => (Route::Download, Some(located)),
            Action::Restore(Level::Device, located) | Action::Store(Level::Device, located) => {
                (Route::Local, Some(located))
            }
            Action::Sum => (Route::Local, None),
        };
        let Some((bound, table)) = engine.plane(segment.plane) else {
            let bytes = segment.offset..segment.offset + segment.bytes();
            return located
                .into_iter()
                .flat_map(|located| located.within(bytes.clone()))
                .try_for_each(|stretch| {
                    self.push(
                        segment.shard,
                        route,
                        Piece::new(slot, stretch.offset, stretch.address, stretch.bytes as usize),
                    )
                });
        };
        let geometry = &bound.geometry;
        let (row_bytes, row_stride) = (segment.row_bytes as u64, geometry.row_stride);
        // The cache's address for a position, and how many contiguous bytes start there.
        let cached = |position| located.map_or((0, u64::MAX), |located| located.at(position));
        let piece = |position, ours, theirs, bytes: u64, rows| match action {
            Action::Restore(..) => Piece::new(slot, position, ours, bytes as usize)
                .to(theirs)
                .repeated(rows, row_bytes, row_stride, row_bytes),
            Action::Store(..) => Piece::new(slot, position, theirs, bytes as usize)
                .to(ours)
                .repeated(rows, row_stride, row_bytes, row_bytes),
            Action::Sum => Piece::new(slot, position, theirs, bytes as usize)
                .repeated(rows, row_stride, 0, row_bytes),
        };
        let contiguous =
            |launch: &mut Self, mut position: u64, mut theirs: u64, mut bytes: u64| -> Result<()> {
                while bytes > 0 {
                    let (ours, room) = cached(position);
                    let taken = room.min(bytes);
                    launch.push(segment.shard, route, piece(position, ours, theirs, taken, 1))?;
                    (position, theirs, bytes) = (position + taken, theirs + taken, bytes - taken);
                }
                Ok(())
            };
        for run in geometry.runs(rows, table).filter(|_| row_bytes > 0) {
            let (mut position, mut address, mut rows) =
                (segment.offset + run.skipped as u64 * row_bytes, run.address, run.rows as u64);
            if geometry.fragments.len() == 1 && row_stride == row_bytes {
                contiguous(self, position, address, rows * row_bytes)?;
                continue;
            }
            while rows > 0 {
                let (ours, room) = cached(position);
                let whole_rows = rows.min(room / row_bytes);
                let fragment_bytes = geometry.fragment_bytes as u64;
                for (within, &fragment) in
                    (0..).step_by(geometry.fragment_bytes).zip(&geometry.fragments)
                {
                    let (position, theirs) = (position + within, address + fragment);
                    match whole_rows {
                        0 => contiguous(self, position, theirs, fragment_bytes)?,
                        _ => self.push(
                            segment.shard,
                            route,
                            piece(
                                position,
                                ours + within,
                                theirs,
                                fragment_bytes,
                                whole_rows as usize,
                            ),
                        )?,
                    }
                }
                let done = whole_rows.max(1);
                (position, address, rows) =
                    (position + done * row_bytes, address + done * row_stride, rows - done);
            }
        }
        Ok(())
    }

    /// Copies `bytes` of an entry between its device and host memory, `to` one of them.
    pub(crate) fn across(
        &mut self,
        slot: usize,
        device: &Located,
        host: &Located,
        bytes: Range<u64>,
        to: Level,
    ) -> Result<()> {
        for ours in device.within(bytes) {
            for theirs in host.within(ours.offset..ours.offset + ours.bytes) {
                let on_device = ours.address + (theirs.offset - ours.offset);
                let (route, from, to) = match to {
                    Level::Device => (Route::Upload, theirs.address, on_device),
                    Level::Host => (Route::Download, on_device, theirs.address),
                };
                self.push(
                    ours.shard,
                    route,
                    Piece::new(slot, theirs.offset, from, theirs.bytes as usize).to(to),
                )?;
            }
        }
        Ok(())
    }

    #[inline]
    pub(crate) fn push(&mut self, shard: usize, route: Route, piece: Piece) -> Result<()> {
        // SAFETY: see the type's comment. Uploads all read the host tier, which is one allocation.
        unsafe { self.transfers[shard].push(route, piece) }.map_err(Into::into)
    }

    /// Launches what has been listed, and marks its arrival on each device.
    pub(crate) fn mark(&mut self) -> Result<Vec<Event>> {
        Ok(self.transfers.iter_mut().map(Transfer::mark).collect::<Result<_, _>>()?)
    }
}
