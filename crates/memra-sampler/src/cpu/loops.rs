//! The loops that touch every logit. Each is written once over fixed-size arrays, and compiled
//! for each instruction set. None leaves the order of a sum to the compiler.

use std::array;

use super::CpuPath;
use crate::arithmetic::{CHUNK, COLUMNS, EXP2, Scale};

/// One build of the loops, which this processor can run.
#[derive(Clone, Copy, Debug)]
pub(super) struct Loops {
    greatest: unsafe fn(&[f32; CHUNK]) -> f32,
    chunk_sum: unsafe fn(&[f32; CHUNK], Scale) -> f32,
    weights: unsafe fn(&[f32], Scale, &mut [f32]),
    weight_from: unsafe fn(&[f32], Scale, f32) -> f32,
    mask: unsafe fn(&mut [f32], &[u32]),
}

macro_rules! build {
    ($($features:literal)?) => {{
        $(#[target_feature(enable = $features)])?
        fn greatest(chunk: &[f32; CHUNK]) -> f32 {
            self::greatest(chunk)
        }
        $(#[target_feature(enable = $features)])?
        fn chunk_sum(chunk: &[f32; CHUNK], scale: Scale) -> f32 {
            self::chunk_sum(chunk, scale)
        }
        $(#[target_feature(enable = $features)])?
        fn weights(logits: &[f32], scale: Scale, into: &mut [f32]) {
            self::weights(logits, scale, into)
        }
        $(#[target_feature(enable = $features)])?
        fn weight_from(logits: &[f32], scale: Scale, floor: f32) -> f32 {
            self::weight_from(logits, scale, floor)
        }
        $(#[target_feature(enable = $features)])?
        fn mask(logits: &mut [f32], words: &[u32]) {
            self::mask(logits, words)
        }
        Loops { greatest, chunk_sum, weights, weight_from, mask }
    }};
}

impl Loops {
    pub(super) const PORTABLE: Self = build!();

    pub(super) fn of(path: CpuPath) -> Option<Self> {
        match path {
            CpuPath::Scalar | CpuPath::Portable => Some(Self::PORTABLE),
            #[cfg(target_arch = "x86_64")]
            CpuPath::Avx2
                if is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") =>
            {
                Some(build!("avx2,fma"))
            }
            #[cfg(target_arch = "x86_64")]
            CpuPath::Avx512 if is_x86_feature_detected!("avx512f") => Some(build!("avx512f")),
            _ => None,
        }
    }

    /// The greatest logit, or +inf if one is NaN.
    pub(super) fn greatest(&self, chunk: &[f32; CHUNK]) -> f32 {
        // SAFETY: `of` found the processor's features.
        unsafe { (self.greatest)(chunk) }
    }

    /// The sum of the weights, in the specified order.
    pub(super) fn chunk_sum(&self, chunk: &[f32; CHUNK], scale: Scale) -> f32 {
        // SAFETY: `of` found the processor's features.
        unsafe { (self.chunk_sum)(chunk, scale) }
    }

    pub(super) fn weights<'a>(
        &self,
        logits: &[f32],
        scale: Scale,
        into: &'a mut [f32],
    ) -> &'a [f32] {
        // SAFETY: `of` found the processor's features.
        unsafe { (self.weights)(logits, scale, into) };
        &into[..logits.len()]
    }

    /// An estimate of the weight of the logits at or above `floor`.
    pub(super) fn weight_from(&self, logits: &[f32], scale: Scale, floor: f32) -> f32 {
        // SAFETY: `of` found the processor's features.
        unsafe { (self.weight_from)(logits, scale, floor) }
    }

    /// Sets the logits whose bits are clear to -inf.
    pub(super) fn mask(&self, logits: &mut [f32], words: &[u32]) {
        // SAFETY: `of` found the processor's features.
        unsafe { (self.mask)(logits, words) }
    }
}

/// `sum + scale.weight(logit)` without branches. Adding `ROUNDER` rounds the depth, and leaves
/// an exponent in the low bits that is biased so that a depth of 64 gives zero.
#[inline(always)]
fn add_weight(sum: f32, logit: f32, scale: Scale) -> f32 {
    const ROUNDER: f32 = 12_582_912.0 + 64.0;
    const BIAS: f32 = (1u64 << 63) as f32;
    let depth = scale.depth(logit);
    let depth = if depth < 64.0 { depth } else { 64.0 };
    let rounded = ROUNDER - depth;
    let fraction = (ROUNDER - rounded) - depth;
    let mut power = EXP2[0] * BIAS;
    for term in &EXP2[1..] {
        power = power.mul_add(fraction, term * BIAS);
    }
    power.mul_add(f32::from_bits(rounded.to_bits() << 23), sum)
}

#[inline(always)]
fn greatest(chunk: &[f32; CHUNK]) -> f32 {
    // As integers, floats order by magnitude, with NaN beyond infinity. These three reductions
    // vectorise on every target, where a float maximum does not.
    let (mut signed, mut least, mut most) = (i32::MIN, u32::MAX, 0);
    for logit in chunk {
        let bits = logit.to_bits();
        (signed, least, most) = (signed.max(bits as i32), least.min(bits), most.max(bits));
    }
    let top = f32::from_bits(if signed >= 0 { signed as u32 } else { least });
    if top.is_nan() || f32::from_bits(most).is_nan() { f32::INFINITY } else { top }
}

#[inline(always)]
fn chunk_sum(chunk: &[f32; CHUNK], scale: Scale) -> f32 {
    let mut columns = [0.0; COLUMNS];
    for (at, sum) in columns.iter_mut().enumerate() {
        for row in 0..CHUNK / COLUMNS {
            *sum = add_weight(*sum, chunk[row * COLUMNS + at], scale);
        }
    }
    let sums = pairs::<8>(&pairs::<16>(&pairs::<32>(&pairs::<64>(&columns))));
    pairs::<1>(&pairs::<2>(&pairs::<4>(&sums)))[0]
}

#[inline(always)]
fn pairs<const N: usize>(sums: &[f32]) -> [f32; N] {
    array::from_fn(|at| sums[2 * at] + sums[2 * at + 1])
}

#[inline(always)]
fn weights(logits: &[f32], scale: Scale, into: &mut [f32]) {
    for (weight, &logit) in into.iter_mut().zip(logits) {
        *weight = add_weight(0.0, logit, scale);
    }
}

#[inline(always)]
fn weight_from(logits: &[f32], scale: Scale, floor: f32) -> f32 {
    let mut sums = [0.0; COLUMNS];
    for row in logits.chunks(COLUMNS) {
        for (sum, &logit) in sums.iter_mut().zip(row) {
            *sum = add_weight(*sum, if logit >= floor { logit } else { f32::NEG_INFINITY }, scale);
        }
    }
    let sums: [f32; 16] = array::from_fn(|at| (0..8).map(|part| sums[part * 16 + at]).sum());
    sums.iter().sum()
}

#[inline(always)]
fn mask(logits: &mut [f32], words: &[u32]) {
    for (logits, word) in logits.chunks_mut(32).zip(words) {
        for (bit, logit) in logits.iter_mut().enumerate() {
            *logit = if word >> bit & 1 == 1 { *logit } else { f32::NEG_INFINITY };
        }
    }
}
