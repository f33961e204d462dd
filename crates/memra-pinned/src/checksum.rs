//! The page checksum. CUDA twin: `kernels/checksum.cuh`.

#[cfg(target_arch = "x86_64")]
mod x86;

use std::fmt;
use std::iter::Sum;
use std::ops::{Add, AddAssign};

const SPAN_BYTES: usize = 4096;
const SPAN_WORDS: usize = SPAN_BYTES / 4;

/// A 64-bit check on a page's bytes and where they sit, the same on every CPU and GPU.
///
/// A page is read as little-endian 32-bit words, in spans of 4,096 bytes. Each word is multiplied
/// by an odd 32-bit key for its place in the span and by an odd 64-bit key for the span, and the
/// products are added modulo 2^64. The sum is linear in the bytes, so a page can be cut at any byte
/// and its pieces added in any order.
///
/// Every single-bit flip changes it, and so does any change within one word or a swap of two words
/// of a span. Unrelated contents collide with odds near 2^-64; the worst pattern, flips of only the
/// top bits of words, near 2^-32. It guards against faults, not against an adversary.
///
/// ```
/// use memra_pinned::Checksum;
///
/// let whole = Checksum::of(b"attention", 0);
/// assert_eq!(whole, Checksum::of(b"tion", 5) + Checksum::of(b"atten", 0));
/// assert_ne!(whole, Checksum::of(b"tion", 0) + Checksum::of(b"atten", 4));
/// ```
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(transparent)]
pub struct Checksum(u64);

impl Checksum {
    /// The checksum of `bytes`, which start `position` bytes into their page.
    pub fn of(bytes: &[u8], position: u64) -> Self {
        // SAFETY: the source is a slice, and nothing is written.
        unsafe { Self::carry(std::ptr::null_mut(), bytes.as_ptr(), bytes.len(), position) }
    }

    /// The checksum as a number, for storing.
    pub const fn to_bits(self) -> u64 {
        self.0
    }

    /// The inverse of [`to_bits`](Self::to_bits).
    pub const fn from_bits(bits: u64) -> Self {
        Self(bits)
    }

    /// Sums `bytes` bytes and, unless `to` is null, copies them in the same pass.
    ///
    /// # Safety
    ///
    /// The ranges must be valid and must not overlap.
    pub(crate) unsafe fn carry(to: *mut u8, from: *const u8, bytes: usize, position: u64) -> Self {
        let words = word_loops().next().unwrap_or(portable);
        // SAFETY: the caller vouches for the ranges, and this CPU runs the loop.
        unsafe { Self::carry_with(words, to, from, bytes, position) }
    }

    unsafe fn carry_with(
        words: WordLoop,
        to: *mut u8,
        from: *const u8,
        bytes: usize,
        position: u64,
    ) -> Self {
        let mut total = Self(0);
        let mut done = 0;
        while done < bytes {
            let at = position.wrapping_add(done as u64);
            let in_span = (at % SPAN_BYTES as u64) as usize;
            let keys = &WORD_KEYS[in_span / 4..];
            let whole_words =
                if at.is_multiple_of(4) { keys.len().min((bytes - done) / 4) } else { 0 };
            // SAFETY: `done` and the words or the byte after it are within both ranges.
            let sum = unsafe {
                let to = if to.is_null() { to } else { to.add(done) };
                if whole_words > 0 {
                    words(to, from.add(done), &keys[..whole_words])
                } else {
                    let byte = from.add(done).read();
                    if !to.is_null() {
                        to.write(byte);
                    }
                    (u64::from(byte) << (at % 4 * 8)) * u64::from(keys[0])
                }
            };
            total += Self(sum.wrapping_mul(span_key(at)));
            done += (whole_words * 4).max(1);
        }
        total
    }
}

/// Reads a word for each key, copies it unless the destination is null, and adds up word × key.
type WordLoop = unsafe fn(to: *mut u8, from: *const u8, keys: &[u32]) -> u64;

