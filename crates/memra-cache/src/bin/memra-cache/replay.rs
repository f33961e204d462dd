//! `replay`: an engine with a stand-in model, against the real cache.

mod batching;
mod calls;
mod engine;
mod model;
mod planes;
mod report;
mod sample;

use std::io::Write;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use memra_cache::{Cache, Error, Model, RedisStore, RemoteStore, Tier};
use memra_core::{DType, Device};

use crate::model_config::{ModelFlags, charged_token_bytes};
use crate::{Policy, daily_write_limit, percent, progress, size, trace};
use batching::Scheduler;
use engine::Engine;
use model::Source;
use planes::{Planes, Sizes};
use report::Report;
use sample::Sample;

const DEFAULT_TOKEN_BYTES: u64 = 256;
/// A longer reply is cut to this many tokens.
const LONGEST_REPLY: usize = 1 << 20;
/// How often a long run says how far it has come, where there is no terminal to draw a bar on.
const PROGRESS_EVERY: Duration = Duration::from_secs(10);

#[derive(Debug, clap::Args)]
pub(crate) struct Options {
    #[command(flatten)]
    source: trace::Source,
    /// `auto`, `cpu` or `cuda:N`.
    #[arg(long, default_value = "auto")]
    device: String,
    /// Whether the engine copies in and out of its own buffers, or lends the cache its block pool.
    #[arg(long, value_enum, default_value_t = EngineKind::Copying)]
    engine: EngineKind,
    /// Keep N requests in flight, as a continuous-batching engine does, with chunked prefill, decode
    /// steps and preemption, and report how long cache calls hold its scheduler.
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=4096))]
    concurrency: Option<u16>,
    /// The kind of model. Hybrid and latent ones hit only at checkpoints, whose size is that of 1,024
    /// tokens unless it is given [default: the config's, or else dense].
    #[arg(long, value_enum)]
    layout: Option<planes::Kind>,
    /// Tokens in a page.
    #[arg(long, value_name = "N", default_value_t = 512)]
    page_tokens: usize,
    #[command(flatten)]
    model: ModelFlags,
    /// Real bf16 keys and values, whose signs and exponents the stand-in's state takes [default:
    /// generated ones that pack about as well].
    #[arg(long, value_name = "FILE")]
    state: Option<PathBuf>,
    /// Keep bf16 state plain in the host tier and below.
    #[arg(long)]
    no_packing: bool,
    /// The device tier's budget, which is a paged engine's pool.
    #[arg(long, value_name = "SIZE", value_parser = size::parse, default_value = "64MiB")]
    device_cache: u64,
    /// The pinned host tier's budget.
    #[arg(long, value_name = "SIZE", value_parser = size::parse, default_value = "256MiB")]
    host_cache: u64,
    /// Keep a disk tier in this folder.
    #[arg(long, value_name = "DIR")]
    disk: Option<PathBuf>,
    /// The disk tier's budget.
    #[arg(long, value_name = "SIZE", value_parser = size::parse, default_value = "4GiB", requires = "disk")]
    disk_cache: u64,
    /// The most to write to the disk in a day of the trace's time. It is spread evenly over the day.
    #[arg(long, value_name = "SIZE", value_parser = size::parse, requires = "disk")]
    disk_writes_per_day: Option<u64>,
    /// Spend that limit on prompts chosen at random, to compare with the policy's choice.
    #[arg(long, hide = true, requires = "disk_writes_per_day")]
    admit_at_random: bool,
    /// Share entries through Valkey or Redis, such as redis://localhost:6379.
    #[arg(long, value_name = "URL")]
    remote: Option<String>,
    /// How to choose what to evict.
    #[arg(long, value_enum, default_value_t = Policy::Adaptive)]
    policy: Policy,
    /// Print the report as one JSON object.
    #[arg(long)]
    json: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
enum EngineKind {
    Copying,
    Paged,
}

