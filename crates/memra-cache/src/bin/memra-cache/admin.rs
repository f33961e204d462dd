//! `status`, `purge` and `flush`: calls to a running shared cache.

use std::collections::BTreeMap;
use std::io::Write;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use memra_cache::Tier;
use memra_cache::service::Admin;

use crate::percent;
use crate::size::{bytes, count};

const TIERS: [Tier; 3] = [Tier::Host, Tier::Disk, Tier::Remote];
/// The fields of `Stats` that hold only public counters, and so have stable names all the way down.
const JSON_KEYS: [&str; 12] = [
    "lookups",
    "prompt_tokens",
    "device",
    "host",
    "disk",
    "remote",
    "promotions",
    "demotions",
    "written_ahead",
    "stores_without_checkpoint",
    "checksum_failures",
    "refusals",
];

#[derive(Debug, clap::Args)]
pub(crate) struct Target {
    /// The socket that the cache listens at.
    #[arg(long, env = "MEMRA_SOCKET")]
    socket: PathBuf,
}

#[derive(Debug, clap::Args)]
pub(crate) struct StatusOptions {
    #[command(flatten)]
    target: Target,
    /// Print the counters as JSON, under the keys of Python's `stats()`.
    #[arg(long)]
    json: bool,
}

#[derive(Debug, clap::Args)]
pub(crate) struct PurgeOptions {
    #[command(flatten)]
    target: Target,
    /// The tenant whose state to drop.
    #[arg(long, required_unless_present = "all")]
    tenant: Option<String>,
    /// Drop everything, for all the machines that share the remote store too.
    #[arg(long, conflicts_with = "tenant")]
    all: bool,
}

impl Target {
    fn connect(&self) -> Result<Admin> {
        Admin::connect(&self.socket, Duration::ZERO).context("no shared cache answers")
    }
}

pub(crate) fn flush(target: &Target) -> Result<()> {
    Ok(target.connect()?.flush()?)
}

pub(crate) fn purge(PurgeOptions { target, tenant, .. }: &PurgeOptions) -> Result<()> {
    let admin = target.connect()?;
    Ok(tenant.as_ref().map_or_else(|| admin.clear_all(), |tenant| admin.purge(tenant))?)
}

pub(crate) fn status(options: &StatusOptions, out: &mut impl Write) -> Result<()> {
    let admin = options.target.connect()?;
    let (layout, stats) = (admin.layout()?, admin.stats()?);
    if options.json {
        let figures = serde_json::to_value(&stats)?;
        let stable = BTreeMap::from(JSON_KEYS.map(|key| (key, &figures[key])));
        return Ok(writeln!(out, "{}", serde_json::to_string(&stable)?)?);
    }
    let Some(layout) = layout else {
        return Ok(writeln!(out, "Running. No engine has connected yet.")?);
    };
    let (planes, ranks, page_tokens) =
        (layout.planes().len(), layout.ranks(), layout.page_tokens());
    let page_bytes = bytes(layout.page_bytes());
    writeln!(
        out,
        "layout   planes: {planes}, ranks: {ranks}, pages of {page_tokens} tokens and {page_bytes}"
    )?;
    let hit_tokens = TIERS.iter().map(|&tier| stats.tier(tier).hit_tokens).sum();
    writeln!(
        out,
        "lookups  {}, with {} tokens, of which {:.1}% were restored",
        count(stats.lookups),
        count(stats.prompt_tokens),
        percent(hit_tokens, stats.prompt_tokens)
    )?;
    for (name, tier) in TIERS.map(|tier| (tier.to_string(), stats.tier(tier))) {
        let contents = match tier.capacity_bytes {
            0 if tier.written_bytes + tier.hit_tokens + tier.errors == 0 => continue,
            0 => format!("{} written", bytes(tier.written_bytes)),
            all => format!(
                "{} of {} used, {} leased",
                bytes(tier.used_bytes),
                bytes(all),
                bytes(tier.leased_bytes)
            ),
        };
        writeln!(
            out,
            "{name:<8} {contents}, {} tokens restored, errors: {}",
            count(tier.hit_tokens),
            count(tier.errors)
        )?;
    }
    Ok(writeln!(out, "damaged  {} entries failed their check", count(stats.checksum_failures))?)
}
