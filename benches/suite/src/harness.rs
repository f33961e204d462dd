//! Choosing benchmarks, timing them and printing their figures.

#![allow(dead_code, reason = "benches/peers includes this file too, and uses only part of it")]

use std::cell::{Cell, OnceCell};
use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Result, ensure};
use clap::Parser;
use memra_core::Device;

/// One run of the benchmarks.
#[derive(Debug, Parser)]
pub(crate) struct Bench {
    /// Only benchmarks whose names start with one of these.
    names: Vec<String>,
    /// Print one JSON object a figure instead of a table.
    #[arg(long)]
    json: bool,
    /// A CSV file of the GPU samplers' times to compare with.
    #[arg(long, value_name = "FILE")]
    pub(crate) peers: Option<PathBuf>,
    /// Mooncake's conversation trace, for the benchmarks that play it.
    #[arg(long, value_name = "FILE")]
    pub(crate) trace: Option<PathBuf>,
    /// Real bf16 keys and values, for the benchmarks that pack. Without it they generate some.
    #[arg(long, value_name = "FILE")]
    pub(crate) state: Option<PathBuf>,
    #[arg(skip)]
    gpu: OnceCell<memra_core::Result<Device>>,
    #[arg(skip)]
    failures: Cell<usize>,
}

/// Our measurement beside its baseline.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Figure {
    ours: f64,
    baseline: f64,
    unit: &'static str,
    /// Above 1 is better than the baseline.
    ratio: f64,
}

impl Figure {
    /// A figure where more is better.
    pub(crate) fn rate(ours: f64, baseline: f64, unit: &'static str) -> Self {
        Self { ours, baseline, unit, ratio: ours / baseline }
    }

    /// A figure where less is better.
    pub(crate) fn cost(ours: f64, baseline: f64, unit: &'static str) -> Self {
        Self { ours, baseline, unit, ratio: baseline / ours }
    }

    /// The speeds of moving `bytes` in these many seconds.
    pub(crate) fn bandwidth(bytes: usize, ours: f64, baseline: f64) -> Self {
        Self::rate(bytes as f64 / ours / 1e9, bytes as f64 / baseline / 1e9, "GB/s")
    }
}

impl Bench {
    pub(crate) fn from_arguments() -> Self {
        let bench = Self::parse();
        if !bench.json {
            println!(
                "{:<36} {:>12} {:>12} {:<8} {:>8}",
                "benchmark", "ours", "baseline", "unit", "ratio"
            );
        }
        bench
    }

    /// Runs the benchmark `name` if it was selected. It may [`report`](Self::report) more figures
    /// than the one that it returns.
    pub(crate) fn on_cpu(&self, name: &str, measure: impl FnOnce() -> Result<Figure>) {
        if !self.selects(name) {
            return;
        }
        match measure() {
            Ok(figure) => self.report(name, figure),
            Err(error) => {
                eprintln!("{name} failed: {error:#}");
                self.failures.set(self.failures.get() + 1);
            }
        }
    }

    /// Like [`on_cpu`](Self::on_cpu), on the first GPU. Without one it says so and goes on.
    pub(crate) fn on_gpu(&self, name: &str, measure: impl FnOnce(&Device) -> Result<Figure>) {
        if !self.selects(name) {
            return;
        }
        let open =
            || Device::cuda(0).inspect(|gpu| eprintln!("GPU: {}", gpu.name().unwrap_or_default()));
        match self.gpu.get_or_init(open) {
            Ok(gpu) => self.on_cpu(name, || measure(gpu)),
            Err(error) => eprintln!("{name} not run: {error}"),
        }
    }

    pub(crate) fn selects(&self, name: &str) -> bool {
        self.names.is_empty() || self.names.iter().any(|wanted| name.starts_with(wanted))
    }

    pub(crate) fn report(&self, name: &str, Figure { ours, baseline, unit, ratio }: Figure) {
        if self.json {
            let line = serde_json::json!({
                "name": name, "ours": ours, "baseline": baseline, "unit": unit, "ratio": ratio
            });
            println!("{line}");
        } else {
            println!("{name:<36} {ours:>12.2} {baseline:>12.2} {unit:<8} {ratio:>8.3}");
        }
    }

    pub(crate) fn finish(self) -> Result<()> {
        ensure!(self.failures.get() == 0, "{} benchmark(s) failed", self.failures.get());
        Ok(())
    }
}

/// How many seconds `work` takes.
pub(crate) fn seconds<T>(work: impl FnOnce() -> Result<T>) -> Result<f64> {
    let start = Instant::now();
    let kept = work()?;
    let elapsed = start.elapsed().as_secs_f64();
    drop(kept);
    Ok(elapsed)
}

/// The medians of `runs` samples of ours and of the baseline, taken in turn so that drift falls on
/// both, after one of each to warm up.
pub(crate) fn medians(
    runs: usize,
    mut ours: impl FnMut() -> Result<f64>,
    mut baseline: impl FnMut() -> Result<f64>,
) -> Result<(f64, f64)> {
    let pairs = (0..=runs).map(|_| Ok((ours()?, baseline()?))).collect::<Result<Vec<_>>>()?;
    let (ours, baseline) = pairs.into_iter().skip(1).unzip();
    Ok((median(ours), median(baseline)))
}

pub(crate) fn median(mut samples: Vec<f64>) -> f64 {
    samples.sort_by(f64::total_cmp);
    samples[samples.len() / 2]
}
