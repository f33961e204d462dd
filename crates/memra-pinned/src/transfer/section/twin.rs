//! Packing and unpacking transfers on the host. CUDA twin: `kernels/packing.cu`.

use std::ops::Range;

use memra_core::Link;

use super::plan::{Chunk, Header, Plan};
use crate::Checksum;
use crate::packing::reader::Reader;
use crate::packing::table;
use crate::packing::tile::{self, TILE_BYTES, Tile};
use crate::transfer::Direction;

/// Packs for a download, and unpacks for an upload. With no `link`, the spans are on the device.
///
/// # Safety
///
/// Every address in the plan must be valid, and `sums` must hold each of its pages.
pub(in crate::transfer) unsafe fn run(
    plan: &Plan,
    sums: *mut Checksum,
    direction: Direction,
    mut link: Option<&mut Link<'_>>,
) {
    for chunks in plan.chunks.chunk_by(|a, b| a.section == b.section) {
        let header = &plan.sections[chunks[0].section as usize];
        let section = Section { plan, header, chunks };
        // SAFETY: the caller vouches for the addresses and the page.
        unsafe {
            *sums.add(header.page as usize) += match direction {
                Direction::Download => section.pack(link.as_deref_mut()),
                _ => section.unpack(link.as_deref_mut()),
            };
        }
    }
}

/// One section's share of a plan.
struct Section<'a> {
    plan: &'a Plan,
    header: &'a Header,
    chunks: &'a [Chunk],
}

/// Plain bytes that are together both in a tile and on the device.
struct Run {
    in_tile: Range<usize>,
    address: u64,
    position: u64,
}

impl Section<'_> {
    /// Each tile's number, and its runs.
    fn tiles(&self) -> impl Iterator<Item = (u64, impl Iterator<Item = Run>)> {
        self.chunks.iter().flat_map(move |chunk| {
            let strips =
                &self.plan.strips[chunk.first_strip as usize..][..chunk.strip_count as usize];
            (chunk.first_tile..chunk.first_tile + chunk.tiles).map(u64::from).map(move |index| {
                let start = index * TILE_BYTES as u64;
                let runs = strips
                    .iter()
                    .flat_map(move |strip| strip.runs_in(start..start + TILE_BYTES as u64));
                let run = move |(in_tile, address): (Range<usize>, u64)| {
                    let position = self.header.position + start + in_tile.start as u64;
                    Run { in_tile, address, position }
                };
                (index, runs.map(run))
            })
        })
    }

    /// # Safety
    ///
    /// The section's strips, its spans and the place for its size must be valid.
    unsafe fn pack(&self, mut link: Option<&mut Link<'_>>) -> Checksum {
        let plain_bytes = self.header.plain_bytes;
        let (mut plain, mut buffer) = (Tile::ZERO, Tile::ZERO);
        let (mut sum, mut end) = (Checksum::default(), table::bytes(plain_bytes));
        let mut words = Vec::with_capacity(end as usize);
        for (index, runs) in self.tiles() {
            let plain = &mut plain.0[..tile::plain_bytes(plain_bytes, index)];
            for Run { in_tile, address, position } in runs {
                let to = &mut plain[in_tile];
                // SAFETY: the caller vouches for the source.
                sum +=
                    unsafe { Checksum::carry(to.as_mut_ptr(), address as _, to.len(), position) };
            }
            let stored = tile::pack(plain, &mut buffer);
            // SAFETY: the caller vouches for the spans.
            unsafe { self.write(end, stored, link.as_deref_mut()) };
            end += stored.len() as u64;
            words.extend(table::word(end));
        }
        words.resize(table::bytes(plain_bytes) as usize, 0);
        // SAFETY: the caller vouches for the spans and the place for the size.
        unsafe {
            self.write(0, &words, link);
            (self.header.packed_size as *mut u64).write(end);
        }
        sum
    }

    /// # Safety
    ///
    /// The section's spans must be valid.
    unsafe fn write(&self, mut offset: u64, mut bytes: &[u8], mut link: Option<&mut Link<'_>>) {
        for span in self.plan.spans(self.header) {
            let room = (span.end - span.start).saturating_sub(offset);
            let (now, later) = bytes.split_at(bytes.len().min(room as usize));
            let to = span.start + offset;
            // SAFETY: the caller vouches for the span, and these bytes fit in it.
            unsafe {
                match &mut link {
                    Some(link) => link.copy(to, now.as_ptr() as u64, now.len()),
                    None => now.as_ptr().copy_to_nonoverlapping(to as *mut u8, now.len()),
                }
            }
            (offset, bytes) = (offset.saturating_sub(span.end - span.start), later);
            if bytes.is_empty() {
                return;
            }
        }
    }

    /// # Safety
    ///
    /// The section's strips and spans must be valid.
    unsafe fn unpack(&self, mut link: Option<&mut Link<'_>>) -> Checksum {
        // SAFETY: the caller vouches for the spans.
        let slice = |span: Range<u64>| unsafe {
            std::slice::from_raw_parts(span.start as *const u8, (span.end - span.start) as usize)
        };
        let spans: Vec<_> = self.plan.spans(self.header).map(slice).collect();
        let (mut reader, mut arrived) = (Reader::new(&spans, self.header.plain_bytes), Tile::ZERO);
        let mut sum = Checksum::default();
        for (index, runs) in self.tiles() {
            let (arrived, link) = (&mut arrived.0, link.as_deref_mut());
            let plain = reader.tile_through(index, move |stored| {
                let link = link.filter(|link| !link.is_reliable())?;
                // SAFETY: no stored tile is larger than the buffer.
                unsafe {
                    link.copy(arrived.as_mut_ptr() as u64, stored.as_ptr() as u64, stored.len())
                };
                Some(&arrived[..stored.len()])
            });
            for Run { in_tile, address, position } in runs {
                let from = &plain[in_tile];
                // SAFETY: the caller vouches for the destination.
                sum +=
                    unsafe { Checksum::carry(address as _, from.as_ptr(), from.len(), position) };
            }
        }
        sum
    }
}
