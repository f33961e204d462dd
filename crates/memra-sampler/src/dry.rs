//! DRY: a penalty on the tokens that would extend a repeat. CUDA twin:
//! `kernels/sampler/deductions.cuh`.

use crate::sequences::Sequences;

/// The longest repeat that DRY tells apart. A longer one is penalised as if it had this length.
pub const MAX_REPEAT: usize = 1024;

#[derive(Clone, Copy, Debug, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub(crate) struct Dry {
    multiplier: f32,
    base: f32,
    pub(crate) allowed: u32,
    pub(crate) window: u32,
    /// The repeat at which the penalty stops growing, so no search needs to go further.
    longest: u32,
}

impl Dry {
    pub(crate) const OFF: Self =
        Self { multiplier: 0.0, base: 1.0, allowed: 0, window: 0, longest: 0 };

    /// `allowed` is at most [`MAX_REPEAT`].
    pub(crate) fn new(multiplier: f32, base: f32, allowed: u32, window: u32) -> Self {
        let dry = Self { multiplier, base, allowed, window, longest: MAX_REPEAT as u32 };
        if !dry.is_on() {
            return Self::OFF;
        }
        let greatest = dry.penalty(MAX_REPEAT);
        let reached = (allowed..dry.longest).find(|&at| dry.penalty(at as usize) == greatest);
        Self { longest: reached.unwrap_or(dry.longest), ..dry }
    }

    pub(crate) fn is_on(&self) -> bool {
        self.multiplier > 0.0 && self.window > 0
    }

    /// For a repeat of at least the allowed length. The power is found by squaring, because
    /// platforms' own differ.
    pub(crate) fn penalty(&self, repeat: usize) -> f32 {
        let (mut power, mut square) = (1.0, f64::from(self.base));
        let mut excess = repeat - self.allowed as usize;
        while excess > 0 {
            power *= if excess % 2 == 1 { square } else { 1.0 };
            (square, excess) = (square * square, excess / 2);
        }
        ((f64::from(self.multiplier) * power) as f32).min(f32::MAX)
    }

    /// Calls `penalise` for each token that extends a repeat, once for each place where it does.
    /// It takes time linear in the window, by the Z algorithm run backwards from the history's end.
    pub(crate) fn each_repeat(
        &self,
        history: &[u32],
        sequences: Sequences<'_>,
        mut penalise: impl FnMut(u32, f32),
    ) {
        let window = &history[history.len().saturating_sub(self.window as usize)..];
        let back = |count: usize| window[window.len() - 1 - count];
        let most = sequences.unbroken(window, self.longest as usize);
        // The repeat at each small shift, and the shifts that the furthest-reaching repeat covers.
        let (mut repeats, mut covered) = ([0u16; MAX_REPEAT], 0..0);
        for shift in 1..window.len() {
            let mut repeat = match covered.contains(&shift) {
                true => usize::from(repeats[shift - covered.start]).min(covered.end - shift),
                false => 0,
            };
            let limit = most.min(window.len() - shift);
            while repeat < limit && back(repeat) == back(shift + repeat) {
                repeat += 1;
            }
            if shift + repeat > covered.end {
                covered = shift..shift + repeat;
            }
            if let Some(known) = repeats.get_mut(shift) {
                *known = repeat as u16;
            }
            if repeat >= self.allowed as usize && !sequences.breaks_alone(back(shift - 1)) {
                penalise(back(shift - 1), self.penalty(repeat));
            }
        }
    }
}
