//! Restores and demotions, against one plain copy of as many bytes.

use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Result, ensure};
use memra_cache::{Attention, Builder, Cache, Layout, Tier};
use memra_core::{DType, Device, Stream};
use memra_pinned::{Direction, PinnedBuf};
use memra_tensor::Root;

use super::busy::Paged;
use super::engine::{Engine, GIB, PAGE_TOKENS, llama, random, room_for};
use crate::harness::{Bench, Figure, medians, seconds};
use crate::state::Sample;

pub(super) const RUNS: usize = 15;

/// One contiguous copy on the copy engine.
pub(super) struct PlainCopy {
    stream: Stream,
    from: Root,
    to: Root,
}

impl PlainCopy {
    pub(super) fn new(gpu: &Device, bytes: usize, direction: Direction) -> Result<Self> {
        let stream = gpu.stream()?;
        let pinned = || -> Result<Root> {
            let mut buffer = PinnedBuf::zeroed(gpu, bytes)?;
            fastrand::Rng::with_seed(1).fill(&mut buffer);
            Ok(buffer.into_root())
        };
        let from =
            if direction == Direction::Upload { pinned()? } else { random(&stream, bytes, 1)? };
        let to =
            if direction == Direction::Download { pinned()? } else { Root::alloc(gpu, bytes)? };
        Ok(Self { stream, from, to })
    }

    pub(super) fn seconds(&self) -> Result<f64> {
        let [from, to] = [&self.from, &self.to]
            .map(|root| root.view(DType::U8, &[0]).map(|view| view.address()));
        let (from, to) = (from?, to?);
        seconds(|| {
            // SAFETY: the roots are ours and of one size, and the copy ends before this returns.
            unsafe { self.stream.copy(to, from, self.to.extent().len())? };
            Ok(self.stream.synchronize()?)
        })
    }

    /// The longest that this copy takes, made over and over on another thread during `work`.
    fn slowest_beside<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<f64> {
        let running = AtomicBool::new(true);
        std::thread::scope(|threads| {
            let copier = threads.spawn(|| {
                let mut slowest = self.seconds()?;
                while running.load(Ordering::Relaxed) {
                    slowest = slowest.max(self.seconds()?);
                }
                Ok(slowest)
            });
            let worked = work();
            running.store(false, Ordering::Relaxed);
            worked.and(copier.join().expect("the copies panicked"))
        })
    }
}

pub(super) fn restore_from_host(
    gpu: &Device,
    kv_heads: usize,
    staging: Option<u64>,
) -> Result<Figure> {
    restore(Engine::dense(&llama(gpu, kv_heads)?, GIB)?, Tier::Host, staging)
}

pub(super) fn restore_from_device(gpu: &Device) -> Result<Figure> {
    restore(Engine::dense(&llama(gpu, 8)?, GIB)?, Tier::Device, None)
}

/// 48 recurrent layers with 160 MB of state, and 15 attention layers with 30 KB a token.
pub(super) fn restore_hybrid(gpu: &Device) -> Result<Figure> {
    let layers =
        (0..63).map(|layer| (layer % 4 == 3).then_some(Attention::new(2, 256, DType::BF16)));
    let layout = Layout::hybrid(gpu, PAGE_TOKENS, layers, DType::F32)?;
    restore(Engine::new(&layout, 4096, |plane| [188_416, 3 << 20][plane % 2])?, Tier::Host, None)
}

fn restore(mut engine: Engine, tier: Tier, staging: Option<u64>) -> Result<Figure> {
    let (bytes, builder) = (engine.bytes(), Cache::builder(&engine.layout));
    let builder = staging.into_iter().fold(builder, Builder::staging);
    let (builder, direction) = match tier {
        Tier::Device => (builder.device_budget(bytes as u64 + (1 << 20)), Direction::Local),
        _ => (builder.host_budget(room_for(bytes)), Direction::Upload),
    };
    let (cache, scope) = engine.cached(builder)?;
    let plain = PlainCopy::new(&engine.stream.device().clone(), bytes, direction)?;
    let (ours, baseline) =
        medians(RUNS, || seconds(|| engine.restore(&cache, &scope, tier)), || plain.seconds())?;
    Ok(Figure::bandwidth(bytes, ours, baseline))
}

/// A new request takes a whole pool that is full of published pages, so all of them go to the host.
/// Nothing is written ahead, since it is the copy that is measured.
pub(super) fn demote(
    bench: &Bench,
    name: &str,
    gpu: &Device,
    sample: Option<&Sample>,
) -> Result<Figure> {
    let engine = Engine::dense(&llama(gpu, 8)?, GIB)?.holding(sample)?;
    let (prompt, tokens) = (engine.prompt.clone(), engine.tokens().len());
    let paged = Paged::new(engine, |builder| builder.host_budget(room_for(GIB)).write_ahead(0))?;
    let cache = &paged.cache;
    let take_the_pool = || -> Result<_> {
        let table = paged.table(tokens, &paged.stream)?;
        paged.stream.synchronize()?;
        Ok(table)
    };
    let fill_the_pool = || -> Result<()> {
        cache.clear();
        cache.settle()?;
        paged.publish(&prompt[..tokens])?;
        Ok(cache.settle()?)
    };
    let demote = || {
        fill_the_pool()?;
        let time = seconds(take_the_pool)?;
        ensure!(
            cache.stats().host.entries == (tokens / PAGE_TOKENS) as u64,
            "not every page was demoted"
        );
        Ok(time)
    };
    let plain = PlainCopy::new(gpu, GIB, Direction::Download)?;
    let (ours, baseline) = medians(RUNS, demote, || plain.seconds())?;
    let readback = PlainCopy::new(gpu, 4096, Direction::Download)?;
    let beside_ours = || fill_the_pool().and_then(|()| readback.slowest_beside(take_the_pool));
    let stalls = medians(5, beside_ours, || readback.slowest_beside(|| plain.seconds()))?;
    bench.report(&format!("{name}/readback"), Figure::cost(stalls.0 * 1e6, stalls.1 * 1e6, "us"));
    cache.settle()?;
    paged.restore(&prompt)?;
    Ok(Figure::bandwidth(GIB, ours, baseline))
}
