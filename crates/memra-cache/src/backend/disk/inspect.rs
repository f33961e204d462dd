//! Looking into a store without opening it.

use std::collections::{BTreeMap, HashSet};
use std::io::ErrorKind;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use super::files::{FileName, Files};
use super::manifest::{FORMAT, Manifest};
use super::scan::{Scanned, ScannedFile};
use crate::error::{Error, Result};
use crate::format::{Flaw, Name, hex};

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
    /// The room that they take on the disk, by model and then by tenant.
    pub bytes: BTreeMap<String, BTreeMap<String, u64>>,
    /// The size of their state as the engine has it.
    pub plain_bytes: u64,
    /// Each file that cannot be used, wholly or from some record on, and why.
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

/// The store's owner may be at work, so a fault counts only if a second look finds it too.
fn report(folder: &Path, read_payloads: bool) -> Result<DiskReport> {
    let (files, manifest) = (Files::at(folder), Manifest::read(folder)?);
    let format = manifest.as_ref().map_or(FORMAT, |manifest| manifest.format);
    let (mut report, names) = (DiskReport { format, ..DiskReport::default() }, files.names()?);
    if manifest.is_none() {
        if names.is_empty() {
            return Err(Error::NotAStore(folder.to_owned()));
        }
        report.damaged.insert(Manifest::path(folder), "it is missing or damaged".to_owned());
    }
    let (mut present, mut parents) = (HashSet::new(), Vec::new());
    for name in names {
        let file = look(&files, &name, read_payloads);
        let file = if file.flaw.is_some() { look(&files, &name, read_payloads) } else { file };
        let is_foreign = |manifest: &Manifest| {
            file.records.iter().any(|record| hex(&record.header.origin.layout) != manifest.layout)
        };
        if manifest.as_ref().is_some_and(is_foreign) {
            report.damaged.insert(files.path(&name), "its layout is not the folder's".to_owned());
            continue;
        }
        present.extend(file.records.iter().map(|record| record.name));
        parents.push((parent_of(&file), name.clone(), Summary::of(&file)));
        match file.flaw {
            Some(Flaw::Io(error)) if error.kind() == ErrorKind::NotFound => {}
            Some(flaw) => {
                _ = report.damaged.insert(files.path(&name), Error::from(flaw).to_string())
            }
            None => {}
        }
    }
    if parents.iter().any(|(parent, ..)| parent.is_some_and(|parent| !present.contains(&parent))) {
        for name in files.names()? {
            present.extend(look(&files, &name, false).records.iter().map(|record| record.name));
        }
    }
    for (parent, name, summary) in parents {
        if parent.is_none_or(|parent| present.contains(&parent)) {
            summary.into_iter().for_each(|summary| summary.add_to(&mut report));
        } else if files.path(&name).exists() {
            report.damaged.insert(files.path(&name), "the page before it is missing".to_owned());
        }
    }
    Ok(report)
}

/// The file's records, up to the first that has a flaw.
fn look(files: &Files, name: &FileName, read_payloads: bool) -> ScannedFile {
    let mut scanned = ScannedFile::read(files, name, &mut HashSet::new());
    let mut sound = 0;
    let mut verify = || {
        let (file, mut payload) = (files.open(name)?, Vec::new());
        for Scanned { header, offset, .. } in &scanned.records {
            payload.resize(header.stored_bytes() as usize, 0);
            file.read_exact_at(&mut payload, *offset)?;
            if header.payload(vec![&payload]).checksum() != header.checksum {
                return Err(Flaw::Damaged);
            }
            sound += 1;
        }
        Ok(())
    };
    if read_payloads && let Err(flaw) = verify() {
        scanned.records.truncate(sound);
        scanned.flaw = Some(flaw);
    }
    scanned
}

/// The record that a file's first follows, unless that is a scope.
fn parent_of(file: &ScannedFile) -> Option<Name> {
    let header = &file.records.first()?.header;
    (header.pages_before > 0).then_some(header.parent)
}

/// One file's part of a report.
struct Summary {
    model: String,
    tenant: String,
    records: u64,
    checkpoints: u64,
    bytes: u64,
    plain_bytes: u64,
}

impl Summary {
    fn of(ScannedFile { records, .. }: &ScannedFile) -> Option<Self> {
        let Scanned { header, offset, .. } = records.last()?;
        Some(Self {
            model: header.origin.model.name.clone(),
            tenant: header.origin.tenant.clone(),
            records: records.len() as u64,
            checkpoints: header.checkpoint.is_some().into(),
            bytes: offset + header.stored_bytes(),
            plain_bytes: records.iter().map(|record| record.header.plain_bytes).sum(),
        })
    }

    fn add_to(self, report: &mut DiskReport) {
        report.pages += self.records - self.checkpoints;
        report.checkpoints += self.checkpoints;
        report.plain_bytes += self.plain_bytes;
        *report.bytes.entry(self.model).or_default().entry(self.tenant).or_default() += self.bytes;
    }
}
