//! How long a 32,768-token lookup takes, as the cache grows and while it is busy.

use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use memra_cache::{Attention, Cache, Layout, Model, Plane, Scope};
use memra_core::{DType, Device};

use super::engine::{Engine, GIB, PAGE_TOKENS};
use crate::harness::{Figure, median, medians, seconds};

const TOKENS: usize = 32 << 10;

/// Prompts with different numbers share nothing.
pub(super) fn number_prompt(prompt: &mut [u32], number: u32) {
    prompt.iter_mut().zip(0..).for_each(|(token, position)| {
        *token = number.wrapping_mul(0x9e37_79b1).wrapping_add(position)
    });
}

/// Looks up and lets go.
fn lookup(cache: &Cache, scope: &Scope, prompt: &[u32]) -> Result<f64> {
    seconds(|| {
        ensure!(cache.lookup(scope, prompt)?.tokens() == TOKENS, "the prompt is not cached");
        Ok(())
    })
}

pub(super) fn growth() -> Result<Figure> {
    let (large, small) = (Full::new(1_000_000)?, Full::new(10_000)?);
    let (ours, baseline) = medians(5, || large.median_lookup(), || small.median_lookup())?;
    Ok(Figure::cost(ours * 1e6, baseline * 1e6, "us"))
}

/// A cache that is full of long prompts, which replaced short ones.
struct Full {
    cache: Cache,
    scope: Scope,
    prompts: u32,
}

impl Full {
    fn new(pages: usize) -> Result<Self> {
        let layout = Layout::new(PAGE_TOKENS, [Plane::rows("kv", &Device::cpu(), DType::U8, 1)])?;
        let cache =
            Cache::builder(&layout).host_budget(pages as u64 * layout.page_bytes()).build()?;
        let (scope, prompts) =
            (cache.load_model(Model::new("bench"))?, (pages * PAGE_TOKENS / TOKENS) as u32);
        let mut short = Engine::new(&layout, 1024, |_| 0)?;
        for number in 0..(pages * PAGE_TOKENS / 1024) as u32 {
            number_prompt(&mut short.prompt, prompts + number);
            short.store(&cache, &scope)?;
            cache.hint_finished(&scope, &short.prompt)?;
        }
        let mut long = Engine::new(&layout, TOKENS, |_| 0)?;
        for number in 0..prompts {
            number_prompt(&mut long.prompt, number);
            long.store(&cache, &scope)?;
        }
        ensure!(cache.stats().host.entries == pages as u64, "the cache is not full");
        Ok(Self { cache, scope, prompts })
    }

    /// Takes the prompts in a random order, so that the large index is cold in the CPU's caches.
    fn median_lookup(&self) -> Result<f64> {
        let (mut rng, mut prompt) = (fastrand::Rng::with_seed(1), vec![0; TOKENS + 1]);
        let sample = |_| {
            number_prompt(&mut prompt, rng.u32(..self.prompts));
            lookup(&self.cache, &self.scope, &prompt)
        };
        Ok(median((0..500).map(sample).collect::<Result<_>>()?))
    }
}

/// Two threads store new 2,048-token prompts as fast as the link lets the device tier demote, and
/// the disk tier writes and evicts as many of them as it can.
pub(super) fn during_transfers(gpu: &Device) -> Result<Figure> {
    let layout = Layout::dense(gpu, PAGE_TOKENS, 16, Attention::new(4, 128, DType::BF16))?;
    let mut looked_up = Engine::new(&layout, TOKENS, |_| 0)?;
    let folder = tempfile::tempdir()?;
    let builder = Cache::builder(&layout).device_budget(2 * GIB as u64).host_budget(GIB as u64);
    let (cache, scope) = looked_up.cached(builder.disk(folder.path(), 2 * GIB as u64))?;
    cache.flush()?;
    cache.hint_keep(&scope, &looked_up.prompt, Duration::MAX)?;
    let p99 = || -> Result<f64> {
        let (start, mut times) = (Instant::now(), Vec::new());
        while start.elapsed() < Duration::from_millis(400) {
            times.push(lookup(&cache, &scope, &looked_up.prompt)?);
        }
        times.sort_by(f64::total_cmp);
        Ok(times[times.len() * 99 / 100])
    };
    let mut engines = [Engine::new(&layout, 2048, |_| 0)?, Engine::new(&layout, 2048, |_| 0)?];
    let next_number = AtomicU32::new(1);
    let busy = || {
        let (running, demoted) = (AtomicBool::new(true), cache.stats().demotions);
        let store = |engine: &mut Engine| -> Result<()> {
            while running.load(Ordering::Relaxed) {
                number_prompt(&mut engine.prompt, next_number.fetch_add(1, Ordering::Relaxed));
                engine.store(&cache, &scope)?;
            }
            Ok(())
        };
        let time = std::thread::scope(|threads| {
            let storers = engines.each_mut().map(|engine| threads.spawn(|| store(engine)));
            let time = p99();
            running.store(false, Ordering::Relaxed);
            storers
                .into_iter()
                .try_for_each(|storer| storer.join().expect("a store panicked"))
                .and(time)
        })?;
        ensure!(cache.stats().demotions > demoted, "nothing was demoted");
        cache.settle()?;
        Ok(time)
    };
    let (ours, baseline) = medians(5, busy, p99)?;
    Ok(Figure::cost(ours * 1e6, baseline * 1e6, "us"))
}
