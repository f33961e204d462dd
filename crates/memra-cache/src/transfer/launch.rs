//! Turning entries into pieces of a checked transfer, one transfer for each device.

mod grid;

use std::ops::Range;

pub(crate) use grid::Way;
use memra_core::{Event, Stream};
use memra_pinned::wait::Completion;
use memra_pinned::{Checksum, Direction, InFlight, Piece, Transfer};
use memra_tensor::KeepAlive;

use crate::Result;
use crate::index::Level;
use crate::memory::Located;
use crate::memory::state::{EngineSide, Geometry, PageSlot, Run};
use crate::model::layout::Segment;
use crate::request::runtime::Runtime;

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

/// What to do with an entry.
#[derive(Clone, Copy)]
pub(crate) enum Action<'a> {
    Restore(Level, &'a Located),
    Store(Level, &'a Located),
    /// Sum the engine's copy where it is.
    Sum,
}

/// An [`Action`] on one entry, worked out.
struct EntryCopy<'a> {
    slot: usize,
    direction: Direction,
    restoring: bool,
    located: Option<&'a Located>,
}

impl<'a> EntryCopy<'a> {
    fn new(slot: usize, action: Action<'a>) -> Self {
        let (direction, located) = match action {
            Action::Restore(Level::Host, located) => (Direction::Upload, Some(located)),
            Action::Store(Level::Host, located) => (Direction::Download, Some(located)),
            Action::Restore(_, located) | Action::Store(_, located) => {
                (Direction::Local, Some(located))
            }
            Action::Sum => (Direction::Local, None),
        };
        Self { slot, direction, restoring: matches!(action, Action::Restore(..)), located }
    }

    /// The cache's address for a position, and how many contiguous bytes start there.
    #[inline]
    fn cached(&self, position: u64) -> (u64, u64) {
        self.located.map_or((0, u64::MAX), |located| located.at(position))
    }

    #[inline]
    fn piece(&self, position: u64, cached: u64, engine: u64, bytes: usize) -> Piece {
        let piece = |from| Piece::new(self.slot, position, from, bytes);
        match self.located {
            None => piece(engine),
            Some(_) if self.restoring => piece(cached).to(engine),
            Some(_) => piece(engine).to(cached),
        }
    }
}

impl Runtime {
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
                    last.replace((root.root_id(), shard)) != Some((root.root_id(), shard))
                }) {
                    root.fence(flight.completions[shard].event());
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
    /// Moves `segments` of an entry between the engine and the cache. `page` is the entry's number
    /// if it is a page. Restoring a plane that the engine has not bound only sums it.
    pub(crate) fn segments<'s>(
        &mut self,
        slot: usize,
        page: usize,
        segments: impl Iterator<Item = &'s Segment>,
        engine: &EngineSide<'_>,
        action: Action<'_>,
    ) -> Result<()> {
        let copy = EntryCopy::new(slot, action);
        for segment in segments.filter(|segment| segment.row_bytes > 0) {
            let Some((bound, table)) = engine.plane(segment.plane) else {
                self.sum_cached(&copy, segment)?;
                continue;
            };
            let (geometry, row_bytes) = (&bound.geometry, segment.row_bytes as u64);
            for run in geometry.runs(segment.rows_in(page), table) {
                let position = segment.offset + run.skipped as u64 * row_bytes;
                if geometry.fragment_bytes as u64 == row_bytes && geometry.row_stride == row_bytes {
                    self.contiguous(
                        &copy,
                        segment.shard,
                        position,
                        run.address,
                        run.rows as u64 * row_bytes,
                    )?;
                } else {
                    self.strided(&copy, segment.shard, position, geometry, run)?;
                }
            }
        }
        Ok(())
    }

    /// Like [`segments`](Self::segments) for all of a page, and quicker.
    pub(crate) fn page(
        &mut self,
        slot: usize,
        page: usize,
        parts: &[PageSlot<'_>],
        action: Action<'_>,
    ) -> Result<()> {
        let copy = EntryCopy::new(slot, action);
        for part in parts {
            self.contiguous(&copy, part.shard, part.offset, part.address(page), part.bytes)?;
        }
        Ok(())
    }

    #[inline(always)]
    fn contiguous(
        &mut self,
        copy: &EntryCopy<'_>,
        shard: usize,
        mut position: u64,
        mut engine: u64,
        mut bytes: u64,
    ) -> Result<()> {
        while bytes > 0 {
            let (cached, room) = copy.cached(position);
            let taken = room.min(bytes);
            self.push(shard, copy.direction, copy.piece(position, cached, engine, taken as usize))?;
            (position, engine, bytes) = (position + taken, engine + taken, bytes - taken);
        }
        Ok(())
    }

    /// A piece for each fragment of a row, repeated over as many rows as the cache has together.
    #[inline(never)]
    fn strided(
        &mut self,
        copy: &EntryCopy<'_>,
        shard: usize,
        mut position: u64,
        geometry: &Geometry,
        run: Run,
    ) -> Result<()> {
        let (row_bytes, row_stride) = (geometry.row_bytes() as u64, geometry.row_stride);
        let (from_stride, to_stride) =
            if copy.restoring { (row_bytes, row_stride) } else { (row_stride, row_bytes) };
        let (mut address, mut rows) = (run.address, run.rows as u64);
        while rows > 0 {
            let (cached, room) = copy.cached(position);
            let whole_rows = rows.min(room / row_bytes);
            for (within, fragment) in
                (0..).step_by(geometry.fragment_bytes).zip(&geometry.fragments)
            {
                let (position, engine, bytes) =
                    (position + within, address + fragment, geometry.fragment_bytes);
                if whole_rows == 0 {
                    self.contiguous(copy, shard, position, engine, bytes as u64)?;
                } else {
                    let first = copy.piece(position, cached + within, engine, bytes);
                    self.push(
                        shard,
                        copy.direction,
                        first.repeated(whole_rows as usize, from_stride, to_stride, row_bytes),
                    )?;
                }
            }
            let done = whole_rows.max(1);
            (position, address, rows) =
                (position + done * row_bytes, address + done * row_stride, rows - done);
        }
        Ok(())
    }

    #[cold]
    fn sum_cached(&mut self, copy: &EntryCopy<'_>, segment: &Segment) -> Result<()> {
        let bytes = segment.offset..segment.offset + segment.bytes();
        copy.located.iter().flat_map(|located| located.within(bytes.clone())).try_for_each(
            |stretch| {
                let piece =
                    Piece::new(copy.slot, stretch.offset, stretch.address, stretch.bytes as usize);
                self.push(segment.shard, copy.direction, piece)
            },
        )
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
                let (direction, from, to) = match to {
                    Level::Device => (Direction::Upload, theirs.address, on_device),
                    Level::Host => (Direction::Download, on_device, theirs.address),
                };
                self.push(
                    ours.shard,
                    direction,
                    Piece::new(slot, theirs.offset, from, theirs.bytes as usize).to(to),
                )?;
            }
        }
        Ok(())
    }

    #[inline(always)]
    pub(crate) fn push(&mut self, shard: usize, direction: Direction, piece: Piece) -> Result<()> {
        // SAFETY: see the type's comment. The host tier is one allocation, and so is a reader's scratch.
        unsafe { self.transfers[shard].push(direction, piece) }.map_err(Into::into)
    }

    /// Launches what has been listed, and marks its arrival on each device.
    pub(crate) fn mark(&mut self) -> Result<Vec<Event>> {
        Ok(self.transfers.iter_mut().map(Transfer::mark).collect::<Result<_, _>>()?)
    }
}
