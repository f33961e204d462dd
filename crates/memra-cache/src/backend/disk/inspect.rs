//! Looking into a store without opening it.

use std::collections::{BTreeMap, HashSet};
use std::io::ErrorKind;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use memra_pinned::Checksum;

use super::folder::{Files, read_manifest};
use super::scan::{Scanned, scan};
use crate::error::{Error, Result};
use crate::format::{FORMAT, Flaw, Name};

/// What a disk tier's folder holds.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct DiskReport {
    /// The version of the format.
    pub format: u32,
    /// Sound pages.
    pub pages: u64,
    /// Sound checkpoints.
    pub checkpoints: u64,
    /// The size of their files, by model and then by tenant.
    pub bytes: BTreeMap<String, BTreeMap<String, u64>>,
    /// Each file that cannot be used, and why.
    pub damaged: BTreeMap<PathBuf, String>,
}

/// Summarises a store from its records' headers. It changes nothing and takes no lock.
pub fn inspect_disk(folder: impl AsRef<Path>) -> Result<DiskReport> {
    report(folder.as_ref(), false)
}

/// Like [`inspect_disk`], and checks every payload too.
pub fn verify_disk(folder: impl AsRef<Path>) -> Result<DiskReport> {
    report(folder.as_ref(), true)
}

fn report(folder: &Path, read_payloads: bool) -> Result<DiskReport> {
    let (files, mut report) =
        (Files::of(folder), DiskReport { format: FORMAT, ..DiskReport::default() });
    let names: HashSet<_> = files.names()?.into_iter().collect();
    if read_manifest(folder)?.is_none() {
        if names.is_empty() {
            return Err(Error::NotAStore(folder.to_owned()));
        }
        report.damaged.insert(folder.join("memra-store"), "it is missing or damaged".to_owned());
    }
    // The store's owner may be at work: a listing can miss a new parent, and children go first.
    let is_orphan = |name: &Name, parent: &Name| {
        !names.contains(parent) && !files.path(parent).is_file() && files.path(name).exists()
    };
    let mut buffer = vec![0; 1 << 20];
    for &name in &names {
        let checked = scan(&files, name).and_then(|(record, file)| {
            let (mut checksum, mut position) = (Checksum::default(), 0);
            let _ = rustix::fs::fadvise(&file, 0, None, rustix::fs::Advice::Sequential);
            let start = record.header_bytes as u64;
            while read_payloads && let len @ 1.. = file.read_at(&mut buffer, start + position)? {
                checksum += Checksum::of(&buffer[..len], position);
                position += len as u64;
            }
            if read_payloads && checksum != record.header.checksum {
                Err(Flaw::Damaged)
            } else {
                Ok(record)
            }
        });
        let cause = match checked {
            Ok(Scanned { header, .. })
                if header.pages_before > 0 && is_orphan(&name, &header.parent) =>
            {
                "the page before it is missing".to_owned()
            }
            Ok(Scanned { header, header_bytes, .. }) => {
                *(if header.checkpoint.is_some() {
                    &mut report.checkpoints
                } else {
                    &mut report.pages
                }) += 1;
                let tenants = report.bytes.entry(header.origin.model.name.clone()).or_default();
                *tenants.entry(header.origin.tenant.clone()).or_default() +=
                    header_bytes as u64 + header.payload_bytes;
                continue;
            }
            // The store's owner has just evicted it.
            Err(Flaw::Io(error)) if error.kind() == ErrorKind::NotFound => continue,
            Err(flaw) => Error::from(flaw).to_string(),
        };
        report.damaged.insert(files.path(&name), cause);
    }
    Ok(report)
}
