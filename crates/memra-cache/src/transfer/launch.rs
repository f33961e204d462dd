//! Turns entries into the pieces of a checked transfer, with one transfer for each device.

use std::ops::Range;

use memra_core::{Event, Stream};
use memra_pinned::{Direction, Piece, Transfer};

use super::{Way, wait_for};
use crate::error::Result;
use crate::index::Tier;
use crate::memory::{Bound, EngineSide, Geometry, Located, PageSlot, Run};
use crate::model::Segment;

/// Transfers being listed. Each entry has a slot, which is its page number in all of them.
///
/// Its methods are safe because of who calls them: the frames are pinned or held, the moves that
/// touch them come first, and the engine's side has been checked and will be fenced.
pub(crate) struct Launch<'a> {
    streams: &'a [Stream],
    pub(super) transfers: Vec<Transfer<'a>>,
    /// Whether any piece crosses the link to a device.
    pub(super) uploads: bool,
    /// While a packed section is being listed, its pieces.
    pub(super) section: Option<Vec<Piece>>,
    /// The last section's list, emptied for the next.
    pub(super) spare_pieces: Vec<Piece>,
    /// The device of each section that has been packed.
    pub(super) packed_on: Vec<usize>,
    /// Whether the sums come back to the host.
    pub(super) returns_sums: bool,
}

/// What to do with an entry.
#[derive(Clone, Copy)]
pub(super) enum Action<'a> {
    /// Copy between the engine and the cache's copy in this tier.
    Copy(Way, Tier, &'a Located),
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
            Action::Copy(_, Tier::Device, located) => (Direction::Local, Some(located)),
            Action::Copy(Way::Restore, _, located) => (Direction::Upload, Some(located)),
            Action::Copy(Way::Store, _, located) => (Direction::Download, Some(located)),
            Action::Sum => (Direction::Local, None),
        };
        Self {
            slot,
            direction,
            restoring: matches!(action, Action::Copy(Way::Restore, ..)),
            located,
        }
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

impl<'a> Launch<'a> {
    pub(super) fn new(streams: &'a [Stream], transfers: Vec<Transfer<'a>>) -> Self {
        Self {
            streams,
            transfers,
            uploads: false,
            section: None,
            spare_pieces: Vec::new(),
            packed_on: Vec::new(),
            returns_sums: true,
        }
    }

    /// Lets the flight land as soon as its bytes have, with no checksums.
    pub(crate) fn discard_sums(&mut self) {
        self.returns_sums = false;
    }

    /// Moves `segments` of an entry between the engine and the cache. `page` is the entry's number
    /// if it is a page. Restoring rows that the engine has not bound, or has already, only sums them.
    pub(super) fn segments<'s>(
        &mut self,
        slot: usize,
        page: usize,
        segments: impl Iterator<Item = &'s Segment>,
        engine: &EngineSide<'_>,
        action: Action<'_>,
    ) -> Result<()> {
        let copy = EntryCopy::new(slot, action);
        for segment in segments.filter(|segment| segment.row_bytes > 0) {
            let (rows, row_bytes) = (segment.rows_in(page), segment.row_bytes as u64);
            let bound = engine.plane(segment.plane);
            let first = match bound {
                None => rows.end,
                Some(_) if copy.restoring => {
                    engine.first_written(segment.plane).clamp(rows.start, rows.end)
                }
                Some(_) => rows.start,
            };
            let start = segment.offset + (first - rows.start) as u64 * row_bytes;
            if start > segment.offset {
                self.sum_cached(&copy, segment.shard, segment.offset..start)?;
            }
            let Some((Bound { geometry, .. }, table)) = bound else { continue };
            for run in geometry.runs(first..rows.end, table) {
                let position = start + run.skipped as u64 * row_bytes;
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
    pub(super) fn page(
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
    fn sum_cached(&mut self, copy: &EntryCopy<'_>, shard: usize, bytes: Range<u64>) -> Result<()> {
        copy.located.iter().flat_map(|located| located.within(bytes.clone())).try_for_each(
            |stretch| {
                let piece =
                    Piece::new(copy.slot, stretch.offset, stretch.address, stretch.bytes as usize);
                self.push(shard, copy.direction, piece)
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
        to: Tier,
    ) -> Result<()> {
        for ours in device.within(bytes) {
            for theirs in host.within(ours.offset..ours.offset + ours.bytes) {
                let on_device = ours.address + (theirs.offset - ours.offset);
                let (direction, from, to) = match to {
                    Tier::Device => (Direction::Upload, theirs.address, on_device),
                    _ => (Direction::Download, on_device, theirs.address),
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

    /// Copies `bytes` from one address to another on one device.
    pub(crate) fn within_device(
        &mut self,
        shard: usize,
        from: u64,
        to: u64,
        bytes: u64,
    ) -> Result<()> {
        self.push(shard, Direction::Local, Piece::new(0, 0, from, bytes as usize).to(to))
    }

    /// Holds back what is listed from now on until `events`. They must not be what writes the host
    /// memory that it reads: the copy engine waits only for what came before the first upload.
    pub(crate) fn wait(&mut self, events: &[Event]) -> Result<()> {
        if events.is_empty() {
            return Ok(());
        }
        self.mark()?;
        wait_for(self.streams, events)
    }

    #[inline(always)]
    fn push(&mut self, shard: usize, direction: Direction, piece: Piece) -> Result<()> {
        if let Some(pieces) = &mut self.section {
            pieces.push(piece);
            return Ok(());
        }
        self.uploads |= direction == Direction::Upload;
        // SAFETY: see the type's comment. The host tier is one allocation, and so is a reader's scratch.
        unsafe { self.transfer(shard).push(direction, piece) }.map_err(Into::into)
    }

    /// A rank has one device, and so one transfer, for whichever shards it has.
    #[inline(always)]
    pub(super) fn transfer(&mut self, shard: usize) -> &mut Transfer<'a> {
        match &mut self.transfers[..] {
            [only] => only,
            all => &mut all[shard],
        }
    }

    /// Launches what has been listed, and marks its arrival on each device.
    pub(crate) fn mark(&mut self) -> Result<Vec<Event>> {
        Ok(self.transfers.iter_mut().map(Transfer::mark).collect::<Result<_, _>>()?)
    }
}
