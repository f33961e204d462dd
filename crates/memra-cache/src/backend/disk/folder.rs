//! Sole ownership of a store's folder, and the changes that only its owner may make.

use std::collections::HashSet;
use std::fs::{self, File, TryLockError};
use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::thread;
use std::time::{Duration, Instant, SystemTime};

use rustix::fs::{AtFlags, CWD, Timestamps, utimensat};

use super::files::{FileName, Files, create_folder, private};
use super::manifest::{FORMAT, Manifest};
use super::runs::Change;
use super::scan::ScannedFile;
use crate::error::{Error, Result};
use crate::format::hex;

/// A drive answers many requests to sync about as fast as one.
const MOST_SYNCING: usize = 16;
/// What an earlier process wrote this recently may not have reached the drive.
const MAY_BE_UNSYNCED: Duration = Duration::from_secs(300);

pub(super) struct Folder {
    files: Files,
    /// The system unlocks these however the process ends. The folder's own lock keeps out versions
    /// that read only format 1, and the file's lock is the one that holds over NFS.
    lock: Lock,
    file_lock: Option<Lock>,
    wanted: Manifest,
    found: Option<Manifest>,
    /// Files that could not be read, or whose parents could not, with their sizes. They may be sound,
    /// so they stay until their room is needed.
    pub(super) strays: Vec<(FileName, u64)>,
    /// Files that could not be removed, and that the next open would bring back.
    stuck: HashSet<FileName>,
    unsynced: HashSet<FileName>,
}

impl Folder {
    pub(super) fn lock(files: &Files, layout: [u8; 32], patience: Duration) -> Result<Self> {
        let root = files.root();
        let handle = File::open(root).map_err(Error::io(format!("open {}", root.display())))?;
        let mut folder = Self {
            files: files.clone(),
            lock: Lock::take(handle, root.to_owned(), root, patience)?,
            file_lock: None,
            wanted: Manifest { format: FORMAT, layout: hex(&layout) },
            found: None,
            strays: Vec::new(),
            stuck: HashSet::new(),
            unsynced: HashSet::new(),
        };
        // A folder that is full or read-only may not allow the file, and then nothing is written.
        if let Err(error @ Error::FolderInUse(_)) = folder.lock_file(patience) {
            return Err(error);
        }
        folder.found = Manifest::read(root)?;
        if folder.found.as_ref().is_some_and(|found| found.layout != folder.wanted.layout) {
            return Err(Error::OtherLayout(root.to_owned()));
        }
        Ok(folder)
    }

    fn lock_file(&mut self, patience: Duration) -> Result<()> {
        if self.file_lock.is_none() {
            let path = self.files.root().join("lock");
            let file = private().create(true).truncate(false).open(&path);
            let file = file.map_err(Error::io(format!("create {}", path.display())))?;
            self.file_lock = Some(Lock::take(file, path, self.files.root(), patience)?);
        }
        Ok(())
    }

    pub(super) fn has_manifest(&self) -> bool {
        self.found.is_some()
    }

    /// Whether the paths still lead to what was locked.
    pub(super) fn is_ours(&self) -> bool {
        self.lock.is_in_place() && self.file_lock.as_ref().is_none_or(Lock::is_in_place)
    }

    /// Makes whatever is missing for records to be written. The manifest comes before any run, so a
    /// version that cannot read runs refuses the folder.
    pub(super) fn prepare(&mut self) -> Result<()> {
        self.lock_file(Duration::ZERO)?;
        let root = self.files.root();
        let failed = || Error::io(format!("write to {}", root.display()));
        if self.found.as_ref() != Some(&self.wanted) || !Manifest::path(root).exists() {
            self.files.remove_incoming();
            self.wanted.write(root).map_err(failed())?;
            self.found = Manifest::read(root)?;
        }
        create_folder(&self.files.runs()).map_err(failed())
    }

    pub(super) fn note_found(&mut self, survey: &[ScannedFile]) {
        let is_recent =
            |file: &&ScannedFile| file.used.elapsed().map_or(true, |age| age < MAY_BE_UNSYNCED);
        self.unsynced.extend(survey.iter().filter(is_recent).map(|file| file.name.clone()));
    }

    /// Opens a run for writing.
    pub(super) fn open_run(&mut self, name: &FileName, is_new: bool) -> Result<File> {
        let opened = private().create_new(is_new).open(self.files.path(name));
        let file = opened.map_err(Error::io("create a file of records"))?;
        self.unsynced.insert(name.clone());
        Ok(file)
    }

    /// Makes every change that it can, and returns the first error.
    pub(super) fn apply(&mut self, changes: Vec<Change>) -> Result<()> {
        let apply = |Change { file, len, used }| {
            if len == Some(0) {
                return self.remove(file);
            }
            let path = self.files.path(&file);
            let shortened = len.map_or(Ok(()), |len| unless_missing(shorten(&path, len)));
            // A time that is not saved costs only some of the order of eviction after a restart.
            let _ = set_modified(&path, used);
            shortened.map_err(Error::io("shorten a file of records"))
        };
        changes.into_iter().map(apply).fold(Ok(()), Result::and)
    }

