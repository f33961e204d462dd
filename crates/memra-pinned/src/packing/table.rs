//! The table at the start of a packed section, which has a word for where each tile ends.

use super::tile::{ALIGNMENT, TILE_BYTES};

pub(crate) type Word = [u8; 4];

/// How many tiles a section of `plain` bytes has.
pub(crate) const fn tiles(plain: u64) -> u64 {
    plain.div_ceil(TILE_BYTES as u64)
}

/// The table's size with its padding, and so where the first tile starts.
pub(crate) const fn bytes(plain: u64) -> u64 {
    (tiles(plain) * size_of::<Word>() as u64).next_multiple_of(ALIGNMENT as u64)
}

/// The word for a tile that ends `end` bytes into its packed section.
pub(crate) fn word(end: u64) -> Word {
    ((end / ALIGNMENT as u64) as u32).to_le_bytes()
}

/// The inverse of [`word`].
pub(crate) fn end(word: Word) -> u64 {
    u64::from(u32::from_le_bytes(word)) * ALIGNMENT as u64
}
