//! `serve`: a shared cache's owner, as a process of its own.

mod metrics;
mod publisher;
mod settings;

use std::os::unix::fs::DirBuilderExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use memra_cache::service::Owner;
use memra_cache::{Builder, RedisStore};
use settings::Settings;
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};

use crate::{daily_write_limit, size};

#[derive(Debug, clap::Args)]
pub(crate) struct Options {
    /// A TOML file whose keys are these flags. A flag overrides its key.
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    #[command(flatten)]
    flags: Settings,
}

pub(crate) fn run(Options { config, flags }: Options) -> Result<()> {
    let settings = flags.or(config.as_deref().map(Settings::read).transpose()?.unwrap_or_default());
    let socket =
        settings.socket.clone().or_else(|| std::env::var_os("MEMRA_SOCKET").map(PathBuf::from));
    let socket = socket.context("give a socket to listen at, with --socket")?;
    let host = settings.host.context("give the size of the host tier, with --host")?.0;
    // After a hangup the terminal is gone, and reporting a failed write there would panic.
    tracing_subscriber::fmt()
        .with_writer(std::io::stderr)
        .with_target(false)
        .log_internal_errors(false)
        .init();

    // A second signal ends the process at once, for a flush that takes too long.
    let should_stop = Arc::new(AtomicBool::new(false));
    for signal in [SIGTERM, SIGINT] {
        signal_hook::flag::register_conditional_shutdown(
            signal,
            128 + signal,
            should_stop.clone(),
        )?;
        signal_hook::flag::register(signal, should_stop.clone())?;
    }
    // A closing terminal may send this twice, so it never cuts the flush short.
    if !ignores_hangups() {
        signal_hook::flag::register(SIGHUP, should_stop.clone())?;
    }
    let mut builder = Owner::builder(&socket, host).configure(tiers(settings.clone())?);
    if let Some(timeout) = seconds("--job-timeout", settings.job_timeout)? {
        builder = builder.job_timeout(timeout);
    }
    let owner = builder.start()?;
    metrics::start(&socket, &settings)?;
    publisher::start(&socket, &settings)?;
    tracing::info!("serving {} of host memory at {}", size::bytes(host), socket.display());

    while owner.is_running() && !should_stop.load(Ordering::SeqCst) {
        std::thread::sleep(Duration::from_millis(20));
    }
    tracing::info!("flushing");
    Ok(owner.close()?)
}

/// Whether the process was started to outlive its terminal, as by `nohup`.
fn ignores_hangups() -> bool {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let ignored = status.lines().find_map(|line| line.strip_prefix("SigIgn:"));
    let ignored = ignored.and_then(|mask| u64::from_str_radix(mask.trim(), 16).ok());
    ignored.is_some_and(|mask| mask & (1 << (SIGHUP - 1)) != 0)
}

/// Checks what can be checked before an engine has given its layout.
fn tiers(settings: Settings) -> Result<impl FnMut(Builder) -> memra_cache::Result<Builder>> {
    let Settings {
        disk,
        disk_size,
        disk_writes_per_day,
        remote,
        eviction,
        tenant_share,
        packing,
        io_timeout,
        ..
    } = settings;
    ensure!(disk.is_some() == disk_size.is_some(), "--disk and --disk-size go together");
    ensure!(disk.is_some() || disk_writes_per_day.is_none(), "--disk-writes-per-day needs --disk");
    if let Some(folder) = &disk {
        let mut private = std::fs::DirBuilder::new();
        let created = private.recursive(true).mode(0o700).create(folder);
        created.with_context(|| format!("cannot create {}", folder.display()))?;
    }
    remote.as_deref().map(RedisStore::new).transpose()?;
    let eviction = eviction
        .map(|policy| policy.eviction().context("only `plan` can run that policy"))
        .transpose()?;
    let io_timeout = seconds("--io-timeout", io_timeout)?;
    let share = tenant_share.unwrap_or(1.0);
    ensure!((0.0..=1.0).contains(&share), "--tenant-share is from 0 to 1, not {share}");

    Ok(move |cache: Builder| {
        let mut cache = cache.eviction(eviction.unwrap_or_default()).tenant_share(share);
        if let Some((folder, size)) = disk.as_ref().zip(disk_size) {
            cache = cache.disk(folder, size.0);
        }
        if let Some(bytes) = disk_writes_per_day {
            cache = cache.disk_write_limit(daily_write_limit(bytes.0));
        }
        if let Some(url) = &remote {
            cache = cache.remote(RedisStore::new(url)?);
        }
        if let Some(packs) = packing {
            cache = cache.packing(packs);
        }
        if let Some(timeout) = io_timeout {
            cache = cache.io_timeout(timeout);
        }
        Ok(cache)
    })
}

fn seconds(flag: &str, given: Option<f64>) -> Result<Option<Duration>> {
    let time = given.map(Duration::try_from_secs_f64).transpose();
    time.with_context(|| format!("{flag} is not a time in seconds"))
}
