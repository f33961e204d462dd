use std::hash::{BuildHasher, RandomState};
use std::process;
use std::time::SystemTime;

use crate::Report;

/// How a request's tokens are drawn. The default draws from the plain softmax, with seed 0.
///
/// The steps run in this order: mask, logit bias, repetition, frequency and presence penalties,
/// DRY, bans, temperature, top-n-sigma, top-k, typical, top-p, min-p, XTC. Values are checked when
/// a [`Request`](crate::Request) or a slot takes them.
///
/// Each setting has a getter with `get_` before its name. With the `serde` feature, the keys are
/// the settings' names: one that is missing has its default, and an unknown one is refused.
#[derive(Clone, Copy, Debug, PartialEq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[cfg_attr(feature = "serde", serde(default, deny_unknown_fields))]
#[must_use]
pub struct Settings {
    seed: u64,
    temperature: f32,
    top_n_sigma: f32,
    top_k: usize,
    typical_p: f32,
    top_p: f32,
    min_p: f32,
    xtc_probability: f32,
    xtc_threshold: f32,
    repetition_penalty: f32,
    frequency_penalty: f32,
    presence_penalty: f32,
    /// `None` is the whole history, here and in `dry_window`.
    penalty_window: Option<usize>,
    dry_multiplier: f32,
    dry_base: f32,
    dry_allowed_length: usize,
    dry_window: Option<usize>,
    min_tokens: usize,
    logprobs: Option<Report>,
    acceptance: Acceptance,
}

/// How a verification decides on a request's drafts. Either way, the tokens follow the
/// distribution that plain decoding draws from.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[cfg_attr(feature = "serde", serde(rename_all = "snake_case"))]
#[non_exhaustive]
pub enum Acceptance {
    /// A draft is accepted if plain decoding would have drawn it, so the reply is the seed's own
    /// whatever the drafts are.
    #[default]
    ExactMatch,
    /// Rejection sampling from the drafts' probabilities. It accepts more, and the reply depends on
    /// the drafts as well as on the seed. Drafts with no probabilities are matched exactly.
    Rejection,
}

impl Default for Settings {
    fn default() -> Self {
        Self::new()
    }
}

