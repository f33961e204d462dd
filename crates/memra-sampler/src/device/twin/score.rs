//! The twin of `kernels/sampler/score.cuh`.

use super::Twin;
use super::memory::{self, elements, elements_mut};
use crate::Score;
use crate::device::abi::{Fault, Listed, Scoring};
use crate::rules::Rules;

impl Twin {
    /// # Safety
    ///
    /// A live scorer resolved the scoring, and nothing else writes its memory or reads its outputs.
    pub(in crate::device) unsafe fn score(&mut self, scoring: &Scoring) {
        // SAFETY: the caller vouches for the ledger and for every row.
        unsafe {
            elements_mut(scoring.ledger, 0, 1)[0] = scoring.shape;
            (0..scoring.shape.requests as usize).for_each(|index| self.score_row(scoring, index));
        }
    }

    unsafe fn score_row(&mut self, scoring: &Scoring, index: usize) {
        let (each, top_n) =
            (scoring.shape.rows_per_request as usize, scoring.shape.listed as usize);
        // SAFETY: the scorer checked the rows and tokens, and has room for their results.
        let (row, tokens, fault, logprobs, ranks, listed) = unsafe {
            (
                memory::row(&scoring.source, index),
                elements::<u32>(scoring.tokens, index * each, each),
                &mut elements_mut(scoring.faults, index, 1)[0],
                elements_mut::<f32>(scoring.logprobs, index * each, each),
                elements_mut::<u32>(scoring.ranks, index * each, each),
                elements_mut(scoring.leaders, index * top_n, top_n),
            )
        };
        let (logits, rules) =
            (self.editor.unedited(row), Rules { scale: scoring.scale, ..Rules::RAW });
        let described = self.engine.describe(logits, &rules, top_n);
        *fault = described.err().map_or(Fault::default(), Fault::of);
        for (at, &token) in tokens.iter().enumerate() {
            let score = described.map(|(kept, _)| Score::of(token, logits, kept.normaliser));
            Score { logprob: logprobs[at], rank: ranks[at] } = score.unwrap_or(Score::NONE);
        }
        listed.fill(Listed::NONE);
        let Ok((kept, leaders)) = described else { return };
        for (listed, key) in listed.iter_mut().zip(leaders) {
            *listed = Listed { id: key.id(), logprob: kept.normaliser.logprob(key.logit()) };
        }
    }
}
