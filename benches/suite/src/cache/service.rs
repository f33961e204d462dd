//! The shared cache, with its owner in another process.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use memra_cache::service::{Rank, Scheduler};
use memra_cache::{Cache, Layout, Model, Plane, Scope, Tier};
use memra_core::{DType, Device};
use tempfile::TempDir;

use super::engine::{Engine, GIB, PAGE_TOKENS, llama, room_for};
use super::roles::Role;
use super::transfers::RUNS;
use crate::harness::{Bench, Figure, median, medians, seconds};
use crate::state::Sample;

pub(super) const WAIT: Duration = Duration::from_secs(30);
const RESTARTS: usize = 3;
const LOOKUP_TARGET_MICROSECONDS: f64 = 200.0;

struct Server {
    _owner: Role,
    socket: PathBuf,
    _folder: TempDir,
}

impl Server {
    fn start() -> Result<Self> {
        let folder = tempfile::tempdir()?;
        let socket = folder.path().join("socket");
        Ok(Self { _owner: Role::start("owner", &socket, None)?, socket, _folder: folder })
    }
}

/// An engine of one rank.
pub(super) struct Client {
    engine: Engine,
    scheduler: Scheduler,
    scope: Scope,
    rank: Rank,
}

impl Client {
    pub(super) fn connect(socket: &Path, engine: Engine) -> Result<Self> {
        let (scheduler, scope) = scheduler(socket, &engine.layout)?;
        Ok(Self { rank: Rank::connect(socket, &engine.layout, 0, WAIT)?, engine, scheduler, scope })
    }

    /// Connects, and stores the engine's prompt.
    fn filling(socket: &Path, engine: Engine) -> Result<Self> {
        let mut client = Self::connect(socket, engine)?;
        let Self { engine, scheduler, scope, rank } = &mut client;
        let (job, _) = scheduler.lookup(scope, &engine.prompt)?.store(engine.tokens())?;
        let job = job.context("no room")?;
        let stored = engine
            .as_rank(rank.layout(), 0, |place, stream| rank.store(job, place, stream)?.wait())?;
        ensure!(stored.tokens() == engine.tokens().len(), "the prompt does not fit");
        Ok(client)
    }

    /// From the lookup to the verdict, which must be a whole hit.
    pub(super) fn restore(&mut self) -> Result<()> {
        let Self { engine, scheduler, scope, rank } = self;
        let mut lease = scheduler.lookup(scope, &engine.prompt)?;
        let (job, verdict) = lease.restore(0)?;
        engine.as_rank(rank.layout(), 0, |place, stream| rank.restore(job, place, stream))?;
        let hit = verdict.wait()?.tokens_from(Tier::Host);
        ensure!(hit == engine.tokens().len(), "only {hit} tokens were restored");
        Ok(())
    }
}

fn scheduler(socket: &Path, layout: &Layout) -> Result<(Scheduler, Scope)> {
    let scheduler = Scheduler::connect(socket, layout, WAIT)?;
    let scope = scheduler.scope(Model::new("bench").with_fingerprint("random"))?;
    Ok((scheduler, scope))
}

pub(super) fn layout_of_two_ranks(device: &Device) -> Result<Layout> {
    Ok(llama(device, 4)?.across_ranks(2, |_| 1)?)
}

fn engine(gpu: &Device, sample: &Sample) -> Result<Engine> {
    Engine::dense(&llama(gpu, 8)?, GIB)?.holding(Some(sample))
}

/// Compares `shared` with the same hit in a cache of this process's own.
fn against_in_process(
    gpu: &Device,
    sample: &Sample,
    mut shared: impl FnMut() -> Result<()>,
) -> Result<Figure> {
    let mut engine = engine(gpu, sample)?;
    let (cache, scope) =
        engine.cached(Cache::builder(&engine.layout).host_budget(room_for(GIB)))?;
    let in_process = || seconds(|| engine.restore(&cache, &scope, Tier::Host));
    let (ours, baseline) = medians(RUNS, || seconds(&mut shared), in_process)?;
    Ok(Figure::bandwidth(GIB, ours, baseline))
}

