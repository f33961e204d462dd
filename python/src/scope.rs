//! Whose state is whose.

use pyo3::prelude::*;

use crate::arguments::Digest;

/// The part of a cache that a request may see. State is shared only within one scope.
///
/// `Cache.load_model` gives the first, and each method here derives another.
#[pyclass(frozen, module = "memra_llm")]
pub struct Scope(pub memra_cache::Scope);

#[pymethods]
impl Scope {
    /// The same scope for a tenant, who has a quota and can be purged.
    fn tenant(&self, name: String) -> Self {
        Self(self.0.tenant(name))
    }

    /// The same scope in a namespace, which parts one tenant's state further.
    fn namespace(&self, name: String) -> Self {
        Self(self.0.namespace(name))
    }

    /// Says that an adapter applies from token `start` on. `digest` must change with its weights.
    #[pyo3(signature = (digest, *, start=0))]
    fn adapter(&self, digest: Digest, start: usize) -> Self {
        Self(self.0.clone().adapter(start, digest.0))
    }

    /// Says that the placeholder tokens from `start` on stand for the media with this digest.
    ///
    /// Give `end` if they attend to each other, so that no hit ends among them.
    #[pyo3(signature = (digest, *, start, end=None))]
    fn media(&self, digest: Digest, start: usize, end: Option<usize>) -> Self {
        Self(match end {
            Some(end) => self.0.clone().media_span(start..end, digest.0),
            None => self.0.clone().media(start, digest.0),
        })
    }
}
