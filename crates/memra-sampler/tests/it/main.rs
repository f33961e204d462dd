//! The sampler through its public API.

mod agreement;
mod allocation;
mod distribution;
mod fixture;
mod golden;
mod grammar;
mod graph;
mod random;
mod refusals;
mod rules;
mod state;
mod vectors;
mod verification;
