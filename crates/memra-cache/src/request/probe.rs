//! Asking what a prompt would hit, without holding it.

use crate::index::hit::{Hit, entries_to, tokens_by_tier};
use crate::{Cache, Result, Scope, Tier};

/// What a lookup would find.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Probe {
    by_tier: [usize; 4],
}

impl Probe {
    /// The length of the hit.
    pub fn tokens(&self) -> usize {
        self.by_tier.iter().sum()
    }

    /// How many of those tokens would come from `tier`.
    pub fn tokens_from(&self, tier: Tier) -> usize {
        self.by_tier[tier as usize]
    }
}

impl Cache {
    /// What [`lookup`](Self::lookup) would find now, for a scheduler. It pins nothing, counts
    /// nothing and changes no eviction order.
    pub fn probe(&self, scope: &Scope, prompt: &[u32]) -> Result<Probe> {
        let prompt = self.prompt(scope, prompt)?;
        let book = self.shared.book.lock();
        let found = book.find(&prompt);
        let (last, hit) = (found.last, Hit::best_of(&self.shared, &prompt, found));
        let entries =
            last.and_then(|last| hit.last_entry(&book, last)).map(|last| entries_to(&book, last));
        drop(book);
        let mut by_tier =
            tokens_by_tier(&entries.unwrap_or_default(), hit.tokens, prompt.page_tokens);
        if let Some((disk, _)) = &self.shared.lower.disk {
            by_tier[Tier::Disk as usize] +=
                disk.probe(&self.shared, &prompt).saturating_sub(hit.tokens);
        }
        Ok(Probe { by_tier })
    }
}
