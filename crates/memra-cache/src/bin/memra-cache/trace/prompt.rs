//! The tokens of a prompt, or of a whole session, kept as the trace's ids.

/// A start that the trace's ids describe, then any number of tokens that no other prompt has.
///
/// A reply is such a token, and nothing after it can be shared with another session either. So a
/// session of any length needs only the ids from before its first reply.
#[derive(Debug, PartialEq)]
pub(super) struct Prompt {
    /// One for each block, the last perhaps for fewer tokens.
    ids: Vec<u32>,
    pub(super) block_tokens: usize,
    /// How many tokens the ids cover.
    described_tokens: usize,
    /// The value of every later token.
    own_id: u32,
}

impl Prompt {
    pub(super) fn new(ids: Vec<u32>, block_tokens: usize, len: usize, own_id: u32) -> Self {
        let described_tokens = len.min(ids.len() * block_tokens);
        Self { ids, block_tokens, described_tokens, own_id }
    }

    /// Adds `len` tokens at position `at`. Their ids count only if they carry on from a whole block.
    pub(super) fn append(&mut self, at: usize, ids: &[u32], block_tokens: usize, len: usize) {
        let carries_on = at == self.described_tokens && at == self.ids.len() * block_tokens;
        if carries_on && block_tokens == self.block_tokens {
            self.ids.extend(ids);
            self.described_tokens += len.min(ids.len() * block_tokens);
        }
    }

    /// Whether `ids` begin with all of this prompt's whole blocks, of which it has some.
    pub(super) fn is_repeated_by(&self, ids: &[u32]) -> bool {
        let whole = &self.ids[..self.described_tokens / self.block_tokens];
        !whole.is_empty() && ids.starts_with(whole)
    }

    /// The last token of each whole `step` among the first `len`. `step` divides the block size.
    pub(super) fn tokens(&self, len: usize, step: usize) -> Vec<u32> {
        let (described, per_block) =
            (self.described_tokens.min(len) / step, self.block_tokens / step);
        let mut tokens = Vec::with_capacity(len / step);
        for &id in self.ids.iter().take(described.div_ceil(per_block)) {
            tokens.resize(described.min(tokens.len() + per_block), id);
        }
        tokens.resize(len / step, self.own_id);
        tokens
    }
}
