//! The arithmetic that `docs/sampler.md` specifies. CUDA twin: `kernels/sampler/arithmetic.cuh`.

/// The name of the arithmetic that turns a seed, a position, settings and logits into a token.
///
/// Every path of every release with the same name draws the same token.
pub const ARITHMETIC: &str = "memra-sampler-1";

/// The largest vocabulary: 2²⁴ tokens.
pub const MAX_VOCABULARY: usize = 1 << 24;

pub(crate) const CHUNK: usize = 512;
pub(crate) const COLUMNS: usize = 128;
pub(crate) const PROPOSALS: u64 = 32;
pub(crate) const MASS_OF_ONE: f32 = (1u64 << 39) as f32;

// What each random word after the proposals' is for.
pub(crate) const PICK_WORD: u64 = 2 * PROPOSALS;
pub(crate) const XTC_WORD: u64 = PICK_WORD + 1;
pub(crate) const RESIDUAL_WORDS: u64 = XTC_WORD + 1;
pub(crate) const ACCEPTANCE_WORDS: u64 = RESIDUAL_WORDS + 2;

const LAST_ID: u32 = MAX_VOCABULARY as u32 - 1;

/// 2ˣ for x in [-½, ½], highest power first.
pub(crate) const EXP2: [f32; 6] =
    [0.0013264758, 0.009671523, 0.05550734, 0.24022242, f32::from_bits(0x3F31_7215), 1.0];

/// A token's rank as one integer: the greater key ranks first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(transparent)]
pub(crate) struct Key(u64);

impl Key {
    /// Stands for no token.
    pub(crate) const NONE: Self = Self(0);
    /// At or below every finite logit, and above -inf.
    pub(crate) const LOWEST: Self = Self(0x0080_0000 << 24);

    pub(crate) fn new(logit: f32, id: usize) -> Self {
        let bits = (logit + 0.0).to_bits();
        let ordinal = if bits >> 31 == 1 { !bits } else { bits | 1 << 31 };
        Self(u64::from(ordinal) << 24 | u64::from(LAST_ID - id as u32))
    }

    pub(crate) fn logit(self) -> f32 {
        let ordinal = (self.0 >> 24) as u32;
        f32::from_bits(if ordinal >> 31 == 1 { ordinal ^ 1 << 31 } else { !ordinal })
    }

    pub(crate) fn id(self) -> u32 {
        LAST_ID - (self.0 as u32 & LAST_ID)
    }
}

/// Turns logits into weights relative to `top`.
#[derive(Clone, Copy, Debug, Default, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub(crate) struct Scale {
    pub(crate) top: f32,
    pub(crate) per_logit: f32,
}

impl Scale {
    /// How many times the weight halves between the top and this logit.
    #[inline(always)]
    pub(crate) fn depth(self, logit: f32) -> f32 {
        (self.top - logit) * self.per_logit
    }

    pub(crate) fn weight(self, logit: f32) -> f32 {
        let depth = self.depth(logit);
        let whole = depth.round_ties_even();
        if whole >= 64.0 {
            return 0.0;
        }
        let fraction = whole - depth;
        let power = EXP2[1..].iter().fold(EXP2[0], |power, &term| power.mul_add(fraction, term));
        power / (1u64 << whole as u32) as f32
    }

    /// The depth as a whole number of 2⁻¹⁸ths, for sums that must not depend on their order.
    pub(crate) fn fixed_depth(self, logit: f32) -> u32 {
        ((self.depth(logit) * (1 << 18) as f32) as u32).min((1 << 24) - 1)
    }

    pub(crate) fn mass(self, logit: f32) -> u64 {
        mass(self.weight(logit))
    }
}

pub(crate) fn mass(weight: f32) -> u64 {
    // Through i64, which is one instruction everywhere. No mass reaches 2⁴⁹.
    (weight * MASS_OF_ONE) as i64 as u64
}

/// The mass of a chunk whose greatest logit weighs `peak`, and whose weights relative to that
/// logit add up to `sum`.
pub(crate) fn chunk_mass(peak: f32, sum: f32) -> u64 {
    if mass(peak) == 0 { 0 } else { mass(peak * sum) }
}

