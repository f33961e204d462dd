//! Rejection sampling of the drafts that are tried at one row. CUDA twin:
//! `kernels/sampler/rejection.cuh`.

use crate::arithmetic::{ACCEPTANCE_WORDS, CHUNK, RESIDUAL_WORDS, Random, mass, pick};
use crate::{Drafts, RowError};

/// How a row of a verification ends.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Decision {
    pub(crate) token: u32,
    /// The draft that the token is, if one was accepted.
    pub(crate) accepted: Option<usize>,
}

/// Tries each draft of row `at` against the row's distribution `p`, which it overwrites. Returns
/// `None` if the row is still to be drawn.
pub(crate) fn sample_by_rejection(
    p: &mut [f32],
    drafts: &Drafts<'_>,
    at: usize,
    random: Random,
) -> Result<Option<Decision>, RowError> {
    let Some((probabilities, stride)) = drafts.probabilities else { return Ok(None) };
    let vocabulary = p.len();
    let tried = drafts.children(at).filter(|&draft| (drafts.tokens[draft] as usize) < vocabulary);
    let mut tried = (ACCEPTANCE_WORDS..).zip(tried).peekable();
    while let Some((word, draft)) = tried.next() {
        let (token, q) = (drafts.tokens[draft], &probabilities[draft * stride..][..vocabulary]);
        check(q, token)?;
        let uniform = (random.word(word) >> 11) as f64 / (1u64 << 53) as f64;
        if uniform * f64::from(q[token as usize]) < f64::from(p[token as usize]) {
            return Ok(Some(Decision { token, accepted: Some(draft) }));
        }
        let left: u64 = excess(p, q).sum();
        if left == 0 {
            break;
        }
        if tried.peek().is_none() {
            return Ok(Some(Decision { token: draw_residual(p, q, random), accepted: None }));
        }
        p.iter_mut().zip(q).for_each(|(p, q)| *p = mass((*p - q).max(0.0)) as f32 / left as f32);
    }
    Ok(None)
}

fn check(q: &[f32], token: u32) -> Result<(), RowError> {
    let one = mass(1.0);
    let valid = q.iter().all(|share| (0.0..=1.0).contains(share))
        && q.iter().copied().map(mass).sum::<u64>().abs_diff(one) <= one / 64
        && q[token as usize] > 0.0;
    if valid { Ok(()) } else { Err(RowError::DraftProbabilities) }
}

fn excess(p: &[f32], q: &[f32]) -> impl Iterator<Item = u64> + Clone {
    p.iter().zip(q).map(|(p, q)| mass((p - q).max(0.0)))
}

fn draw_residual(p: &[f32], q: &[f32], random: Random) -> u32 {
    let chunks = p.chunks(CHUNK).zip(q.chunks(CHUNK)).map(|(p, q)| excess(p, q).sum());
    let start = CHUNK * pick(chunks, random.word(RESIDUAL_WORDS));
    let tokens = excess(&p[start..], &q[start..]).take(CHUNK);
    (start + pick(tokens, random.word(RESIDUAL_WORDS + 1))) as u32
}
