//! Memra's benchmarks. Each goes through the public API and measures its baseline in the same run.

mod harness;
mod sampler;
mod transport;
mod wait;

fn main() -> anyhow::Result<()> {
    let bench = harness::Bench::from_arguments();
    wait::run(&bench);
    transport::run(&bench);
    sampler::run(&bench);
    bench.finish()
}
