//! Packing one tile of 1,024 bf16 values. CUDA twin: `kernels/packing/tile.cuh`.
//!
//! Most magnitudes in a tile lie within eight powers of two. Once the bottom of that window, the
//! base, is subtracted, bits 10 to 14 of those values are zero and the other 11 are kept. A list of
//! exceptions corrects the values outside the window.
//!
//! The tile is 16 rows of 64 values. The last 5 rows travel in the spare bits of the first 11, so
//! every step is the same for each column, and vectorises with no shuffles.

use super::{ALIGNMENT, TILE_BYTES};

pub(super) const VALUES: usize = TILE_BYTES / 2;
pub(super) const COLUMNS: usize = 64;
const STORED_ROWS: usize = 11;
const FOLDED_ROWS: usize = VALUES / COLUMNS - STORED_ROWS;
/// The word that holds the base. The stored rows come before it, and the exceptions after.
const BASE_WORD: usize = STORED_ROWS * COLUMNS;
/// The size of a packed tile with no exceptions.
pub(in crate::packing) const LEAST_BYTES: usize = (2 * BASE_WORD + 2).next_multiple_of(ALIGNMENT);
/// With more than these, a packed tile would be as large as a plain one.
const MOST_EXCEPTIONS: usize = (TILE_BYTES - ALIGNMENT) / 2 - BASE_WORD - 1;

const SIGN: u16 = 0x8000;
pub(super) const SPARE: u16 = 0x7c00;
/// An exception has a value's index in these bits, and in the others what to flip in the value.
const INDEX: u16 = 0x03ff;
/// How far the base lies below the mean magnitude. Real keys and values have the fewest exceptions
/// near here.
const BELOW_MEAN: u32 = 608;

/// A little-endian 16-bit word at any address.
pub(super) type Word = [u8; 2];
pub(super) type Words = [Word; VALUES];

/// [`encode`] and [`decode`], compiled for instructions that this CPU has.
#[derive(Clone, Copy)]
pub(super) struct Codec {
    pub(super) encode: unsafe fn(&Words, &mut Words) -> Option<usize>,
    pub(super) decode: unsafe fn(&[Word], &mut Words),
}

impl Codec {
    /// The compiler vectorises this one for NEON and SSE2.
    const PORTABLE: Self = Self { encode: |plain, packed| encode(plain, packed, outliers), decode };

    /// Those that this CPU runs, fastest first.
    fn all() -> impl Iterator<Item = Self> {
        #[cfg(target_arch = "x86_64")]
        return super::x86::codecs().chain([Self::PORTABLE]);
        #[cfg(not(target_arch = "x86_64"))]
        std::iter::once(Self::PORTABLE)
    }

    pub(super) fn fastest() -> Self {
        Self::all().next().unwrap_or(Self::PORTABLE)
    }

    /// Returns the packed size, or `None` if the tile does not shrink.
    pub(super) fn encode(self, plain: &Words, packed: &mut Words) -> Option<usize> {
        // SAFETY: this CPU has the function's instructions.
        unsafe { (self.encode)(plain, packed) }
    }

    /// `packed` is at least [`LEAST_BYTES`] long, and may hold anything.
    pub(super) fn decode(self, packed: &[Word], plain: &mut Words) {
        // SAFETY: this CPU has the function's instructions.
        unsafe { (self.decode)(packed, plain) }
    }
}

/// `outliers` does what the function of that name does.
#[inline(always)]
pub(super) fn encode(
    plain: &Words,
    packed: &mut Words,
    outliers: impl Fn(&[Word; COLUMNS], u16) -> u64,
) -> Option<usize> {
    let base = base(plain);
    let mut masks = [0; VALUES / COLUMNS];
    for (mask, row) in masks.iter_mut().zip(plain.as_chunks().0) {
        *mask = outliers(row, base);
    }
    let count = masks.iter().map(|mask| mask.count_ones() as usize).sum::<usize>();
    if count > MOST_EXCEPTIONS {
        return None;
    }
    fold_rows(plain, base, packed);
    packed[BASE_WORD] = base.to_le_bytes();
    let exceptions = &mut packed[BASE_WORD + 1..];
    list_indexes(masks, exceptions);
    for exception in &mut exceptions[..count] {
        let index = u16::from_le_bytes(*exception) & INDEX;
        let value = u16::from_le_bytes(plain[usize::from(index)]);
        let flips = (value.wrapping_sub(base) & !SPARE).wrapping_add(base) ^ value;
        *exception = (flips | index).to_le_bytes();
    }
    exceptions[count..][..ALIGNMENT / 2].fill([0; 2]);
    Some((2 * (BASE_WORD + 1 + count)).next_multiple_of(ALIGNMENT))
}

