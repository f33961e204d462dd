//! The cache as a block manager against NVIDIA Dynamo's `kvbm-logical`, from token ids.
//!
//! Ours also sums each block that it publishes or hits, so its pool has one byte for a token.

#[path = "../../../suite/src/harness.rs"]
mod harness;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use harness::{Bench, Figure, medians};
use kvbm_logical::manager::FrequencyTrackingCapacity;
use kvbm_logical::{BlockManager, BlockRegistry, BlockSequence};
use memra_cache::memra_core::{DType, Device};
use memra_cache::memra_tensor::Root;
use memra_cache::{Cache, Layout, Model, Place, Plane, Pool, State};
use serde_json::Value;

const PAGE_TOKENS: usize = 64;
/// As much memory as 8,000 pages of the trace's own 512 tokens.
const PAGES: usize = 64_000;

fn main() -> Result<()> {
    let bench = Bench::from_arguments();
    bench.on_cpu("index-vs-kvbm", || {
        let trace =
            std::fs::read_to_string(bench.trace.as_ref().context("it needs --trace FILE")?)?;
        let requests: Vec<Value> =
            trace.lines().map(serde_json::from_str).collect::<Result<_, _>>()?;
        let (mut our_share, mut their_share) = (0.0, 0.0);
        let (ours, baseline) = medians(
            3,
            || ours(&requests, &mut our_share),
            || kvbm(&requests, false, &mut their_share),
        )?;
        bench.report("index-vs-kvbm/hits-lru", Figure::rate(our_share, their_share, "%"));
        kvbm(&requests, true, &mut their_share)?;
        bench.report("index-vs-kvbm/hits-frequency", Figure::rate(our_share, their_share, "%"));
        Ok(Figure::rate(requests.len() as f64 / ours, requests.len() as f64 / baseline, "req/s"))
    });
    bench.finish()
}

fn ours(requests: &[Value], share: &mut f64) -> Result<f64> {
    let (cpu, milliseconds) = (Device::cpu(), Arc::new(AtomicU64::new(0)));
    let layout = Layout::new(PAGE_TOKENS, [Plane::rows("kv", &cpu, DType::U8, 1)])?;
    let (mut memory, clock) =
        (Root::from_vec(vec![1u8; PAGES * PAGE_TOKENS]), milliseconds.clone());
    // SAFETY: nothing but the cache touches the pool from here on.
    let pool =
        unsafe { Pool::register(&layout, [memory.view_mut(DType::U8, &[PAGES, PAGE_TOKENS])?])? };
    let cache = Cache::builder(&layout)
        .pool(pool)
        .clock(move || Duration::from_millis(clock.load(Ordering::Relaxed)))
        .build()?;
    let (scope, stream, mut state) =
        (cache.load_model(Model::new("bench"))?, cpu.stream()?, State::new(&layout));
    play(requests, share, |tokens, reply, now| {
        milliseconds.store(now.as_millis() as u64, Ordering::Relaxed);
        let (mut table, restored) =
            cache.lookup(&scope, &tokens)?.into_table(Place::NONE, &stream)?;
        let hit = restored.wait()?.tokens();
        table.grow(tokens.len(), &stream)?;
        state.set_reply_tokens(reply);
        table.publish(&tokens, &state, &stream)?.wait()?;
        Ok(hit)
    })
}

fn kvbm(requests: &[Value], by_frequency: bool, share: &mut f64) -> Result<f64> {
    let builder = BlockManager::<()>::builder().block_count(PAGES).block_size(PAGE_TOKENS);
    let builder = if by_frequency {
        let registry = BlockRegistry::builder()
            .frequency_tracker(FrequencyTrackingCapacity::Medium.create_tracker());
        builder.registry(registry.build()).with_multi_lru_backend()
    } else {
        builder.registry(BlockRegistry::builder().build()).with_lru_backend()
    };
    let manager = builder.build()?;
    play(requests, share, |tokens, _, _| {
        let hashes = BlockSequence::new(tokens, PAGE_TOKENS as u32, None).all_sequence_hashes();
        let mut blocks = manager.match_blocks(&hashes);
        let hit = blocks.len();
        let fresh = manager.allocate_blocks(hashes.len() - hit).context("a prompt does not fit")?;
        let staged = fresh
            .into_iter()
            .zip(&hashes[hit..])
            .map(|(block, &hash)| block.stage(hash, PAGE_TOKENS).ok());
        blocks.extend(
            manager.register_blocks(staged.collect::<Option<_>>().context("a block was refused")?),
        );
        // Last first, so that its LRU too evicts a prompt from the end.
        blocks.into_iter().rev().for_each(drop);
        Ok(hit * PAGE_TOKENS)
    })
}

/// Returns the seconds spent in `serve`, and sets the percentage of tokens that it hit.
fn play(
    requests: &[Value],
    share: &mut f64,
    mut serve: impl FnMut(Vec<u32>, usize, Duration) -> Result<usize>,
) -> Result<f64> {
    let (mut hit, mut total, mut time) = (0, 0, Duration::ZERO);
    for request in requests {
        let number =
            |name: &str| request[name].as_u64().with_context(|| format!("a request has no {name}"));
        let ids = request["hash_ids"]
            .as_array()
            .context("a request has no hash_ids")?
            .iter()
            .filter_map(Value::as_u64);
        let tokens: Vec<u32> = ids
            .flat_map(|id| (0..512).map(move |offset| (id * 512 + offset) as u32))
            .take(number("input_length")? as usize)
            .collect();
        let (reply, now) =
            (number("output_length")? as usize, Duration::from_millis(number("timestamp")?));
        total += tokens.len();
        let start = Instant::now();
        hit += serve(tokens, reply, now)?;
        time += start.elapsed();
    }
    *share = 100.0 * hit as f64 / total as f64;
    Ok(time.as_secs_f64())
}
