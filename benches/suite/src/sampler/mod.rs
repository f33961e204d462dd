//! The GPU sampler against the fastest of its peers, and its worst cases against its usual one.

mod options;
mod peers;
mod rows;
mod score;
mod stand;

use anyhow::Result;
use memra_core::Device;
use memra_sampler::{Batch, CpuSampler, MAX_VOCABULARY, Request, Row, Sampler, Settings};
use peers::Peers;
use rows::Kind;
use stand::{Stand, generate, mean_of};

use crate::harness::{Bench, Figure, median, seconds};

const TEMPERATURE: Settings = Settings::new().temperature(0.8);
const TOP_P: Settings = TEMPERATURE.top_p(0.9);
const TOP_K_TOP_P: Settings = TOP_P.top_k(50);
const LLAMA: usize = 128_256;
const MAX_BATCH: usize = 256;

pub(crate) fn run(bench: &Bench) {
    for (mode, settings) in
        [("top-p", TOP_P), ("top-k-top-p", TOP_K_TOP_P), ("temperature", TEMPERATURE)]
    {
        bench.on_gpu(&format!("sample-{mode}"), |gpu| grid(bench, gpu, mode, settings));
    }
    bench.on_gpu("sample-wall", |gpu| wall(bench, gpu));
    options::run(bench);
    bench.on_gpu("score", |gpu| score::measure(bench, gpu));
    bench.on_gpu("sample-worst-gpu", |gpu| {
        let stream = gpu.stream()?;
        worst(bench, "gpu", |logits, settings| {
            let stand = Stand::new(&stream, logits, logits.len())?;
            stand.device_time(1, &Request::new(settings)?, |batch| batch)
        })
    });
    bench.on_cpu("sample-worst-cpu", || worst(bench, "cpu", cpu_time));
}

/// The geometric mean over every kind of row, vocabulary and batch size.
fn grid(bench: &Bench, gpu: &Device, mode: &str, settings: Settings) -> Result<Figure> {
    let (peers, stream) = (Peers::read(bench.peers.as_deref())?, gpu.stream()?);
    let mut cells = Vec::new();
    for (name, kind) in [("zipf", Kind::Zipf), ("flat", Kind::Flat)] {
        for vocabulary in [32_000, LLAMA, 262_144] {
            let stand = Stand::new(&stream, &generate(kind, MAX_BATCH, vocabulary), vocabulary)?;
            for rows in [1, 8, 64, MAX_BATCH] {
                let cell = format!("{mode}/{name}/{vocabulary}/{rows}");
                let ours = stand.device_time(rows, &Request::new(settings)?, |batch| batch)?;
                let theirs = peers.of(&cell)?.device;
                bench.report(&format!("sample-{cell}"), Figure::cost(ours, theirs, "us"));
                cells.push([ours, theirs]);
            }
        }
    }
    Ok(mean_of(&cells))
}

/// From the call to the token on the host.
fn wall(bench: &Bench, gpu: &Device) -> Result<Figure> {
    let (peers, stream) = (Peers::read(bench.peers.as_deref())?, gpu.stream()?);
    let stand = Stand::new(&stream, &generate(Kind::Zipf, 1, LLAMA), LLAMA)?;
    let mut sampler = stand.sampler(Sampler::builder(LLAMA), 1, &Request::new(TOP_P)?)?;
    let mut call = || {
        let draws = sampler.sample(Batch::new(stand.logits(1)?), &stream)?.wait()?;
        Ok(draws.tokens().next().transpose()?)
    };
    let times = (0..206).map(|_| seconds(&mut call)).collect::<Result<Vec<_>>>()?;
    let theirs = peers.of(&format!("top-p/zipf/{LLAMA}/1"))?.wall;
    Ok(Figure::cost(median(times[5..].to_vec()) * 1e6, theirs, "us"))
}

/// One hard row at a time, beside top-p on a peaked row of the same length. Returns the slowest.
fn worst(
    bench: &Bench,
    place: &str,
    time: impl Fn(&[f32], Settings) -> Result<f64>,
) -> Result<Figure> {
    let mut slowest = (0.0, 0.0);
    for vocabulary in [LLAMA, MAX_VOCABULARY] {
        let usual = time(&generate(Kind::Zipf, 1, vocabulary), TOP_P)?;
        let (flat, equal) = (generate(Kind::Flat, 1, vocabulary), vec![1.0; vocabulary]);
        for (name, logits, settings) in [
            ("equal", &equal, TOP_P),
            ("tiny-p", &flat, TOP_P.top_p(1e-6)),
            ("half-k", &flat, TOP_P.top_k(vocabulary / 2)),
            ("all-three", &equal, TOP_P.top_k(vocabulary / 2).top_p(1e-6)),
        ] {
            let ours = time(logits, settings)?;
            bench.report(
                &format!("sample-worst-{place}/{name}/{vocabulary}"),
                Figure::cost(ours, usual, "us"),
            );
            slowest = if ours > slowest.0 { (ours, usual) } else { slowest };
        }
    }
    Ok(Figure::cost(slowest.0, slowest.1, "us"))
}

fn cpu_time(logits: &[f32], settings: Settings) -> Result<f64> {
    let (mut sampler, mut request) = (CpuSampler::new(logits.len())?, Request::new(settings)?);
    let times = (0..5).map(|_| seconds(|| Ok(sampler.sample(Row::from(logits), &mut request)?)));
    Ok(median(times.collect::<Result<_>>()?) * 1e6)
}
