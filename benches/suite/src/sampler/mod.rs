//! The GPU sampler against the fastest of its peers, and its worst cases against its usual one.

mod peers;
mod rows;

use std::thread;

use anyhow::{Result, ensure};
use memra_core::{DType, Device, Stream};
use memra_sampler::{
    Batch, CpuSampler, MAX_VOCABULARY, Report, Request, Row, Sampler, Settings, bf16,
};
use memra_tensor::{Element, Root};
use peers::Peers;
use rows::Kind;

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
    bench.on_gpu("sample-extras", |gpu| extras(bench, gpu));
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
    let mean = |side: usize| {
        (cells.iter().map(|cell| cell[side].ln()).sum::<f64>() / cells.len() as f64).exp()
    };
    Ok(Figure::cost(mean(0), mean(1), "us"))
}

/// From the call to the token on the host.
fn wall(bench: &Bench, gpu: &Device) -> Result<Figure> {
    let (peers, stream) = (Peers::read(bench.peers.as_deref())?, gpu.stream()?);
    let stand = Stand::new(&stream, &generate(Kind::Zipf, 1, LLAMA), LLAMA)?;
    let mut sampler = stand.sampler(1, &Request::new(TOP_P)?)?;
    let mut call = || {
        let draws = sampler.sample(stand.batch(1)?, &stream)?.wait()?;
        Ok(draws.tokens().next().transpose()?)
    };
    let times = (0..206).map(|_| seconds(&mut call)).collect::<Result<Vec<_>>>()?;
    let theirs = peers.of(&format!("top-p/zipf/{LLAMA}/1"))?.wall;
    Ok(Figure::cost(median(times[5..].to_vec()) * 1e6, theirs, "us"))
}

/// Top-p with more turned on, beside plain top-p. The last figure has everything on.
fn extras(bench: &Bench, gpu: &Device) -> Result<Figure> {
    let (stream, logits) = (gpu.stream()?, generate(Kind::Zipf, MAX_BATCH, LLAMA));
    let stand = Stand::new(&stream, &logits, LLAMA)?;
    let halves =
        Stand::new(&stream, &logits.iter().map(|&x| bf16::from_f32(x)).collect::<Vec<_>>(), LLAMA)?;
    let mut rng = fastrand::Rng::with_seed(1);
    let masks =
        upload(&stream, &(0..MAX_BATCH * LLAMA / 32).map(|_| rng.u32(..)).collect::<Vec<_>>())?;
    let history: Vec<u32> = (0..1024).map(|_| rng.u32(..LLAMA as u32)).collect();
    let penalties = TOP_P.repetition_penalty(1.1).frequency_penalty(0.1).presence_penalty(0.1);
    let (plain, penalised) =
        (Request::new(TOP_P)?, Request::new(penalties)?.with_history(&history, 0));

    let mut last = Figure::cost(f64::NAN, f64::NAN, "us");
    for rows in [1, MAX_BATCH, 64] {
        let baseline = stand.device_time(rows, &plain, |batch| batch)?;
        let masks = masks.view(DType::U32, &[rows, LLAMA / 32])?;
        let all_on = |report| {
            stand.device_time(rows, &penalised, |batch| batch.masks(masks.clone()).logprobs(report))
        };
        for (name, time) in [
            ("bf16", halves.device_time(rows, &plain, |batch| batch)?),
            ("mask", stand.device_time(rows, &plain, |batch| batch.masks(masks.clone()))?),
            ("penalties", stand.device_time(rows, &penalised, |batch| batch)?),
            ("all-processed", all_on(Report::Processed(5))?),
            ("all-raw", all_on(Report::Raw(5))?),
        ] {
            last = Figure::cost(time, baseline, "us");
            bench.report(&format!("sample-extras/{name}/{rows}"), last);
        }
    }
    Ok(last)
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

fn generate(kind: Kind, rows: usize, vocabulary: usize) -> Vec<f32> {
    const ROWS_A_THREAD: usize = 16;
    let mut logits = vec![0.0; rows * vocabulary];
    thread::scope(|scope| {
        for (first, group) in
            (0..).step_by(ROWS_A_THREAD).zip(logits.chunks_mut(ROWS_A_THREAD * vocabulary))
        {
            let rows = (first..).zip(group.chunks_mut(vocabulary));
            scope.spawn(move || rows.for_each(|(row, logits)| kind.fill(row, logits)));
        }
    });
    logits
}

fn upload<T: Element>(stream: &Stream, elements: &[T]) -> Result<Root> {
    let mut root = Root::alloc(stream.device(), size_of_val(elements))?;
    root.view_mut(T::DTYPE, &[elements.len()])?.upload(elements, stream)?;
    Ok(root)
}

/// Rows on the GPU.
struct Stand<'a> {
    stream: &'a Stream,
    logits: Root,
    dtype: DType,
    vocabulary: usize,
}

impl<'a> Stand<'a> {
    fn new<T: Element>(stream: &'a Stream, logits: &[T], vocabulary: usize) -> Result<Self> {
        Ok(Self { stream, logits: upload(stream, logits)?, dtype: T::DTYPE, vocabulary })
    }

    fn batch(&self, rows: usize) -> Result<Batch<'_>> {
        Ok(Batch::new(self.logits.view(self.dtype, &[rows, self.vocabulary])?))
    }

    /// A sampler with `request` in each slot, each time with another seed.
    fn sampler(&self, rows: usize, request: &Request) -> Result<Sampler> {
        let max_history = if request.history().is_empty() { 0 } else { 4096 };
        let builder = Sampler::builder(self.vocabulary).slots(rows).max_history(max_history);
        let mut sampler = builder.build(self.stream)?;
        for slot in 0..rows {
            sampler.load(slot, request)?;
            sampler.configure(slot, request.settings().seed(42 + slot as u64))?;
        }
        Ok(sampler)
    }

    /// Microseconds a draw: the median of 7 replays of a graph of 16 draws, each at a new position.
    fn device_time<'b>(
        &'b self,
        rows: usize,
        request: &Request,
        shape: impl Fn(Batch<'b>) -> Batch<'b>,
    ) -> Result<f64> {
        const DRAWS: usize = 16;
        let (stream, mut sampler) = (self.stream, self.sampler(rows, request)?);
        let draws = || {
            (0..DRAWS)
                .try_for_each(|_| anyhow::Ok(sampler.queue(shape(self.batch(rows)?), stream)?))
        };
        let graph = stream.capture(draws)?;
        // SAFETY: the sampler and the batch's memory outlive the waits below.
        let replay = || unsafe { stream.replay(&graph) }.and_then(|()| stream.record_timed());
        let time = |_| {
            // The first replay hides the launch of the second.
            let (start, end) = (replay()?, replay()?);
            end.synchronize()?;
            Ok(end.elapsed_since(&start)?.as_secs_f64() * 1e6 / DRAWS as f64)
        };
        let times = (0..7).map(time).collect::<Result<_>>()?;
        ensure!(sampler.rows_drawn()? == (14 * DRAWS * rows) as u64, "draws are missing");
        sampler.read()?.wait()?.tokens().try_for_each(|token| token.map(drop))?;
        Ok(median(times))
    }
}