    fn remove(&mut self, name: FileName) -> Result<()> {
        self.unsynced.remove(&name);
        unless_missing(fs::remove_file(self.files.path(&name))).map_err(|error| {
            self.stuck.insert(name);
            Error::io("remove a file of records")(error)
        })
    }

    /// Removes strays until they take no more than `room` bytes.
    pub(super) fn remove_strays_beyond(&mut self, room: u64) -> Result<()> {
        let mut bytes: u64 = self.strays.iter().map(|(_, bytes)| bytes).sum();
        while let Some((name, size)) = self.strays.pop_if(|_| bytes > room) {
            bytes -= size;
            self.remove(name)?;
        }
        Ok(())
    }

    /// Removes every file that may be a purged tenant's, and makes the removals durable.
    pub(super) fn finish_purge(&mut self) -> Result<()> {
        let strays = self.strays.drain(..).map(|(name, _)| name);
        let doomed: Vec<_> = strays.chain(self.stuck.drain()).collect();
        doomed.into_iter().map(|name| self.remove(name)).fold(Ok(()), Result::and)?;
        self.sync_names()
    }

    /// Makes our own files durable, and no other program's.
    pub(super) fn sync(&mut self) -> Result<()> {
        let paths: Vec<_> = self.unsynced.iter().map(|name| self.files.path(name)).collect();
        let sync_all = |paths: &[PathBuf]| paths.iter().try_for_each(|path| sync_run(path));
        let synced = thread::scope(|threads| {
            let shares = paths.chunks(paths.len().div_ceil(MOST_SYNCING).max(1));
            let start =
                |paths| thread::Builder::new().spawn_scoped(threads, move || sync_all(paths));
            let started = shares.map(start).collect::<io::Result<Vec<_>>>()?;
            started.into_iter().try_for_each(|thread| thread.join().expect("syncing panicked"))
        });
        synced.map_err(Error::io("sync the disk"))?;
        self.unsynced.clear();
        self.sync_names()
    }

    fn sync_names(&self) -> Result<()> {
        let folders = [self.files.runs(), self.files.records(), self.files.root().to_owned()];
        folders.iter().try_for_each(|folder| sync(folder)).map_err(Error::io("sync the disk"))
    }
}

struct Lock {
    file: File,
    path: PathBuf,
}

impl Lock {
    fn take(file: File, path: PathBuf, folder: &Path, patience: Duration) -> Result<Self> {
        let start = Instant::now();
        loop {
            match file.try_lock() {
                Ok(()) => return Ok(Self { file, path }),
                Err(TryLockError::Error(error)) => {
                    return Err(Error::io(format!("lock {}", path.display()))(error));
                }
                Err(_) if start.elapsed() >= patience => {
                    return Err(Error::FolderInUse(folder.to_owned()));
                }
                Err(_) => thread::sleep(Duration::from_millis(10)),
            }
        }
    }

    /// A path that cannot be looked at just now is taken to be in place.
    fn is_in_place(&self) -> bool {
        match (self.file.metadata(), self.path.metadata()) {
            (Ok(ours), Ok(there)) => (ours.dev(), ours.ino()) == (there.dev(), there.ino()),
            (_, there) => !there.is_err_and(|error| error.kind() == ErrorKind::NotFound),
        }
    }
}

/// A forked child shares the lock, so closing the file would not be enough.
impl Drop for Lock {
    fn drop(&mut self) {
        let _ = self.file.unlock();
    }
}

/// A file that something else has cut is not filled out with zeros.
fn shorten(path: &Path, len: u64) -> io::Result<()> {
    let file = private().open(path)?;
    file.set_len(len.min(file.metadata()?.len()))
}

fn set_modified(path: &Path, time: SystemTime) -> io::Result<()> {
    let since_epoch = time.duration_since(SystemTime::UNIX_EPOCH).map_err(io::Error::other)?;
    let time = since_epoch.try_into().map_err(io::Error::other)?;
    Ok(utimensat(
        CWD,
        path,
        &Timestamps { last_access: time, last_modification: time },
        AtFlags::empty(),
    )?)
}

/// After a failure Linux drops the data, and the next attempt succeeds. So the file is removed, for
/// its records to be written again.
fn sync_run(path: &Path) -> io::Result<()> {
    let sync = |file: File| file.sync_all().inspect_err(|_| _ = fs::remove_file(path));
    unless_missing(File::open(path).and_then(sync))
}

fn sync(path: &Path) -> io::Result<()> {
    unless_missing(File::open(path).and_then(|file| file.sync_all()))
}

fn unless_missing(result: io::Result<()>) -> io::Result<()> {
    result.or_else(|error| if error.kind() == ErrorKind::NotFound { Ok(()) } else { Err(error) })
}
