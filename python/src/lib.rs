//! The extension module behind `memra_llm`: a thin layer over the crates' public API.
//!
//! Doc comments on what Python sees are its docstrings. `memra_llm/_native.pyi` has the types, and
//! a test holds the two together.

mod arguments;
mod cache;
mod device;
mod error;
mod handle;
mod layout;
mod lease;
mod results;
mod sampler;
mod scope;
mod service;
mod state;
mod stats;
mod table;
mod tensor;
mod ticket;
mod tiers;

#[pyo3::pymodule]
mod _native {
    #[pymodule_export]
    use crate::{
        arguments::size_in_bytes,
        cache::Cache,
        layout::{DigestPrompt, Layout, Plane},
        lease::Lease,
        results::{Draw, Probe, Restored, Stored},
        sampler::Sampler,
        scope::Scope,
        service::{CacheEvent, CacheEvents, Owner, Rank, Scheduler, SharedLease},
        state::State,
        table::BlockTable,
        tensor::DeviceTensor,
        ticket::Ticket,
    };
}
