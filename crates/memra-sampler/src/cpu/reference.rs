//! `docs/sampler.md` step by step, with no thought for speed. The other paths must match it.

use std::cmp::Reverse;

use super::Kept;
use super::filters::{Spread, mean_depth};
use crate::arithmetic::{
    CHUNK, COLUMNS, Key, PICK_WORD, PROPOSALS, Random, Scale, chunk_mass, passing, pick, portion,
};
use crate::edit::{Count, deduct};
use crate::logprobs::Normaliser;
use crate::rules::{Rules, feature};
use crate::sequences::Kind;
use crate::{MAX_REPEAT, Request, Row, RowError};

/// The logits after every edit.
pub(super) fn process(row: Row<'_>, request: &Request) -> Vec<f32> {
    let allowed = |id: usize| row.mask.is_none_or(|mask| mask[id / 32] >> (id % 32) & 1 == 1);
    let mut logits: Vec<f32> = (0..row.logits.len())
        .map(|id| if allowed(id) { row.logits.get(id) } else { f32::NEG_INFINITY })
        .collect();
    for bias in &request.biases {
        logits[bias.id as usize] = bias.apply(logits[bias.id as usize]);
    }
    let mut counts = vec![Count::default(); logits.len()];
    for at in request.window() {
        if let Some(count) = counts.get_mut(request.history()[at] as usize) {
            count.add(1, at < request.prompt_len);
        }
    }
    for (logit, count) in logits.iter_mut().zip(counts) {
        *logit = count.penalise(*logit, &request.rules);
    }
    if request.rules.uses(feature::DRY) {
        let penalties = dry_penalties(request, logits.len());
        logits.iter_mut().zip(penalties).for_each(|(logit, by)| *logit = deduct(*logit, by));
    }
    for id in request.edits().banned(&request.rules) {
        logits[id as usize] = f32::NEG_INFINITY;
    }
    logits
}

fn dry_penalties(request: &Request, vocabulary: usize) -> Vec<f32> {
    let (dry, history) = (request.rules.dry, request.history());
    let window = &history[history.len().saturating_sub(dry.window as usize)..];
    let entries = request.sequences.view().entries().filter(|entry| entry.0 == Kind::Breaker);
    let breakers: Vec<_> = entries.map(|(_, first, rest)| [&[first], rest].concat()).collect();
    let end_of_breaker = |start: usize| {
        let there = breakers.iter().filter(|breaker| window[start..].starts_with(breaker));
        there.map(|breaker| start + breaker.len()).max()
    };
    let unbroken = &window[(0..window.len()).rev().find_map(end_of_breaker).unwrap_or(0)..];

    let mut penalties = vec![0.0f32; vocabulary];
    for (at, &token) in window.iter().enumerate().skip(1) {
        let pairs = window[..at].iter().rev().zip(unbroken.iter().rev());
        let repeat = pairs.take(MAX_REPEAT).take_while(|(earlier, last)| earlier == last).count();
        if repeat >= dry.allowed as usize
            && !breakers.contains(&vec![token])
            && let Some(penalty) = penalties.get_mut(token as usize)
        {
            *penalty = penalty.max(dry.penalty(repeat));
        }
    }
    penalties
}

pub(super) fn draw(logits: &[f32], rules: &Rules, random: Random) -> Result<Key, RowError> {
    let (kept, scale) = kept(logits, rules, scale(logits, rules)?);
    if rules.proposes() {
        let chunk_masses = chunk_masses(logits, scale);
        for proposal in 0..PROPOSALS {
            let start = CHUNK * pick(chunk_masses.iter().copied(), random.word(2 * proposal));
            let masses = logits[start..].iter().take(CHUNK).map(|&logit| scale.mass(logit));
            let id = start + pick(masses, random.word(2 * proposal + 1));
            if kept.contains(&Key::new(logits[id], id)) {
                return Ok(Key::new(logits[id], id));
            }
        }
    }
    Ok(kept[pick(masses(&kept, scale), random.word(PICK_WORD))])
}

