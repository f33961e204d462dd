//! The rows that the sampler and its peers are timed on.

use std::f64::consts::TAU;

/// A kind of row.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Kind {
    /// Peaked: Zipf's law over a permutation of the tokens, with a little noise.
    Zipf,
    /// Normal, with a standard deviation of 2.
    Flat,
}

impl Kind {
    /// Writes row number `row`, whose length is the vocabulary.
    pub(crate) fn fill(self, row: u64, logits: &mut [f32]) {
        let vocabulary = logits.len() as u64;
        for (id, logit) in (0..).zip(logits) {
            let noise = normal(row << 32 | id);
            *logit = match self {
                Self::Flat => 2.0 * noise,
                Self::Zipf => {
                    let rank = (id * 48_271 + row * 7919 + 12_345) % vocabulary;
                    let exponent = 1.2 + 0.2 * ((row + 2) % 5) as f64;
                    20.0 - exponent * (rank as f64).ln_1p() + 0.3 * noise
                }
            } as f32;
        }
    }
}

/// SplitMix64, then Box and Muller's transform.
fn normal(counter: u64) -> f64 {
    let mut bits = (counter + 1).wrapping_mul(0x9E37_79B9_7F4A_7C15);
    bits = (bits ^ bits >> 30).wrapping_mul(0xBF58_476D_1CE4_E5B9);
    bits = (bits ^ bits >> 27).wrapping_mul(0x94D0_49BB_1331_11EB);
    bits ^= bits >> 31;
    let uniform = |half: u64| (f64::from(half as u32) + 0.5) / 4_294_967_296.0;
    (-2.0 * uniform(bits >> 32).ln()).sqrt() * (TAU * uniform(bits)).cos()
}
