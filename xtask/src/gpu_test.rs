//! The GPU matrix: every ignored test with `gpu` in its name.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Result, ensure};

use crate::bundle::{Bundle, quoted};
use crate::{cargo, workspace_root};

#[derive(Debug, clap::Args)]
pub(crate) struct Options {
    /// Only tests whose names contain this.
    filter: Option<String>,
    /// Only these packages.
    #[arg(short, long)]
    package: Vec<String>,
    /// Run under compute-sanitizer with this tool.
    #[arg(long, value_name = "TOOL", value_parser = ["memcheck", "racecheck", "initcheck", "synccheck"])]
    sanitizer: Option<String>,
    /// Write the executables and a `run` script here instead of running them.
    #[arg(long, value_name = "DIR")]
    bundle: Option<PathBuf>,
}

pub(crate) fn run(options: &Options) -> Result<()> {
    let mut arguments = vec!["test", "--no-run", "--all-features", "--tests"];
    arguments.extend(options.package.iter().flat_map(|package| ["--package", package]));
    if options.package.is_empty() {
        arguments.push("--workspace");
    }
    let scratch = workspace_root().join("target/gpu-test");
    let mut bundle = Bundle::new(options.bundle.as_ref().unwrap_or(&scratch))?;
    let mut suites = Vec::new();
    for built in cargo::build(&arguments)? {
        if built.is_test && has_gpu_tests(&built.path)? {
            let name = format!("test-{}-{}", built.package, built.name);
            bundle.add_executable(&built.path, &name)?;
            suites.push(name);
        } else if !built.is_test && built.package.starts_with("memra-") {
            bundle.add_executable(&built.path, &built.name)?;
        }
    }
    ensure!(!suites.is_empty(), "those packages have no GPU tests");
    let default = |value: &Option<String>| quoted(&[value.clone().unwrap_or_default()]);
    let script = include_str!("gpu_test.sh")
        .replace("@SUITES@", &quoted(&suites))
        .replace("@SANITIZER@", &default(&options.sanitizer))
        .replace("@FILTER@", &default(&options.filter));
    bundle.finish(&script, options.bundle.is_none())
}

fn has_gpu_tests(suite: &Path) -> Result<bool> {
    let listing =
        Command::new(suite).args(["--list", "--format=terse", "--ignored", "gpu"]).output()?;
    Ok(!listing.stdout.is_empty())
}
