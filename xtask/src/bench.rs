//! Builds the benchmark programs and runs them.

use std::fmt::Write;
use std::path::PathBuf;

use anyhow::{Context, Result};

use crate::bundle::{Bundle, quoted};
use crate::{cargo, workspace_root};

#[derive(Debug, clap::Args)]
pub(crate) struct Options {
    /// Only benchmarks whose names start with one of these.
    names: Vec<String>,
    /// Which programs to build: the workspace's own, those that link a Rust peer, or the example
    /// engine's, which needs the CUDA toolkit.
    #[arg(long, value_enum, value_delimiter = ',', default_value = "workspace")]
    suite: Vec<Suite>,
    /// Print one JSON object a figure instead of a table.
    #[arg(long)]
    json: bool,
    /// A CSV file of the GPU samplers' times to compare with.
    #[arg(long, value_name = "FILE")]
    peers: Option<PathBuf>,
    /// Mooncake's conversation trace, for the benchmarks that play it.
    #[arg(long, value_name = "FILE")]
    trace: Option<PathBuf>,
    /// Real bf16 keys and values, for the benchmarks that pack. Without it they generate some.
    #[arg(long, value_name = "FILE")]
    state: Option<PathBuf>,
    /// Write the executables and a `run` script here instead of running them.
    #[arg(long, value_name = "DIR")]
    bundle: Option<PathBuf>,
}

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
enum Suite {
    Workspace,
    Peers,
    Chat,
}

impl Suite {
    /// The arguments that make cargo select the suite's programs.
    fn selection(self) -> &'static [&'static str] {
        match self {
            Self::Workspace => &["--manifest-path", "benches/suite/Cargo.toml"],
            Self::Peers => &["--manifest-path", "benches/peers/Cargo.toml"],
            Self::Chat => &["--manifest-path", "examples/chat/Cargo.toml", "--bin", "chat-bench"],
        }
    }
}

pub(crate) fn run(options: &Options) -> Result<()> {
    let scratch = workspace_root().join("target/bench");
    let mut bundle = Bundle::new(options.bundle.as_ref().unwrap_or(&scratch))?;
    let mut flags = String::from(if options.json { " --json" } else { "" });
    let files = [("peers", &options.peers), ("trace", &options.trace), ("state", &options.state)];
    for (name, path) in files {
        if let Some(path) = path {
            bundle.add_file(path, name).with_context(|| format!("--{name}"))?;
            write!(flags, r#" --{name} "$here/{name}""#)?;
        }
    }
    let mut script = format!(
        "#!/bin/sh\n# Runs Memra's benchmarks. Usage: run [--json] [NAME...]\nset -e\n\
         here=$(dirname \"$0\")\n[ $# != 0 ] || set -- {}\n",
        quoted(&options.names)
    );
    for suite in &options.suite {
        let build = [&["build", "--release", "--all-features"], suite.selection()].concat();
        for built in cargo::build(&build)? {
            bundle.add_executable(&built.path, &built.name)?;
            writeln!(script, r#""$here/{}"{flags} "$@""#, built.name)?;
        }
    }
    bundle.finish(&script, options.bundle.is_none())
}