/// `total` times a share in units of 2⁻⁶⁴, rounded down.
pub(crate) fn portion(total: u64, share: u64) -> u64 {
    ((u128::from(total) * u128::from(share)) >> 64) as u64
}

/// The first index at which the running sum of `masses` exceeds `point`, which is under their sum.
pub(crate) fn passing(masses: impl IntoIterator<Item = u64>, point: u64) -> usize {
    let mut sum = 0;
    let within = |mass: &u64| {
        sum += mass;
        sum <= point
    };
    masses.into_iter().take_while(within).count()
}

/// Picks an index in proportion to its mass.
pub(crate) fn pick(masses: impl Iterator<Item = u64> + Clone, word: u64) -> usize {
    passing(masses.clone(), portion(masses.sum(), word))
}

/// The random words of one seed and position.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Random(u64);

impl Random {
    const GAMMA: u64 = 0x9E37_79B9_7F4A_7C15;

    pub(crate) fn new(seed: u64, position: u64) -> Self {
        let stream = mix(seed.wrapping_add(Self::GAMMA));
        Self(mix(stream.wrapping_add(position.wrapping_mul(Self::GAMMA))))
    }

    pub(crate) fn word(self, index: u64) -> u64 {
        mix(self.0.wrapping_add((index + 1).wrapping_mul(Self::GAMMA)))
    }
}

/// SplitMix64's output function.
fn mix(z: u64) -> u64 {
    let z = (z ^ z >> 30).wrapping_mul(0xBF58_476D_1CE4_E5B9);
    let z = (z ^ z >> 27).wrapping_mul(0x94D0_49BB_1331_11EB);
    z ^ z >> 31
}

/// -log₂ of a value in (0, 1], a bit at a time, because platforms' logarithms differ.
pub(crate) fn halvings(value: f32) -> f32 {
    let (mut rest, mut count) = (f64::from(value), 0.0f64);
    while rest < 1.0 {
        (rest, count) = (rest * 2.0, count + 1.0);
    }
    for bit in 1..=48 {
        rest *= rest;
        if rest >= 2.0 {
            (rest, count) = (rest / 2.0, count - 1.0 / (1u64 << bit) as f64);
        }
    }
    count as f32
}

/// The natural logarithm of a positive, normal value, by a series, because platforms' differ.
pub(crate) fn ln(value: f64) -> f64 {
    let bits = value.to_bits();
    let fraction = f64::from_bits(bits << 12 >> 12 | 1023 << 52);
    let s = (fraction - 1.0) / (fraction + 1.0);
    let odds = (0..18).rev().map(|term| f64::from(2 * term + 1));
    let series = odds.fold(0.0, |series, odd| series * (s * s) + 2.0 / odd);
    f64::from((bits >> 52) as i32 - 1023) * std::f64::consts::LN_2 + s * series
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_weight_is_within_three_parts_in_ten_million() {
        let scale = Scale { top: 0.0, per_logit: 1.0 };
        for step in 0..630_000 {
            let logit = step as f32 * -1e-4;
            let error = f64::from(scale.weight(logit)) / f64::from(logit).exp2() - 1.0;
            assert!(error.abs() < 3e-7, "{error} at {logit}");
        }
        assert_eq!([0.0, -3.0, f32::NEG_INFINITY].map(|x| scale.weight(x)), [1.0, 0.125, 0.0]);
    }

    #[test]
    fn the_logarithm_is_the_platforms_to_within_rounding() {
        for value in (0..17_000).map(|step| 1.001f64.powi(step)) {
            assert!((ln(value) - value.ln()).abs() <= 1e-15 * value.ln(), "{value}");
        }
    }

    #[test]
    fn halvings_are_the_negative_logarithm() {
        for value in [1.0, 0.5, 0.3, 0.999_999, 0.02, 1e-30, 1e-45] {
            assert_eq!(halvings(value), -f64::from(value).log2() as f32);
        }
    }
}
