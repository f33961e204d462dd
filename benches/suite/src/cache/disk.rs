//! The disk tier. The engine is on the GPU if there is one, and files are under `TMPDIR`.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::time::Duration;

use anyhow::{Result, ensure};
use memra_cache::{Attention, Builder, Cache, Layout, Model, Plane, Prefetch, Tier};
use memra_core::{DType, Device};
use memra_pinned::PinnedBuf;
use rustix::fs::{Advice, OFlags};
use tempfile::{TempDir, tempdir, tempdir_in};

use super::engine::{Engine, GIB, PAGE_TOKENS};
use super::lookups::number_prompt;
use crate::harness::{Bench, Figure, median, seconds};

/// The layers and the KV heads that give pages of 2 MiB, and of 64 KiB.
pub(super) const LARGE: (usize, usize) = (32, 8);
pub(super) const SMALL: (usize, usize) = (8, 1);
const DISK_BYTES: usize = 2 * GIB;
const CALL_BYTES: usize = 8 << 20;
/// The cache reads with 8 threads and writes with 4.
const THREADS: [usize; 3] = [1, 4, 8];
const RUNS: usize = 3;

/// Its state is random, so it does not shrink.
pub(super) fn engine((layers, heads): (usize, usize), bytes: usize) -> Result<Engine> {
    let device = Device::cuda(0).unwrap_or_else(|_| Device::cpu());
    Engine::dense(
        &Layout::dense(&device, PAGE_TOKENS, layers, Attention::new(heads, 128, DType::BF16))?,
        bytes,
    )
}

/// A cache whose host tier has room for all of an engine's state, even packed to no avail.
pub(super) fn holding(engine: &Engine) -> Builder {
    Cache::builder(&engine.layout).host_budget((engine.bytes() + engine.bytes() / 64) as u64)
}

fn on_disk(engine: &Engine, folder: &TempDir) -> Builder {
    holding(engine).disk(folder.path(), 2 * DISK_BYTES as u64).io_timeout(Duration::from_secs(120))
}

fn random_buffer() -> Result<PinnedBuf> {
    let mut buffer = PinnedBuf::zeroed(&Device::cpu(), DISK_BYTES)?;
    fastrand::Rng::with_seed(1).fill(&mut buffer);
    Ok(buffer)
}

/// Moves `buffer` to or from eight files with direct I/O, on so many threads. Writes are synced.
fn directly(folder: &Path, buffer: &mut [u8], threads: usize, write: bool) -> Result<()> {
    let transfer = |(number, bytes): &mut (usize, &mut [u8])| -> Result<()> {
        let mut options = File::options();
        options
            .read(true)
            .write(write)
            .create_new(write)
            .custom_flags(OFlags::DIRECT.bits() as i32);
        let mut file = options.open(folder.join(number.to_string()))?;
        for part in bytes.chunks_mut(CALL_BYTES) {
            if write { file.write_all(part)? } else { file.read_exact(part)? }
        }
        Ok(write.then(|| file.sync_all()).transpose().map(drop)?)
    };
    let mut files: Vec<_> = buffer.chunks_mut(DISK_BYTES / 8).enumerate().collect();
    std::thread::scope(|scope| {
        let shares = files.chunks_mut(8 / threads);
        let started: Vec<_> =
            shares.map(|share| scope.spawn(|| share.iter_mut().try_for_each(transfer))).collect();
        started.into_iter().try_for_each(|thread| thread.join().expect("a thread panicked"))
    })
}

/// The median of each kind of sample, taken in turn after one of each to warm up.
fn in_turn<const N: usize>(mut sample: impl FnMut() -> Result<[f64; N]>) -> Result<[f64; N]> {
    let samples = (0..=RUNS).map(|_| sample()).collect::<Result<Vec<_>>>()?;
    Ok(std::array::from_fn(|kind| median(samples[1..].iter().map(|sample| sample[kind]).collect())))
}