/// Writes a setter and a getter for each field that holds its value as it is given.
macro_rules! accessors {
    ($($(#[$doc:meta])* $name:ident, $getter:ident($value:ident: $type:ty);)*) => {$(
        $(#[$doc])*
        pub const fn $name(self, $value: $type) -> Self {
            Self { $name: $value, ..self }
        }

        #[doc = concat!("The value of [`", stringify!($name), "`](Self::", stringify!($name), ").")]
        pub const fn $getter(&self) -> $type {
            self.$name
        }
    )*};
}

impl Settings {
    /// Temperature 1, with every filter and penalty off.
    pub const fn new() -> Self {
        Self {
            seed: 0,
            temperature: 1.0,
            top_n_sigma: 0.0,
            top_k: 0,
            typical_p: 1.0,
            top_p: 1.0,
            min_p: 0.0,
            xtc_probability: 0.0,
            xtc_threshold: 0.1,
            repetition_penalty: 1.0,
            frequency_penalty: 0.0,
            presence_penalty: 0.0,
            penalty_window: None,
            dry_multiplier: 0.0,
            dry_base: 1.75,
            dry_allowed_length: 2,
            dry_window: None,
            min_tokens: 0,
            logprobs: None,
            acceptance: Acceptance::ExactMatch,
        }
    }

    /// Picks a new seed at random, for a request that came without one. Read it back with
    /// [`get_seed`](Self::get_seed) to make the reply reproducible.
    ///
    /// It is under 2⁵³, so that it survives JSON, and is not for use as a secret.
    pub fn fresh_seed(self) -> Self {
        // The hasher's keys are random and change with each call, but a fork inherits them.
        self.seed(RandomState::new().hash_one((process::id(), SystemTime::now())) >> 11)
    }

    accessors! {
        /// With the request's position, the seed is all the randomness there is. Give each request
        /// its own, or ask for a [`fresh_seed`](Self::fresh_seed).
        seed, get_seed(seed: u64);

        /// Divides the logits. 0 is greedy; it must not be negative or NaN.
        temperature, get_temperature(temperature: f32);

        /// Keeps the logits that are within `n` standard deviations of the greatest. Finite, and 0
        /// keeps all.
        top_n_sigma, get_top_n_sigma(n: f32);

        /// Keeps exactly the `k` highest logits, with ties going to the lower id. 0 keeps all.
        top_k, get_top_k(k: usize);

        /// Keeps the tokens whose surprisal is nearest to the entropy, until their mass passes `p`.
        /// In [0, 1], and 1 keeps all.
        typical_p, get_typical_p(p: f32);

        /// Keeps the shortest ranked prefix whose mass reaches `p` of what the filters before it
        /// kept. In (0, 1].
        top_p, get_top_p(p: f32);

        /// Keeps the tokens that are at least `p` times as likely as the likeliest. In [0, 1].
        min_p, get_min_p(p: f32);

        /// The share of draws that XTC applies to. In [0, 1], and 0 by default.
        xtc_probability, get_xtc_probability(probability: f32);

        /// XTC drops every token that has at least this probability, except the least likely of
        /// them. In [0, 1], and 0.1 by default.
        xtc_threshold, get_xtc_threshold(threshold: f32);

        /// Divides the positive logits of the tokens in the window and multiplies the negative
        /// ones, once for each id. Finite and above 0.
        repetition_penalty, get_repetition_penalty(penalty: f32);

        /// Subtracted from a logit for each time its token is in the window, outside the prompt.
        frequency_penalty, get_frequency_penalty(penalty: f32);

        /// Subtracted from a logit if its token is in the window, outside the prompt.
        presence_penalty, get_presence_penalty(penalty: f32);

        /// DRY subtracts this from the logit of a token that would extend a repeat of the allowed
        /// length. Finite and not negative, and 0 turns DRY off.
        dry_multiplier, get_dry_multiplier(multiplier: f32);

        /// How many times DRY's penalty grows with each further token of a repeat. Finite and at
        /// least 1, and 1.75 by default.
        dry_base, get_dry_base(base: f32);

        /// The shortest repeat that DRY penalises a token for extending: 2 by default, up to
        /// [`MAX_REPEAT`](crate::MAX_REPEAT).
        dry_allowed_length, get_dry_allowed_length(tokens: usize);

        /// Bans the request's [stop tokens](crate::Request::with_stop_tokens) until this many
        /// tokens follow the prompt.
        min_tokens, get_min_tokens(tokens: usize);

        /// How drafts are accepted in a verification.
        acceptance, get_acceptance(acceptance: Acceptance);
    }

    /// Makes the penalties count only the last `tokens` ids of the history, instead of all.
    pub const fn penalty_window(self, tokens: usize) -> Self {
        Self { penalty_window: limited(tokens), ..self }
    }

    /// The value of [`penalty_window`](Self::penalty_window), which is `usize::MAX` by default.
    pub const fn get_penalty_window(&self) -> usize {
        unlimited(self.penalty_window)
    }

    /// Makes DRY search only the last `tokens` ids of the history, instead of all.
    pub const fn dry_window(self, tokens: usize) -> Self {
        Self { dry_window: limited(tokens), ..self }
    }

    /// The value of [`dry_window`](Self::dry_window), which is `usize::MAX` by default.
    pub const fn get_dry_window(&self) -> usize {
        unlimited(self.dry_window)
    }

    /// The request's own report, which it gets in place of [its batch's](crate::Batch::logprobs).
    pub const fn logprobs(self, report: Option<Report>) -> Self {
        Self { logprobs: report, ..self }
    }

    /// The value of [`logprobs`](Self::logprobs).
    pub const fn get_logprobs(&self) -> Option<Report> {
        self.logprobs
    }
}

const fn limited(tokens: usize) -> Option<usize> {
    if tokens == usize::MAX { None } else { Some(tokens) }
}

const fn unlimited(window: Option<usize>) -> usize {
    if let Some(tokens) = window { tokens } else { usize::MAX }
}
