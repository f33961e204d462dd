//! Memra's benchmarks. Each goes through the public API and measures its baseline in the same run.

mod harness;

fn main() -> anyhow::Result<()> {
    let bench = harness::Bench::from_arguments();
    bench.finish()
}
