use std::f64::consts::LN_2;
use std::fmt;

use crate::arithmetic::{Key, MASS_OF_ONE, Scale};

/// The most tokens that a row's log-probabilities can list.
pub const MAX_LOGPROBS: usize = 256;

/// Which log-probabilities to report, and how many of the likeliest tokens to list beside the
/// drawn one. Asking never changes the token.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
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
}

/// What turns a logit into a probability. A total of 0 means that the row has no distribution.
#[derive(Clone, Copy, Debug, Default, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub(crate) struct Normaliser {
    pub(crate) scale: Scale,
    pub(crate) total: u64,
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
        self.of(self.chosen)
    }

    /// The likeliest tokens with their log-probabilities, likeliest first. There are fewer than
    /// were asked for if fewer were kept.
    pub fn top(&self) -> impl Iterator<Item = (u32, f32)> + use<'a> {
        let this = *self;
        let listed = self.leaders.iter().take_while(|&&key| key != Key::NONE);
        listed.map(move |key| (key.id(), this.of(key.logit())))
    }

    fn of(&self, logit: f32) -> f32 {
        let Normaliser { scale, total } = self.normaliser;
        if total == 0 {
            return f32::NAN;
        }
        let depth = (f64::from(scale.top) - f64::from(logit)) * f64::from(scale.per_logit);
        (0.0 - depth * LN_2 - (total as f64 / f64::from(MASS_OF_ONE)).ln()) as f32
    }
}

impl fmt::Debug for Logprobs<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let top: Vec<_> = self.top().collect();
        f.debug_struct("Logprobs").field("chosen", &self.chosen()).field("top", &top).finish()
    }
}
