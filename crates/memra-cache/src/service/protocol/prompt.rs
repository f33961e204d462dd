//! Scopes and tokens as they cross the socket.

use serde::{Deserialize, Serialize};

use super::invalid;
use crate::model::DIGEST_WORDS;
use crate::{Binding, Error, Layout, Model, Result, Scope};

/// The longest prompt, in tokens. It takes half of the largest request.
const MAX_TOKENS: usize = 1 << 23;

/// A prompt in its scope.
#[derive(Serialize, Deserialize)]
pub(in crate::service) struct Query {
    pub(in crate::service) model: Model,
    tenant: String,
    namespace: String,
    bindings: Vec<Binding>,
    pub(in crate::service) tokens: Tokens,
}

impl Query {
    pub(in crate::service) fn new(layout: &Layout, scope: &Scope, tokens: &[u32]) -> Result<Self> {
        Ok(Self {
            model: scope.owner.generation.model.clone(),
            tenant: scope.owner.tenant.clone(),
            namespace: scope.owner.namespace.clone(),
            bindings: scope.bindings.clone(),
            tokens: Tokens::new(layout, tokens)?,
        })
    }

    /// The same scope in the owner's cache, given that of its `model`.
    pub(in crate::service) fn scope(&self, model: &Scope) -> Result<Scope> {
        if !self.bindings.is_sorted_by_key(|binding| binding.tokens.start) {
            return Err(invalid("a scope's adapters and media are out of order"));
        }
        let owner = Scope::owner_in(model.owner.generation.clone(), &self.tenant, &self.namespace);
        Ok(Scope { owner, bindings: self.bindings.clone() })
    }
}

/// Tokens from the start of a page on.
#[derive(Serialize, Deserialize)]
pub(in crate::service) struct Tokens {
    len: usize,
    /// Whether each page is only a digest, and the zeros after it are left out.
    are_digests: bool,
    #[serde(with = "serde_bytes")]
    words: Vec<u8>,
}

impl Tokens {
    pub(in crate::service) fn check_len(len: usize) -> Result<()> {
        Error::check_limit("a prompt's length in tokens", len, MAX_TOKENS)
    }

    pub(in crate::service) fn new(layout: &Layout, tokens: &[u32]) -> Result<Self> {
        Self::check_len(tokens.len())?;
        let digests =
            layout.has_digest_keys().then(|| digests(tokens, layout.page_tokens())).flatten();
        let are_digests = digests.is_some();
        let words = digests.unwrap_or_else(|| bytemuck::cast_slice(tokens).to_vec());
        Ok(Self { len: tokens.len(), are_digests, words })
    }

    pub(in crate::service) fn append_to(
        &self,
        layout: &Layout,
        tokens: &mut Vec<u32>,
    ) -> Result<()> {
        let (start, page_tokens) = (tokens.len(), layout.page_tokens());
        Self::check_len(start.saturating_add(self.len))?;
        let words = if self.are_digests { self.len / page_tokens * DIGEST_WORDS } else { self.len };
        if self.words.len() != words * size_of::<u32>()
            || self.are_digests && !layout.has_digest_keys()
        {
            return Err(invalid("a prompt's tokens do not match its length"));
        }
        tokens.resize(start + self.len, 0);
        if self.are_digests {
            let pages = tokens[start..].chunks_exact_mut(page_tokens);
            for (page, digest) in pages.zip(self.words.as_chunks::<32>().0) {
                bytemuck::cast_slice_mut(&mut page[..DIGEST_WORDS]).copy_from_slice(digest);
            }
        } else {
            bytemuck::cast_slice_mut(&mut tokens[start..]).copy_from_slice(&self.words);
        }
        Ok(())
    }
}

/// Each whole page's digest, or `None` if any other token is not zero.
fn digests(tokens: &[u32], page_tokens: usize) -> Option<Vec<u8>> {
    let merged = |tokens: &[u32]| tokens.iter().fold(0, |bits, token| bits | token);
    let pages = tokens.chunks_exact(page_tokens);
    let (mut digests, mut others) =
        (Vec::with_capacity(32 * pages.len()), merged(pages.remainder()));
    for page in pages {
        digests.extend_from_slice(bytemuck::cast_slice(&page[..DIGEST_WORDS]));
        others |= merged(&page[DIGEST_WORDS..]);
    }
    (others == 0).then_some(digests)
}
