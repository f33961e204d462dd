//! Memra's benchmarks. Each goes through the public API and measures its baseline in the same run.

mod cache;
mod harness;
mod packing;
mod pinned;
mod sampler;
#[path = "../../../crates/memra-cache/src/bin/memra-cache/replay/sample.rs"]
mod state;
mod transport;
mod wait;

fn main() -> anyhow::Result<()> {
    if let Some(finished) = cache::play_role() {
        return finished;
    }
    let bench = harness::Bench::from_arguments();
    pinned::run(&bench);
    packing::run(&bench);
    cache::run(&bench);
    wait::run(&bench);
    transport::run(&bench);
    sampler::run(&bench);
    bench.finish()
}
