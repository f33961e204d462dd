//! Lists entries whose host copy is packed: a section for each of their parts.

use std::ops::Range;

use memra_pinned::{Direction, Piece, Section};
use smallvec::SmallVec;

use super::Launch;
use crate::error::Result;
use crate::memory::Located;
use crate::model::{Packed, Shape};

/// An entry's copy in pinned memory.
#[derive(Clone, Copy)]
pub(crate) struct HostCopy<'a> {
    pub(crate) shape: &'a Shape,
    pub(crate) packed: &'a Packed,
    /// Where its stored bytes are.
    pub(crate) located: &'a Located,
}

impl Launch<'_> {
    /// Moves what `list` lists of an entry to or from its `host` copy, packing or unpacking it if need
    /// be. `list` is given a range of the entry's plain bytes, and where to suppose that they are.
    pub(crate) fn with_host_copy(
        &mut self,
        slot: usize,
        host: HostCopy<'_>,
        direction: Direction,
        mut list: impl FnMut(&mut Self, Range<u64>, &Located) -> Result<()>,
    ) -> Result<()> {
        let HostCopy { shape, packed, located } = host;
        if packed.is_plain() {
            return list(self, 0..shape.bytes, located);
        }
        // A section's pieces have only their device's side.
        let (nowhere, mut offset) = (Located::contiguous(0..shape.bytes, 0), 0);
        for (part, &size) in shape.parts.iter().zip(packed.sizes()) {
            let stretches = located.within(offset..offset + size);
            let spans: SmallVec<[_; 4]> =
                stretches.map(|stretch| stretch.address..stretch.address + stretch.bytes).collect();
            offset += size;
            self.section = Some(std::mem::take(&mut self.spare_pieces));
            let listed = list(self, part.bytes.clone(), &nowhere);
            let mut pieces = self.section.take().unwrap_or_default();
            listed?;
            let section = Section { page: slot, positions: part.bytes.clone(), spans: &spans };
            if !pieces.is_empty() {
                self.add_section(part.shard, direction, section, &pieces)?;
            }
            pieces.clear();
            self.spare_pieces = pieces;
        }
        Ok(())
    }

    fn add_section(
        &mut self,
        shard: usize,
        direction: Direction,
        section: Section<'_>,
        pieces: &[Piece],
    ) -> Result<()> {
        if direction == Direction::Download {
            // SAFETY: see the type's comment.
            unsafe { self.transfer(shard).pack(section, pieces)? };
            self.packed_on.push(shard.min(self.transfers.len() - 1));
        } else {
            // SAFETY: as above.
            unsafe { self.transfer(shard).unpack(section, pieces)? };
            self.uploads = true;
        }
        Ok(())
    }
}