/// From the store call, so the copy to the host tier is included, to the end of the flush. It also
/// reports the part after that copy.
pub(super) fn spill(bench: &Bench, name: &str, pages: (usize, usize)) -> Result<Figure> {
    let (mut engine, folder, mut buffer) =
        (engine(pages, DISK_BYTES)?, tempdir()?, random_buffer()?);
    let (cache, scope) = engine.cached(on_disk(&engine, &folder))?;
    let mut baseline = |threads| {
        let plain = tempdir()?;
        seconds(|| directly(plain.path(), &mut buffer, threads, true))
    };
    let [ours, after_store, one, four, eight] = in_turn(|| {
        cache.settle().and_then(|()| cache.purge(""))?;
        let (store, flush) =
            (seconds(|| engine.store(&cache, &scope))?, seconds(|| Ok(cache.flush()?))?);
        ensure!(cache.stats().disk.plain_bytes == DISK_BYTES as u64, "not everything was written");
        let [one, four, eight] = THREADS.map(&mut baseline);
        Ok([store + flush, flush, one?, four?, eight?])
    })?;
    let best = one.min(four).min(eight);
    bench.report(&format!("{name}/from-host"), Figure::bandwidth(DISK_BYTES, after_store, best));
    Ok(Figure::bandwidth(DISK_BYTES, ours, best))
}

/// Drops a flushed store's files from the page cache.
fn uncache(folder: &TempDir) -> Result<()> {
    for entry in fs::read_dir(folder.path().join("runs"))? {
        rustix::fs::fadvise(File::open(entry?.path())?, 0, None, Advice::DontNeed)?;
    }
    Ok(())
}

/// From the lookup to the verdict. It also reports the load alone, as far as the host tier. A folder
/// `in_memory` is held to 8 threads, and any other to the best number.
pub(super) fn restore(
    bench: &Bench,
    name: &str,
    pages: (usize, usize),
    in_memory: Option<&str>,
) -> Result<Figure> {
    let folder = || in_memory.map_or_else(tempdir, tempdir_in);
    let (mut engine, folder, plain) = (engine(pages, DISK_BYTES)?, folder()?, folder()?);
    let ((cache, scope), mut buffer) =
        (engine.cached(on_disk(&engine, &folder))?, random_buffer()?);
    cache.flush()?;
    directly(plain.path(), &mut buffer, 1, true)?;
    let mut baseline = |threads| seconds(|| directly(plain.path(), &mut buffer, threads, false));
    let forget = || (cache.clear(), uncache(&folder)).1;
    let [ours, load, one, four, eight] = in_turn(|| {
        let ours =
            forget().and_then(|()| seconds(|| engine.restore(&cache, &scope, Tier::Disk)))?;
        let load = forget().and_then(|()| {
            seconds(|| {
                Ok(cache.prefetch(&scope, &engine.prompt, Duration::MAX).map(Prefetch::wait)?)
            })
        })?;
        ensure!(cache.stats().host.plain_bytes == DISK_BYTES as u64, "not everything was loaded");
        let [one, four, eight] = THREADS.map(&mut baseline);
        Ok([ours, load, one?, four?, eight?])
    })?;
    let best = if in_memory.is_some() { eight } else { one.min(four).min(eight) };
    bench.report(&format!("{name}/to-host"), Figure::bandwidth(DISK_BYTES, load, best));
    Ok(Figure::bandwidth(DISK_BYTES, ours, best))
}

/// A million records take about 1 GB.
pub(super) fn reopen_growth() -> Result<Figure> {
    const PROMPT_PAGES: usize = 500;
    let layout = Layout::new(PAGE_TOKENS, [Plane::rows("kv", &Device::cpu(), DType::U8, 1)])?;
    let (folder, mut engine) =
        (tempdir()?, Engine::new(&layout, PROMPT_PAGES * PAGE_TOKENS, |_| 0)?);
    let open = || Cache::builder(&layout).host_budget(1 << 20).disk(folder.path(), 1 << 40).build();
    let mut microseconds_a_page = |prompts: std::ops::Range<u32>| -> Result<f64> {
        let (cache, pages) = (open()?, prompts.end as usize * PROMPT_PAGES);
        let scope = cache.load_model(Model::new("bench").with_fingerprint("random"))?;
        for number in prompts {
            number_prompt(&mut engine.prompt, number);
            engine.store(&cache, &scope)?;
            cache.settle()?;
        }
        cache.flush()?;
        drop(cache);
        let reopen = || {
            let cache = open()?;
            ensure!(cache.stats().disk.entries == pages as u64, "pages are missing");
            Ok(cache)
        };
        let times = (0..3).map(|_| uncache(&folder).and_then(|()| seconds(reopen)));
        Ok(median(times.collect::<Result<_>>()?) / pages as f64 * 1e6)
    };
    let baseline = microseconds_a_page(0..200)?;
    let ours = microseconds_a_page(200..2000)?;
    Ok(Figure::cost(ours, baseline, "us"))
}
