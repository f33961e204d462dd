//! `doctor`: what this machine will do, and the setting that mends each problem.

mod folder;
mod gpus;
mod memory;
mod report;

use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use memra_core::{Device, Numa};
use serde_json::json;

use self::report::Report;
use crate::size;

#[derive(Debug, clap::Args)]
pub(crate) struct Options {
    /// A folder for the disk tier, to try direct I/O in. Nothing is left there.
    #[arg(long, value_name = "DIR")]
    disk: Option<PathBuf>,
    /// Pin a host tier of this size, such as 64GiB, and release it again.
    #[arg(long, value_name = "SIZE", value_parser = size::parse)]
    host_cache: Option<u64>,
    /// Print one JSON object.
    #[arg(long)]
    json: bool,
}

/// Problems are findings, not failures: it fails only if it cannot do what it was asked.
pub(crate) fn run(options: &Options, out: &mut impl Write) -> Result<()> {
    // Before the trials, since pinning a large host tier takes a while.
    if let Some(folder) = &options.disk {
        ensure!(folder.is_dir(), "{} is not a folder", folder.display());
    }
    let (mut report, numa) = (Report::default(), Numa::system());
    let kernel = setting("/proc/sys/kernel/osrelease").unwrap_or_default();
    let (processor, wsl) = (std::env::consts::ARCH, kernel.to_lowercase().contains("microsoft"));
    report.line("system", format!("Linux {kernel} on {processor}"));
    report.facts("system", json!({ "kernel": kernel, "processor": processor, "wsl": wsl }));

    let device = gpus::examine(&numa, &mut report).unwrap_or_else(Device::cpu);
    memory::examine(&device, options.host_cache, wsl, &mut report);
    memory::huge_pages(setting(memory::HUGE_PAGES).as_deref(), &mut report);
    memory::nodes(&numa, &mut report);
    folder::examine(options.disk.as_deref(), &mut report)?;
    if options.json { report.write_json(out) } else { report.write_text(out) }
}

/// The one line of a file in `/proc` or `/sys`.
fn setting(file: impl AsRef<Path>) -> Option<String> {
    Some(std::fs::read_to_string(file).ok()?.trim().to_owned())
}
