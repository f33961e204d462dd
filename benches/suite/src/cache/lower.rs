//! The disk and remote tiers. The engine is on the GPU if there is one, and files are under `TMPDIR`.

use std::fs::File;
use std::io::{self, Read, Write};
use std::net::TcpListener;
use std::os::unix::fs::{DirEntryExt, OpenOptionsExt};
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use memra_cache::{Cache, Layout, Model, Plane, RedisStore, Tier};
use memra_core::{DType, Device};
use memra_pinned::PinnedBuf;
use rustix::fs::Advice;
use tempfile::{TempDir, tempdir};

use super::engine::{Engine, GIB, PAGE_TOKENS, llama};
use super::lookups::number_prompt;
use crate::harness::{Figure, median, medians, seconds};

const DISK_BYTES: usize = 2 * GIB;
const CALL_BYTES: usize = 8 << 20;

fn engine(bytes: usize) -> Result<Engine> {
    Engine::dense(&llama(&Device::cuda(0).unwrap_or_else(|_| Device::cpu()), 8)?, bytes)
}

fn on_disk(engine: &Engine, folder: &TempDir) -> memra_cache::Builder {
    Cache::builder(&engine.layout)
        .host_budget(DISK_BYTES as u64)
        .disk(folder.path(), 2 * DISK_BYTES as u64)
}

fn direct(path: &Path, write: bool) -> Result<File> {
    let flags = rustix::fs::OFlags::DIRECT.bits() as i32;
    Ok(File::options()
        .read(true)
        .write(write)
        .create(write)
        .truncate(write)
        .custom_flags(flags)
        .open(path)?)
}

fn random_buffer() -> Result<PinnedBuf> {
    let mut buffer = PinnedBuf::zeroed(&Device::cpu(), DISK_BYTES)?;
    fastrand::Rng::with_seed(1).fill(&mut buffer);
    Ok(buffer)
}

fn write_sequentially(path: &Path, buffer: &[u8]) -> Result<()> {
    let mut file = direct(path, true)?;
    buffer.chunks(CALL_BYTES).try_for_each(|part| file.write_all(part))?;
    Ok(file.sync_all()?)
}

/// From the store call, so the copy to the host tier is included, to the end of the flush.
pub(super) fn spill_disk() -> Result<Figure> {
    let (mut engine, folder, buffer) = (engine(DISK_BYTES)?, tempdir()?, random_buffer()?);
    let ((cache, scope), plain) =
        (engine.cached(on_disk(&engine, &folder))?, folder.path().join("plain"));
    let spill = || {
        cache.settle().and_then(|()| cache.purge(""))?;
        let time = seconds(|| Ok((engine.store(&cache, &scope)?, cache.flush()?)))?;
        ensure!(cache.stats().disk.used_bytes >= DISK_BYTES as u64, "not everything was written");
        Ok(time)
    };
    let sequential = || {
        seconds(|| write_sequentially(&plain, &buffer))
            .inspect(|_| _ = std::fs::remove_file(&plain))
    };
    let (ours, baseline) = medians(3, spill, sequential)?;
    Ok(Figure::bandwidth(DISK_BYTES, ours, baseline))
}

/// Drops a flushed store's records from the page cache.
fn uncache(folder: &TempDir) -> Result<()> {
    each_record(folder, |path| {
        Ok(rustix::fs::fadvise(File::open(path)?, 0, None, Advice::DontNeed)?)
    })
}

/// In the order of their inodes, which is many times quicker than the folder's own.
fn each_record(folder: &TempDir, act: impl Fn(&Path) -> io::Result<()>) -> Result<()> {
    let entries = folder.path().join("records").read_dir()?;
    let records = entries.map(|entry| entry.map(|entry| (entry.ino(), entry.path())));
    let mut records = records.collect::<io::Result<Vec<_>>>()?;
    records.sort_unstable();
    Ok(records.iter().try_for_each(|(_, path)| act(path))?)
}

pub(super) fn restore_disk() -> Result<Figure> {
    let (mut engine, folder, mut buffer) = (engine(DISK_BYTES)?, tempdir()?, random_buffer()?);
    let ((cache, scope), plain) =
        (engine.cached(on_disk(&engine, &folder))?, folder.path().join("plain"));
    cache.flush()?;
    write_sequentially(&plain, &buffer)?;
    let restore = || {
        cache.clear();
        uncache(&folder)?;
        seconds(|| engine.restore(&cache, &scope, Tier::Disk))
    };
    let sequential = || {
        let mut file = direct(&plain, false)?;
        seconds(|| Ok(buffer.chunks_mut(CALL_BYTES).try_for_each(|part| file.read_exact(part))?))
    };
    let (ours, baseline) = medians(3, restore, sequential)?;
    Ok(Figure::bandwidth(DISK_BYTES, ours, baseline))
}

struct Server(Child);

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

pub(super) fn restore_remote() -> Result<Figure> {
    let port = TcpListener::bind("127.0.0.1:0")?.local_addr()?.port().to_string();
    let started = Command::new("redis-server")
        .args(["--bind", "127.0.0.1", "--port", &port, "--save", ""])
        .stdout(Stdio::null())
        .spawn();
    let (_server, url) = (
        Server(started.context("cannot start redis-server")?),
        format!("redis://127.0.0.1:{port}"),
    );
    let mut engine = engine(GIB)?;
    let (cache, scope) = engine.cached(
        Cache::builder(&engine.layout).host_budget(GIB as u64).remote(RedisStore::new(&url)?),
    )?;
    cache.flush()?;
    let mut connection = redis::Client::open(url)?.get_connection()?;
    let keys: Vec<String> = redis::cmd("KEYS").arg("*").query(&mut connection)?;
    let restore = || {
        cache.clear();
        seconds(|| {
            cache.prefetch(&scope, &engine.prompt, Duration::from_secs(60))?.wait();
            engine.restore(&cache, &scope, Tier::Remote)
        })
    };
    // About 8 MiB to a pipeline, as ours has.
    let mut get = |keys: &[String]| {
        keys.iter()
            .fold(&mut redis::pipe(), |pipeline, key| pipeline.get(key))
            .query::<redis::Value>(&mut connection)
            .map(drop)
    };
    let (ours, baseline) =
        medians(5, restore, || seconds(|| Ok(keys.chunks(20).try_for_each(&mut get)?)))?;
    Ok(Figure::bandwidth(GIB, ours, baseline))
}

/// A million records take 8 GB, and some minutes to write and remove.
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
    each_record(&folder, |path| std::fs::remove_file(path))?;
    Ok(Figure::cost(ours, baseline, "us"))
}
