//! The prompts that running requests are computing, so that an equal one can wait for them.

use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use crate::model::{Prompt, Scope};

/// A prompt that will be published. It is forgotten when its table and its stores let go of it.
#[derive(Debug)]
pub(super) struct Prefill {
    pub(super) scope: Scope,
    pub(super) tokens: Arc<[u32]>,
    /// Where its engine means to store checkpoints, in order.
    pub(super) checkpoints: Vec<usize>,
    /// The position by which all of that will have been published.
    pub(super) end: usize,
}

#[derive(Debug, Default)]
pub(super) struct Prefills(Mutex<Vec<Weak<Prefill>>>);

impl Prefills {
    pub(super) fn add(&self, prefill: Prefill) -> Arc<Prefill> {
        let (prefill, mut all) = (Arc::new(prefill), self.0.lock());
        all.retain(|other| other.strong_count() > 0);
        all.push(Arc::downgrade(&prefill));
        prefill
    }

    /// The longest hit that `prompt` will have from one of them, or else its hit of `cached` tokens.
    pub(super) fn longest_hit(&self, prompt: &Prompt<'_>, cached: usize) -> usize {
        let all: Vec<_> = self.0.lock().iter().filter_map(Weak::upgrade).collect();
        all.iter().fold(cached, |longest, prefill| longest.max(prefill.hit(prompt, longest)))
    }
}

impl Prefill {
    /// The hit that `ours` will have. It may answer 0 if that is no more than `to_beat`.
    fn hit(&self, ours: &Prompt<'_>, to_beat: usize) -> usize {
        let (theirs, rules) =
            (Prompt { scope: &self.scope, tokens: &self.tokens, ..*ours }, ours.rules);
        // Most prompts part within what is cached, which the first new token shows at once.
        if self.scope.owner.name != ours.scope.owner.name
            || self.scope.owner.generation.has_ended()
            || ours.scope.owner.generation.has_ended()
            || self.tokens.get(to_beat) != ours.tokens.get(to_beat)
        {
            return 0;
        }
        let agrees = |&page: &usize| ours.page_key(page) == theirs.page_key(page);
        let pages = (0..ours.pages().min(theirs.pages())).take_while(agrees).count();
        let limit = ours.tokens.len().saturating_sub(1);
        let is_usable = |&position: &usize| {
            position <= limit.min(ours.position())
                && position / rules.page_tokens <= pages
                && ours.scope.before_media(position) == position
                && ours.checkpoint_key(position) == theirs.checkpoint_key(position)
        };
        let checkpoint = self.checkpoints.iter().copied().rfind(is_usable);
        checkpoint.unwrap_or(0).max(rules.tokens_in_pages(ours.scope, pages, limit))
    }
}
