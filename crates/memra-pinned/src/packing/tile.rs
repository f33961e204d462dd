//! Packing one tile of 1,024 bf16 values.
//!
//! Most magnitudes in a tile lie within eight powers of two. Once the bottom of that window, the
//! base, is subtracted, bits 10 to 14 of those values are zero and the other 11 are kept. A list of
//! exceptions corrects the values outside the window.
//!
//! The tile is 16 rows of 64 values. The last 5 rows travel in the spare bits of the first 11, so
//! every step is the same for each column, and vectorises with no shuffles.

pub(crate) const TILE_BYTES: usize = 2048;
/// The table and each tile are padded with zeros to a multiple of this.
pub(crate) const ALIGNMENT: usize = 16;

const VALUES: usize = TILE_BYTES / 2;
const COLUMNS: usize = 64;
const STORED_ROWS: usize = 11;
const FOLDED_ROWS: usize = VALUES / COLUMNS - STORED_ROWS;
/// The word that holds the base. The stored rows come before it, and the exceptions after.
const BASE_WORD: usize = STORED_ROWS * COLUMNS;
/// The size of a packed tile with no exceptions.
const LEAST_BYTES: usize = (2 * BASE_WORD + 2).next_multiple_of(ALIGNMENT);
/// With more than these, a packed tile would be as large as a plain one.
const MOST_EXCEPTIONS: usize = (TILE_BYTES - ALIGNMENT) / 2 - BASE_WORD - 1;

const SIGN: u16 = 0x8000;
const SPARE: u16 = 0x7c00;
/// An exception has a value's index in these bits, and in the others what to flip in the value.
const INDEX: u16 = 0x03ff;
/// How far the base lies below the mean magnitude. Real keys and values have the fewest exceptions
/// near here.
const BELOW_MEAN: u32 = 608;
/// What a damaged tile unpacks to. Zeros would add nothing to the checksum.
const DAMAGED: u8 = 0xa5;

/// A little-endian 16-bit word at any address.
type Word = [u8; 2];

/// Room for a tile in either form.
#[derive(Clone, Copy)]
#[repr(align(64))]
pub(crate) struct Tile(pub(crate) [u8; TILE_BYTES]);

impl Tile {
    pub(crate) const ZERO: Self = Self([0; TILE_BYTES]);
}

/// The stored form of a tile's `plain` bytes. Only a section's last tile may be short.
pub(crate) fn pack<'a>(plain: &'a [u8], buffer: &'a mut Tile) -> &'a [u8] {
    let Ok(whole) = <&[u8; TILE_BYTES]>::try_from(plain) else {
        let padded = &mut buffer.0[..plain.len().next_multiple_of(ALIGNMENT)];
        padded[..plain.len()].copy_from_slice(plain);
        padded[plain.len()..].fill(0);
        return padded;
    };
    match encode(bytemuck::cast_ref(whole), bytemuck::cast_mut(&mut buffer.0)) {
        Some(bytes) => &buffer.0[..bytes],
        None => plain,
    }
}

/// The `plain_bytes` bytes of a tile, whatever `stored` holds. Its size tells its form.
pub(crate) fn unpack<'a>(stored: &'a [u8], plain_bytes: usize, buffer: &'a mut Tile) -> &'a [u8] {
    if stored.len() == plain_bytes.next_multiple_of(ALIGNMENT) {
        return &stored[..plain_bytes];
    }
    if plain_bytes == TILE_BYTES && (LEAST_BYTES..TILE_BYTES).contains(&stored.len()) {
        decode(stored.as_chunks().0, bytemuck::cast_mut(&mut buffer.0));
    } else {
        buffer.0.fill(DAMAGED);
    }
    &buffer.0[..plain_bytes]
}

/// Returns the packed size, or `None` if the tile does not shrink.
fn encode(plain: &[Word; VALUES], packed: &mut [Word; VALUES]) -> Option<usize> {
    let base = base(plain);
    let mut words = BASE_WORD + 1;
    for (index, value) in (0..).zip(plain) {
        let value = u16::from_le_bytes(*value);
        let flips = (value.wrapping_sub(base) & !SPARE).wrapping_add(base) ^ value;
        if flips != 0 {
            if words > BASE_WORD + MOST_EXCEPTIONS {
                return None;
            }
            packed[words] = (flips | index).to_le_bytes();
            words += 1;
        }
    }
    for column in 0..COLUMNS {
        let value =
            |row: usize| u16::from_le_bytes(plain[row * COLUMNS + column]).wrapping_sub(base);
        let mut store = |row: usize, spare: u16| {
            packed[row * COLUMNS + column] = (value(row) & !SPARE | spare & SPARE).to_le_bytes();
        };
        let mut signs = 0;
        for fold in 0..FOLDED_ROWS {
            let folded = value(STORED_ROWS + fold);
            store(2 * fold, folded << 10);
            store(2 * fold + 1, folded << 5);
            signs |= (folded & SIGN) >> (5 - fold);
        }
        store(STORED_ROWS - 1, signs);
    }
    packed[BASE_WORD] = base.to_le_bytes();
    let padded = words.next_multiple_of(ALIGNMENT / 2);
    packed[words..padded].fill([0; 2]);
    Some(2 * padded)
}

/// Zeros are left out of the mean, since a few would drag the window off all the other values.
fn base(plain: &[Word; VALUES]) -> u16 {
    let magnitudes = plain.iter().map(|value| u16::from_le_bytes(*value) & !SIGN);
    let total: u32 = magnitudes.clone().map(u32::from).sum();
    let count: u32 = magnitudes.map(|magnitude| u32::from(magnitude != 0)).sum();
    (total / count.max(1)).saturating_sub(BELOW_MEAN) as u16
}

fn decode(packed: &[Word], plain: &mut [Word; VALUES]) {
    let (rows, exceptions) = packed.split_at(BASE_WORD + 1);
    let base = u16::from_le_bytes(rows[BASE_WORD]);
    for column in 0..COLUMNS {
        let stored = |row: usize| u16::from_le_bytes(rows[row * COLUMNS + column]);
        let mut put = |row: usize, kept: u16| {
            plain[row * COLUMNS + column] = kept.wrapping_add(base).to_le_bytes();
        };
        for row in 0..STORED_ROWS {
            put(row, stored(row) & !SPARE);
        }
        for fold in 0..FOLDED_ROWS {
            let low = (stored(2 * fold) & SPARE) >> 10 | (stored(2 * fold + 1) & SPARE) >> 5;
            put(STORED_ROWS + fold, low | stored(STORED_ROWS - 1) << (5 - fold) & SIGN);
        }
    }
    for exception in exceptions.iter().map(|word| u16::from_le_bytes(*word)) {
        plain[usize::from(exception & INDEX)][1] ^= ((exception & !INDEX) >> 8) as u8;
    }
}
