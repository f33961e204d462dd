//! Scoring a prompt's rows, against a kernel that only reads them.

use anyhow::Result;
use memra_core::{DType, Device, Launch, Module, Ptx};
use memra_sampler::{Scorer, Scoring};

use super::LLAMA;
use super::rows::Kind;
use super::stand::{Stand, generate, time_in_a_graph, upload};
use crate::harness::{Bench, Figure};

const ROWS: usize = 2048;
const BASELINE: &str =
    include_str!("../../../../crates/memra-sampler/ptx/sampler_baseline.sm_80.ptx");

/// The log-probability and rank of a random token in each row. Such a token ranks low, so nearly
/// every chunk has tokens before it to count.
pub(super) fn measure(bench: &Bench, gpu: &Device) -> Result<Figure> {
    let (stream, mut rng) = (gpu.stream()?, fastrand::Rng::with_seed(1));
    let stand = Stand::new(&stream, &generate(Kind::Zipf, ROWS, LLAMA), LLAMA)?;
    let tokens = upload(&stream, &(0..ROWS).map(|_| rng.u32(..LLAMA as u32)).collect::<Vec<_>>())?;
    let (logits, tokens) = (stand.logits(ROWS)?, tokens.view(DType::U32, &[ROWS])?);

    let read_once = Module::load(gpu, Ptx::new(BASELINE))?.kernel(c"read_once")?;
    let (fours, sink) = (ROWS * LLAMA / 4, upload(&stream, &[0.0f32])?);
    let argument = [logits.address(), fours as u64, sink.view(DType::F32, &[1])?.address()];
    let shape = Launch::new(fours.div_ceil(4 * 256) as u32, 256);
    // SAFETY: the argument is the kernel's, and its memory outlives the timing.
    let baseline =
        unsafe { time_in_a_graph(&stream, || Ok(stream.launch(&read_once, shape, &argument)?)) }?;

    let mut scorer = Scorer::builder(LLAMA).max_rows(ROWS).build(&stream)?;
    let mut listing = |top_n| -> Result<Figure> {
        let scoring = || Scoring::new(logits.clone(), tokens.clone()).top(top_n);
        // SAFETY: the scorer and the scoring's memory outlive the timing.
        let ours = unsafe { time_in_a_graph(&stream, || Ok(scorer.queue(scoring(), &stream)?)) }?;
        scorer.read()?.wait()?.iter().try_for_each(|row| row.map(drop))?;
        Ok(Figure::cost(ours, baseline, "us"))
    };
    bench.report("score/top-5", listing(5)?);
    listing(0)
}
