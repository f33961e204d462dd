//! Cuts a prompt into the keys of its pages and checkpoints.

use std::ops::Range;

use super::{HitRules, Scope};

/// What a key names.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) enum Role {
    #[default]
    Page,
    Checkpoint,
    /// The state of a preempted request. No prompt matches it, and it goes with its lease.
    Parked,
    /// The start of a scope's prompts.
    Root,
}

/// Tells an entry from the others that follow the same page. Keys are always compared whole.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Key<'a> {
    pub(crate) role: Role,
    /// The entry's own tokens, and the layout's lookahead after them.
    pub(crate) tokens: &'a [u32],
    /// For a checkpoint, how many tokens after its last page it has consumed.
    pub(crate) tail_len: u32,
    /// A digest of the adapters and media that start within the tokens.
    pub(crate) binding: Option<[u8; 32]>,
}

impl<'a> Key<'a> {
    pub(crate) fn bare(role: Role, tokens: &'a [u32]) -> Self {
        Self { role, tokens, tail_len: 0, binding: None }
    }
}

/// A [`Key`] with its own copy of the tokens.
#[derive(Debug)]
pub(crate) struct OwnedKey(Key<'static>, Vec<u32>);

impl OwnedKey {
    pub(crate) fn new(Key { role, tokens, tail_len, binding }: Key<'_>) -> Self {
        Self(Key { role, tokens: &[], tail_len, binding }, tokens.to_vec())
    }

    pub(crate) fn as_key(&self) -> Key<'_> {
        Key { tokens: &self.1, ..self.0 }
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Prompt<'a> {
    pub(crate) scope: &'a Scope,
    pub(crate) tokens: &'a [u32],
    pub(crate) rules: HitRules,
}

impl<'a> Prompt<'a> {
    /// The furthest position whose rows these tokens determine.
    pub(crate) fn position(&self) -> usize {
        self.tokens.len().saturating_sub(self.rules.lookahead)
    }

    /// How many whole pages it has.
    pub(crate) fn pages(&self) -> usize {
        self.position() / self.rules.page_tokens
    }

    /// The tokens between its last whole page and its position.
    pub(crate) fn tail(&self) -> Range<usize> {
        self.pages() * self.rules.page_tokens..self.position()
    }

    #[inline]
    pub(crate) fn page_key(&self, page: usize) -> Key<'a> {
        let HitRules { page_tokens, lookahead, .. } = self.rules;
        let tokens = page * page_tokens..(page + 1) * page_tokens + lookahead;
        Key {
            binding: self.scope.binding(tokens.clone()),
            ..Key::bare(Role::Page, &self.tokens[tokens])
        }
    }

    /// The key of a checkpoint at `position`, which is at most [`position`](Self::position).
    pub(crate) fn checkpoint_key(&self, position: usize) -> Key<'a> {
        let tail_len = position % self.rules.page_tokens;
        let tokens = position - tail_len..position + self.rules.lookahead;
        let binding = self.scope.binding(tokens.clone());
        Key {
            role: Role::Checkpoint,
            tokens: &self.tokens[tokens],
            tail_len: tail_len as u32,
            binding,
        }
    }
}
