//! Whose state an entry is, and what it was computed with.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use sha2::{Digest, Sha256};

use crate::error::{Error, Result};

/// The longest digest of an adapter or of media that is kept, to name it in events.
const LONGEST_DIGEST: usize = 256;

/// The identity of the weights that computed some state.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "service", derive(serde::Serialize, serde::Deserialize))]
#[must_use]
pub struct Model {
    pub(crate) name: String,
    pub(crate) fingerprint: Vec<u8>,
    pub(crate) layout_version: u32,
    pub(crate) rank: u32,
}

impl Model {
    /// A model known only by name, which is enough while its state stays in this process.
    pub fn new(name: impl Into<String>) -> Self {
        Self { name: name.into(), fingerprint: Vec::new(), layout_version: 0, rank: 0 }
    }

    /// Bytes that change whenever the weights do, such as a hash of their files. State is never
    /// written to disk, to a remote store or to a handoff without one.
    pub fn with_fingerprint(self, fingerprint: impl Into<Vec<u8>>) -> Self {
        Self { fingerprint: fingerprint.into(), ..self }
    }

    /// A number to raise when the engine changes what its planes' bytes mean.
    pub fn with_layout_version(self, layout_version: u32) -> Self {
        Self { layout_version, ..self }
    }

    /// Which rank this process is, where each rank has a cache of its own.
    pub fn with_rank(self, rank: u32) -> Self {
        Self { rank, ..self }
    }

    /// The model's name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Its fingerprint, which is empty if it has none.
    pub fn fingerprint(&self) -> &[u8] {
        &self.fingerprint
    }

    /// Its layout version. The default is 0.
    pub fn layout_version(&self) -> u32 {
        self.layout_version
    }

    /// Its rank. The default is 0.
    pub fn rank(&self) -> u32 {
        self.rank
    }
}

/// The part of a cache that a request may see. State is shared only within one scope.
///
/// [`Cache::load_model`](crate::Cache::load_model) gives the first, and the rest derive from it.
///
/// ```
/// # use memra_cache::{Attention, Cache, Layout, Model};
/// # use memra_core::{DType, Device};
/// # let layout = Layout::dense(&Device::cpu(), 16, 2, Attention::new(2, 8, DType::F16))?;
/// # let cache = Cache::builder(&layout).build()?;
/// let model = cache.load_model(Model::new("llama").with_fingerprint("sha256:9f2c"))?;
/// let request = model.tenant("acme").adapter(0, "sha256:77a1").media(40, "sha256:0be4");
/// # Ok::<(), memra_cache::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Scope {
    pub(crate) owner: Arc<Owner>,
    /// Sorted, so that the order in which they were added does not matter.
    pub(crate) bindings: Vec<Binding>,
}

/// An adapter or a piece of media that a [`Scope`] ties to some of a prompt's tokens.
#[derive(Clone, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "service", derive(serde::Serialize, serde::Deserialize))]
#[non_exhaustive]
pub struct Binding {
    /// Whether it is an adapter, and not media.
    pub is_adapter: bool,
    /// Its positions in the prompt. An adapter's have no end, and media's are empty unless it was
    /// given a [span](Scope::media_span).
    pub tokens: Range<usize>,
    /// The digest that it was given, or a SHA-256 hash if that was over 256 bytes.
    pub digest: Vec<u8>,
    hash: [u8; 32],
}

/// A scope without its bindings: what one tree of the index belongs to.
#[derive(Debug)]
pub(crate) struct Owner {
    pub(crate) generation: Arc<Generation>,
    pub(crate) tenant: String,
    pub(crate) namespace: String,
    /// Covers the layout and every field, and starts the chain of record names.
    pub(crate) name: [u8; 32],
}

/// One loading of a model into one cache.
#[derive(Debug)]
pub(crate) struct Generation {
    pub(crate) model: Model,
    pub(crate) layout: [u8; 32],
    ended: AtomicBool,
    cache: CacheId,
}

/// Equal only to its own clones.
#[derive(Clone, Debug, Default)]
pub(crate) struct CacheId(Arc<()>);

impl Scope {
    /// The longest model name, fingerprint, tenant or namespace, in bytes.
    pub const MAX_FIELD_BYTES: usize = 4096;

    pub(crate) fn first(model: Model, layout: [u8; 32], cache: CacheId) -> Self {
        let generation =
            Arc::new(Generation { model, layout, ended: AtomicBool::new(false), cache });
        Self { owner: Owner::new(generation, String::new(), String::new()), bindings: Vec::new() }
    }

    pub(crate) fn owner_in(
        generation: Arc<Generation>,
        tenant: &str,
        namespace: &str,
    ) -> Arc<Owner> {
        Owner::new(generation, tenant.to_owned(), namespace.to_owned())
    }

    /// The same scope for a tenant, who has quotas and can be purged. The default is `""`.
    pub fn tenant(&self, tenant: impl Into<String>) -> Self {
        self.owned_by(tenant.into(), self.owner.namespace.clone())
    }

