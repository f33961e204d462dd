//! What the filters keep of a row, in linear time. CUDA twin: `kernels/sampler/filters.cuh`.

use super::select::Selection;
use super::survey::Survey;
use crate::arithmetic::{Key, Scale, portion};
use crate::rules::{Rules, feature};

/// Selects what the filters keep. Returns the scale that they leave, whose top is the first kept
/// token's logit.
pub(super) fn filter(selection: &mut Selection, row: &Survey<'_>, rules: &Rules) -> Scale {
    let mut row = *row;
    let mut limit = select_candidates(selection, &row, rules);
    if rules.uses(feature::TYPICAL) {
        keep_typical(selection, row.scale, rules.typical);
        row.scale.top = selection.highest().logit();
    }
    if let Some(share) = rules.top_p() {
        let limit = *limit.get_or_insert_with(|| portion(selection.mass(&row), share));
        selection.keep_through(&row, limit);
    }
    selection.retain(|key| row.scale.depth(key.logit()) <= rules.max_depth);
    if rules.uses(feature::XTC) {
        let threshold = portion(selection.mass(&row), rules.xtc_threshold);
        let likely = selection.keys().filter(|key| row.scale.mass(key.logit()) > threshold);
        if let Some(last) = likely.min() {
            selection.retain(|key| key <= last);
            row.scale.top = last.logit();
        }
    }
    row.scale
}

/// Selects what top-n-sigma and top-k keep. With neither, it may leave out tokens that the later
/// filters cannot keep, and returns top-p's limit if it leaves out mass that the limit counts.
fn select_candidates(selection: &mut Selection, row: &Survey<'_>, rules: &Rules) -> Option<u64> {
    let scale = row.scale;
    let spread =
        rules.uses(feature::SIGMA).then(|| Spread::of(row.logits, scale.top, rules.sigmas));
    let within = |logit| spread.is_none_or(|spread| spread.keeps(logit));
    if rules.top_k > 0 {
        selection.first(row, rules.top_k as usize);
        selection.retain(|key| within(key.logit()));
    } else if rules.uses(feature::SIGMA | feature::TYPICAL) {
        selection.gather(row, within);
    } else if let Some(share) = rules.top_p() {
        let limit = portion(row.exact_mass(row.logits), share);
        // Most rows have the mass near the top, and nothing past a depth of 40 has any.
        for depth in [6.0, 12.0, 20.0, 40.0] {
            selection.gather(row, |logit| scale.depth(logit) <= depth);
            if selection.mass(row) > limit {
                break;
            }
        }
        return Some(limit);
    } else {
        selection.gather(row, |logit| scale.depth(logit) <= rules.max_depth);
    }
    None
}

/// Top-n-sigma's test. Gaps under the top are counted in whole steps, so that their sums do not
/// depend on the order.
#[derive(Clone, Copy)]
pub(super) struct Spread {
    top: f64,
    per_logit: f64,
    limit: f64,
}

impl Spread {
    const STEPS: f64 = ((1 << 20) - 1) as f64;

    pub(super) fn of(logits: &[f32], top: f32, sigmas: f32) -> Self {
        let finite = logits.iter().copied().filter(|logit| logit.is_finite());
        let range = f64::from(top) - f64::from(finite.clone().fold(top, f32::min));
        let per_logit = if range > 0.0 { Self::STEPS / range } else { 0.0 };
        let spread = Self { top: top.into(), per_logit, limit: 0.0 };
        let (mut count, mut sum, mut squares) = (0.0, 0, 0);
        for gap in finite.map(|logit| spread.steps(logit) as u64) {
            (count, sum, squares) = (count + 1.0, sum + gap, squares + gap * gap);
        }
        let mean = sum as f64 / count;
        let variance = (squares as f64 / count - mean * mean).max(0.0);
        Self { limit: f64::from(sigmas) * variance.sqrt(), ..spread }
    }

    pub(super) fn keeps(self, logit: f32) -> bool {
        self.steps(logit) <= self.limit
    }

    fn steps(self, logit: f32) -> f64 {
        ((self.top - f64::from(logit)) * self.per_logit).round_ties_even()
    }
}

/// The tokens' mass, and their mean fixed depth by mass. A token whose depth is the mean has a
/// surprisal equal to the entropy.
pub(super) fn mean_depth(keys: impl Iterator<Item = Key>, scale: Scale) -> (u64, u32) {
    let (mut total, mut moment) = (0, 0);
    for logit in keys.map(Key::logit) {
        let mass = scale.mass(logit);
        total += mass;
        moment += (mass * u64::from(scale.fixed_depth(logit))) >> 18;
    }
    (total, (moment as f64 / total as f64 * f64::from(1 << 18)) as u32)
}

/// Finds the radius a byte at a time.
fn keep_typical(selection: &mut Selection, scale: Scale, share: u64) {
    let (total, centre) = mean_depth(selection.keys(), scale);
    let distance = |key: Key| scale.fixed_depth(key.logit()).abs_diff(centre);
    let (mut goal, mut radius) = (portion(total, share), 0);
    for shift in [16, 8, 0] {
        let mut bins = [0; 256];
        for key in selection.keys().filter(|&key| distance(key) >> shift >> 8 == radius) {
            bins[usize::from((distance(key) >> shift) as u8)] += scale.mass(key.logit());
        }
        let bin = crate::arithmetic::passing(bins, goal);
        goal -= bins[..bin].iter().sum::<u64>();
        radius = radius << 8 | bin as u32;
    }
    selection.retain(|key| distance(key) <= radius);
}
