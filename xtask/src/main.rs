//! `cargo xtask`: the project's chores that cargo has no verb for.

mod bench;
mod bundle;
mod cargo;
mod gpu_test;
mod kernels;

use std::path::Path;

use clap::Parser;

#[derive(Debug, Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Compile kernels/*.cu to the PTX that is checked in, and assemble it for later cards.
    Kernels(kernels::Options),
    /// Run the GPU tests, or bundle them for a host with no Rust toolchain.
    GpuTest(gpu_test::Options),
    /// Run the benchmarks, or bundle them for a host with no Rust toolchain.
    Bench(bench::Options),
}

fn main() -> anyhow::Result<()> {
    match Task::parse() {
        Task::Kernels(options) => kernels::run(&options),
        Task::GpuTest(options) => gpu_test::run(&options),
        Task::Bench(options) => bench::run(&options),
    }
}

fn workspace_root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("xtask is inside the workspace")
}
