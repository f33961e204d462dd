use std::fmt;

use bytemuck::cast_slice;

use crate::device::abi::{Fault, Listed};
use crate::device::outbox::Mailbox;
use crate::{RowError, Score};

/// One scoring's results on the host, indexed by row.
///
/// They are in a pinned buffer that goes back to the scorer when this is dropped.
pub struct Scores(pub(super) Mailbox);

impl Scores {
    /// The number of rows.
    pub fn len(&self) -> usize {
        self.0.open().0.requests as usize
    }

    /// Whether the scoring had no rows.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Each row's scores, or why it has none.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = Result<RowScores<'_>, RowError>> {
        (0..self.len()).map(|row| self.at(row))
    }

    /// One row's, if the scoring had that many.
    pub fn get(&self, row: usize) -> Option<Result<RowScores<'_>, RowError>> {
        (row < self.len()).then(|| self.at(row))
    }

    fn at(&self, row: usize) -> Result<RowScores<'_>, RowError> {
        let (shape, [faults, logprobs, ranks, leaders]) = self.0.open();
        cast_slice::<_, Fault>(faults)[row].check()?;
        let (each, listed) = (shape.rows_per_request as usize, shape.listed as usize);
        Ok(RowScores {
            logprobs: &cast_slice(logprobs)[row * each..][..each],
            ranks: &cast_slice(ranks)[row * each..][..each],
            leaders: &cast_slice(leaders)[row * listed..][..listed],
        })
    }
}

impl fmt::Debug for Scores {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.iter()).finish()
    }
}

/// One row's results.
#[derive(Clone, Copy, Debug)]
pub struct RowScores<'a> {
    logprobs: &'a [f32],
    ranks: &'a [u32],
    leaders: &'a [Listed],
}

impl<'a> RowScores<'a> {
    /// That of the row's first token, which is usually its only one.
    pub fn score(&self) -> Score {
        Score { logprob: self.logprobs[0], rank: self.ranks[0] }
    }

    /// That of each of the row's tokens, in their order.
    pub fn scores(&self) -> impl ExactSizeIterator<Item = Score> + use<'a> {
        self.logprobs.iter().zip(self.ranks).map(|(&logprob, &rank)| Score { logprob, rank })
    }

    /// The likeliest tokens with their log-probabilities, likeliest first. There are fewer than
    /// were asked for if fewer are allowed.
    pub fn top(&self) -> impl Iterator<Item = (u32, f32)> + use<'a> {
        let listed = self.leaders.iter().take_while(|listed| listed.id != Listed::NONE.id);
        listed.map(|listed| (listed.id, listed.logprob))
    }
}
