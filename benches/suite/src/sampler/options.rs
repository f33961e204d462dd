//! Top-p on peaked rows with more turned on, beside plain top-p.

use anyhow::Result;
use fastrand::Rng;
use memra_core::{DType, Device, Stream};
use memra_sampler::{Acceptance, Report, Request, Sampler, Settings, bf16};
use memra_tensor::Root;

use super::rows::Kind;
use super::stand::{Stand, generate, mean_of, upload};
use super::{LLAMA, MAX_BATCH, TOP_P};
use crate::harness::{Bench, Figure};

const PENALTIES: Settings =
    TOP_P.repetition_penalty(1.1).frequency_penalty(0.1).presence_penalty(0.1);
const DRY: Settings = TOP_P.dry_multiplier(0.8);

/// The microseconds that a batch of this many rows takes.
type Case = fn(&Inputs<'_>, usize) -> Result<f64>;

const PENALISED: Case = |inputs, rows| inputs.time(rows, &inputs.penalised);
const RAW: Case = |inputs, rows| inputs.time_all_on(rows, Report::Raw(5));
const PROCESSED: Case = |inputs, rows| inputs.time_all_on(rows, Report::Processed(5));

pub(super) fn run(bench: &Bench) {
    let dry: Case = |inputs, rows| {
        let history = random_tokens(&mut Rng::with_seed(2), 4096);
        inputs.time(rows, &Request::new(DRY)?.with_history(&history, 0))
    };
    for (option, case) in
        [("penalties", PENALISED), ("raw", RAW), ("processed", PROCESSED), ("dry", dry)]
    {
        let name = format!("sample-with-{option}");
        bench.on_gpu(&name, |gpu| {
            let stream = gpu.stream()?;
            let inputs = Inputs::new(&stream)?;
            let cells = [1, 64, MAX_BATCH].map(|rows| inputs.compare(bench, &name, case, rows));
            Ok(mean_of(&cells.into_iter().collect::<Result<Vec<_>>>()?))
        });
    }
    bench.on_gpu("sample-extras", |gpu| extras(bench, gpu));
}

/// Each option at each batch size. The figure is the last: everything on, at batch 64.
fn extras(bench: &Bench, gpu: &Device) -> Result<Figure> {
    let cases: [(_, Case); 11] = [
        ("unused", unused),
        ("bf16", |inputs, rows| {
            inputs.halves.device_time(rows, &Request::new(TOP_P)?, |batch| batch)
        }),
        ("mask", |inputs, rows| {
            let masks = inputs.masks.view(DType::U32, &[rows, LLAMA / 32])?;
            inputs
                .stand
                .device_time(rows, &Request::new(TOP_P)?, |batch| batch.masks(masks.clone()))
        }),
        ("typical", |inputs, rows| inputs.time(rows, &Request::new(TOP_P.typical_p(0.9))?)),
        ("top-n-sigma", |inputs, rows| inputs.time(rows, &Request::new(TOP_P.top_n_sigma(2.0))?)),
        ("xtc", |inputs, rows| inputs.time(rows, &Request::new(TOP_P.xtc_probability(1.0))?)),
        ("dry-loop", |inputs, rows| inputs.time_looping(rows)),
        ("rejection", rejection),
        ("penalties", PENALISED),
        ("all-processed", PROCESSED),
        ("all-raw", RAW),
    ];
    let stream = gpu.stream()?;
    let (inputs, mut last) = (Inputs::new(&stream)?, [f64::NAN; 2]);
    for rows in [1, MAX_BATCH, 64] {
        for (name, case) in cases {
            last = inputs.compare(bench, &format!("sample-extras/{name}"), case, rows)?;
        }
    }
    Ok(mean_of(&[last]))
}

/// Plain requests, in a sampler that has room for every feature.
fn unused(inputs: &Inputs<'_>, rows: usize) -> Result<f64> {
    let builder = Sampler::builder(LLAMA).max_history(4096).dry(true).max_drafts(4);
    let sampler = inputs.stand.sampler(builder, rows, &Request::new(TOP_P)?)?;
    inputs.stand.time_sampler(sampler, rows, |batch| batch)
}

/// One draft for each two rows, from a uniform distribution, so that nearly all are rejected.
fn rejection(inputs: &Inputs<'_>, rows: usize) -> Result<f64> {
    let (requests, stream) = (rows.div_ceil(2), inputs.stream);
    let request = Request::new(TOP_P.acceptance(Acceptance::Rejection))?;
    let sampler =
        inputs.stand.sampler(Sampler::builder(LLAMA).max_drafts(1), requests, &request)?;
    let drafts = upload(stream, &random_tokens(&mut Rng::with_seed(3), requests))?;
    let uniform = upload(stream, &vec![1.0 / LLAMA as f32; requests * LLAMA])?;
    let drafts = drafts.view(DType::U32, &[requests, 1])?;
    let uniform = uniform.view(DType::F32, &[requests, LLAMA])?;
    inputs.stand.time_sampler(sampler, 2 * requests, |batch| {
        batch.drafts(drafts.clone()).draft_probabilities(uniform.clone())
    })
}

fn random_tokens(rng: &mut Rng, count: usize) -> Vec<u32> {
    (0..count).map(|_| rng.u32(..LLAMA as u32)).collect()
}

struct Inputs<'a> {
    stream: &'a Stream,
    stand: Stand<'a>,
    halves: Stand<'a>,
    /// Each allows a random half of the tokens.
    masks: Root,
    penalised: Request,
}

impl<'a> Inputs<'a> {
    fn new(stream: &'a Stream) -> Result<Self> {
        let (logits, mut rng) = (generate(Kind::Zipf, MAX_BATCH, LLAMA), Rng::with_seed(1));
        let halves: Vec<_> = logits.iter().map(|&logit| bf16::from_f32(logit)).collect();
        let masks: Vec<_> = (0..MAX_BATCH * LLAMA / 32).map(|_| rng.u32(..)).collect();
        Ok(Self {
            stream,
            stand: Stand::new(stream, &logits, LLAMA)?,
            halves: Stand::new(stream, &halves, LLAMA)?,
            masks: upload(stream, &masks)?,
            penalised: Request::new(PENALTIES)?.with_history(&random_tokens(&mut rng, 1024), 0),
        })
    }

    /// Reports a case beside plain top-p, and returns both times.
    fn compare(&self, bench: &Bench, name: &str, case: Case, rows: usize) -> Result<[f64; 2]> {
        let (plain, ours) = (self.time(rows, &Request::new(TOP_P)?)?, case(self, rows)?);
        bench.report(&format!("{name}/{rows}"), Figure::cost(ours, plain, "us"));
        Ok([ours, plain])
    }

    fn time(&self, rows: usize, request: &Request) -> Result<f64> {
        self.stand.device_time(rows, request, |batch| batch)
    }

    fn time_all_on(&self, rows: usize, report: Report) -> Result<f64> {
        let masks = self.masks.view(DType::U32, &[rows, LLAMA / 32])?;
        self.stand
            .device_time(rows, &self.penalised, |batch| batch.masks(masks.clone()).logprobs(report))
    }

    /// DRY's worst history, which is one token 4,096 times. Peeking keeps it so.
    fn time_looping(&self, rows: usize) -> Result<f64> {
        let request = Request::new(DRY)?.with_history(&[7; 4096], 0);
        self.stand.device_time(rows, &request, |batch| batch.peek())
    }
}
