//! Layouts whose pages go by the engine's own digest of each, in place of their tokens.

use std::sync::Arc;

use super::Layout;
use crate::error::{Error, Result};

/// How many of a page's tokens a digest stands in. The rest are zero.
pub(crate) const DIGEST_WORDS: usize = 8;

impl Layout {
    /// Keys each page by the engine's own digest of it: see [`digest_prompt`](Self::digest_prompt).
    ///
    /// A digest says nothing of part of a page, so hits and checkpoints are then whole pages. Pages
    /// must have 8 tokens or more, and a digest must cover any lookahead itself.
    pub fn with_digest_keys(mut self) -> Result<Self> {
        let (page_tokens, alignment) = (self.page_tokens(), self.alignment());
        let mistake = if page_tokens < DIGEST_WORDS {
            "pages of 8 tokens or more"
        } else if self.lookahead() > 0 {
            "planes with no lookahead"
        } else if !page_tokens.is_multiple_of(alignment) && !alignment.is_multiple_of(page_tokens) {
            "an alignment that divides the page size, or is a multiple of it"
        } else {
            let inner = Arc::make_mut(&mut self.0);
            (inner.has_digest_keys, inner.alignment) = (true, alignment.max(page_tokens));
            return Ok(self);
        };
        Err(Error::Configuration(format!("digest keys need {mistake}")))
    }

    /// Whether it has [digest keys](Self::with_digest_keys).
    pub fn has_digest_keys(&self) -> bool {
        self.0.has_digest_keys
    }

    /// What stands for a prompt of `tokens` tokens, in every call that takes a prompt's tokens.
    ///
    /// There must be a digest for each whole page, and any more are ignored. Pages with equal digests
    /// are taken to be equal, so use a cryptographic hash of all that the page depends on.
    ///
    /// ```
    /// # use memra_cache::{Attention, Cache, Layout, Model};
    /// # use memra_core::{DType, Device};
    /// # let layout = Layout::dense(&Device::cpu(), 16, 2, Attention::new(2, 8, DType::F16))?;
    /// let layout = layout.with_digest_keys()?;
    /// # let cache = Cache::builder(&layout).build()?;
    /// # let (scope, block_hashes) = (cache.load_model(Model::new("llama"))?, [[1; 32], [2; 32]]);
    /// let lease = cache.lookup(&scope, &layout.digest_prompt(&block_hashes, 40)?)?;
    /// # Ok::<(), memra_cache::Error>(())
    /// ```
    pub fn digest_prompt(&self, digests: &[[u8; 32]], tokens: usize) -> Result<Vec<u32>> {
        let pages = tokens / self.page_tokens();
        if !self.has_digest_keys() {
            return Err(Error::WrongEngine("this layout's pages go by their tokens"));
        }
        if digests.len() < pages {
            return Err(Error::TooFewDigests { pages, digests: digests.len() });
        }
        let mut prompt = vec![0; tokens];
        for (page, digest) in prompt.chunks_exact_mut(self.page_tokens()).zip(digests) {
            let words = digest.as_chunks().0.iter().copied().map(u32::from_le_bytes);
            page.iter_mut().zip(words).for_each(|(token, word)| *token = word);
        }
        Ok(prompt)
    }
}