pub(super) fn describe(
    logits: &[f32],
    rules: &Rules,
    top_n: usize,
    leaders: &mut Vec<Key>,
    probabilities: Option<&mut [f32]>,
) -> Result<Kept, RowError> {
    let (kept, scale) = kept(logits, rules, scale(logits, rules)?);
    let total: u64 = match rules.is_filtered() {
        true => masses(&kept, scale).sum(),
        false => chunk_masses(logits, scale).iter().sum(),
    };
    leaders.extend(kept.iter().take(top_n));
    if let Some(probabilities) = probabilities {
        probabilities.fill(0.0);
        for key in &kept {
            probabilities[key.id() as usize] = scale.mass(key.logit()) as f32 / total as f32;
        }
    }
    Ok(Kept { normaliser: Normaliser { scale, total }, first: kept[0], last: kept[kept.len() - 1] })
}

fn scale(logits: &[f32], rules: &Rules) -> Result<Scale, RowError> {
    if logits.iter().any(|&logit| logit.is_nan() || logit == f32::INFINITY) {
        return Err(RowError::NotFinite);
    }
    match greatest(logits) {
        f32::NEG_INFINITY => Err(RowError::NothingAllowed),
        top => Ok(Scale { top, per_logit: rules.scale }),
    }
}

/// What the filters keep, in rank order, and the scale that they leave.
fn kept(logits: &[f32], rules: &Rules, mut scale: Scale) -> (Vec<Key>, Scale) {
    let finite = logits.iter().enumerate().filter(|(_, logit)| logit.is_finite());
    let mut kept: Vec<Key> = finite.map(|(id, &logit)| Key::new(logit, id)).collect();
    kept.sort_unstable_by_key(|&key| Reverse(key));
    if rules.uses(feature::SIGMA) {
        let spread = Spread::of(logits, scale.top, rules.sigmas);
        kept.retain(|key| spread.keeps(key.logit()));
    }
    if rules.top_k > 0 {
        kept.truncate(rules.top_k as usize);
    }
    if rules.uses(feature::TYPICAL) {
        let (total, centre) = mean_depth(kept.iter().copied(), scale);
        let distance = |key: &Key| scale.fixed_depth(key.logit()).abs_diff(centre);
        let mut nearest = kept.clone();
        nearest.sort_by_key(distance);
        let last = nearest[passing(masses(&nearest, scale), portion(total, rules.typical))];
        kept.retain(|key| distance(key) <= distance(&last));
        scale.top = kept[0].logit();
    }
    if let Some(share) = rules.top_p() {
        let limit = portion(masses(&kept, scale).sum(), share);
        kept.truncate(passing(masses(&kept, scale), limit) + 1);
    }
    kept.retain(|key| scale.depth(key.logit()) <= rules.max_depth);
    if rules.uses(feature::XTC) {
        let threshold = portion(masses(&kept, scale).sum(), rules.xtc_threshold);
        kept.drain(..kept.iter().rposition(|key| scale.mass(key.logit()) > threshold).unwrap_or(0));
        scale.top = kept[0].logit();
    }
    (kept, scale)
}

fn masses(keys: &[Key], scale: Scale) -> impl Iterator<Item = u64> + Clone {
    keys.iter().map(move |key| scale.mass(key.logit()))
}

fn chunk_masses(logits: &[f32], scale: Scale) -> Vec<u64> {
    let of_chunk = |chunk: &[f32]| {
        let own = Scale { top: greatest(chunk).max(f32::MIN), ..scale };
        let mut sums = vec![0.0f32; COLUMNS];
        for (at, &logit) in chunk.iter().enumerate() {
            sums[at % COLUMNS] += own.weight(logit);
        }
        while sums.len() > 1 {
            sums = sums.chunks(2).map(|pair| pair[0] + pair[1]).collect();
        }
        chunk_mass(scale.weight(greatest(chunk)), sums[0])
    };
    logits.chunks(CHUNK).map(of_chunk).collect()
}

fn greatest(logits: &[f32]) -> f32 {
    logits.iter().copied().fold(f32::NEG_INFINITY, f32::max)
}
