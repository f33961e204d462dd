//! Cutting a prompt into the keys of its pages and checkpoints.

use super::Role;
use crate::{Layout, Scope};

/// What tells a node from its siblings. Keys are always compared whole.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Key<'a> {
    pub(crate) role: Role,
    /// With the lookahead.
    pub(crate) tokens: &'a [u32],
    /// For a checkpoint, how many tokens after its last page it has consumed.
    pub(crate) tail_len: u32,
    pub(crate) binding: Option<[u8; 32]>,
}

impl<'a> Key<'a> {
    pub(crate) fn bare(role: Role, tokens: &'a [u32]) -> Self {
        Self { role, tokens, tail_len: 0, binding: None }
    }
}

/// A [`Key`] that can leave the book's lock.
pub(crate) struct OwnedKey(Key<'static>, Vec<u32>);

impl OwnedKey {
    pub(super) fn new(key: Key<'_>) -> Self {
        Self(
            Key { role: key.role, tokens: &[], tail_len: key.tail_len, binding: key.binding },
            key.tokens.to_vec(),
        )
    }

    pub(crate) fn as_key(&self) -> Key<'_> {
        Key { tokens: &self.1, ..self.0 }
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Prompt<'a> {
    pub(crate) scope: &'a Scope,
    pub(crate) tokens: &'a [u32],
    pub(crate) page_tokens: usize,
    pub(crate) lookahead: usize,
}

impl<'a> Prompt<'a> {
    pub(crate) fn new(layout: &Layout, scope: &'a Scope, tokens: &'a [u32]) -> Self {
        Self { scope, tokens, page_tokens: layout.page_tokens(), lookahead: layout.lookahead() }
    }

    /// The furthest position whose rows these tokens determine.
    pub(crate) fn position(&self) -> usize {
        self.tokens.len().saturating_sub(self.lookahead)
    }

    pub(crate) fn pages(&self) -> usize {
        self.position() / self.page_tokens
    }

    #[inline]
    pub(crate) fn page_key(&self, page: usize) -> Key<'a> {
        let tokens = page * self.page_tokens..(page + 1) * self.page_tokens + self.lookahead;
        Key {
            binding: self.scope.binding(tokens.clone()),
            ..Key::bare(Role::Page, &self.tokens[tokens])
        }
    }

    /// The key of a checkpoint at `position`, which is at most [`position`](Self::position).
    pub(crate) fn checkpoint_key(&self, position: usize) -> Key<'a> {
        let tail_len = position % self.page_tokens;
        let tokens = position - tail_len..position + self.lookahead;
        let binding = self.scope.binding(tokens.clone());
        Key {
            role: Role::Checkpoint,
            tokens: &self.tokens[tokens],
            tail_len: tail_len as u32,
            binding,
        }
    }
}
