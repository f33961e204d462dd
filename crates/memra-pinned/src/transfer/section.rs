//! A packed section in a transfer, and the checks on its pieces.

pub(super) mod twin;

use std::ops::Range;

use super::piece::Entry;
use super::{Direction, Piece};
use crate::packing::tile::ALIGNMENT;
use crate::{Error, packing};

/// A run of a page's bytes that is [packed](crate::packing) as a whole, and where its packed form
/// lies in pinned memory.
#[derive(Clone, Debug)]
pub struct Section<'a> {
    /// The transfer's page whose checksum the plain bytes add to.
    pub page: usize,
    /// Where the plain bytes belong in that page.
    pub positions: Range<u64>,
    /// The address ranges that hold the packed bytes, or will, in order. Each starts and ends at a
    /// multiple of 16.
    pub spans: &'a [Range<u64>],
}

impl Section<'_> {
    pub(super) fn plain_bytes(&self) -> u64 {
        self.positions.end.saturating_sub(self.positions.start)
    }

    /// Checks the section and its pieces, and cuts those into entries in order of position. An
    /// entry's position counts from the start of the section.
    pub(super) fn entries(
        &self,
        pieces: &[Piece],
        direction: Direction,
    ) -> Result<Vec<Entry>, Error> {
        self.check(direction)?;
        let (mut entries, mut covered) = (Vec::with_capacity(pieces.len()), 0u64);
        for piece in pieces {
            if piece.page != self.page || !piece.lies_within(&self.positions) {
                return Err(Error::InvalidSection(
                    "a piece is of another page, lies outside it, or has rows that overlap",
                ));
            }
            piece.cut(|entry| {
                covered += entry.bytes();
                entries.push(Entry { position: entry.position - self.positions.start, ..entry });
                Ok::<_, Error>(())
            })?;
        }
        if direction == Direction::Download && covered != self.plain_bytes() {
            return Err(Error::InvalidSection("the pieces to pack do not add up to it"));
        }
        entries.sort_unstable_by_key(|entry| entry.position);
        Ok(entries)
    }

    fn check(&self, direction: Direction) -> Result<(), Error> {
        let room = || self.spans.iter().map(|span| span.end - span.start).sum::<u64>();
        let is_aligned = |span: &Range<u64>| {
            span.start <= span.end && (span.start | span.end).is_multiple_of(ALIGNMENT as u64)
        };
        let reason = if self.plain_bytes() > packing::MAX_SECTION_BYTES {
            "it is over the limit of 32 GiB"
        } else if !self.spans.iter().all(is_aligned) {
            "a span is reversed, or not aligned to 16 bytes"
        } else if direction == Direction::Download
            && room() < packing::most_bytes(self.plain_bytes())
        {
            "its spans have no room for the worst case"
        } else {
            return Ok(());
        };
        Err(Error::InvalidSection(reason))
    }
}
