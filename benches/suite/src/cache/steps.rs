//! The host's time in the cache calls of a decode step.

use anyhow::{Result, ensure};
use memra_cache::{Attention, BlockTable, Layout, Place};
use memra_core::{DType, Device};

use super::busy::{Paged, prompt};
use super::engine::{Engine, GIB, PAGE_TOKENS};
use crate::harness::{Bench, Figure, medians, seconds};

const RUNS: usize = 9;
/// Each sample is the mean of so many steps, so it has its share of those that fill a block.
const STEPS: usize = 4 * PAGE_TOKENS;
const REPLY_TOKENS: usize = 2 * (RUNS + 1) * STEPS;

/// A request that is decoding.
struct Running {
    table: BlockTable,
    /// With all of its reply.
    tokens: Vec<u32>,
    len: usize,
}

/// A pool for so many `tokens`, with Llama-3-8B's 64 planes. Its rows are narrower, so that it fits.
fn pool(gpu: &Device, tokens: usize) -> Result<Paged> {
    let layout = Layout::dense(gpu, PAGE_TOKENS, 32, Attention::new(1, 8, DType::BF16))?;
    Paged::new(Engine::new(&layout, tokens.next_multiple_of(PAGE_TOKENS), |_| 0)?, |builder| {
        builder.host_budget(8 * GIB as u64)
    })
}

impl Running {
    fn new(paged: &Paged, number: u32, len: usize) -> Result<Self> {
        let (tokens, mut table) =
            (prompt(number, len + REPLY_TOKENS), paged.table(len, &paged.stream)?);
        let stored = table.publish(&tokens[..len], Place::NONE, &paged.stream)?.wait()?;
        ensure!(stored.new_entries() == len / PAGE_TOKENS, "the prompt was not published");
        Ok(Self { table, tokens, len })
    }

    fn step(&mut self, paged: &Paged) -> Result<()> {
        self.len += 1;
        self.table.grow(self.len, &paged.stream)?;
        Ok(self.table.publish(&self.tokens[..self.len], Place::NONE, &paged.stream).map(drop)?)
    }
}

/// The mean time of `step`. The stream is drained after each, as it is for the sampled tokens.
fn mean_step(paged: &Paged, mut step: impl FnMut() -> Result<()>) -> Result<f64> {
    let times = (0..STEPS).map(|_| {
        seconds(&mut step).and_then(|time| Ok(paged.stream.synchronize().map(|()| time)?))
    });
    Ok(times.sum::<Result<f64>>()? / STEPS as f64)
}

pub(super) fn publish_growth(gpu: &Device) -> Result<Figure> {
    let paged = pool(gpu, 132 << 10)?;
    let (mut long, mut short) =
        (Running::new(&paged, 1, 128 << 10)?, Running::new(&paged, 2, 1 << 10)?);
    let (ours, baseline) = medians(
        RUNS,
        || mean_step(&paged, || long.step(&paged)),
        || mean_step(&paged, || short.step(&paged)),
    )?;
    Ok(Figure::cost(ours * 1e6, baseline * 1e6, "us"))
}

/// 256 requests of 16k tokens, whose blocks fill at different steps. The rest of the pool is full
/// of other prompts, so each new block is an eviction.
pub(super) fn scheduler_step(bench: &Bench, gpu: &Device) -> Result<Figure> {
    const REQUESTS: usize = 256;
    const TOKENS: usize = 16 << 10;
    const STEP_MICROSECONDS: f64 = 10_000.0;
    let spare = REQUESTS * (REPLY_TOKENS + 2 * PAGE_TOKENS);
    let paged = pool(gpu, REQUESTS * TOKENS + spare)?;
    let start = |number| Running::new(&paged, number as u32, TOKENS + number % PAGE_TOKENS);
    let running = std::cell::RefCell::new((0..REQUESTS).map(start).collect::<Result<Vec<_>>>()?);
    for number in 0..paged.cache.free_blocks() / 64 {
        paged.publish(&prompt((REQUESTS + number) as u32, 64 * PAGE_TOKENS))?;
    }
    paged.cache.settle()?;
    let batched = || {
        let mut running = running.borrow_mut();
        for request in running.iter_mut() {
            request.len += 1;
            request.table.grow(request.len, &paged.stream)?;
        }
        let tables =
            running.iter_mut().map(|Running { table, tokens, len }| (table, &tokens[..*len]));
        Ok(paged.cache.publish(tables, &paged.stream).map(drop)?)
    };
    let one_by_one =
        || running.borrow_mut().iter_mut().try_for_each(|request| request.step(&paged));
    let (ours, unbatched) =
        medians(RUNS, || mean_step(&paged, batched), || mean_step(&paged, one_by_one))?;
    ensure!(paged.cache.stats().device.evictions > 0, "nothing was evicted");
    bench
        .report("scheduler-step/unbatched", Figure::cost(unbatched * 1e6, STEP_MICROSECONDS, "us"));
    Ok(Figure::cost(ours * 1e6, STEP_MICROSECONDS, "us"))
}
