//! Whether a folder suits the disk tier.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;

use anyhow::{Context, Result};
use memra_core::Device;
use memra_pinned::PinnedBuf;
use rustix::fs::{OFlags, fcntl_setfl, statfs, statvfs};
use serde_json::{Value, json};

use super::Report;
use crate::size::bytes;

const TRIAL_BYTES: usize = 64 << 10;
/// `TMPFS_MAGIC` and `RAMFS_MAGIC`.
const IN_MEMORY: [u32; 2] = [0x0102_1994, 0x8584_58f6];

pub(super) fn examine(folder: Option<&Path>, report: &mut Report) -> Result<()> {
    let Some(folder) = folder else {
        report.line("disk tier", "name a folder with --disk to have it tried");
        report.facts("disk", Value::Null);
        return Ok(());
    };
    let name = folder.display();
    let space = statvfs(folder).with_context(|| format!("cannot examine {name}"))?;
    let free = space.f_bavail.saturating_mul(space.f_frsize);
    let in_memory = IN_MEMORY.contains(&(statfs(folder)?.f_type as u32));
    let direct = takes_direct_io(folder, PinnedBuf::zeroed(&Device::cpu(), TRIAL_BYTES)?);
    let verdict = match &direct {
        Ok(true) => "takes direct I/O",
        Ok(false) => {
            report.problem(
                "no_direct_io",
                format!("{name} refuses direct I/O, so records pass through the page cache"),
                "choose a folder on a local ext4 or XFS file system",
            );
            "refuses direct I/O"
        }
        Err(error) => {
            report.problem(
                "folder_not_writable",
                format!("{name} cannot be written: {error}"),
                "give this user write access and some free space, or choose another folder",
            );
            "cannot be written"
        }
    };
    if in_memory {
        report.problem(
            "folder_in_memory",
            format!("{name} is held in memory, so it competes with the host tier"),
            "choose a folder on a disk",
        );
    }
    report.line("disk tier", format!("{name} {verdict}, and has {} free", bytes(free)));
    let facts = json!({
        "folder": name.to_string(),
        "free_bytes": free,
        "writable": direct.is_ok(),
        "direct_io": direct.ok(),
        "in_memory": in_memory,
    });
    report.facts("disk", facts);
    Ok(())
}

/// Writes a file that has no name, then writes and reads it directly, as the disk tier would. An
/// error means that even the first, ordinary write failed. `buffer` is aligned to a page.
fn takes_direct_io(folder: &Path, mut buffer: PinnedBuf) -> io::Result<bool> {
    let path = folder.join(format!(".memra-doctor-{}", std::process::id()));
    let file = File::options().read(true).write(true).create_new(true).open(&path)?;
    fs::remove_file(path)?;
    file.write_all_at(&buffer, 0)?;
    Ok(fcntl_setfl(&file, OFlags::DIRECT).is_ok()
        && file.write_all_at(&buffer, 0).is_ok()
        && file.read_exact_at(&mut buffer, 0).is_ok())
}
