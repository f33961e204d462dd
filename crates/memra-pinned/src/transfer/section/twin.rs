//! Packing and unpacking transfers on the host.

use std::ops::Range;

use memra_core::Link;

use crate::Checksum;
use crate::packing::reader::Reader;
use crate::packing::table;
use crate::packing::tile::{self, TILE_BYTES, Tile};
use crate::transfer::piece::Entry;

/// A section that has been checked, with its entries in order.
pub(in crate::transfer) struct Listed {
    pub(in crate::transfer) positions: Range<u64>,
    pub(in crate::transfer) spans: Vec<Range<u64>>,
    pub(in crate::transfer) entries: Vec<Entry>,
}

/// The part of one row of an entry that lies in one tile.
struct Run {
    in_tile: Range<usize>,
    from: u64,
    to: u64,
}

impl Listed {
    /// Returns the checksum and the packed size.
    ///
    /// # Safety
    ///
    /// The entries' sources and the spans must be valid.
    pub(in crate::transfer) unsafe fn pack(&self, link: &mut Link<'_>) -> (Checksum, u64) {
        let plain_bytes = self.positions.end.saturating_sub(self.positions.start);
        let (mut plain, mut buffer) = (Tile::ZERO, Tile::ZERO);
        let (mut sum, mut end) = (Checksum::default(), table::bytes(plain_bytes));
        let (mut words, mut entries) = (Vec::with_capacity(end as usize), &self.entries[..]);
        for start in (0..plain_bytes).step_by(TILE_BYTES) {
            let plain = &mut plain.0[..(plain_bytes - start).min(TILE_BYTES as u64) as usize];
            for Run { in_tile, from, .. } in runs(&mut entries, start) {
                let (position, to) = (self.position(start, &in_tile), &mut plain[in_tile]);
                // SAFETY: the caller vouches for the source.
                sum += unsafe { Checksum::carry(to.as_mut_ptr(), from as _, to.len(), position) };
            }
            let stored = tile::pack(plain, &mut buffer);
            // SAFETY: the caller vouches for the spans.
            unsafe { self.write(end, stored, link) };
            end += stored.len() as u64;
            words.extend(table::word(end));
        }
        words.resize(table::bytes(plain_bytes) as usize, 0);
        // SAFETY: as above.
        unsafe { self.write(0, &words, link) };
        (sum, end)
    }

    /// Returns the checksum of the entries.
    ///
    /// # Safety
    ///
    /// The entries' destinations and the spans must be valid.
    pub(in crate::transfer) unsafe fn unpack(&self, link: &mut Link<'_>) -> Checksum {
        // SAFETY: the caller vouches for the spans.
        let slice = |span: &Range<u64>| unsafe {
            std::slice::from_raw_parts(span.start as *const u8, (span.end - span.start) as usize)
        };
        let spans: Vec<_> = self.spans.iter().filter(|span| !span.is_empty()).map(slice).collect();
        let plain_bytes = self.positions.end.saturating_sub(self.positions.start);
        let (mut reader, mut arrived) = (Reader::new(&spans, plain_bytes), Tile::ZERO);
        let (mut sum, mut entries) = (Checksum::default(), &self.entries[..]);
        for start in (0..plain_bytes).step_by(TILE_BYTES) {
            let mut runs = runs(&mut entries, start).peekable();
            if runs.peek().is_none() {
                continue;
            }
            let (arrived, link) = (&mut arrived.0, &mut *link);
            let plain = reader.tile_through(start / TILE_BYTES as u64, move |stored| {
                if link.is_reliable() {
                    return None;
                }
                // SAFETY: no stored tile is larger than the buffer.
                unsafe {
                    link.copy(arrived.as_mut_ptr() as u64, stored.as_ptr() as u64, stored.len())
                };
                Some(&arrived[..stored.len()])
            });
            for Run { in_tile, to, .. } in runs {
                let (position, from) = (self.position(start, &in_tile), &plain[in_tile]);
                // SAFETY: the caller vouches for the destination.
                sum += unsafe { Checksum::carry(to as _, from.as_ptr(), from.len(), position) };
            }
        }
        sum
    }

    fn position(&self, tile_start: u64, in_tile: &Range<usize>) -> u64 {
        self.positions.start + tile_start + in_tile.start as u64
    }

    /// # Safety
    ///
    /// The spans must be valid.
    unsafe fn write(&self, mut offset: u64, mut bytes: &[u8], link: &mut Link<'_>) {
        for span in &self.spans {
            let room = (span.end - span.start).saturating_sub(offset);
            let (now, later) = bytes.split_at(bytes.len().min(room as usize));
            // SAFETY: the caller vouches for the span, and these bytes fit in it.
            unsafe { link.copy(span.start + offset, now.as_ptr() as u64, now.len()) };
            (offset, bytes) = (offset.saturating_sub(span.end - span.start), later);
            if bytes.is_empty() {
                return;
            }
        }
    }
}

/// The runs in the tile at `start`. Entries that end before it are dropped from the list.
fn runs<'a>(entries: &mut &'a [Entry], start: u64) -> impl Iterator<Item = Run> + use<'a> {
    let end = start + TILE_BYTES as u64;
    *entries = &entries[entries.iter().take_while(|entry| entry.end() <= start).count()..];
    entries.iter().take_while(move |entry| entry.position < end).flat_map(move |entry| {
        let stride = u64::from(entry.position_stride);
        let first = start.saturating_sub(entry.position).checked_div(stride).unwrap_or(0);
        (first..u64::from(entry.rows))
            .map(move |row| (row, entry.position + row * stride))
            .take_while(move |&(_, position)| position < end)
            .filter(move |&(_, position)| position + u64::from(entry.run) > start)
            .map(move |(row, position)| {
                let (low, high) = (position.max(start), (position + u64::from(entry.run)).min(end));
                let address =
                    |first: u64, stride: u32| first + row * u64::from(stride) + (low - position);
                Run {
                    in_tile: (low - start) as usize..(high - start) as usize,
                    from: address(entry.from, entry.from_stride),
                    to: if entry.to == 0 { 0 } else { address(entry.to, entry.to_stride) },
                }
            })
    })
}
