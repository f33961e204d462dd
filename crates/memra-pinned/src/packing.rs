//! Lossless packing of bf16 state, which makes a model's keys and values about 1.4 times smaller.
//!
//! A *section* is one run of plain bytes that is packed as a whole. Its packed form is a table and
//! then a tile for each 2,048 plain bytes, so any part can be unpacked alone. Any bytes of any
//! length can be packed, and a tile that would not shrink is kept plain. The plain length is not
//! stored. `docs/packing.md` specifies the format.
//!
//! Each function returns the [`Checksum`] of the plain bytes, which checks the codec too. Whatever
//! packed bytes hold, unpacking stays in bounds and returns the checksum of what it produced.
//!
//! ```
//! use memra_pinned::packing;
//!
//! let plain: Vec<u8> = (0..4096u16).flat_map(|i| (0x3f00 + i % 500).to_le_bytes()).collect();
//! let mut packed = Vec::new();
//! let sum = packing::pack(&plain, 0, &mut packed);
//! assert!(packed.len() < plain.len() * 3 / 4);
//!
//! let mut back = vec![0; plain.len()];
//! assert_eq!(packing::unpack(&[&packed], 0, &mut back), sum);
//! assert_eq!(back, plain);
//! ```

pub(crate) mod reader;
pub(crate) mod table;
pub(crate) mod tile;

use reader::Reader;
use tile::{ALIGNMENT, TILE_BYTES, Tile};

use crate::Checksum;

/// The longest section, in plain bytes.
pub const MAX_SECTION_BYTES: u64 = 32 << 30;

/// The most bytes that a section of `plain` bytes packs to. It is a multiple of 16, and at most
/// 0.2% and 32 bytes more than `plain`.
pub const fn most_bytes(plain: u64) -> u64 {
    table::bytes(plain) + plain.next_multiple_of(ALIGNMENT as u64)
}

/// The fewest bytes that a section of `plain` bytes packs to.
pub(crate) const fn least_bytes(plain: u64) -> u64 {
    most_bytes(plain) - plain / TILE_BYTES as u64 * (TILE_BYTES - tile::LEAST_BYTES) as u64
}

/// Packs `plain` as one section, which starts `position` bytes into its page, and appends it to
/// `out`. Its size is a multiple of 16.
///
/// # Panics
///
/// If `plain` is longer than [`MAX_SECTION_BYTES`].
pub fn pack(plain: &[u8], position: u64, out: &mut Vec<u8>) -> Checksum {
    let plain_bytes = plain.len() as u64;
    assert!(plain_bytes <= MAX_SECTION_BYTES, "cannot pack {plain_bytes} bytes as one section");
    let start = out.len();
    out.reserve(most_bytes(plain_bytes) as usize);
    out.resize(start + table::bytes(plain_bytes) as usize, 0);
    let (mut sum, mut buffer) = (Checksum::default(), Tile::ZERO);
    for (index, plain) in plain.chunks(TILE_BYTES).enumerate() {
        sum += Checksum::of(plain, position.wrapping_add((index * TILE_BYTES) as u64));
        out.extend_from_slice(tile::pack(plain, &mut buffer));
        let word = table::word((out.len() - start) as u64);
        out[start + index * word.len()..][..word.len()].copy_from_slice(&word);
    }
    sum
}

/// Unpacks a section into `plain`, which has the length that was packed.
///
/// The section is the slices of `packed` in order, and other bytes may follow it.
pub fn unpack(packed: &[&[u8]], position: u64, plain: &mut [u8]) -> Checksum {
    let mut reader = Reader::new(packed, plain.len() as u64);
    let unpack_tile = |(index, to): (u64, &mut [u8])| {
        let (from, position) =
            (reader.tile(index), position.wrapping_add(index * TILE_BYTES as u64));
        // SAFETY: both slices hold the tile's plain length, and `to` is borrowed exclusively.
        unsafe { Checksum::carry(to.as_mut_ptr(), from.as_ptr(), to.len(), position) }
    };
    (0..).zip(plain.chunks_mut(TILE_BYTES)).map(unpack_tile).sum()
}

/// What [`unpack`] would return for a section of `plain_bytes`, without keeping the bytes.
pub fn checksum(packed: &[&[u8]], position: u64, plain_bytes: u64) -> Checksum {
    let mut reader = Reader::new(packed, plain_bytes);
    let sum_tile =
        |index| Checksum::of(reader.tile(index), position.wrapping_add(index * TILE_BYTES as u64));
    (0..table::tiles(plain_bytes)).map(sum_tile).sum()
}