pub(crate) fn run(options: &Options, out: &mut impl Write) -> Result<()> {
    let eviction = options
        .policy
        .eviction()
        .context("only `plan` can run the optimal policy, which needs the future")?;
    let sizes = options.model.read()?;
    sizes.introduce(options.json, out)?;
    let token_bytes = sizes.token_bytes.unwrap_or(DEFAULT_TOKEN_BYTES);
    let checkpoint_bytes = sizes.checkpoint_bytes.unwrap_or(1024 * token_bytes);
    let has_state = sizes.state_bytes() > 0;
    let is_hybrid = has_state && (sizes.config.is_some() || token_bytes == 0);
    if has_state && !is_hybrid && options.layout.is_none() {
        eprintln!(
            "memra-cache: --checkpoint-bytes has no effect without --layout hybrid or latent"
        );
    }
    let implied = if is_hybrid { planes::Kind::Hybrid } else { planes::Kind::Dense };
    let kind = options.layout.unwrap_or(implied);
    ensure!(
        token_bytes > 0 || kind != planes::Kind::Dense,
        "this model keeps only checkpoints, so its --layout cannot be dense"
    );
    let row_bytes = charged_token_bytes(token_bytes, options.page_tokens);
    let device = open_device(&options.device)?;
    let source = Source::new(&device, &Sample::of(options.state.as_deref())?)?;
    let fingerprint = source.fingerprint();
    let entry_sizes = Sizes {
        page_tokens: options.page_tokens,
        token_bytes: row_bytes,
        rows_are_bf16: sizes
            .config
            .as_ref()
            .is_none_or(|config| config.cache_dtype() == DType::BF16),
        checkpoint_bytes,
        checkpoint_bf16_bytes: sizes.checkpoint_bf16_bytes(),
    };
    let planes = Planes::new(&device, kind, &entry_sizes, source)?;
    let requests = options.source.read()?;
    let decoded = |request: &trace::Request| {
        options.concurrency.map_or(0, |_| request.reply_tokens.min(LONGEST_REPLY))
    };
    let longest = requests.iter().map(|request| request.len + decoded(request)).max().unwrap_or(0);

    let trace_time = Arc::new(AtomicU64::new(0));
    let clock = trace_time.clone();
    let mut builder = Cache::builder(&planes.layout)
        .host_budget(options.host_cache)
        .eviction(eviction)
        .clock(move || Duration::from_micros(clock.load(Ordering::Relaxed)));
    if options.no_packing {
        builder = builder.packing(false);
    }
    if let Some(folder) = &options.disk {
        builder = builder.disk(folder, options.disk_cache);
    }
    if let Some(limit) = options.disk_writes_per_day.map(daily_write_limit) {
        builder = builder.disk_write_limit(if options.admit_at_random {
            limit.at_random()
        } else {
            limit
        });
    }
    if let Some(url) = &options.remote {
        let store = RedisStore::new(url)?;
        // From here on its failures are only counted.
        if let Err(error) = store.touch(&["memra:"], Instant::now() + engine::REMOTE_TIMEOUT) {
            eprintln!("memra-cache: {error}");
        } else if let Ok(Some(advice)) = store.advice(engine::REMOTE_TIMEOUT) {
            eprintln!("memra-cache: {advice}");
        }
        builder = builder.remote(store).io_timeout(engine::REMOTE_TIMEOUT);
    }
    let mut engine = match options.engine {
        EngineKind::Copying => {
            Engine::copying(&planes, builder.device_budget(options.device_cache), longest)?
        }
        EngineKind::Paged => Engine::paged(&planes, builder, options.device_cache, longest)?,
    };
    let (cache, most_tokens) = (engine.cache.clone(), engine.most_tokens);
    let model = cache.load_model(Model::new("memra-cache replay").with_fingerprint(fingerprint))?;

    let (bar, start) = (progress(requests.len(), "requests"), Instant::now());
    let (mut prompt_tokens, mut said) = (0, start);
    let mut show = |request: &trace::Request, hit_tokens: u64| {
        prompt_tokens += request.len as u64;
        bar.set_message(format!("{:.1}% hit", percent(hit_tokens, prompt_tokens)));
        bar.inc(1);
        if options.concurrency.is_some() && bar.is_hidden() && said.elapsed() >= PROGRESS_EVERY {
            said = Instant::now();
            eprintln!("{}/{} requests  {}", bar.position(), requests.len(), bar.message());
        }
    };
    let arrive = |request: &trace::Request| {
        trace_time.store(request.arrival.as_micros() as u64, Ordering::Relaxed);
        model.tenant(&request.tenant)
    };
    let (mut hit_tokens, mut scheduler) = (0, None);
    let wrong_bytes = if let Some(concurrency) = options.concurrency {
        let slots = requests.len().min(concurrency.into());
        let scheduler =
            scheduler.insert(Scheduler::new(engine, &planes, slots, options.remote.is_some())?);
        let hits =
            |scheduler: &Scheduler| Tier::ALL.iter().map(|&tier| scheduler.hit_tokens(tier)).sum();
        for (request, number) in requests.iter().zip(0..) {
            scheduler.submit(arrive(request), request, number)?;
            show(request, hits(scheduler));
        }
        scheduler.drain()?;
        hit_tokens = hits(scheduler);
        scheduler.wrong_bytes()?
    } else {
        for request in &requests {
            hit_tokens += engine.serve(&arrive(request), request)? as u64;
            show(request, hit_tokens);
        }
        engine.wrong_bytes()?
    };
    let flushed = cache.flush();
    bar.finish_and_clear();
    match flushed {
        Err(error @ (Error::Unwritten { .. } | Error::DiskFull(_) | Error::Io { .. })) => {
            eprintln!("memra-cache: {error}")
        }
        other => other?,
    }

    let mut stats = cache.stats();
    // The cache also counts a preempted request's return as a hit, which the report leaves out.
    if let Some(scheduler) = &scheduler {
        let tiers = [&mut stats.device, &mut stats.host, &mut stats.disk, &mut stats.remote];
        tiers
            .into_iter()
            .zip(Tier::ALL)
            .for_each(|(figures, &tier)| figures.hit_tokens = scheduler.hit_tokens(tier));
    }
    let report = Report {
        options,
        kind,
        device: describe(&device)?,
        token_bytes,
        requests: requests.len() as u64,
        cut_requests: requests.iter().filter(|request| request.len > most_tokens).count() as u64,
        prompt_tokens,
        hit_tokens,
        wrong_bytes,
        seconds: start.elapsed().as_secs_f64(),
        stats,
        scheduling: scheduler.as_mut().map(Scheduler::summary),
    };
    if options.json {
        writeln!(out, "{}", report.to_json())?
    } else {
        write!(out, "{report}")?
    }
    ensure!(report.wrong_bytes == 0, "{} restored bytes were wrong", report.wrong_bytes);
    Ok(())
}

fn open_device(name: &str) -> Result<Device> {
    Ok(match (name, name.strip_prefix("cuda:").map(str::parse)) {
        ("auto", _) => Device::cuda(0).unwrap_or_else(|_| Device::cpu()),
        ("cpu", _) => Device::cpu(),
        ("cuda", _) => Device::cuda(0)?,
        (_, Some(Ok(ordinal))) => Device::cuda(ordinal)?,
        _ => bail!("--device is `auto`, `cpu` or `cuda:N`, not `{name}`"),
    })
}

fn describe(device: &Device) -> Result<String> {
    let name = device.name()?;
    Ok(device.cuda_ordinal().map_or(name.clone(), |ordinal| format!("cuda:{ordinal} ({name})")))
}
