use std::fmt;

use bytemuck::cast_slice;

use super::abi::{Outcome, walk};
use super::outbox::Mailbox;
use crate::arithmetic::Key;
use crate::{Logprobs, RowError};

/// One batch's results on the host, indexed by request in the batch's order.
///
/// They are in a pinned buffer that goes back to the sampler when this is dropped.
pub struct Draws(pub(super) Mailbox);

impl Draws {
    /// The number of requests.
    pub fn len(&self) -> usize {
        self.0.open().0.requests as usize
    }

    /// Whether the batch had no rows.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Each request's draw.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = Draw<'_>> {
        (0..self.len()).map(|request| self.at(request))
    }

    /// One request's draw, if the batch had that many.
    pub fn get(&self, request: usize) -> Option<Draw<'_>> {
        (request < self.len()).then(|| self.at(request))
    }

    /// Each request's next token.
    pub fn tokens(&self) -> impl ExactSizeIterator<Item = Result<u32, RowError>> {
        self.iter().map(|draw| draw.token())
    }

    fn at(&self, request: usize) -> Draw<'_> {
        let (shape, [outcomes, leaders, ..]) = self.0.open();
        let (rows, listed) = (shape.rows_per_request as usize, shape.listed as usize);
        Draw {
            rows: &cast_slice(outcomes)[request * rows..][..rows],
            leaders: &cast_slice(leaders)[request * rows * listed..],
            listed,
        }
    }
}

impl fmt::Debug for Draws {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.iter()).finish()
    }
}

/// What one request drew.
#[derive(Clone, Copy)]
pub struct Draw<'a> {
    rows: &'a [Outcome],
    leaders: &'a [Key],
    /// The room that each row has in `leaders`.
    listed: usize,
}

impl<'a> Draw<'a> {
    /// The next token. In a verification, it is the one after the accepted drafts.
    pub fn token(&self) -> Result<u32, RowError> {
        let choice = self.rows[walk(self.rows).last().unwrap_or(0)].choice;
        choice.fault.check().map(|()| choice.token)
    }

    /// How many drafts were accepted: 0 outside a verification.
    pub fn accepted(&self) -> usize {
        self.path().count()
    }

    /// The place among the request's drafts, and the token, of each draft that was accepted, in the
    /// order that they join the history.
    pub fn path(&self) -> impl Iterator<Item = (usize, u32)> + use<'a> {
        let rows = self.rows;
        let choices = walk(rows).map(|at| rows[at].choice);
        choices.map_while(|choice| Some((usize::from(choice.next.checked_sub(1)?), choice.token)))
    }

    /// The next token's log-probabilities, if the request or the batch asked for them and there is
    /// a token.
    pub fn logprobs(&self) -> Option<Logprobs<'a>> {
        self.logprobs_at(self.accepted())
    }

    /// Those of accepted draft `step`, or of the next token at step [`accepted`](Self::accepted).
    pub fn logprobs_at(&self, step: usize) -> Option<Logprobs<'a>> {
        let at = walk(self.rows).nth(step)?;
        let Outcome { choice, normaliser } = self.rows[at];
        let leaders = &self.leaders[at * self.listed..][..choice.report.checked_sub(1)?.into()];
        Some(Logprobs { normaliser, chosen: choice.logit, leaders })
    }
}

impl fmt::Debug for Draw<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Draw")
            .field("token", &self.token())
            .field("accepted", &self.accepted())
            .field("logprobs", &self.logprobs())
            .finish()
    }
}
