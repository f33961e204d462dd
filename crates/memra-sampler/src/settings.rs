use std::f64::consts::LOG2_E;

use crate::arithmetic::{MAX_VOCABULARY, halvings};
use crate::{Error, Result};

/// How a request's tokens are drawn. The default draws from the plain softmax, with seed 0.
///
/// The steps run in this order: mask, logit bias, repetition, frequency and presence penalties,
/// temperature, top-k, top-p, min-p. Values are checked when a [`Request`](crate::Request) or a
/// slot takes them.
#[derive(Clone, Copy, Debug, PartialEq)]
#[must_use]
pub struct Settings {
    seed: u64,
    temperature: f32,
    top_k: usize,
    top_p: f32,
    min_p: f32,
    repetition: f32,
    frequency: f32,
    presence: f32,
    window: usize,
}

impl Default for Settings {
    fn default() -> Self {
        Self::new()
    }
}

impl Settings {
    /// Temperature 1, with every filter and penalty off.
    pub const fn new() -> Self {
        Self {
            seed: 0,
            temperature: 1.0,
            top_k: 0,
            top_p: 1.0,
            min_p: 0.0,
            repetition: 1.0,
            frequency: 0.0,
            presence: 0.0,
            window: usize::MAX,
        }
    }

    /// With the request's position, the seed is all the randomness there is. Give each request
    /// its own.
    pub const fn seed(self, seed: u64) -> Self {
        Self { seed, ..self }
    }

    /// Divides the logits. 0 is greedy; it must not be negative or NaN.
    pub const fn temperature(self, temperature: f32) -> Self {
        Self { temperature, ..self }
    }

    /// Keeps exactly the `k` highest logits, with ties going to the lower id. 0 keeps all.
    pub const fn top_k(self, k: usize) -> Self {
        Self { top_k: k, ..self }
    }

    /// Keeps the shortest ranked prefix whose mass reaches `p` of what top-k kept. In (0, 1].
    pub const fn top_p(self, p: f32) -> Self {
        Self { top_p: p, ..self }
    }

    /// Keeps the tokens that are at least `p` times as likely as the likeliest. In [0, 1].
    pub const fn min_p(self, p: f32) -> Self {
        Self { min_p: p, ..self }
    }

    /// Divides the positive logits of the tokens in the window and multiplies the negative ones,
    /// once for each id. Finite and above 0.
    pub const fn repetition_penalty(self, penalty: f32) -> Self {
        Self { repetition: penalty, ..self }
    }

    /// Subtracted from a logit for each time its token is in the window, outside the prompt.
    pub const fn frequency_penalty(self, penalty: f32) -> Self {
        Self { frequency: penalty, ..self }
    }

    /// Subtracted from a logit if its token is in the window, outside the prompt.
    pub const fn presence_penalty(self, penalty: f32) -> Self {
        Self { presence: penalty, ..self }
    }

    /// Makes the penalties count only the last `tokens` ids of the history, instead of all.
    pub const fn penalty_window(self, tokens: usize) -> Self {
        Self { window: tokens, ..self }
    }

    pub(crate) fn compile(self) -> Result<Rules> {
        let Self { temperature, top_p, min_p, repetition, frequency, presence, .. } = self;
        let check = |name, value, expected, valid: bool| {
            if valid { Ok(()) } else { Err(Error::Setting { name, value, expected }) }
        };
        check("temperature", temperature, "0 or more", temperature >= 0.0)?;
        check("top-p", top_p, "in (0, 1]", top_p > 0.0 && top_p <= 1.0)?;
        check("min-p", min_p, "in [0, 1]", (0.0..=1.0).contains(&min_p))?;
        let positive = repetition > 0.0 && repetition.is_finite();
        check("the repetition penalty", repetition, "finite and above 0", positive)?;
        check("the frequency penalty", frequency, "finite", frequency.is_finite())?;
        check("the presence penalty", presence, "finite", presence.is_finite())?;

        let penalised = self.window > 0 && (repetition, frequency, presence) != (1.0, 0.0, 0.0);
        let mut rules = Rules {
            seed: self.seed,
            repetition,
            frequency,
            presence,
            window: u32::try_from(self.window).unwrap_or(u32::MAX),
            penalised: penalised.into(),
            ..Rules::RAW
        };
        if temperature == 0.0 {
            return Ok(Rules { top_k: 1, ..rules });
        }
        rules.scale = ((LOG2_E / f64::from(temperature)) as f32).clamp(MIN_SCALE, f32::MAX);
        rules.top_k = self.top_k.min(MAX_VOCABULARY) as u32;
        if top_p < 1.0 {
            // Half a unit in the last place lower, so that 0.1 of ten equal tokens is one of them
            // although the nearest f32 is above a tenth.
            rules.top_p = (f64::from(top_p) * ((1u128 << 64) - (1 << 40)) as f64) as u64;
        }
        if min_p > 0.0 {
            rules.max_depth = halvings(min_p);
        }
        Ok(rules)
    }
}

/// 2⁻¹⁰⁰: -inf must weigh nothing even at an infinite temperature.
const MIN_SCALE: f32 = 1.0 / (1u128 << 100) as f32;

/// Checked settings, in the form that the arithmetic and the kernels use.
#[derive(Clone, Copy, Debug, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub(crate) struct Rules {
    pub(crate) seed: u64,
    /// In units of 2⁻⁶⁴. All ones is off.
    pub(crate) top_p: u64,
    pub(crate) scale: f32,
    /// 0 keeps all, and greedy is 1.
    pub(crate) top_k: u32,
    /// Min-p. Infinity is off.
    pub(crate) max_depth: f32,
    pub(crate) repetition: f32,
    pub(crate) frequency: f32,
    pub(crate) presence: f32,
    pub(crate) window: u32,
    pub(crate) penalised: u32,
}

impl Rules {
    /// The model's own distribution.
    pub(crate) const RAW: Self = Self {
        seed: 0,
        top_p: u64::MAX,
        scale: LOG2_E as f32,
        top_k: 0,
        max_depth: f32::INFINITY,
        repetition: 1.0,
        frequency: 0.0,
        presence: 0.0,
        window: 0,
        penalised: 0,
    };

    /// Turns off a top-k that keeps the whole vocabulary.
    pub(crate) fn for_vocabulary(self, vocabulary: usize) -> Self {
        Self { top_k: if self.top_k as usize >= vocabulary { 0 } else { self.top_k }, ..self }
    }

    pub(crate) fn top_p(&self) -> Option<u64> {
        (self.top_p != u64::MAX).then_some(self.top_p)
    }

    pub(crate) fn is_filtered(&self) -> bool {
        self.top_k > 0 || self.top_p().is_some() || self.max_depth.is_finite()
    }

    pub(crate) fn is_penalised(&self) -> bool {
        self.penalised != 0
    }
}