/// Zeros are left out of the mean, since a few would drag the window off all the other values.
#[inline(always)]
fn base(plain: &Words) -> u16 {
    let (mut total, mut count) = (0u32, 0u16);
    for pair in bytemuck::cast_ref::<_, [[u8; 4]; VALUES / 2]>(plain) {
        let magnitudes = u32::from_le_bytes(*pair) & 0x7fff_7fff;
        total += (magnitudes & 0xffff) + (magnitudes >> 16);
    }
    for value in plain {
        count += u16::from(u16::from_le_bytes(*value) & !SIGN != 0);
    }
    (total / u32::from(count.max(1))).saturating_sub(BELOW_MEAN) as u16
}

/// A bit for each value of a row that lies outside the window.
#[inline(always)]
fn outliers(row: &[Word; COLUMNS], base: u16) -> u64 {
    let mut flags = [0; COLUMNS];
    for (flag, value) in flags.iter_mut().zip(row) {
        *flag = u8::from(u16::from_le_bytes(*value).wrapping_sub(base) & SPARE != 0);
    }
    // The product gathers the low bit of each byte in its top byte.
    let gather =
        |flags: &[u8; 8]| u64::from_le_bytes(*flags).wrapping_mul(0x0102_0408_1020_4080) >> 56;
    flags.as_chunks().0.iter().rev().fold(0, |mask, flags| mask << 8 | gather(flags))
}

/// Writes the index of each set bit, and up to three words of rubbish after them.
#[inline(always)]
fn list_indexes(masks: [u64; VALUES / COLUMNS], list: &mut [Word]) {
    let mut listed = 0;
    for (row, mut mask) in masks.into_iter().enumerate() {
        let mut next = listed;
        listed += mask.count_ones() as usize;
        // Few rows have more than four, so writing four at a time spares a mispredicted branch.
        loop {
            for word in &mut list[next..next + 4] {
                *word = ((row * COLUMNS) as u16 + mask.trailing_zeros() as u16).to_le_bytes();
                mask &= mask.wrapping_sub(1);
            }
            next += 4;
            if mask == 0 {
                break;
            }
        }
    }
}

#[inline(always)]
fn fold_rows(plain: &Words, base: u16, packed: &mut Words) {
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
}

#[inline(always)]
pub(super) fn decode(packed: &[Word], plain: &mut Words) {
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_instruction_set_packs_the_same_bytes_and_unpacks_them() {
        let (mut rng, mut sizes) = (fastrand::Rng::with_seed(1), std::collections::BTreeSet::new());
        for noise in 0..2000 {
            let centre = rng.u16(..0x7000);
            let mut value = || match rng.u16(..4000) < noise {
                true => rng.u16(..) & rng.choice([0x8000, 0xffff]).unwrap(),
                false => (centre + rng.u16(..512)) | rng.u16(..) & SIGN,
            };
            let plain: Words = std::array::from_fn(|_| value().to_le_bytes());
            let mut expected = [[0; 2]; VALUES];
            let size = Codec::PORTABLE.encode(&plain, &mut expected);
            sizes.insert(size);
            for codec in Codec::all() {
                let (mut packed, mut back) = ([[0xee; 2]; VALUES], [[0xee; 2]; VALUES]);
                assert_eq!(codec.encode(&plain, &mut packed), size);
                let Some(size) = size else { continue };
                assert_eq!(packed[..size / 2], expected[..size / 2]);
                codec.decode(&packed[..size / 2], &mut back);
                assert_eq!(back, plain);
            }
        }
        let every_size = (LEAST_BYTES..TILE_BYTES).step_by(ALIGNMENT).map(Some).chain([None]);
        assert_eq!(sizes, every_size.collect());
    }
}
