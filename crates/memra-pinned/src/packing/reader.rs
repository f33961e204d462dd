//! Finding tiles in packed bytes that may be scattered, cut short or damaged.

use super::table::{self, Word};
use super::tile::{self, Tile};

/// Unpacks the tiles of one section, in any order.
pub(crate) struct Reader<'a> {
    plain_bytes: u64,
    /// The table and the tiles are far apart, so each has its own cursor.
    table: Cursor<'a>,
    tiles: Cursor<'a>,
    stored: Tile,
    plain: Tile,
}

impl<'a> Reader<'a> {
    pub(crate) fn new(packed: &'a [&'a [u8]], plain_bytes: u64) -> Self {
        let cursor = Cursor { slices: packed, slice: 0, start: 0 };
        Self { plain_bytes, table: cursor, tiles: cursor, stored: Tile::ZERO, plain: Tile::ZERO }
    }

    /// The plain bytes of tile number `index`, which the section must have.
    pub(crate) fn tile(&mut self, index: u64) -> &[u8] {
        self.tile_through(index, |_| None)
    }

    /// Like [`tile`](Self::tile). `carry` may return a copy of the stored bytes to use instead.
    pub(crate) fn tile_through<'s>(
        &'s mut self,
        index: u64,
        carry: impl FnOnce(&[u8]) -> Option<&'s [u8]>,
    ) -> &'s [u8] {
        let plain_bytes = tile::plain_bytes(self.plain_bytes, index);
        let place = self.place(index);
        let stored = place
            .and_then(|(start, bytes)| self.tiles.read(start, self.stored.0.get_mut(..bytes)?))
            .unwrap_or_default();
        tile::unpack(carry(stored).unwrap_or(stored), plain_bytes, &mut self.plain)
    }

    /// Where the table says that a tile starts, and its size.
    fn place(&mut self, index: u64) -> Option<(u64, usize)> {
        let mut end = |index: u64| {
            let mut word = Word::default();
            let word = self.table.read(index * size_of::<Word>() as u64, &mut word)?;
            Some(table::end(word.try_into().ok()?))
        };
        let start = if index == 0 { table::bytes(self.plain_bytes) } else { end(index - 1)? };
        Some((start, end(index)?.checked_sub(start)?.try_into().ok()?))
    }
}

/// Reads from slices as if they were one. It remembers the slice of its last read.
#[derive(Clone, Copy)]
struct Cursor<'a> {
    slices: &'a [&'a [u8]],
    slice: usize,
    /// How many bytes come before that slice.
    start: u64,
}

impl<'a> Cursor<'a> {
    /// As many bytes as `buffer` holds, from `offset` on. They are copied to it only if they lie in
    /// several slices.
    #[inline]
    fn read<'b>(&mut self, offset: u64, buffer: &'b mut [u8]) -> Option<&'b [u8]>
    where
        'a: 'b,
    {
        let first = self.seek(offset)?;
        if let Some(whole) = first.get(..buffer.len()) {
            return Some(whole);
        }
        let mut done = 0;
        while done < buffer.len() {
            let rest = self.seek(offset + done as u64)?;
            let bytes = rest.len().min(buffer.len() - done);
            buffer[done..][..bytes].copy_from_slice(&rest[..bytes]);
            done += bytes;
        }
        Some(buffer)
    }

    /// From `offset` to the end of its slice.
    #[inline]
    fn seek(&mut self, offset: u64) -> Option<&'a [u8]> {
        while offset < self.start {
            self.slice -= 1;
            self.start -= self.slices[self.slice].len() as u64;
        }
        loop {
            let slice = self.slices.get(self.slice)?;
            if offset - self.start < slice.len() as u64 {
                return Some(&slice[(offset - self.start) as usize..]);
            }
            (self.slice, self.start) = (self.slice + 1, self.start + slice.len() as u64);
        }
    }
}
