use std::f64::consts::LN_2;
use std::fmt;

use crate::Result;
use crate::arithmetic::{Key, MASS_OF_ONE, Scale, ln};
use crate::error::check_range;
use crate::rules::feature;

/// The most tokens that a row's log-probabilities can list.
pub const MAX_LOGPROBS: usize = 256;

/// Which log-probabilities to report, and how many of the likeliest tokens to list beside the
/// drawn one. Asking never changes the token.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[cfg_attr(feature = "serde", serde(rename_all = "snake_case"))]
#[non_exhaustive]
pub enum Report {
    /// Those of the logits as they were given: no mask, bias, penalty, temperature or filter.
    Raw(usize),
    /// Those of the distribution that the token was drawn from.
    Processed(usize),
}

impl Report {
    pub(crate) fn top_n(self) -> usize {
        let (Self::Raw(n) | Self::Processed(n)) = self;
        n
    }

    pub(crate) fn is_raw(self) -> bool {
        matches!(self, Self::Raw(_))
    }

    pub(crate) fn check(self, most: usize) -> Result<()> {
        check_range("the number of log-probabilities", self.top_n(), 0, most)
    }

    pub(crate) fn feature(self) -> u32 {
        if self.is_raw() { feature::RAW_REPORT } else { feature::PROCESSED_REPORT }
    }

    pub(crate) fn from_features(features: u32, top_n: u32) -> Option<Self> {
        let kinds = [Self::Raw(top_n as usize), Self::Processed(top_n as usize)];
        kinds.into_iter().find(|kind| features & kind.feature() != 0)
    }
}

/// What turns a logit into a probability. A total of 0 means that the row has no distribution.
#[derive(Clone, Copy, Debug, Default, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub(crate) struct Normaliser {
    pub(crate) scale: Scale,
    pub(crate) total: u64,
}

impl Normaliser {
    pub(crate) fn logprob(self, logit: f32) -> f32 {
        let Self { scale, total } = self;
        if total == 0 {
            return f32::NAN;
        }
        let depth = (f64::from(scale.top) - f64::from(logit)) * f64::from(scale.per_logit);
        (0.0 - depth * LN_2 - ln(total as f64 / f64::from(MASS_OF_ONE))) as f32
    }
}

/// One row's natural log-probabilities.
#[derive(Clone, Copy)]
pub struct Logprobs<'a> {
    pub(crate) normaliser: Normaliser,
    pub(crate) chosen: f32,
    /// In rank order, and perhaps padded with [`Key::NONE`].
    pub(crate) leaders: &'a [Key],
}

impl<'a> Logprobs<'a> {
    /// The drawn token's log-probability. A raw one is NaN if a masked logit was NaN or +inf.
    pub fn chosen(&self) -> f32 {
        self.normaliser.logprob(self.chosen)
    }

    /// The likeliest tokens with their log-probabilities, likeliest first. There are fewer than
    /// were asked for if fewer were kept.
    pub fn top(&self) -> impl Iterator<Item = (u32, f32)> + use<'a> {
        let normaliser = self.normaliser;
        let listed = self.leaders.iter().take_while(|&&key| key != Key::NONE);
        listed.map(move |key| (key.id(), normaliser.logprob(key.logit())))
    }
}

impl fmt::Debug for Logprobs<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let top: Vec<_> = self.top().collect();
        f.debug_struct("Logprobs").field("chosen", &self.chosen()).field("top", &top).finish()
    }
}
