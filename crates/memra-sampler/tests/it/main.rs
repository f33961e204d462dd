//! The sampler through its public API.

mod agreement;
mod allocation;
mod bans;
mod distribution;
mod dry;
mod filters;
mod fixture;
mod golden;
mod grammar;
mod graph;
mod random;
mod refusals;
mod reports;
mod rules;
mod scoring;
mod settings;
mod speculation;
mod state;
mod vectors;
mod verification;

// Which types can cross threads is part of the API.
const _: () = {
    use memra_sampler::*;
    const fn shared<T: Send + Sync>() {}
    const fn sent<T: Send>() {}
    shared::<CpuSampler>();
    shared::<Sampler>();
    shared::<Request>();
    shared::<Batch<'_>>();
    shared::<Draws>();
    shared::<Scorer>();
    shared::<Scoring<'_>>();
    shared::<Scores>();
    shared::<Error>();
    sent::<Ticket<Draws>>();
};
