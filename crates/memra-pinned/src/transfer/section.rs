//! A packed section in a transfer, and the checks on its pieces.

pub(super) mod plan;
mod strip;
pub(super) mod twin;

use std::ops::Range;

use smallvec::SmallVec;
use strip::Strip;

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

/// A section that has been checked, and waits for its launch.
#[derive(Debug)]
pub(super) struct Listed {
    page: usize,
    position: u64,
    plain_bytes: u64,
    /// In order of offset.
    strips: Vec<Strip>,
    /// None is empty.
    pub(super) spans: SmallVec<[Range<u64>; 2]>,
    /// About how many packed bytes will cross the link.
    pub(super) crossing_bytes: u64,
    /// How many of the first packed bytes the copy engine may carry.
    pub(super) stageable_bytes: u64,
    /// The address at which packing reports its size.
    pub(super) packed_size: u64,
}

impl Listed {
    pub(super) fn strip_count(&self) -> usize {
        self.strips.len()
    }
}

impl Section<'_> {
    pub(super) fn plain_bytes(&self) -> u64 {
        self.positions.end.saturating_sub(self.positions.start)
    }

    /// Checks the section and its pieces, for packing if this is a download.
    pub(super) fn list(&self, pieces: &[Piece], direction: Direction) -> Result<Listed, Error> {
        self.check(direction)?;
        let (position, plain_bytes) = (self.positions.start, self.plain_bytes());
        let (mut strips, mut covered) = (Vec::with_capacity(pieces.len()), 0u64);
        for piece in pieces {
            if piece.page != self.page || !piece.lies_within(&self.positions) {
                return Err(Error::InvalidSection(
                    "a piece is of another page, lies outside it, or has rows that overlap",
                ));
            }
            let mut add = |entry: Entry| {
                covered += entry.bytes();
                strips.push(Strip::new(&entry, position, direction));
                Ok::<_, Error>(())
            };
            match piece.uncut() {
                Some(entry) => add(entry)?,
                None => piece.cut(add)?,
            }
        }
        if direction == Direction::Download && covered != plain_bytes {
            return Err(Error::InvalidSection("the pieces to pack do not add up to it"));
        }
        strips.sort_unstable_by_key(|strip| strip.offset);
        let stageable_bytes = match direction {
            Direction::Download => packing::least_bytes(plain_bytes),
            // Only the table, which may not be written yet, says where a part's tiles are.
            _ if covered < plain_bytes / 4 * 3 => 0,
            _ => packing::most_bytes(plain_bytes),
        };
        Ok(Listed {
            page: self.page,
            position,
            plain_bytes,
            strips,
            spans: self.joined_spans(),
            crossing_bytes: packing::least_bytes(covered),
            stageable_bytes,
            packed_size: 0,
        })
    }

    fn joined_spans(&self) -> SmallVec<[Range<u64>; 2]> {
        let neighbours = self.spans.chunk_by(|a, b| a.end == b.start);
        let joined = neighbours.map(|spans| spans[0].start..spans[spans.len() - 1].end);
        joined.filter(|span| !span.is_empty()).collect()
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
