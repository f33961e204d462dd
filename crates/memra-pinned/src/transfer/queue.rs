//! A transfer while it is being listed, and while it runs.

mod grid;
mod sections;

use std::sync::atomic::Ordering;

use bytemuck::{Pod, Zeroable};
use memra_core::{Event, Stream};
use parking_lot::{Mutex, MutexGuard};
use sections::Waiting;

use super::piece::Entry;
use super::scratch::Scratch;
use super::staging::{Batch, Staging};
use super::{Copier, Direction, Piece, twin};
use crate::{Checksum, Error};

/// Stands in for sums until they arrive, so that an earlier transfer's cannot pass for them.
const UNSET: u8 = 0xa5;

/// A checked transfer that is being listed. Long lists start moving before they are complete.
///
/// Dropping it unfinished, as after an error, waits for the stream.
#[derive(Debug)]
#[must_use = "a transfer runs to its end only once it is finished"]
pub struct Transfer<'a> {
    copier: &'a Copier,
    stream: &'a Stream,
    /// `None` once finished.
    scratch: Option<Scratch>,
    pages: usize,
    direction: Direction,
    /// The part of the current list that has not been launched, and how much of it is written.
    list: *mut [Entry],
    listed: usize,
    lists_used: usize,
    /// Whether the copy engine has been made to wait for the work that writes the sources.
    sources_awaited: bool,
    /// When the copy engine will have delivered the downloads so far.
    landed: Option<Event>,
    may_stage: bool,
    waiting: Waiting,
    /// Where in the scratch the size of each packed section will be written, and the most it can be.
    sizes: Vec<(u64, u64)>,
}

/// Mirrors `Arguments` in `kernels/transfer.cu`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Arguments {
    entries: u64,
    sums: u64,
    count: u64,
}

impl<'a> Transfer<'a> {
    pub(super) fn begin(
        copier: &'a Copier,
        stream: &'a Stream,
        pages: usize,
    ) -> Result<Self, Error> {
        let scratch = Some(copier.0.shelf.take(copier.device(), pages)?);
        let list = std::ptr::slice_from_raw_parts_mut(std::ptr::dangling_mut(), 0);
        let direction = Direction::Local;
        let mut transfer = Self {
            copier,
            stream,
            scratch,
            pages,
            direction,
            list,
            listed: 0,
            lists_used: 0,
            sources_awaited: false,
            landed: None,
            may_stage: true,
            waiting: Waiting::default(),
            sizes: Vec::new(),
        };
        let (scratch, bytes) = (transfer.scratch(), pages * size_of::<Checksum>());
        // SAFETY: the scratch is idle and ours, and holds a sum for each page.
        unsafe {
            scratch
                .sums
                .as_ptr()
                .write_bytes(if scratch.device_sums.is_some() { UNSET } else { 0 }, bytes);
            if let Some(sums) = &scratch.device_sums {
                stream.fill(sums.address(), 0, bytes)?;
            }
        }
        Ok(transfer)
    }

    /// Adds a piece.
    ///
    /// # Safety
    ///
    /// Its memory must be addressable by the device, and stay valid and free of races until the
    /// transfer has run. No piece may write what another reads or writes. If the copier has
    /// [staging](Copier::with_staging), all the host memory of each direction must lie in one allocation,
    /// and whatever writes an upload's source must have run, or been queued, before the transfer began.
    #[inline]
    pub unsafe fn push(&mut self, direction: Direction, piece: Piece) -> Result<(), Error> {
        // A long list is made here a piece at a time, while the device waits for it.
        match piece.uncut() {
            Some(entry) if direction == self.direction && piece.page < self.pages => {
                self.append(entry)
            }
            _ => self.cut_and_append(direction, &piece),
        }
    }

    #[inline(never)]
    fn cut_and_append(&mut self, direction: Direction, piece: &Piece) -> Result<(), Error> {
        if piece.page >= self.pages {
            return Err(Error::NoSuchPage { page: piece.page, pages: self.pages });
        }
        self.turn(direction)?;
        piece.cut(|entry| self.append(entry))
    }

    fn turn(&mut self, direction: Direction) -> Result<(), Error> {
        if direction != self.direction {
            self.complete()?;
            (self.direction, self.sources_awaited) = (direction, false);
        }
        Ok(())
    }

