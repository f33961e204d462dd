//! What a shared cache tells a router.

use memra_cache::{Change, Layout, Parent};
use pyo3::prelude::*;

/// What `Scheduler.take_events` gives.
#[pyclass(frozen, get_all, module = "memra_llm")]
pub struct CacheEvents {
    /// The changes, oldest first.
    events: Vec<Py<CacheEvent>>,
    /// Whether they describe all that is cached, in place of every earlier event.
    is_snapshot: bool,
}

impl CacheEvents {
    pub fn new(py: Python<'_>, taken: memra_cache::CacheEvents, layout: &Layout) -> PyResult<Self> {
        let events =
            taken.events.into_iter().map(|event| Py::new(py, CacheEvent::new(event, layout)));
        Ok(Self { events: events.collect::<PyResult<_>>()?, is_snapshot: taken.is_snapshot })
    }
}

/// A page or a checkpoint arrived in a tier, or left it. A removal has only `id` and `tier`.
#[derive(Debug, Default)]
#[pyclass(frozen, get_all, module = "memra_llm")]
pub struct CacheEvent {
    /// Names the entry, in every tier, for as long as the owner lives.
    id: u64,
    /// `"host"` or `"disk"`.
    tier: String,
    /// Whether it arrived.
    stored: bool,
    /// Whether it is a checkpoint and not a page.
    checkpoint: bool,
    /// The `id` of the page before it, which has been reported already.
    parent: Option<u64>,
    /// For an entry with no parent, its model's fingerprint.
    fingerprint: Option<Vec<u8>>,
    /// Its own tokens, unless the layout has digest keys.
    tokens: Vec<u32>,
    /// A page's digest, if the layout has digest keys.
    digest: Option<Vec<u8>>,
}

#[pymethods]
impl CacheEvent {
    fn __repr__(&self) -> String {
        format!("{self:?}")
    }
}

impl CacheEvent {
    fn new(event: memra_cache::CacheEvent, layout: &Layout) -> Self {
        let mut new = Self { id: event.id, tier: event.tier.to_string(), ..Self::default() };
        let Change::Stored { parent, tokens, checkpoint, .. } = event.change else { return new };
        (new.stored, new.checkpoint) = (true, checkpoint);
        match parent {
            Parent::Page(id) => new.parent = Some(id),
            Parent::Scope { model, .. } => new.fingerprint = Some(model.fingerprint().into()),
            _ => {}
        }
        if !layout.has_digest_keys() {
            new.tokens = tokens;
        } else if !checkpoint {
            new.digest = Some(tokens.iter().flat_map(|word| word.to_le_bytes()).take(32).collect());
        }
        new
    }
}
