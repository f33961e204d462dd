//! Launching packed [sections](Section).

use std::sync::atomic::Ordering;

use memra_core::{Launch, Stream};

use super::Transfer;
use crate::transfer::section::plan::{Arguments, CHUNK_TILES, Plan};
use crate::transfer::section::{Listed, twin};
use crate::transfer::{Direction, Piece, Section};
use crate::{Checksum, Error, packing};

/// Launches grow fourfold from the first number of strips to the last, so that the device starts on
/// a long transfer while the host is still listing it.
const FIRST_LAUNCH: usize = 1 << 9;
const LONGEST_LAUNCH: usize = 1 << 14;
/// The blocks of a kernel that crosses the link itself. Each has 16 tiles in flight.
const BLOCKS_ON_THE_LINK: u32 = 64;

/// The sections that have not been launched. They all go in the transfer's current direction.
#[derive(Debug, Default)]
pub(super) struct Waiting {
    sections: Vec<Listed>,
    strips: usize,
    launches: usize,
}

impl Transfer<'_> {
    /// Gathers `pieces` from the device, packs them as one section and writes that to its spans,
    /// which need room for [`most_bytes`](crate::packing::most_bytes). The packed size comes from
    /// [`InFlight::packed_sizes`](crate::InFlight::packed_sizes). With staging, the rest of that
    /// room may be overwritten with bytes of earlier transfers.
    ///
    /// The pieces, in any order, must cover each of the section's positions once. Their
    /// destinations are ignored. The page's checksum gains that of the plain bytes.
    ///
    /// # Safety
    ///
    /// As for [`push`](Self::push) with a [`Direction::Download`] from the pieces to the spans.
    pub unsafe fn pack(&mut self, section: Section<'_>, pieces: &[Piece]) -> Result<(), Error> {
        let mut listed = self.list_section(&section, pieces, Direction::Download)?;
        // An empty section has no tile to report its size.
        listed.packed_size = self.scratch().note(&[&0u64.to_ne_bytes()])?.host;
        let most = packing::most_bytes(section.plain_bytes());
        self.sizes.push((listed.packed_size, most));
        let likely =
            most as f64 * f64::from_bits(self.copier.0.packed_share.load(Ordering::Relaxed));
        listed.stageable_bytes =
            (likely as u64).next_multiple_of(16).clamp(listed.stageable_bytes, most);
        self.add_section(listed)
    }

    /// Unpacks `pieces` of a section from its spans, and scatters them on the device.
    ///
    /// The pieces may be any part of the section, such as one layer. Their sources are ignored, and
    /// one with no destination is only summed. The page's checksum gains that of the pieces as they
    /// arrived. Whatever the spans hold, nothing is touched outside them and the pieces.
    ///
    /// The spans may go on past the packed bytes, but all of them may then cross the link.
    ///
    /// # Safety
    ///
    /// As for [`push`](Self::push) with a [`Direction::Upload`] from the spans to the pieces.
    pub unsafe fn unpack(&mut self, section: Section<'_>, pieces: &[Piece]) -> Result<(), Error> {
        let listed = self.list_section(&section, pieces, Direction::Upload)?;
        self.add_section(listed)
    }

    fn list_section(
        &mut self,
        section: &Section<'_>,
        pieces: &[Piece],
        direction: Direction,
    ) -> Result<Listed, Error> {
        self.copier.prepare_packing()?;
        if section.page >= self.pages {
            return Err(Error::NoSuchPage { page: section.page, pages: self.pages });
        }
        let listed = section.list(pieces, direction)?;
        self.turn(direction)?;
        Ok(listed)
    }

    fn add_section(&mut self, listed: Listed) -> Result<(), Error> {
        let waiting = &mut self.waiting;
        waiting.strips += listed.strip_count();
        waiting.sections.push(listed);
        if waiting.strips < (FIRST_LAUNCH << (2 * waiting.launches.min(8))).min(LONGEST_LAUNCH) {
            return Ok(());
        }
        waiting.launches += 1;
        self.launch_sections()
    }

    pub(super) fn launch_sections(&mut self) -> Result<(), Error> {
        if self.waiting.sections.is_empty() {
            return Ok(());
        }
        self.waiting.strips = 0;
        let (mut sections, direction) =
            (std::mem::take(&mut self.waiting.sections), self.direction);
        let Some(mut staging) = self.staging() else {
            let plan = self.send(Plan::new(&sections, direction), self.stream)?;
            return Ok(self.run_plan(plan, direction)?);
        };
        let mut rest = &mut sections[..];
        while !rest.is_empty() {
            let batch = staging.plan_sections(rest, direction);
            let (now, later) = rest.split_at_mut(batch.entries);
            // On any other stream, the plan would wait for its turn behind the next batch's upload.
            let uploads = batch.any_staged && direction == Direction::Upload;
            let carrier = if uploads { &staging.stream } else { self.stream };
            let plan = self.send(Plan::new(now, direction), carrier)?;
            self.run_batch(&mut staging, &batch, |transfer, kernel| {
                transfer.run_plan(plan, kernel)
            })?;
            rest = later;
        }
        Ok(())
    }

    /// Queues copying a plan to the device, where every warp reads it. The twin needs no copy.
    fn send(&mut self, plan: Plan, stream: &Stream) -> memra_core::Result<(Plan, Arguments)> {
        let (scratch, mut address) = (self.scratch(), 0);
        if stream.device().is_cuda() {
            let note = scratch.note(&plan.lists())?;
            // SAFETY: both places are the scratch's, and are for this plan alone.
            unsafe { stream.copy(note.device, note.host, note.bytes)? };
            address = note.device;
        }
        let arguments = plan.arguments(address, scratch.running_sums());
        Ok((plan, arguments))
    }

    /// `kernel` is [`Direction::Local`] if the copy engine crosses the link in the kernel's place.
    fn run_plan(
        &mut self,
        (plan, arguments): (Plan, Arguments),
        kernel: Direction,
    ) -> memra_core::Result<()> {
        let (copier, stream, direction) = (self.copier, self.stream, self.direction);
        let (chunks, crosses) = (plan.chunk_count() as u32, kernel != Direction::Local);
        if chunks == 0 {
            return Ok(());
        }
        let Some(kernels) = copier.0.packing.get() else {
            let sums = self.scratch().running_sums();
            // SAFETY: whoever added the sections vouches for them, and the scratch is kept.
            return stream.run_on_host(move |link| unsafe {
                twin::run(&plan, sums as *mut Checksum, direction, crosses.then_some(link));
            });
        };
        let shape = |blocks: u32| Launch::new(blocks.min(chunks), CHUNK_TILES * 32);
        let moving = shape(if crosses { BLOCKS_ON_THE_LINK } else { chunks });
        // SAFETY: as above.
        unsafe {
            if direction == Direction::Upload {
                return stream.launch(&kernels.unpack, moving, &arguments);
            }
            stream.launch(&kernels.measure, shape(chunks), &arguments)?;
            stream.launch(&kernels.pack, moving, &arguments)
        }
    }
}
