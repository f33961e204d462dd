//! Launching packed [sections](Section).

use super::Transfer;
use crate::transfer::section::twin::Listed;
use crate::transfer::{Direction, Piece, Section};
use crate::{Checksum, Error};

impl Transfer<'_> {
    /// Gathers `pieces` from the device, packs them as one section and writes that to its spans,
    /// which need room for [`most_bytes`](crate::packing::most_bytes). Nothing past the packed size
    /// is written. [`InFlight::packed_sizes`](crate::InFlight::packed_sizes) gives that size.
    ///
    /// The pieces, in any order, must cover each of the section's positions once. Their
    /// destinations are ignored. The page's checksum gains that of the plain bytes.
    ///
    /// # Safety
    ///
    /// As for [`push`](Self::push) with a [`Direction::Download`] from the pieces to the spans.
    pub unsafe fn pack(&mut self, section: Section<'_>, pieces: &[Piece]) -> Result<(), Error> {
        let (listed, sum) = self.list_section(&section, pieces, Direction::Download)?;
        self.launch()?;
        if self.list.is_empty() {
            self.turn_list()?;
        }
        let size = self.take_from_list(1).as_mut_ptr() as u64;
        self.sizes.push(size);
        // SAFETY: the caller vouches for the pieces and spans, and the scratch is kept until then.
        Ok(self.stream.run_on_host(move |link| unsafe {
            let (checksum, bytes) = listed.pack(link);
            *(sum as *mut Checksum) += checksum;
            *(size as *mut u64) = bytes;
        })?)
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
        let (listed, sum) = self.list_section(&section, pieces, Direction::Upload)?;
        // SAFETY: the caller vouches for the pieces and spans, and the scratch is kept until then.
        Ok(self.stream.run_on_host(move |link| unsafe {
            *(sum as *mut Checksum) += listed.unpack(link);
        })?)
    }

    /// Also returns the address of the page's sum.
    fn list_section(
        &mut self,
        section: &Section<'_>,
        pieces: &[Piece],
        direction: Direction,
    ) -> Result<(Listed, u64), Error> {
        self.copier.prepare_packing()?;
        if section.page >= self.pages {
            return Err(Error::NoSuchPage { page: section.page, pages: self.pages });
        }
        let entries = section.entries(pieces, direction)?;
        self.turn(direction)?;
        let sum = self.scratch().running_sums() + (section.page * size_of::<Checksum>()) as u64;
        let (positions, spans) = (section.positions.clone(), section.spans.to_vec());
        Ok((Listed { positions, spans, entries }, sum))
    }
}
