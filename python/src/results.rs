//! What calls give back.

use std::collections::BTreeMap;

use memra_cache::{LoadStatus, Tier};
use memra_sampler::RowError;
use pyo3::prelude::*;

use crate::error::Result;

/// The result of a restore.
#[derive(Debug)]
#[pyclass(frozen, get_all, module = "memra_llm")]
pub struct Restored {
    /// How many tokens' state is in place and verified. Compute from there on. At 0, state planes
    /// may hold anything.
    tokens: usize,
    /// How many of those tokens came from each tier.
    tokens_from: BTreeMap<String, usize>,
    /// Whether fewer tokens are good than were leased.
    failed: bool,
}

impl From<memra_cache::Restored> for Restored {
    fn from(restored: memra_cache::Restored) -> Self {
        let tokens_from = by_tier(|tier| restored.tokens_from(tier));
        Self { tokens: restored.tokens(), tokens_from, failed: restored.failed() }
    }
}

/// The result of a store.
#[derive(Debug)]
#[pyclass(frozen, get_all, module = "memra_llm")]
pub struct Stored {
    /// How many of the tokens the cache now covers.
    tokens: usize,
    /// Whether the cache has a checkpoint at their end.
    has_checkpoint: bool,
    /// How many pages and checkpoints this store added.
    new_entries: usize,
}

impl From<memra_cache::Stored> for Stored {
    fn from(stored: memra_cache::Stored) -> Self {
        let (has_checkpoint, new_entries) = (stored.has_checkpoint(), stored.new_entries());
        Self { tokens: stored.tokens(), has_checkpoint, new_entries }
    }
}

/// What a lookup would find.
#[derive(Debug)]
#[pyclass(frozen, get_all, module = "memra_llm")]
pub struct Probe {
    /// The length of the hit.
    tokens: usize,
    /// How many of those tokens would come from each tier.
    tokens_from: BTreeMap<String, usize>,
    /// The length that the hit will have once the prefills under way have been published.
    upcoming_tokens: usize,
}

impl From<memra_cache::Probe> for Probe {
    fn from(probe: memra_cache::Probe) -> Self {
        let tokens_from = by_tier(|tier| probe.tokens_from(tier));
        Self { tokens: probe.tokens(), tokens_from, upcoming_tokens: probe.upcoming_tokens() }
    }
}

macro_rules! repr_as_debug {
    ($($class:ty),*) => {$(
        #[pymethods]
        impl $class {
            fn __repr__(&self) -> String {
                format!("{self:?}")
            }
        }
    )*};
}

repr_as_debug!(Restored, Stored, Probe);

/// What a lease's `poll` gives.
pub fn status_name(status: LoadStatus) -> &'static str {
    match status {
        LoadStatus::Loading => "loading",
        LoadStatus::Resident => "resident",
        _ => "gave_up",
    }
}

/// A value for each tier, under the tier's name.
fn by_tier<T>(value: impl Fn(Tier) -> T) -> BTreeMap<String, T> {
    Tier::ALL.iter().map(|&tier| (tier.to_string(), value(tier))).collect()
}

/// What one request drew.
#[derive(Debug)]
#[pyclass(frozen, module = "memra_llm")]
pub struct Draw {
    token: std::result::Result<u32, RowError>,
    /// The draft tokens that were accepted before `token`, in order.
    #[pyo3(get)]
    accepted: Vec<u32>,
    /// The token's natural log-probability, if the request asked for `logprobs`.
    #[pyo3(get)]
    logprob: Option<f32>,
    /// The likeliest tokens with their log-probabilities, likeliest first.
    #[pyo3(get)]
    top_logprobs: Vec<(u32, f32)>,
}

#[pymethods]
impl Draw {
    /// The next token. It raises `InvalidError` if this row had none, as when a logit is NaN.
    #[getter]
    fn token(&self) -> Result<u32> {
        Ok(self.token?)
    }

    fn __repr__(&self) -> String {
        format!("{self:?}")
    }
}

impl From<memra_sampler::Draw<'_>> for Draw {
    fn from(draw: memra_sampler::Draw<'_>) -> Self {
        let logprobs = draw.logprobs();
        Self {
            token: draw.token(),
            accepted: draw.path().map(|(_, token)| token).collect(),
            logprob: logprobs.as_ref().map(|logprobs| logprobs.chosen()),
            top_logprobs: logprobs.iter().flat_map(|logprobs| logprobs.top()).collect(),
        }
    }
}
