//! The log-probability and rank of a given token. CUDA twin: `kernels/sampler/score.cuh`.

use crate::Result;
use crate::arithmetic::Key;
use crate::error::check_setting;
use crate::logprobs::Normaliser;
use crate::rules::{self, Rules};

/// How likely a row makes a given token.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Score {
    /// Its natural log-probability: -inf if it is masked, and NaN for an id outside the vocabulary.
    pub logprob: f32,
    /// 1 for the likeliest token, with ties going to the lower id, and 0 for an id outside the
    /// vocabulary.
    pub rank: u32,
}

impl Score {
    /// That of padding, and of every token of a row that failed.
    pub(crate) const NONE: Self = Self { logprob: f32::NAN, rank: 0 };

    pub(crate) fn of(token: u32, logits: &[f32], normaliser: Normaliser) -> Self {
        let Some(&logit) = logits.get(token as usize) else { return Self::NONE };
        let (earlier, later) = logits.split_at(token as usize);
        let before = earlier.iter().filter(|&&other| other >= logit).count()
            + later.iter().filter(|&&other| other > logit).count();
        let logit = Key::new(logit, 0).logit();
        Self { logprob: normaliser.logprob(logit), rank: before as u32 + 1 }
    }
}

/// The rules that rows are scored by.
pub(crate) fn rules(temperature: f32) -> Result<Rules> {
    check_setting("the scoring temperature", temperature, "above 0", temperature > 0.0)?;
    Ok(Rules { scale: rules::scale(temperature), ..Rules::RAW })
}
