//! Restores of packed state in the cases that break it into short stretches.

use anyhow::{Result, ensure};
use memra_cache::{Attention, Cache, Layout, Model, Tier};
use memra_core::{DType, Device};
use memra_pinned::Direction;

use super::engine::{Engine, GIB, PAGE_TOKENS, llama, room_for};
use super::lookups::number_prompt;
use super::transfers::{PlainCopy, RUNS};
use crate::harness::{Bench, Figure, medians, seconds};
use crate::state::Sample;

/// Also reports the same with packing off.
pub(super) fn by_layer(bench: &Bench, name: &str, gpu: &Device, sample: &Sample) -> Result<Figure> {
    let mut engine = Engine::dense(&llama(gpu, 8)?, GIB)?.holding(Some(sample))?;
    let plain = PlainCopy::new(gpu, GIB, Direction::Upload)?;
    let mut measure = |packs| -> Result<Figure> {
        let builder = Cache::builder(&engine.layout).host_budget(room_for(GIB)).packing(packs);
        let (cache, scope) = engine.cached(builder)?;
        let restore = || seconds(|| engine.restore_by_layer(&cache, &scope));
        let (ours, baseline) = medians(RUNS, restore, || plain.seconds())?;
        Ok(Figure::bandwidth(GIB, ours, baseline))
    };
    bench.report(&format!("{name}/plain"), measure(false)?);
    measure(true)
}

/// Restores a prompt that was stored in a host tier of 2 GiB after 16 GiB of short prompts had gone
/// through it, so that its frames are scattered. Also reports what the tier then holds, and the same
/// restore before the churn.
pub(super) fn after_churn(
    bench: &Bench,
    name: &str,
    gpu: &Device,
    (layers, heads): (usize, usize),
    sample: &Sample,
    packs: bool,
) -> Result<Figure> {
    const HOST_BYTES: usize = 2 * GIB;
    const MOST_PAGES: usize = 32;
    let layout = Layout::dense(gpu, PAGE_TOKENS, layers, Attention::new(heads, 128, DType::BF16))?;
    let mut engine = Engine::dense(&layout, GIB)?.holding(Some(sample))?;
    let cache = Cache::builder(&layout).host_budget(HOST_BYTES as u64).packing(packs).build()?;
    let scope = cache.load_model(Model::new("bench"))?;
    let (plain, prompt) = (PlainCopy::new(gpu, GIB, Direction::Upload)?, engine.prompt.clone());
    let measure = |engine: &mut Engine| -> Result<Figure> {
        engine.prompt.clone_from(&prompt);
        ensure!(engine.store(&cache, &scope)? == prompt.len() - 1, "the prompt does not fit");
        let restore = || seconds(|| engine.restore(&cache, &scope, Tier::Host));
        let (ours, baseline) = medians(RUNS, restore, || plain.seconds())?;
        Ok(Figure::bandwidth(GIB, ours, baseline))
    };
    bench.report(&format!("{name}/before"), measure(&mut engine)?);
    cache.clear();

    let (mut rng, mut stored) = (fastrand::Rng::with_seed(1), 0);
    for number in 1u32.. {
        // Half are earlier prompts again, so that entries do not leave in the order that they came.
        let earlier =
            number.saturating_sub(rng.u32(..HOST_BYTES as u32 / layout.page_bytes() as u32 / 8));
        let (number, pages) =
            (if rng.bool() { number } else { earlier }, rng.usize(1..=MOST_PAGES));
        number_prompt(&mut engine.prompt, number);
        engine.store_some(pages, &mut rng, &cache, &scope)?;
        stored += pages * layout.page_bytes() as usize;
        if stored >= 8 * HOST_BYTES {
            break;
        }
    }
    let held = cache.stats().host.plain_bytes as f64 / GIB as f64;
    bench.report(&format!("{name}/capacity"), Figure::rate(held, (HOST_BYTES / GIB) as f64, "GiB"));
    measure(&mut engine)
}
