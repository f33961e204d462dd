//! A request's draft tokens, as a tree. CUDA twin: `kernels/sampler/drafts.cuh`.

use crate::error::check_length;
use crate::{Result, RowError};

/// One request's draft tokens in host memory, for
/// [`verify_drafts`](crate::CpuSampler::verify_drafts).
///
/// The target model gives one more row than there are drafts: row 0 follows the history, and row
/// `j + 1` follows draft `j`. An id outside the vocabulary is padding, and is never accepted.
/// In a tree it still needs a valid parent, such as -1.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Drafts<'a> {
    pub(crate) tokens: &'a [u32],
    pub(crate) parents: Option<&'a [i32]>,
    /// The rows, and how far apart they start.
    pub(crate) probabilities: Option<(&'a [f32], usize)>,
}

impl<'a> Drafts<'a> {
    /// A chain: each draft follows the one before it.
    pub fn new(tokens: &'a [u32]) -> Self {
        Self { tokens, parents: None, probabilities: None }
    }

    /// Makes the drafts a tree. Draft `j` follows the earlier draft `parents[j]`, or the history if
    /// that is -1. Siblings are tried in their order here.
    pub fn tree(self, parents: &'a [i32]) -> Self {
        Self { parents: Some(parents), ..self }
    }

    /// The distribution that each draft was drawn from, end to end, for a request that accepts by
    /// [rejection](crate::Acceptance::Rejection).
    pub fn probabilities(self, probabilities: &'a [f32]) -> Self {
        let stride = probabilities.len() / self.tokens.len().max(1);
        Self { probabilities: Some((probabilities, stride)), ..self }
    }

    pub(crate) fn check_lengths(&self, vocabulary: usize) -> Result<()> {
        let count = self.tokens.len();
        check_length("the number of parents", self.parents.map_or(count, <[i32]>::len), count)?;
        let Some((all, _)) = self.probabilities else { return Ok(()) };
        check_length("the number of draft probabilities", all.len(), count * vocabulary)
    }

    pub(crate) fn check_tree(&self) -> Result<(), RowError> {
        let sound = (0..self.tokens.len()).all(|draft| self.row_before(draft) <= draft);
        if sound { Ok(()) } else { Err(RowError::DraftTree) }
    }

    /// The row at which a draft is tried. It is above `draft` if the tree is malformed.
    pub(crate) fn row_before(&self, draft: usize) -> usize {
        self.parents.map_or(draft, |parents| parents[draft].wrapping_add(1) as u32 as usize)
    }

    /// The drafts that are tried at a row.
    pub(crate) fn children(&self, row: usize) -> impl Iterator<Item = usize> {
        (row..self.tokens.len()).filter(move |&draft| self.row_before(draft) == row)
    }

    /// The first of them that is this token.
    pub(crate) fn matching(&self, row: usize, token: u32) -> Option<usize> {
        self.children(row).find(|&draft| self.tokens[draft] == token)
    }

    /// The drafts that lead to a row of a sound tree, last first.
    pub(crate) fn ancestors(&self, row: usize) -> impl Iterator<Item = usize> {
        std::iter::successors(row.checked_sub(1), |&draft| self.row_before(draft).checked_sub(1))
    }
}
