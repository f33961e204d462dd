//! `memra-cache`: serve a shared cache, replay a trace, plan a cache's size, look into its folder, or
//! examine the machine.

mod admin;
mod doctor;
mod inspect;
mod model_config;
mod plan;
mod replay;
mod serve;
mod size;
mod trace;

use std::io::{self, Write};
use std::process::ExitCode;
use std::time::Duration;

use clap::Parser;
use memra_cache::WriteLimit;

/// A tiered prefix cache for LLM state, with every byte checked.
#[derive(Debug, Parser)]
#[command(version)]
enum Command {
    /// Run one cache for all of this user's engines, until SIGTERM. Then flush it.
    Serve(serve::Options),
    /// Say what a running cache holds and has done.
    Status(admin::StatusOptions),
    /// Drop one tenant's state, or everyone's, from every tier of a running cache.
    Purge(admin::PurgeOptions),
    /// Have a running cache write all that its disk and remote tiers lack.
    Flush(admin::Target),
    /// Play an engine against the cache, and compare every restored byte with what it should be.
    Replay(replay::Options),
    /// Work out the hit ratio for several memory sizes and policies, without moving any bytes.
    Plan(plan::Options),
    /// Summarise a disk tier's folder.
    Inspect(inspect::Options),
    /// Check every record in a disk tier's folder, and fail if any is damaged.
    Verify(inspect::Options),
    /// Say what this machine will do, and which setting mends each problem.
    Doctor(doctor::Options),
}

fn main() -> ExitCode {
    let mut out = io::stdout().lock();
    let result = match Command::parse() {
        Command::Serve(options) => serve::run(options),
        Command::Status(options) => admin::status(&options, &mut out),
        Command::Purge(options) => admin::purge(&options),
        Command::Flush(target) => admin::flush(&target),
        Command::Replay(options) => replay::run(&options, &mut out),
        Command::Plan(options) => plan::run(&options, &mut out),
        Command::Inspect(options) => inspect::run(&options, false, &mut out),
        Command::Verify(options) => inspect::run(&options, true, &mut out),
        Command::Doctor(options) => doctor::run(&options, &mut out),
    };
    match result.and_then(|()| Ok(out.flush()?)) {
        Ok(()) => ExitCode::SUCCESS,
        // The reader has left, as `head` does, and wants no message.
        Err(error) if error.downcast_ref().is_some_and(is_broken_pipe) => ExitCode::FAILURE,
        Err(error) => {
            eprintln!("memra-cache: {error:#}");
            ExitCode::FAILURE
        }
    }
}

/// The eviction policies, as flags name them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
enum Policy {
    /// The least recently used goes first.
    Lru,
    /// LRU that protects what has been reused.
    Segmented,
    /// Learns which conversations come back.
    Adaptive,
    /// The offline bound, which only `plan` can run.
    Optimal,
}

impl Policy {
    fn eviction(self) -> Option<memra_cache::Eviction> {
        match self {
            Self::Lru => Some(memra_cache::Eviction::Lru),
            Self::Segmented => Some(memra_cache::Eviction::Segmented),
            Self::Adaptive => Some(memra_cache::Eviction::Adaptive),
            Self::Optimal => None,
        }
    }

    fn name(self) -> String {
        format!("{self:?}").to_lowercase()
    }
}

/// `--disk-writes-per-day`: any ten minutes may have their share of the day's `bytes`.
fn daily_write_limit(bytes: u64) -> WriteLimit {
    WriteLimit::new(bytes / (24 * 6), Duration::from_secs(600))
}

fn is_broken_pipe(error: &std::io::Error) -> bool {
    error.kind() == std::io::ErrorKind::BrokenPipe
}

fn percent(part: u64, whole: u64) -> f64 {
    100.0 * part as f64 / whole.max(1) as f64
}

/// Draws on standard error, and only if that is a terminal.
fn progress(steps: usize, what: &str) -> indicatif::ProgressBar {
    let style = indicatif::ProgressStyle::with_template(&format!(
        "{{bar:30}} {{pos}}/{{len}} {what}  {{msg}}"
    ));
    indicatif::ProgressBar::new(steps as u64).with_style(style.expect("the template is valid"))
}