pub(super) fn restore(gpu: &Device, sample: &Sample) -> Result<Figure> {
    let server = Server::start()?;
    let mut client = Client::filling(&server.socket, engine(gpu, sample)?)?;
    against_in_process(gpu, sample, || client.restore())
}

/// Each rank is a process with half of the heads. They share the card's link, and take turns on it.
pub(super) fn two_ranks(bench: &Bench, gpu: &Device, sample: &Sample) -> Result<Figure> {
    let (server, layout) = (Server::start()?, layout_of_two_ranks(&Device::cpu())?);
    let start = |rank| Role::start(rank, &server.socket, bench.state.as_deref());
    let (mut ranks, (scheduler, scope)) =
        ([start("0")?, start("1")?], scheduler(&server.socket, &layout)?);
    ranks.iter_mut().try_for_each(|rank| rank.answer().map(drop))?;
    let tokens = GIB / layout.page_bytes() as usize * PAGE_TOKENS;
    let prompt: Vec<u32> = (0..=tokens as u32).collect();
    let mut carry_out = |verb, job| -> Result<()> {
        ranks.iter_mut().try_for_each(|rank| rank.give(verb, job))?;
        for rank in &mut ranks {
            ensure!(rank.answer()?.parse() == Ok(tokens), "a rank did not {verb} the whole prompt");
        }
        Ok(())
    };
    carry_out("store", scheduler.lookup(&scope, &prompt)?.store(&prompt)?.0.context("no room")?)?;
    against_in_process(gpu, sample, || {
        carry_out("restore", scheduler.lookup(&scope, &prompt)?.restore(0)?.0)
    })
}

pub(super) fn after_restart(gpu: &Device, sample: &Sample) -> Result<Figure> {
    let server = Server::start()?;
    drop(Client::filling(&server.socket, engine(gpu, sample)?)?);
    let restart = |_| -> Result<(f64, f64)> {
        let mut engine = Role::start("restarted", &server.socket, None)?;
        Ok((engine.answer()?.parse()?, engine.answer()?.parse()?))
    };
    let (first, warm) = (0..RESTARTS).map(restart).collect::<Result<_>>()?;
    Ok(Figure::bandwidth(GIB, median(first), median(warm)))
}

/// From 2,048 digests to a lease on all their pages, with a pause between lookups as an engine has.
/// Also reports the same without the socket.
pub(super) fn lookup(bench: &Bench) -> Result<Figure> {
    const TOKENS: usize = 32 << 10;
    let layout = Layout::new(PAGE_TOKENS, [Plane::rows("kv", &Device::cpu(), DType::U8, 1)])?
        .with_digest_keys()?;
    let mut digests = vec![[0; 32]; TOKENS / PAGE_TOKENS];
    fastrand::Rng::with_seed(1).fill(digests.as_flattened_mut());
    let (server, mut engine) = (Server::start()?, Engine::new(&layout, TOKENS, |_| 0)?);
    engine.prompt = layout.digest_prompt(&digests, TOKENS + 1)?;
    let (cache, own_scope) = engine.cached(Cache::builder(&layout).host_budget(1 << 20))?;
    let Client { scheduler, scope, .. } = Client::filling(&server.socket, engine)?;

    let figure = |look_up: &dyn Fn(&[u32]) -> memra_cache::Result<usize>| -> Result<Figure> {
        let sample = |_| {
            std::thread::sleep(Duration::from_millis(1));
            seconds(|| {
                let hit = look_up(&layout.digest_prompt(&digests, TOKENS + 1)?)?;
                ensure!(hit == TOKENS, "the prompt is not cached");
                Ok(())
            })
        };
        let time = median((0..500).map(sample).collect::<Result<_>>()?);
        Ok(Figure::cost(time * 1e6, LOOKUP_TARGET_MICROSECONDS, "us"))
    };
    bench.report(
        "lookup-shared/in-process",
        figure(&|prompt| Ok(cache.lookup(&own_scope, prompt)?.tokens()))?,
    );
    figure(&|prompt| Ok(scheduler.lookup(&scope, prompt)?.tokens()))
}
