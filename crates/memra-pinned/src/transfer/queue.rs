//! A transfer while it is being listed, and while it runs.

use bytemuck::{Pod, Zeroable};
use memra_core::{Event, Stream};

use super::piece::Entry;
use super::scratch::Scratch;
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
    /// The point in the stream after which the sources may be read, for the copy engine.
    sources_ready: Option<Event>,
    may_stage: bool,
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
        let sources_ready = copier.0.staging.is_some().then(|| stream.record()).transpose()?;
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
            sources_ready,
            may_stage: true,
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
    /// transfer has run. No piece may write what another reads or writes. All the sources of
    /// [`Direction::Upload`] must lie in one allocation.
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
        if direction != self.direction {
            self.launch()?;
            self.direction = direction;
        }
        piece.cut(|entry| self.append(entry))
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
        self.launch()?;
        Ok(self.stream.record()?)
    }

    /// Launches the remaining pieces, and then the return of the sums.
    pub fn finish(mut self) -> Result<InFlight, Error> {
        self.launch()?;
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
        Ok(InFlight { copier: self.copier.clone(), scratch: self.scratch.take(), event, pages })
    }

    /// Allows the sources of uploads to lie in several allocations.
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

    fn launch(&mut self) -> Result<(), Error> {
        let listed = std::mem::take(&mut self.listed);
        let first = self.list.cast::<Entry>();
        // SAFETY: the first `listed` entries are written, and no kernel has been given them.
        let mut entries = unsafe {
            self.list =
                std::ptr::slice_from_raw_parts_mut(first.add(listed), self.list.len() - listed);
            std::slice::from_raw_parts_mut(first, listed)
        };
        let (copier, stream) = (self.copier, self.stream);
        let staging = copier
            .0
            .staging
            .as_ref()
            .filter(|_| self.may_stage && self.direction == Direction::Upload);
        // While another thread is using the staging buffer, the kernel reads the host itself.
        let Some(mut staging) = staging.and_then(|staging| staging.try_lock()) else {
            return self.run(entries, self.direction);
        };
        if let Some(ready) = self.sources_ready.take() {
            staging.stream.wait(&ready)?;
        }
        while !entries.is_empty() {
            // SAFETY: `push`'s caller vouches for the sources.
            let batch = unsafe { staging.fill(entries, stream)? };
            let (now, later) = entries.split_at_mut(batch.entries);
            let launched =
                self.run(now, if batch.all_staged { Direction::Local } else { Direction::Upload });
            launched.and_then(|()| Ok(staging.launched(stream)?)).inspect_err(|_| {
                // Without its event, the half must be idle before another transfer gets it.
                let _ = stream.synchronize();
            })?;
            entries = later;
        }
        Ok(())
    }

    fn run(&mut self, entries: &[Entry], direction: Direction) -> Result<(), Error> {
        if entries.is_empty() {
            return Ok(());
        }
        let (copier, stream) = (self.copier, self.stream);
        let scratch = self.scratch();
        let sums =
            scratch.device_sums.as_ref().map_or(scratch.sums.address(), |sums| sums.address());
        let arguments =
            Arguments { entries: entries.as_ptr() as u64, sums, count: entries.len() as u64 };
        // SAFETY: `push`'s caller vouches for the pieces, and the scratch is kept until they ran.
        let queued = unsafe {
            match &copier.0.kernel {
                Some(kernel) => stream.launch(kernel, direction.shape(entries.len()), &arguments),
                None => stream.run_on_host(move |link| {
                    let entries = std::slice::from_raw_parts(
                        arguments.entries as *const Entry,
                        arguments.count as usize,
                    );
                    twin::run(entries, arguments.sums as *mut Checksum, direction, link);
                }),
            }
        };
        Ok(queued?)
    }
}

impl Drop for Transfer<'_> {
    fn drop(&mut self) {
        let Some(scratch) = self.scratch.take() else { return };
        let staging = self.copier.0.staging.as_ref().map(|staging| staging.lock().stream.clone());
        if staging.iter().chain([self.stream]).all(|stream| stream.synchronize().is_ok()) {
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
}

impl Drop for InFlight {
    fn drop(&mut self) {
        if let Some(scratch) = self.scratch.take() {
            self.copier.0.shelf.put(scratch);
        }
    }
}
