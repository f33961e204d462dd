//! What changes a logit before the temperature does. CUDA twin: `kernels/sampler/edit.cuh`.

use std::ops::Range;

use crate::Result;
use crate::error::{Error, check_setting};
use crate::rules::Rules;
use crate::sequences::Sequences;

/// What a request's edits depend on, beside its rules and its counts.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Edits<'a> {
    pub(crate) biases: &'a [Bias],
    pub(crate) sequences: Sequences<'a>,
    pub(crate) history: &'a [u32],
    /// How many tokens follow the prompt.
    pub(crate) generated: usize,
}

impl Edits<'_> {
    pub(crate) fn banned(&self, rules: &Rules) -> impl Iterator<Item = u32> {
        self.sequences.banned(self.history, self.generated < rules.min_tokens as usize)
    }
}

/// How often a token is in the window, and how often outside the prompt.
#[derive(Clone, Copy, Debug, Default, PartialEq, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub(crate) struct Count {
    pub(crate) seen: u32,
    pub(crate) generated: u32,
}

impl Count {
    pub(crate) fn add(&mut self, change: i32, in_prompt: bool) {
        self.seen = self.seen.wrapping_add_signed(change);
        self.generated = self.generated.wrapping_add_signed(if in_prompt { 0 } else { change });
    }

    pub(crate) fn penalise(self, mut logit: f32, rules: &Rules) -> f32 {
        if self.seen > 0 && logit.is_finite() {
            logit = if logit > 0.0 { logit / rules.repetition } else { logit * rules.repetition };
        }
        if self.generated > 0 && logit.is_finite() {
            logit = logit - rules.frequency * self.generated as f32 - rules.presence;
        }
        logit
    }
}

#[derive(Clone, Copy, Debug, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub(crate) struct Bias {
    pub(crate) id: u32,
    pub(crate) value: f32,
}

impl Bias {
    /// Checks `(token, value)` pairs and sorts them by token. Of two for a token, the later holds.
    pub(crate) fn sorted(pairs: impl IntoIterator<Item = (u32, f32)>) -> Result<Vec<Self>> {
        let mut biases: Vec<_> = pairs.into_iter().map(|(id, value)| Self { id, value }).collect();
        for &Self { value, .. } in &biases {
            check_setting("a logit bias", value, "finite or -inf", value < f32::INFINITY)?;
        }
        biases.reverse();
        biases.sort_by_key(|bias| bias.id);
        biases.dedup_by_key(|bias| bias.id);
        Ok(biases)
    }

    pub(crate) fn check_tokens(sorted: &[Self], vocabulary: usize) -> Result<()> {
        match sorted.last() {
            Some(bias) if bias.id as usize >= vocabulary => {
                Err(Error::BiasOutsideVocabulary { token: bias.id, vocabulary })
            }
            _ => Ok(()),
        }
    }

    pub(crate) fn apply(self, logit: f32) -> f32 {
        if self.value == f32::NEG_INFINITY { self.value } else { logit + self.value }
    }
}

/// Takes a finite amount off a logit, which stays finite if it was.
pub(crate) fn deduct(logit: f32, amount: f32) -> f32 {
    if logit.is_finite() { (logit - amount).max(f32::MIN) } else { logit }
}

/// The indices of a history of `length` that a window of `size` covers.
pub(crate) fn window(length: usize, size: u32) -> Range<usize> {
    length.saturating_sub(size as usize)..length
}

/// The indices that leave (-1) and enter (+1) as a window moves.
pub(crate) fn window_changes(
    from: Range<usize>,
    to: Range<usize>,
) -> impl Iterator<Item = (usize, i32)> {
    let outside = |these: &Range<usize>, those: &Range<usize>, change| {
        let (before, after) =
            (these.start..these.end.min(those.start), these.start.max(those.end)..these.end);
        before.chain(after).map(move |at| (at, change))
    };
    outside(&from, &to, -1).chain(outside(&to, &from, 1))
}