    #[inline]
    fn append(&mut self, entry: Entry) -> Result<(), Error> {
        if self.listed == self.list.len() {
            self.turn_list()?;
        }
        // SAFETY: the slot is inside the list, in the part that no kernel has been given.
        unsafe { self.list.cast::<Entry>().add(self.listed).write(entry) };
        self.listed += 1;
        Ok(())
    }

    /// Launches the pieces so far, and marks the point at which they will have arrived.
    pub fn mark(&mut self) -> Result<Event, Error> {
        self.complete()?;
        Ok(self.stream.record()?)
    }

    /// Launches the remaining pieces, and then the return of the sums.
    pub fn finish(mut self) -> Result<InFlight, Error> {
        self.complete()?;
        let (stream, pages) = (self.stream, self.pages);
        let scratch = self.scratch();
        if let Some(sums) = scratch.device_sums.as_ref().filter(|_| pages > 0) {
            // SAFETY: both buffers hold a sum for each page, and are kept until the event.
            unsafe {
                stream.copy(
                    scratch.sums.address(),
                    sums.address(),
                    pages * size_of::<Checksum>(),
                )?
            };
        }
        let event = stream.record()?;
        scratch.busy_until = Some(event.clone());
        let (scratch, sizes) = (self.scratch.take(), std::mem::take(&mut self.sizes));
        Ok(InFlight { copier: self.copier.clone(), scratch, event, pages, sizes })
    }

    /// Like [`finish`](Self::finish), for a caller that compares nothing: it gets no checksums.
    /// Their return needs the copy engine, and so can stand behind another stream's download.
    #[doc(hidden)]
    pub fn finish_without_sums(mut self) -> Result<InFlight, Error> {
        self.pages = 0;
        self.finish()
    }

    /// Allows the host memory to lie in several allocations.
    pub(super) fn without_staging(&mut self) {
        self.may_stage = false;
    }

    fn scratch(&mut self) -> &mut Scratch {
        self.scratch.as_mut().expect("only `finish` and `drop` take the scratch")
    }

    #[cold]
    fn turn_list(&mut self) -> Result<(), Error> {
        self.launch()?;
        let next = self.lists_used;
        self.list = self.scratch().list(next)?;
        self.lists_used += 1;
        Ok(())
    }

    /// The next `count` entries, for one launch. They last as long as the scratch.
    fn take_from_list(&mut self, count: usize) -> &'a mut [Entry] {
        // SAFETY: the list is zeroed or written, and no kernel has been given this part of it.
        let (taken, rest) = unsafe { &mut *self.list }.split_at_mut(count);
        self.list = rest;
        taken
    }

    fn launch(&mut self) -> Result<(), Error> {
        let listed = std::mem::take(&mut self.listed);
        let mut entries = self.take_from_list(listed);
        let Some(mut staging) = (listed > 0).then(|| self.staging()).flatten() else {
            return Ok(self.run(entries, self.direction)?);
        };
        while !entries.is_empty() {
            let batch = staging.plan(entries, self.direction);
            let (now, later) = entries.split_at_mut(batch.entries);
            self.run_batch(&mut staging, &batch, |transfer, kernel| transfer.run(now, kernel))?;
            entries = later;
        }
        Ok(())
    }

    /// While another stream is using the staging buffer, the kernel crosses the link itself.
    fn staging(&self) -> Option<MutexGuard<'a, Staging>> {
        let crosses = self.may_stage && self.direction != Direction::Local;
        let staging = self.copier.0.staging.as_ref().filter(|_| crosses).and_then(Mutex::try_lock);
        staging.filter(|staging| staging.is_free_for(self.stream))
    }

    /// Queues a batch's copies, and its kernel through `run`, which is told which way that moves.
    fn run_batch(
        &mut self,
        staging: &mut Staging,
        batch: &Batch,
        run: impl FnOnce(&mut Self, Direction) -> memra_core::Result<()>,
    ) -> memra_core::Result<()> {
        self.run_staged(staging, batch, run).inspect_err(|_| {
            // Without its event, the half must be idle before another transfer gets it.
            let _ = [self.stream, &staging.stream].map(Stream::synchronize);
        })
    }

    fn run_staged(
        &mut self,
        staging: &mut Staging,
        batch: &Batch,
        run: impl FnOnce(&mut Self, Direction) -> memra_core::Result<()>,
    ) -> memra_core::Result<()> {
        let (stream, direction) = (self.stream, self.direction);
        let kernel = if batch.all_staged { Direction::Local } else { direction };
        if !batch.any_staged {
            return run(self, kernel);
        }
        if direction == Direction::Download {
            // SAFETY: `push`'s caller vouches for the destinations.
            self.landed = Some(unsafe { staging.download(stream, || run(self, kernel))? });
            return Ok(());
        }
        if !std::mem::replace(&mut self.sources_awaited, true) {
            staging.stream.wait(&stream.record()?)?;
        }
        // SAFETY: `push`'s caller vouches for the sources, and the staging stream has been ordered.
        unsafe { staging.upload(stream, || run(self, kernel)) }
    }

    /// Launches the pieces so far, and holds the stream back until they have arrived.
    fn complete(&mut self) -> Result<(), Error> {
        self.launch()?;
        self.launch_sections()?;
        self.landed.iter().try_for_each(|landed| self.stream.wait(landed))?;
        self.landed = None;
        Ok(())
    }

    fn run(&mut self, entries: &[Entry], direction: Direction) -> memra_core::Result<()> {
        if entries.is_empty() {
            return Ok(());
        }
        let (copier, stream) = (self.copier, self.stream);
        let sums = self.scratch().running_sums();
        let arguments =
            Arguments { entries: entries.as_ptr() as u64, sums, count: entries.len() as u64 };
        // SAFETY: `push`'s caller vouches for the pieces, and the scratch is kept until they ran.
        unsafe {
            match &copier.0.kernels {
                Some(kernels) => {
                    stream.launch(&kernels.list, direction.shape(entries.len()), &arguments)
                }
                None => stream.run_on_host(move |link| {
                    let entries = std::slice::from_raw_parts(
                        arguments.entries as *const Entry,
                        arguments.count as usize,
                    );
                    twin::run(entries, arguments.sums as *mut Checksum, direction, link);
                }),
            }
        }
    }
}

