//! The tile codec for AVX-512 and AVX2.
//!
//! The compiler vectorises all of it except the step from comparisons to a mask of bits.

use std::arch::x86_64::*;

use super::codec::{self, COLUMNS, Codec, SPARE, Word, Words};

/// Those that this CPU runs, fastest first.
pub(super) fn codecs() -> impl Iterator<Item = Codec> {
    let bits = is_x86_feature_detected!("bmi1") && is_x86_feature_detected!("popcnt");
    let avx512 = Codec { encode: encode_avx512, decode: decode_avx512 };
    let avx2 = Codec { encode: encode_avx2, decode: decode_avx2 };
    let avx512 = (bits && is_x86_feature_detected!("avx512bw")).then_some(avx512);
    avx512.into_iter().chain((bits && is_x86_feature_detected!("avx2")).then_some(avx2))
}

#[target_feature(enable = "avx512bw,bmi1,popcnt")]
fn encode_avx512(plain: &Words, packed: &mut Words) -> Option<usize> {
    codec::encode(plain, packed, |row: &[Word; COLUMNS], base| {
        let (base, spare) = (_mm512_set1_epi16(base as i16), _mm512_set1_epi16(SPARE as i16));
        let outside = |values| _mm512_test_epi16_mask(_mm512_sub_epi16(values, base), spare);
        let [low, high]: [__m512i; 2] = bytemuck::cast(*row);
        u64::from(outside(low)) | u64::from(outside(high)) << 32
    })
}

#[target_feature(enable = "avx2,bmi1,popcnt")]
fn encode_avx2(plain: &Words, packed: &mut Words) -> Option<usize> {
    codec::encode(plain, packed, |row: &[Word; COLUMNS], base| {
        let (base, spare) = (_mm256_set1_epi16(base as i16), _mm256_set1_epi16(SPARE as i16));
        let spare_bits = |values| _mm256_and_si256(_mm256_sub_epi16(values, base), spare);
        let outside = |first, second| {
            // Narrowing interleaves the halves of the two vectors, which the permutation undoes.
            let bytes = _mm256_packs_epi16(spare_bits(first), spare_bits(second));
            let bytes = _mm256_permute4x64_epi64::<0b11_01_10_00>(bytes);
            _mm256_movemask_epi8(_mm256_cmpgt_epi8(bytes, _mm256_setzero_si256())) as u32
        };
        let [a, b, c, d]: [__m256i; 4] = bytemuck::cast(*row);
        u64::from(outside(a, b)) | u64::from(outside(c, d)) << 32
    })
}

#[target_feature(enable = "avx512bw")]
fn decode_avx512(packed: &[Word], plain: &mut Words) {
    codec::decode(packed, plain);
}

#[target_feature(enable = "avx2")]
fn decode_avx2(packed: &[Word], plain: &mut Words) {
    codec::decode(packed, plain);
}
