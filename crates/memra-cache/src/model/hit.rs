//! Chooses the longest hit that an engine can use, from what its prompt matches.

use super::{Checkpoint, Layout, Prompt, Scope};

/// Where a layout and its engine allow a hit to end.
#[derive(Clone, Copy, Debug)]
pub(crate) struct HitRules {
    pub(crate) page_tokens: usize,
    pub(crate) lookahead: usize,
    pub(crate) alignment: usize,
    pub(crate) needs_checkpoint: bool,
    /// Whether the engine computes in a pool's blocks. It cannot write into one that others share,
    /// so a hit that has no checkpoint is then whole pages.
    pub(crate) paged: bool,
}

/// The longest usable hit.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Choice {
    pub(crate) tokens: usize,
    pub(crate) pages: usize,
    /// Which of the checkpoints on offer it ends at.
    pub(crate) checkpoint: Option<usize>,
}

impl HitRules {
    pub(crate) fn of(layout: &Layout, paged: bool) -> Self {
        Self {
            page_tokens: layout.page_tokens(),
            lookahead: layout.lookahead(),
            alignment: layout.alignment(),
            needs_checkpoint: layout.needs_checkpoint(),
            paged,
        }
    }

    /// The longest hit within `limit` that the first `pages` pages give by themselves.
    pub(crate) fn tokens_in_pages(&self, scope: &Scope, pages: usize, limit: usize) -> usize {
        if self.needs_checkpoint {
            return 0;
        }
        let unit = if self.paged { self.page_tokens } else { 1 };
        self.boundary(scope, (pages * self.page_tokens).min(limit), unit)
    }

    /// The last position up to `tokens` that is aligned.
    pub(crate) fn aligned(&self, tokens: usize) -> usize {
        tokens - tokens % self.alignment
    }

    /// The last position up to `tokens` that is aligned, a multiple of `unit`, and not inside an
    /// image.
    pub(crate) fn boundary(&self, scope: &Scope, mut tokens: usize, unit: usize) -> usize {
        loop {
            let aligned = tokens - tokens % unit;
            let aligned = scope.before_media(self.aligned(aligned));
            if aligned == tokens {
                return tokens;
            }
            tokens = aligned;
        }
    }

    /// The positions beyond a prompt's `hit` that are worth a checkpoint: where it stops being
    /// `matched`, and the last that a turn without its `dropped_suffix` can hit.
    pub(crate) fn plan_checkpoints(
        &self,
        scope: &Scope,
        prompt_tokens: usize,
        hit: usize,
        matched: usize,
        dropped_suffix: usize,
    ) -> Vec<usize> {
        let shared = matched.min(prompt_tokens.saturating_sub(self.lookahead.max(1)));
        let end = prompt_tokens.saturating_sub(dropped_suffix).saturating_sub(self.lookahead);
        let mut positions = [shared, end].map(|limit| self.boundary(scope, limit, 1)).to_vec();
        positions.retain(|&position| self.needs_checkpoint && position > hit);
        positions.sort_unstable();
        positions.dedup();
        positions
    }

    /// The longest hit within `limit` for a prompt of `prompt_tokens`, given how many of its pages
    /// are cached and the checkpoints among them, earliest first.
    pub(crate) fn choose<'c>(
        &self,
        scope: &Scope,
        prompt_tokens: usize,
        pages: usize,
        checkpoints: impl DoubleEndedIterator<Item = &'c Checkpoint> + ExactSizeIterator,
        limit: usize,
    ) -> Choice {
        let tokens = self.tokens_in_pages(scope, pages, limit.min(prompt_tokens.saturating_sub(1)));
        let usable = |(_, checkpoint): &(_, &Checkpoint)| {
            let position = checkpoint.position();
            (tokens + 1..=limit).contains(&position)
                && (position < prompt_tokens || checkpoint.has_logits)
                && scope.before_media(position) == position
        };
        match checkpoints.enumerate().rfind(usable) {
            Some((chosen, checkpoint)) => Choice {
                tokens: checkpoint.position(),
                pages: checkpoint.tokens.start / self.page_tokens,
                checkpoint: Some(chosen),
            },
            None => Choice { tokens, pages: tokens.div_ceil(self.page_tokens), checkpoint: None },
        }
    }
}

impl Prompt<'_> {
    /// [`HitRules::choose`] for this prompt, with no limit.
    pub(crate) fn choose<'c>(
        &self,
        pages: usize,
        checkpoints: impl DoubleEndedIterator<Item = &'c Checkpoint> + ExactSizeIterator,
    ) -> Choice {
        self.rules.choose(self.scope, self.tokens.len(), pages, checkpoints, usize::MAX)
    }
}
