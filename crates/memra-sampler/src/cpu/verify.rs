//! Checking a request's drafts against the target model's rows.

use super::{CpuSampler, Decision, sample_by_rejection};
use crate::error::check_length;
use crate::rules::feature;
use crate::{Drafts, Request, Result, Row};

/// The result of checking draft tokens against the target model's rows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Verified {
    /// How many drafts were accepted. In a chain, they are the first.
    pub accepted: usize,
    /// The token that follows them.
    pub token: u32,
    /// The last draft that was accepted. In a tree, the others are its ancestors.
    pub last_draft: Option<usize>,
}

impl CpuSampler {
    /// Checks draft tokens against the target model's rows, of which there is one more than there
    /// are drafts. Moves the request past the accepted drafts and the next token, which are
    /// exactly what [`sample`](Self::sample) would have drawn one at a time.
    pub fn verify(
        &mut self,
        rows: &[Row<'_>],
        drafts: &[u32],
        request: &mut Request,
    ) -> Result<Verified> {
        self.verify_drafts(rows, Drafts::new(drafts), request)
    }

    /// Like [`verify`](Self::verify), for drafts that may form a tree or come with their
    /// probabilities. The request's [`Acceptance`](crate::Acceptance) says how they are decided.
    ///
    /// ```
    /// use memra_sampler::{CpuSampler, Drafts, Request, Row, Settings};
    ///
    /// // Tokens 0 and 2 are both drafted first, and token 1 after the 2.
    /// let drafts = Drafts::new(&[0, 2, 1]).tree(&[-1, -1, 1]);
    /// let rows = [[0.0f32, 0.0, 9.0], [0.0; 3], [0.0, 9.0, 0.0], [9.0, 0.0, 0.0]];
    /// let mut request = Request::new(Settings::new().temperature(0.0))?;
    /// let rows = rows.each_ref().map(Row::from);
    /// let verified = CpuSampler::new(3)?.verify_drafts(&rows, drafts, &mut request)?;
    /// assert_eq!((verified.last_draft, request.history()), (Some(2), &[2, 1, 0][..]));
    /// # Ok::<(), memra_sampler::Error>(())
    /// ```
    pub fn verify_drafts(
        &mut self,
        rows: &[Row<'_>],
        drafts: Drafts<'_>,
        request: &mut Request,
    ) -> Result<Verified> {
        check_length("the number of rows", rows.len(), drafts.tokens.len() + 1)?;
        drafts.check_lengths(self.vocabulary)?;
        rows.iter().try_for_each(|&row| self.check(row, request))?;
        drafts.check_tree()?;
        let (mut accepted, mut last_draft) = (0, None);
        loop {
            let at = last_draft.map_or(0, |draft| draft + 1);
            let decision = self.decide(rows[at], at, &drafts, request).inspect_err(|_| {
                request.roll_back(accepted);
            })?;
            request.push(&[decision.token]);
            if decision.accepted.is_none() {
                return Ok(Verified { accepted, token: decision.token, last_draft });
            }
            (accepted, last_draft) = (accepted + 1, decision.accepted);
        }
    }

    fn decide(
        &mut self,
        row: Row<'_>,
        at: usize,
        drafts: &Drafts<'_>,
        request: &Request,
    ) -> Result<Decision> {
        if !request.rules.uses(feature::REJECTION) || drafts.probabilities.is_none() {
            let token = self.peek(row, request)?;
            return Ok(Decision { token, accepted: drafts.matching(at, token) });
        }
        let mut residual = std::mem::take(&mut self.residual);
        let described = self.describe(row, Some(request), 0, Some(&mut residual));
        self.residual = residual;
        described?;
        let (_, random) = self.next_draw(request);
        match sample_by_rejection(&mut self.residual, drafts, at, random)? {
            Some(decision) => Ok(decision),
            None => Ok(Decision { token: self.peek(row, request)?, accepted: None }),
        }
    }
}
