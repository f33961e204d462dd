//! The lists that one launch of the packing kernels works through.
//!
//! The `repr(C)` types mirror those in `kernels/packing/plan.cuh`.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};

use super::Listed;
use super::strip::Strip;
use crate::packing::table;
use crate::packing::tile::TILE_BYTES;
use crate::transfer::Direction;

/// A block of the kernel has a warp for each of these.
pub(in crate::transfer) const CHUNK_TILES: u32 = 16;

/// The kernel's `Section`.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Header {
    pub(super) position: u64,
    pub(super) plain_bytes: u64,
    /// The size of its spans together, past which nothing is read.
    span_bytes: u64,
    /// The address in pinned memory at which packing reports its size.
    pub(super) packed_size: u64,
    pub(super) page: u32,
    first_span: u32,
    span_count: u32,
    first_chunk: u32,
}

/// Where a section's packed bytes are from `offset` on, as far as the next span's offset.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
struct Span {
    offset: u64,
    address: u64,
}

/// Consecutive tiles of a section, and a range of strips that has all those that reach them.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Chunk {
    pub(super) section: u32,
    pub(super) first_tile: u32,
    pub(super) tiles: u32,
    pub(super) first_strip: u32,
    pub(super) strip_count: u32,
    /// Zero, until the first pass of packing adds to it on the device.
    stored_bytes: u32,
}

/// The kernel's `Plan`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(in crate::transfer) struct Arguments {
    sections: u64,
    spans: u64,
    strips: u64,
    chunks: u64,
    sums: u64,
    chunk_count: u64,
}

#[derive(Debug, Default)]
pub(in crate::transfer) struct Plan {
    pub(super) sections: Vec<Header>,
    spans: Vec<Span>,
    pub(super) strips: Vec<Strip>,
    pub(super) chunks: Vec<Chunk>,
}

impl Plan {
    pub(in crate::transfer) fn new(sections: &[Listed], direction: Direction) -> Self {
        let strips = sections.iter().map(Listed::strip_count).sum();
        let mut plan = Self { strips: Vec::with_capacity(strips), ..Self::default() };
        for section in sections {
            let (first_span, first_chunk) = (plan.spans.len(), plan.chunks.len());
            let mut span_bytes = 0;
            for span in &section.spans {
                plan.spans.push(Span { offset: span_bytes, address: span.start });
                span_bytes += span.end - span.start;
            }
            plan.add_chunks(section, direction);
            plan.strips.extend(&section.strips);
            plan.sections.push(Header {
                position: section.position,
                plain_bytes: section.plain_bytes,
                span_bytes,
                packed_size: section.packed_size,
                page: section.page as u32,
                first_span: first_span as u32,
                span_count: section.spans.len() as u32,
                first_chunk: first_chunk as u32,
            });
        }
        plan
    }

    /// Packing takes every tile. Unpacking skips those that lie between the strips.
    fn add_chunks(&mut self, section: &Listed, direction: Direction) {
        const TILE: u64 = TILE_BYTES as u64;
        let (strips, tiles) = (&section.strips, table::tiles(section.plain_bytes));
        let (mut start, mut first, mut last) = (0, 0, 0);
        loop {
            first += strips[first..].iter().take_while(|strip| strip.end() <= start * TILE).count();
            if direction == Direction::Upload {
                start = strips.get(first).map_or(tiles, |strip| start.max(strip.offset / TILE));
            }
            if start == tiles {
                return;
            }
            let limit = tiles.min(start + u64::from(CHUNK_TILES));
            last += strips[last..].iter().take_while(|strip| strip.offset < limit * TILE).count();
            let reach = strips[first..last].iter().map(|strip| strip.end().div_ceil(TILE)).max();
            let end = reach.filter(|_| direction == Direction::Upload).unwrap_or(limit).min(limit);
            self.chunks.push(Chunk {
                section: self.sections.len() as u32,
                first_tile: start as u32,
                tiles: (end - start) as u32,
                first_strip: (self.strips.len() + first) as u32,
                strip_count: (last - first) as u32,
                stored_bytes: 0,
            });
            start = end;
        }
    }

    pub(in crate::transfer) fn chunk_count(&self) -> usize {
        self.chunks.len()
    }

    /// The lists, as they follow each other in the kernel's memory.
    pub(in crate::transfer) fn lists(&self) -> [&[u8]; 4] {
        use bytemuck::cast_slice as bytes;
        [bytes(&self.sections), bytes(&self.spans), bytes(&self.strips), bytes(&self.chunks)]
    }

    /// For a copy of the [`lists`](Self::lists) at `address`.
    pub(in crate::transfer) fn arguments(&self, mut address: u64, sums: u64) -> Arguments {
        let [sections, spans, strips, chunks] = self.lists().map(|list| {
            address += list.len() as u64;
            address - list.len() as u64
        });
        Arguments { sections, spans, strips, chunks, sums, chunk_count: self.chunks.len() as u64 }
    }

    /// The addresses of a section's spans.
    pub(super) fn spans(&self, section: &Header) -> impl Iterator<Item = Range<u64>> {
        let spans = &self.spans[section.first_span as usize..][..section.span_count as usize];
        let ends = spans.iter().skip(1).map(|next| next.offset).chain([section.span_bytes]);
        spans.iter().zip(ends).map(|(span, end)| span.address..span.address + (end - span.offset))
    }
}