    /// The same scope in a namespace, which parts one tenant's state further.
    pub fn namespace(&self, namespace: impl Into<String>) -> Self {
        self.owned_by(self.owner.tenant.clone(), namespace.into())
    }

    /// Says that an adapter applies from token `position` on. `digest` must change whenever the
    /// adapter's weights do: a name is not enough.
    pub fn adapter(self, position: usize, digest: impl AsRef<[u8]>) -> Self {
        self.bind(true, position..usize::MAX, digest.as_ref())
    }

    /// Says that the placeholder tokens from `position` on stand for the media with this digest.
    pub fn media(self, position: usize, digest: impl AsRef<[u8]>) -> Self {
        self.bind(false, position..position, digest.as_ref())
    }

    /// Like [`media`](Self::media), for placeholders that attend to each other, as an image's do
    /// in many models. They must be computed together, so a hit ends before them or after them.
    pub fn media_span(self, tokens: Range<usize>, digest: impl AsRef<[u8]>) -> Self {
        self.bind(false, tokens, digest.as_ref())
    }

    /// `position`, or the start of the media span that it is inside.
    pub(crate) fn before_media(&self, position: usize) -> usize {
        let spans =
            self.bindings.iter().filter(|binding| !binding.is_adapter).map(|media| &media.tokens);
        let inside = spans.filter(|span| span.start < position && position < span.end);
        inside.map(|span| span.start).min().unwrap_or(position)
    }

    fn owned_by(&self, tenant: String, namespace: String) -> Self {
        let owner = Owner::new(self.owner.generation.clone(), tenant, namespace);
        Self { owner, bindings: self.bindings.clone() }
    }

    fn bind(mut self, is_adapter: bool, tokens: Range<usize>, digest: &[u8]) -> Self {
        let hash = Sha256::new_with_prefix(if is_adapter { "a" } else { "m" });
        let hash = hash.chain_update((tokens.start as u64).to_le_bytes()).chain_update(digest);
        let (start, hash) = (tokens.start, hash.finalize().into());
        let digest = if digest.len() > LONGEST_DIGEST {
            Sha256::digest(digest).to_vec()
        } else {
            digest.to_vec()
        };
        let place =
            self.bindings.partition_point(|other| (other.tokens.start, other.hash) < (start, hash));
        self.bindings.insert(place, Binding { is_adapter, tokens, digest, hash });
        self
    }

    /// The bindings that start within `tokens`.
    pub(crate) fn bindings_in(&self, tokens: Range<usize>) -> &[Binding] {
        let before = |end| self.bindings.partition_point(|binding| binding.tokens.start < end);
        &self.bindings[before(tokens.start)..before(tokens.end)]
    }

    /// One digest for them.
    pub(crate) fn binding(&self, tokens: Range<usize>) -> Option<[u8; 32]> {
        let within = self.bindings_in(tokens);
        let hash =
            || within.iter().fold(Sha256::new(), |hash, binding| hash.chain_update(binding.hash));
        (!within.is_empty()).then(|| hash().finalize().into())
    }

    pub(crate) fn check(&self, cache: &CacheId) -> Result<()> {
        let Owner { generation, tenant, namespace, .. } = &*self.owner;
        if !Arc::ptr_eq(&generation.cache.0, &cache.0) {
            return Err(Error::Foreign("scope"));
        }
        let model = &generation.model;
        let longest =
            model.name.len().max(model.fingerprint.len()).max(tenant.len()).max(namespace.len());
        Error::check_limit("the size of a scope's field in bytes", longest, Self::MAX_FIELD_BYTES)
    }
}

impl Owner {
    fn new(generation: Arc<Generation>, tenant: String, namespace: String) -> Arc<Self> {
        let name = scope_name(&generation.layout, &generation.model, &tenant, &namespace);
        Arc::new(Self { generation, tenant, namespace, name })
    }
}

/// Each field of varying length follows its length, so no two scopes hash the same bytes.
pub(crate) fn scope_name(
    layout: &[u8; 32],
    model: &Model,
    tenant: &str,
    namespace: &str,
) -> [u8; 32] {
    let mut hash = Sha256::new_with_prefix("memra scope 1").chain_update(layout);
    hash.update(model.layout_version.to_le_bytes());
    hash.update(model.rank.to_le_bytes());
    for field in
        [model.name.as_bytes(), &model.fingerprint, tenant.as_bytes(), namespace.as_bytes()]
    {
        hash.update((field.len() as u64).to_le_bytes());
        hash.update(field);
    }
    hash.finalize().into()
}

impl Generation {
    /// Set and read under the index's lock, which orders it against every lookup and store.
    pub(crate) fn end(&self) {
        self.ended.store(true, Ordering::Relaxed);
    }

    pub(crate) fn has_ended(&self) -> bool {
        self.ended.load(Ordering::Relaxed)
    }
}
