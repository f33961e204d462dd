//! Checking and unpacking a payload on the CPU. Whatever it holds, this stays within its bounds.

use memra_pinned::{Checksum, packing};

use crate::model::{Packed, Shape};

/// The sizes of one part of a payload that was packed as a whole.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Section {
    pub(crate) plain: u64,
    pub(crate) packed: u64,
}

/// An entry's stored bytes.
pub(crate) struct Payload<'a> {
    /// Empty if it is plain.
    pub(crate) sections: Vec<Section>,
    pub(crate) pieces: Vec<&'a [u8]>,
}

impl<'a> Payload<'a> {
    pub(crate) fn new(shape: &Shape, packed: &Packed, pieces: Vec<&'a [u8]>) -> Self {
        let sizes =
            shape.parts.iter().map(|part| part.bytes.end - part.bytes.start).zip(packed.sizes());
        Self { sections: sizes.map(|(plain, &packed)| Section { plain, packed }).collect(), pieces }
    }

    /// The checksum of its plain bytes.
    pub(crate) fn checksum(&self) -> Checksum {
        if self.sections.is_empty() {
            return self.plain(|_| Ok::<_, ()>(())).unwrap_or_default();
        }
        self.each_section()
            .map(|(position, plain, pieces)| packing::checksum(&pieces, position, plain))
            .sum()
    }

    /// Gives `sink` its plain bytes in order, and returns their checksum.
    pub(crate) fn plain<E>(
        &self,
        mut sink: impl FnMut(&[u8]) -> Result<(), E>,
    ) -> Result<Checksum, E> {
        let (mut checksum, mut position, mut plain) = (Checksum::default(), 0, Vec::new());
        for piece in self.pieces.iter().filter(|_| self.sections.is_empty()) {
            checksum += Checksum::of(piece, position);
            position += piece.len() as u64;
            sink(piece)?;
        }
        for (position, bytes, pieces) in self.each_section() {
            plain.resize(bytes as usize, 0);
            checksum += packing::unpack(&pieces, position, &mut plain);
            sink(&plain)?;
        }
        Ok(checksum)
    }

    /// Fills `memory`, which has at least the plain size, and returns the checksum.
    pub(crate) fn unpack_into(&self, memory: &mut [&mut [u8]]) -> Checksum {
        let (mut rooms, mut room) = (memory.iter_mut(), &mut [][..]);
        let fill = |mut bytes: &[u8]| {
            while !bytes.is_empty() {
                if room.is_empty() {
                    room = rooms.next().ok_or(())?;
                }
                let len = room.len().min(bytes.len());
                room.split_off_mut(..len)
                    .ok_or(())?
                    .copy_from_slice(bytes.split_off(..len).ok_or(())?);
            }
            Ok::<_, ()>(())
        };
        self.plain(fill).expect("the memory has the plain size")
    }

    /// Each section's position among the plain bytes, its plain size, and its packed bytes.
    fn each_section(&self) -> impl Iterator<Item = (u64, u64, Vec<&'a [u8]>)> {
        let (mut pieces, mut piece, mut end) = (self.pieces.iter(), &[][..], 0);
        self.sections.iter().map(move |&Section { plain, packed }| {
            let (mut its, mut left) = (Vec::new(), packed as usize);
            while left > 0
                && let Some(next) =
                    Some(piece).filter(|piece| !piece.is_empty()).or_else(|| pieces.next().copied())
            {
                let (taken, rest) = next.split_at(left.min(next.len()));
                its.push(taken);
                (piece, left) = (rest, left - taken.len());
            }
            end += plain;
            (end - plain, plain, its)
        })
    }
}
