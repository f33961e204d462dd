//! Asking what a prompt would hit, without holding it.

use super::Runtime;
use super::lease::{Matched, tokens_by_tier};
use crate::index::{ByTier, Tier};
use crate::model::Prompt;

/// What a lookup would find.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "service", derive(serde::Serialize, serde::Deserialize))]
pub struct Probe {
    by_tier: ByTier<usize, 4>,
    upcoming: usize,
}

impl Probe {
    /// The length of the hit.
    pub fn tokens(&self) -> usize {
        self.by_tier.0.iter().sum()
    }

    /// How many of those tokens would come from `tier`.
    pub fn tokens_from(&self, tier: Tier) -> usize {
        self.by_tier[tier]
    }

    /// The length that the hit will have once the prefills under way have been published.
    ///
    /// While it is more than [`tokens`](Self::tokens), a request with a [`BlockTable`](super::BlockTable)
    /// is computing part of this prompt, and a scheduler can wait for it instead of computing that
    /// again. It falls back if that request is dropped or parked, or if its pages are refused.
    pub fn upcoming_tokens(&self) -> usize {
        self.upcoming
    }
}

impl Runtime {
    pub(crate) fn probe(&self, prompt: &Prompt<'_>) -> Probe {
        let probe = self.probe_now(prompt);
        if probe.upcoming == probe.tokens() {
            return probe;
        }
        // The scheduler is about to wait, perhaps for a publish that has landed unnoticed.
        self.reap();
        self.probe_now(prompt)
    }

    fn probe_now(&self, prompt: &Prompt<'_>) -> Probe {
        let index = self.tiers.lock();
        let (last, matched) = Matched::find(&index, prompt);
        let hit = matched.best(prompt.scope, &self.rules, usize::MAX);
        let entries =
            last.and_then(|last| hit.last_entry(&index, last)).map(|last| index.entries_to(last));
        drop(index);
        let mut by_tier =
            tokens_by_tier(&entries.unwrap_or_default(), hit.tokens, self.rules.page_tokens);
        self.tiers.probe_below(prompt, &mut by_tier);
        Probe { by_tier, upcoming: self.prefills.longest_hit(prompt, by_tier.0.iter().sum()) }
    }
}
