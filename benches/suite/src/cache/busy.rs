//! Hits and decode steps in a cache whose device tier is full.

use std::time::Duration;

use anyhow::{Result, ensure};
use memra_cache::{BlockTable, Builder, Cache, Model, Place, Pool, Scope, Tier};
use memra_core::{Device, Stream};
use memra_pinned::Direction;

use super::engine::{Engine, GIB, PAGE_TOKENS, llama};
use super::lookups::number_prompt;
use super::transfers::{PlainCopy, RUNS};
use crate::harness::{Figure, medians, seconds};
use crate::state::Sample;

/// How long before a paged benchmark's request the pool's pages were published.
const AGE: Duration = Duration::from_millis(100);

/// A cache on an engine's pool, which the benchmark never computes in.
pub(super) struct Paged {
    pub(super) cache: Cache,
    pub(super) scope: Scope,
    pub(super) stream: Stream,
    _memory: Engine,
}

impl Paged {
    pub(super) fn new(
        mut engine: Engine,
        configure: impl FnOnce(Builder) -> Builder,
    ) -> Result<Self> {
        let layout = engine.layout.clone();
        // SAFETY: nothing but the cache touches the pool from here on.
        let pool = unsafe { Pool::register(&layout, engine.views()?)? };
        let cache = configure(Cache::builder(&layout).pool(pool)).build()?;
        let scope = cache.load_model(Model::new("bench"))?;
        Ok(Self { cache, scope, stream: engine.stream.clone(), _memory: engine })
    }

    /// A table of `tokens` new tokens, which are `stream`'s to write.
    pub(super) fn table(&self, tokens: usize, stream: &Stream) -> Result<BlockTable> {
        let (mut table, _) =
            self.cache.lookup(&self.scope, &[])?.into_table(Place::NONE, stream)?;
        table.grow(tokens, stream)?;
        Ok(table)
    }

    /// Publishes a prompt, and lets go of it.
    pub(super) fn publish(&self, tokens: &[u32]) -> Result<()> {
        self.table(tokens.len(), &self.stream)?
            .publish(tokens, Place::NONE, &self.stream)?
            .wait()?;
        Ok(self.stream.synchronize()?)
    }

    /// From the lookup to the verdict, which must be a whole hit from the host.
    pub(super) fn restore(&self, prompt: &[u32]) -> Result<BlockTable> {
        let (table, restored) =
            self.cache.lookup(&self.scope, prompt)?.into_table(Place::NONE, &self.stream)?;
        let hit = restored.wait()?.tokens_from(Tier::Host);
        ensure!(hit == prompt.len() - 1, "only {hit} tokens came from the host tier");
        Ok(table)
    }
}

pub(super) fn prompt(number: u32, tokens: usize) -> Vec<u32> {
    let mut prompt = vec![0; tokens];
    number_prompt(&mut prompt, number);
    prompt
}

/// Six prompts hit the host in turn, and each takes the whole device tier from the one before.
pub(super) fn copying(gpu: &Device, sample: Option<&Sample>) -> Result<Figure> {
    let mut engine = Engine::dense(&llama(gpu, 8)?, GIB)?.holding(sample)?;
    let builder =
        Cache::builder(&engine.layout).device_budget(GIB as u64).host_budget(8 * GIB as u64);
    number_prompt(&mut engine.prompt, 0);
    let (cache, scope) = engine.cached(builder)?;
    for number in 1..6 {
        number_prompt(&mut engine.prompt, number);
        engine.store(&cache, &scope)?;
    }
    let (plain, mut turns) = (PlainCopy::new(gpu, GIB, Direction::Upload)?, 0);
    let hit = || {
        number_prompt(&mut engine.prompt, turns % 6);
        turns += 1;
        let promoted = cache.stats().promotions;
        let time = seconds(|| engine.restore(&cache, &scope, Tier::Host).and(Ok(cache.settle()?)))?;
        ensure!(
            cache.stats().promotions - promoted == GIB as u64 / engine.layout.page_bytes(),
            "it was not promoted"
        );
        Ok(time)
    };
    let (ours, baseline) = medians(RUNS, hit, || plain.seconds())?;
    Ok(Figure::bandwidth(GIB, ours, baseline))
}

/// A host hit takes a whole pool, which is full of pages that the host has never had.
pub(super) fn paged(gpu: &Device, sample: Option<&Sample>) -> Result<Figure> {
    let engine = Engine::dense(&llama(gpu, 8)?, GIB)?.holding(sample)?;
    let (wanted, tokens) = (prompt(0, engine.prompt.len()), engine.tokens().len());
    let paged = Paged::new(engine, |builder| builder.host_budget(20 * GIB as u64))?;
    paged.publish(&wanted[..tokens])?;
    let (plain, mut number) = (PlainCopy::new(gpu, GIB, Direction::Upload)?, 0);
    let hit = || {
        number += 1;
        paged.publish(&prompt(number, tokens))?;
        std::thread::sleep(AGE);
        seconds(|| paged.restore(&wanted))
    };
    let (ours, baseline) = medians(RUNS, hit, || plain.seconds())?;
    Ok(Figure::bandwidth(GIB, ours, baseline))
}

/// One request takes half of a full pool of 2 GiB, and another then grows by a block. With no
/// `write_ahead`, the first one's demotion is still running.
pub(super) fn decode_beside_demotion(gpu: &Device, write_ahead: Option<u64>) -> Result<Figure> {
    let engine = Engine::dense(&llama(gpu, 8)?, 2 * GIB)?;
    let tokens = engine.tokens().len();
    let paged = Paged::new(engine, |builder| {
        write_ahead.into_iter().fold(builder.host_budget(3 * GIB as u64), Builder::write_ahead)
    })?;
    let (plain, decoding) = (PlainCopy::new(gpu, GIB, Direction::Download)?, gpu.stream()?);
    let decode = || {
        paged.cache.clear();
        paged.cache.settle()?;
        paged.publish(&prompt(0, tokens))?;
        std::thread::sleep(AGE);
        let (mut table, _other) =
            (paged.table(0, &decoding)?, paged.table(tokens / 2, &paged.stream)?);
        let time = seconds(|| {
            table.grow(PAGE_TOKENS, &decoding)?;
            Ok(decoding.synchronize()?)
        })?;
        // The baseline must have the link to itself.
        paged.cache.settle()?;
        Ok(time)
    };
    let (ours, baseline) = medians(RUNS, decode, || plain.seconds())?;
    Ok(Figure::cost(ours * 1e6, baseline * 1e6, "us"))
}