/// The vector loops that this CPU runs, fastest first.
fn word_loops() -> impl Iterator<Item = WordLoop> {
    #[cfg(target_arch = "x86_64")]
    return x86::word_loops();
    #[cfg(not(target_arch = "x86_64"))]
    std::iter::empty()
}

/// Written so that the compiler vectorises it for NEON and SSE2.
unsafe fn portable(to: *mut u8, from: *const u8, keys: &[u32]) -> u64 {
    // SAFETY: the caller vouches for a word for each key on both sides.
    let words = unsafe {
        if !to.is_null() {
            std::ptr::copy_nonoverlapping(from, to, keys.len() * 4);
        }
        std::slice::from_raw_parts(from.cast::<[u8; 4]>(), keys.len())
    };
    let terms = words
        .iter()
        .zip(keys)
        .map(|(word, key)| u64::from(u32::from_le_bytes(*word)) * u64::from(*key));
    terms.fold(0, u64::wrapping_add)
}

/// Each step is a bijection on 31 bits, so the keys all differ.
static WORD_KEYS: [u32; SPAN_WORDS] = {
    const LOW_31: u32 = 0x7fff_ffff;
    let mut keys = [0; SPAN_WORDS];
    let mut word = 0;
    while word < SPAN_WORDS {
        let x = (word as u32 + 1).wrapping_mul(0x2c1b_3c6d) & LOW_31;
        let x = (x ^ x >> 15).wrapping_mul(0x297a_2d39) & LOW_31;
        keys[word] = (x ^ x >> 14) << 1 | 1;
        word += 1;
    }
    keys
};

fn span_key(position: u64) -> u64 {
    let x = (position / SPAN_BYTES as u64 + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    let x = (x ^ x >> 32).wrapping_mul(0xd6e8_feb8_6659_fd93);
    (x ^ x >> 32) | 1
}

impl Add for Checksum {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self(self.0.wrapping_add(other.0))
    }
}

impl AddAssign for Checksum {
    fn add_assign(&mut self, other: Self) {
        *self = *self + other;
    }
}

impl Sum for Checksum {
    fn sum<I: Iterator<Item = Self>>(parts: I) -> Self {
        parts.fold(Self(0), Add::add)
    }
}

impl fmt::Debug for Checksum {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Checksum({:016x})", self.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn by_definition(bytes: &[u8], position: u64) -> Checksum {
        let term = |(at, byte): (u64, &u8)| {
            let key = u64::from(WORD_KEYS[at as usize % SPAN_BYTES / 4]);
            Checksum(((u64::from(*byte) << (at % 4 * 8)) * key).wrapping_mul(span_key(at)))
        };
        (position..).zip(bytes).map(term).sum()
    }

    #[test]
    fn every_loop_copies_and_sums_as_the_definition_says() {
        let mut rng = fastrand::Rng::with_seed(1);
        for words in word_loops().chain([portable as WordLoop]) {
            for _ in 0..300 {
                let from: Vec<u8> = (0..rng.usize(..10_000)).map(|_| rng.u8(..)).collect();
                let (mut to, position) = (vec![0; from.len() + 1], rng.u64(..1 << 40));
                for to in [to.as_mut_ptr(), std::ptr::null_mut()] {
                    // SAFETY: both vectors hold that many bytes.
                    let sum = unsafe {
                        Checksum::carry_with(words, to, from.as_ptr(), from.len(), position)
                    };
                    assert_eq!(sum, by_definition(&from, position));
                }
                assert_eq!(to, [&from[..], &[0]].concat());
            }
        }
    }

    #[test]
    fn word_keys_are_odd_and_distinct() {
        let distinct: std::collections::HashSet<_> = WORD_KEYS.iter().collect();
        assert_eq!(distinct.len(), SPAN_WORDS);
        assert!(WORD_KEYS.iter().all(|key| key % 2 == 1));
    }
}