impl Drop for Transfer<'_> {
    fn drop(&mut self) {
        let Some(scratch) = self.scratch.take() else { return };
        // The stream already waits for every other staged copy of this transfer's.
        if self.stream.synchronize().is_ok()
            && self.landed.iter().all(|landed| landed.synchronize().is_ok())
        {
            self.copier.0.shelf.put(scratch);
        } else {
            std::mem::forget((scratch, self.copier.clone()));
        }
    }
}

/// A checked transfer that has been queued. Dropping it does not wait.
#[derive(Debug)]
#[must_use = "the pieces move, but their sums are lost"]
pub struct InFlight {
    copier: Copier,
    /// `None` only while it is dropped.
    scratch: Option<Scratch>,
    event: Event,
    pages: usize,
    sizes: Vec<(u64, u64)>,
}

impl InFlight {
    /// Complete once every piece has moved and the sums are on the host.
    pub fn event(&self) -> &Event {
        &self.event
    }

    /// The checksum of each page. Blocks until the [`event`](Self::event).
    pub fn checksums(&self) -> Result<&[Checksum], memra_core::Error> {
        self.event.synchronize()?;
        let sums = &self.scratch.as_ref().expect("only `drop` takes the scratch").sums;
        // SAFETY: the buffer holds a sum for each page, and the device has finished with it.
        Ok(unsafe { std::slice::from_raw_parts(sums.as_ptr().as_ptr().cast(), self.pages) })
    }

    /// The stored bytes of each section that was [packed](Transfer::pack), in the order of the
    /// calls. Blocks until the [`event`](Self::event).
    pub fn packed_sizes(&self) -> Result<Vec<u64>, memra_core::Error> {
        self.event.synchronize()?;
        // SAFETY: each address is in the scratch, and the device has finished with it.
        let sizes: Vec<_> =
            self.sizes.iter().map(|&(size, _)| unsafe { *(size as *const u64) }).collect();
        let shares =
            sizes.iter().zip(&self.sizes).map(|(&size, &(_, most))| size as f64 / most as f64);
        // An empty section's share is NaN, which `min` passes over.
        if let Some(least) = shares.reduce(f64::min) {
            self.copier.0.packed_share.store(least.to_bits(), Ordering::Relaxed);
        }
        Ok(sizes)
    }
}

impl Drop for InFlight {
    fn drop(&mut self) {
        if let Some(scratch) = self.scratch.take() {
            self.copier.0.shelf.put(scratch);
        }
    }
}
