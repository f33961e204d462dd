//! A store's files.

use std::collections::HashSet;
use std::fs::{self, DirBuilder, File, OpenOptions, TryLockError};
use std::io::{self, Read, Write};
use std::os::unix::fs::{DirBuilderExt, DirEntryExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use sha2::{Digest, Sha256};

use super::direct;
use crate::error::{Error, Result};
use crate::format::{FORMAT, Name, hex};

/// The alignment that direct I/O needs on common disks, and the unit that space is charged in.
pub(super) const BLOCK: usize = 4096;
/// A process that is still exiting may hold the folder for a moment.
const LOCK_PATIENCE: Duration = Duration::from_secs(1);
const MANIFEST: &str = "memra-store";

/// Sole ownership of a store.
pub(super) struct Folder {
    /// The folder itself, locked. The system unlocks it however the process ends.
    handle: File,
    pub(super) files: Files,
    /// Records that could not be removed, and that the next open would bring back.
    stuck: HashSet<Name>,
}

/// Where a store's files are. Names are hashes, so no caller's text is ever in a path.
#[derive(Clone)]
pub(super) struct Files {
    records: PathBuf,
    incoming: PathBuf,
}

/// A record being written. It is removed on drop unless it was committed.
pub(super) struct Incoming {
    file: File,
    /// Kept to go with the first bytes, since a write of its own would cost the disk as much.
    header: Vec<u8>,
    written: u64,
    path: PathBuf,
    name: Name,
    committed: bool,
}

impl Folder {
    pub(super) fn open(path: &Path, layout: &[u8; 32]) -> Result<Self> {
        let failed = |action: &str| Error::io(format!("{action} {}", path.display()));
        let private = |path: &Path| DirBuilder::new().recursive(true).mode(0o700).create(path);
        private(path).map_err(failed("create"))?;
        let (handle, start) = (File::open(path).map_err(failed("open"))?, Instant::now());
        loop {
            match handle.try_lock() {
                Ok(()) => break,
                Err(TryLockError::Error(error)) => return Err(failed("lock")(error)),
                Err(_) if start.elapsed() > LOCK_PATIENCE => {
                    return Err(Error::FolderInUse(path.to_owned()));
                }
                Err(_) => std::thread::sleep(Duration::from_millis(10)),
            }
        }
        let files = Files::of(path);
        // From here on a failure to write is let pass: it shows, and is counted, at the first record.
        match read_manifest(path)? {
            Some(theirs) if theirs == hex(layout) => {}
            Some(_) => return Err(Error::OtherLayout(path.to_owned())),
            None => {
                _ = create(&path.join(MANIFEST))
                    .and_then(|mut file| file.write_all(manifest(FORMAT, &hex(layout)).as_bytes()))
            }
        }
        let _ = [&files.records, &files.incoming].map(|folder| private(folder));
        names_in(&files.incoming)?
            .iter()
            .for_each(|name| _ = fs::remove_file(files.incoming.join(hex(name))));
        Ok(Self { handle, files, stuck: HashSet::new() })
    }

    pub(super) fn commit(&mut self, mut incoming: Incoming) -> Result<()> {
        fs::rename(&incoming.path, self.files.path(&incoming.name))
            .map_err(Error::io("put a record in place"))?;
        incoming.committed = true;
        self.stuck.remove(&incoming.name);
        Ok(())
    }

    pub(super) fn remove(&mut self, name: &Name) -> Result<()> {
        match fs::remove_file(self.files.path(name)) {
            Err(error) if error.kind() != io::ErrorKind::NotFound => {
                self.stuck.insert(*name);
                Err(Error::io("remove a record")(error))
            }
            _ => Ok(()),
        }
    }

    /// Tries again every removal that has failed.
    pub(super) fn remove_stuck(&mut self) -> Result<()> {
        let stuck = std::mem::take(&mut self.stuck);
        stuck.iter().map(|name| self.remove(name)).fold(Ok(()), Result::and)
    }

    /// One call for the whole file system costs far less than one for each record.
    pub(super) fn sync(&self) -> Result<()> {
        rustix::fs::syncfs(&self.handle).map_err(|error| Error::io("sync the disk")(error.into()))
    }

    pub(super) fn unlock(&self) {
        let _ = self.handle.unlock();
    }
}

impl Files {
    pub(super) fn of(path: &Path) -> Self {
        Self { records: path.join("records"), incoming: path.join("incoming") }
    }

    pub(super) fn names(&self) -> Result<Vec<Name>> {
        names_in(&self.records)
    }

    pub(super) fn path(&self, name: &Name) -> PathBuf {
        self.records.join(hex(name))
    }

    pub(super) fn open(&self, name: &Name) -> io::Result<File> {
        File::open(self.path(name))
    }

    pub(super) fn create(&self, name: &Name, header: Vec<u8>) -> Result<Incoming> {
        let path = self.incoming.join(hex(name));
        let file = create(&path).map_err(Error::io("create a record"))?;
        Ok(Incoming { file, header, written: 0, path, name: *name, committed: false })
    }
}

impl Incoming {
    pub(super) fn append(&mut self, bytes: &[u8]) -> Result<()> {
        let header = std::mem::take(&mut self.header);
        direct::write_at(&self.file, self.written, &header, bytes)
            .map_err(Error::io("write a record"))?;
        self.written += (header.len() + bytes.len()) as u64;
        Ok(())
    }
}

impl Drop for Incoming {
    fn drop(&mut self) {
        if !self.committed {
            let _ = fs::remove_file(&self.path);
        }
    }
}

fn create(path: &Path) -> io::Result<File> {
    OpenOptions::new().write(true).create(true).truncate(true).mode(0o600).open(path)
}

/// In the order of their inodes, which is about their order on the disk. Files with other names are
/// not ours, and are left alone.
fn names_in(folder: &Path) -> Result<Vec<Name>> {
    let parse = |entry: fs::DirEntry| {
        let (text, mut name) = (entry.file_name().into_string().ok()?, Name::default());
        for (byte, digits) in name.iter_mut().zip(text.as_bytes().chunks(2)) {
            *byte = u8::from_str_radix(str::from_utf8(digits).ok()?, 16).ok()?;
        }
        (hex(&name) == text && entry.file_type().ok()?.is_file()).then_some((entry.ino(), name))
    };
    let mut names = match fs::read_dir(folder) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Vec::new(),
        entries => entries
            .and_then(|entries| entries.filter_map(|entry| entry.map(parse).transpose()).collect())
            .map_err(Error::io(format!("list {}", folder.display())))?,
    };
    names.sort_unstable();
    Ok(names.into_iter().map(|(_, name)| name).collect())
}

fn manifest(format: u32, layout: &str) -> String {
    let fields = format!("memra store\nformat {format}\nlayout {layout}\n");
    format!("{fields}check {}\n", hex(&Sha256::digest(&fields)))
}

/// The layout's digest in hexadecimal, or `None` if the manifest is missing or damaged.
pub(super) fn read_manifest(folder: &Path) -> Result<Option<String>> {
    let mut text = String::new();
    let _ = File::open(folder.join(MANIFEST))
        .and_then(|file| file.take(4096).read_to_string(&mut text));
    let field = |name: &str| text.lines().find_map(|line| line.strip_prefix(name));
    match (field("format ").and_then(|format| format.parse().ok()), field("layout ")) {
        (Some(format), Some(layout)) if text.starts_with(&manifest(format, layout)) => {
            if format > FORMAT {
                Err(Error::NewerFormat(format))
            } else {
                Ok(Some(layout.to_owned()))
            }
        }
        _ => Ok(None),
    }
}
