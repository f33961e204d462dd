//! Qualifies a host for pipeline transport.

mod checks;
mod report;

use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use clap::Parser;
use clap::builder::BoolishValueParser;
use memra_core::Device;
use memra_pp::{Config, Contexts, Placement};

use crate::report::Report;

/// A bare peer copy that takes longer than this has hung.
const LONGEST_COPY: Duration = Duration::from_secs(60);

/// Checks that payloads cross every boundary of a pipeline bit for bit, and measures each route.
///
/// The last line is `pp-transport-smoke PASS` (exit 0) or `pp-transport-smoke FAIL` and the number
/// of failures (exit 1). Bad arguments exit 2.
#[derive(Debug, Parser)]
#[command(name = "pp-transport-smoke", version)]
struct Options {
    /// A device for each stage, such as `0,1` or `cpu,cpu` [default: every GPU, or `0,0` with one]
    #[arg(long, env = "MEMRA_PP_DEVICES", value_name = "LIST")]
    devices: Option<String>,
    /// Give stages that share a GPU a context each.
    #[arg(long)]
    separate_contexts: bool,
    /// Send everything through pinned host memory, and make no peer copy.
    #[arg(long, env = "MEMRA_PP_HOST_BOUNCE", value_parser = BoolishValueParser::new())]
    host_bounce: bool,
    /// Slots for each boundary [default: 2, or 1 if MEMRA_PP_OVERLAP is 0]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=256))]
    slots: Option<u16>,
    /// Also run one whole cycle of run-time probes: 32,768 copies across each link.
    #[arg(long)]
    runtime_probe_cycle: bool,
    /// Print the results as one JSON object, on the line before the last.
    #[arg(long)]
    json: bool,
}

fn main() -> ExitCode {
    match run(&Options::parse()) {
        Ok(0) => {
            println!("pp-transport-smoke PASS");
            ExitCode::SUCCESS
        }
        Ok(failures) => {
            println!("pp-transport-smoke FAIL {failures}");
            ExitCode::FAILURE
        }
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::from(2)
        }
    }
}

/// Counts the checks that fail. An error means that the arguments cannot be acted on.
fn run(options: &Options) -> Result<usize> {
    let slots = options.slots.map_or_else(slots_from_environment, |slots| Ok(slots.into()))?;
    let devices = options.devices.clone().map_or_else(every_gpu, Ok)?;
    let contexts = if options.separate_contexts { Contexts::Separate } else { Contexts::Shared };
    let placement =
        Placement::parse(&devices, contexts).with_context(|| format!("--devices {devices}"))?;
    let (stages, census) = (placement.stages(), placement.census()?);
    ensure!(stages.len() > 1, "--devices {devices} has no boundary: name at least two stages");
    ensure!(
        !options.runtime_probe_cycle || census.devices().len() > 1,
        "--runtime-probe-cycle needs a placement that crosses devices or contexts: \
         name two devices, or add --separate-contexts"
    );

    let config = Config::new().slots(slots).host_bounce(options.host_bounce);
    let mut report = Report::new(&census, options.json);
    for (boundary, pair) in stages.windows(2).enumerate() {
        let pair = [&pair[0], &pair[1]];
        if !options.host_bounce {
            report.add(boundary, "peer copy", || checks::peer_copy(pair, LONGEST_COPY));
        }
        report.add(boundary, "payloads", || checks::payloads(pair, &config, slots));
        report.add(boundary, "speed", || checks::speed(pair, &config));
        if pair[0].device() == pair[1].device() {
            continue;
        }
        if !options.host_bounce {
            report.add(boundary, "fallback speed", || {
                checks::speed(pair, &config.clone().host_bounce(true))
            });
        }
        if options.runtime_probe_cycle {
            report.add(boundary, "probe cycle", || checks::probe_cycle(pair, &config));
        }
    }
    Ok(report.finish())
}

fn slots_from_environment() -> Result<usize> {
    match std::env::var_os("MEMRA_PP_OVERLAP").unwrap_or_default().to_str() {
        Some("" | "1") => Ok(2),
        Some("0") => Ok(1),
        _ => bail!("MEMRA_PP_OVERLAP must be 1 (two slots) or 0 (one slot)"),
    }
}

fn every_gpu() -> Result<String> {
    let count = Device::cuda_count().context("no GPU to test; try --devices cpu,cpu")?;
    let ordinals: Vec<String> = (0..count).map(|ordinal| ordinal.to_string()).collect();
    Ok(if count > 1 { ordinals.join(",") } else { "0,0".into() })
}
