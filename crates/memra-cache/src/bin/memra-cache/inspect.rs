//! `inspect` and `verify`: what a disk tier's folder holds.

use std::io::Write;
use std::path::PathBuf;

use anyhow::{Result, ensure};

use crate::size::{bytes, count};

const MOST_LINES: usize = 20;

#[derive(Debug, clap::Args)]
pub(crate) struct Options {
    /// The folder that was given as the disk tier.
    folder: PathBuf,
}

pub(crate) fn run(Options { folder }: &Options, verify: bool, out: &mut impl Write) -> Result<()> {
    let report =
        if verify { memra_cache::verify_disk(folder)? } else { memra_cache::inspect_disk(folder)? };
    let mut owners: Vec<_> = report
        .bytes
        .iter()
        .flat_map(|(model, tenants)| {
            tenants.iter().map(move |(tenant, &size)| (size, model, tenant))
        })
        .collect();
    owners.sort_by_key(|&(size, ..)| std::cmp::Reverse(size));
    let total = bytes(owners.iter().map(|&(size, ..)| size).sum());
    let (pages, checkpoints) = (count(report.pages), count(report.checkpoints));
    writeln!(
        out,
        "{}: format {}, {pages} pages and {checkpoints} checkpoints in {total} ({} plain)",
        folder.display(),
        report.format,
        bytes(report.plain_bytes)
    )?;
    // Quoted, so that a name cannot pass for output or move the cursor.
    list(
        out,
        owners.iter().map(|(size, model, tenant)| {
            format!("{:>10}  model {model:?}, tenant {tenant:?}", bytes(*size))
        }),
    )?;
    list(
        out,
        report.damaged.iter().map(|(path, cause)| format!("damaged: {}: {cause}", path.display())),
    )?;
    if verify {
        ensure!(report.damaged.is_empty(), "damaged files: {}", count(report.damaged.len() as u64));
        writeln!(out, "Every record is sound")?;
    }
    Ok(())
}

fn list(out: &mut impl Write, lines: impl ExactSizeIterator<Item = String>) -> Result<()> {
    let more = lines.len().saturating_sub(MOST_LINES);
    let ending = (more > 0).then(|| format!("and {} more", count(more as u64)));
    Ok(lines.take(MOST_LINES).chain(ending).try_for_each(|line| writeln!(out, "  {line}"))?)
}
