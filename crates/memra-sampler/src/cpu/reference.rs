//! `docs/sampler.md` step by step, with no thought for speed. The other paths must match it.

use std::cmp::Reverse;

use super::Kept;
use crate::arithmetic::{
    CHUNK, COLUMNS, Key, PROPOSALS, Random, Scale, chunk_mass, passing, pick, portion,
};
use crate::edit::Count;
use crate::logprobs::Normaliser;
use crate::settings::Rules;
use crate::{Request, Row, RowError};

/// The logits after mask, bias and penalties.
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
    logits.iter().zip(counts).map(|(&logit, count)| count.penalise(logit, &request.rules)).collect()
}

pub(super) fn draw(logits: &[f32], rules: &Rules, random: Random) -> Result<Key, RowError> {
    let scale = scale(logits, rules)?;
    let kept = kept(logits, rules, scale);
    if rules.top_k == 0 {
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
    Ok(kept[pick(masses(&kept, scale), random.word(2 * PROPOSALS))])
}

pub(super) fn describe(
    logits: &[f32],
    rules: &Rules,
    top_n: usize,
    leaders: &mut Vec<Key>,
    probabilities: Option<&mut [f32]>,
) -> Result<Kept, RowError> {
    let scale = scale(logits, rules)?;
    let kept = kept(logits, rules, scale);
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
    Ok(Kept { normaliser: Normaliser { scale, total }, last: kept[kept.len() - 1] })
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

/// What top-k, top-p and min-p keep, in rank order.
fn kept(logits: &[f32], rules: &Rules, scale: Scale) -> Vec<Key> {
    let finite = logits.iter().enumerate().filter(|(_, logit)| logit.is_finite());
    let mut kept: Vec<Key> = finite.map(|(id, &logit)| Key::new(logit, id)).collect();
    kept.sort_unstable_by_key(|&key| Reverse(key));
    if rules.top_k > 0 {
        kept.truncate(rules.top_k as usize);
    }
    if let Some(share) = rules.top_p() {
        let limit = portion(masses(&kept, scale).sum(), share);
        kept.truncate(passing(masses(&kept, scale), limit) + 1);
    }
    kept.retain(|key| scale.depth(key.logit()) <= rules.max_depth);
    kept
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
