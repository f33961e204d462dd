//! The checksum's inner loop for AVX-512 and AVX2.
//!
//! Both multiply the low halves of 64-bit lanes, so each vector takes two products: the even
//! words, then the odd ones shifted down.

use std::arch::x86_64::*;

use super::{WordLoop, portable};

const AHEAD: usize = 2048;

pub(super) fn word_loops() -> impl Iterator<Item = WordLoop> {
    let avx512 = is_x86_feature_detected!("avx512f").then_some(avx512 as WordLoop);
    let avx2 = is_x86_feature_detected!("avx2").then_some(avx2 as WordLoop);
    avx512.into_iter().chain(avx2)
}

macro_rules! word_loop {
    ($name:ident, $feature:literal, $vector:ty, $add:ident, $multiply:ident, $shift:ident) => {
        #[target_feature(enable = $feature)]
        unsafe fn $name(to: *mut u8, from: *const u8, keys: &[u32]) -> u64 {
            const BYTES: usize = size_of::<$vector>();
            let (vectors, rest) = keys.as_chunks::<{ BYTES / 4 }>();
            let mut sums: $vector = bytemuck::cast([0u8; BYTES]);
            // SAFETY: the caller vouches for a word for each key on both sides.
            unsafe {
                for (index, keys) in vectors.iter().enumerate() {
                    let words = from.cast::<$vector>().add(index).read_unaligned();
                    // The hardware's own prefetcher stops at the end of each small page.
                    _mm_prefetch::<_MM_HINT_T0>(from.wrapping_add(index * BYTES + AHEAD).cast());
                    if !to.is_null() {
                        _mm_prefetch::<_MM_HINT_T0>(to.wrapping_add(index * BYTES + AHEAD).cast());
                        to.cast::<$vector>().add(index).write_unaligned(words);
                    }
                    let keys: $vector = bytemuck::cast(*keys);
                    let odd = $multiply($shift::<32>(words), $shift::<32>(keys));
                    sums = $add(sums, $add($multiply(words, keys), odd));
                }
                let done = vectors.len() * BYTES;
                let to = if to.is_null() { to } else { to.add(done) };
                let tail = if rest.is_empty() { 0 } else { portable(to, from.add(done), rest) };
                let lanes: [u64; BYTES / 8] = bytemuck::cast(sums);
                lanes.into_iter().fold(tail, u64::wrapping_add)
            }
        }
    };
}

word_loop!(avx512, "avx512f", __m512i, _mm512_add_epi64, _mm512_mul_epu32, _mm512_srli_epi64);
word_loop!(avx2, "avx2", __m256i, _mm256_add_epi64, _mm256_mul_epu32, _mm256_srli_epi64);
