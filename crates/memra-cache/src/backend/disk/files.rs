//! Where a store's files are. Their names are random or hashes, so no caller's text is ever in a path.

use std::fs::{self, DirBuilder, File, OpenOptions};
use std::hash::{BuildHasher, RandomState};
use std::io;
use std::os::unix::fs::{DirBuilderExt, DirEntryExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use crate::error::{Error, Result};
use crate::format::{Name, hex};

/// Each payload starts at a multiple of this, and it is the unit that space is charged in.
pub(super) const SECTOR: u64 = 512;
/// Each batch starts at a multiple of this, which is the block of common file systems.
pub(super) const BLOCK: u64 = 4096;

#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(super) enum FileName {
    Run([u8; 16]),
    /// One record, as format 1 kept them.
    Record(Box<Name>),
}

impl FileName {
    pub(super) fn random() -> Self {
        let half = || u128::from(RandomState::new().hash_one(SystemTime::now()));
        Self::Run((half() << 64 | half()).to_le_bytes())
    }
}

#[derive(Clone)]
pub(super) struct Files(PathBuf);

impl Files {
    pub(super) fn at(path: &Path) -> Self {
        Self(path.to_owned())
    }

    /// Later changes of the working directory do not move the store.
    pub(super) fn create_at(path: &Path) -> Result<Self> {
        let created = create_folder(path).and_then(|()| std::path::absolute(path));
        created.map(Self).map_err(Error::io(format!("create {}", path.display())))
    }

    pub(super) fn root(&self) -> &Path {
        &self.0
    }

    pub(super) fn runs(&self) -> PathBuf {
        self.0.join("runs")
    }

    pub(super) fn records(&self) -> PathBuf {
        self.0.join("records")
    }

    pub(super) fn path(&self, name: &FileName) -> PathBuf {
        match name {
            FileName::Run(name) => self.runs().join(hex(name)),
            FileName::Record(name) => self.records().join(hex(&**name)),
        }
    }

    pub(super) fn open(&self, name: &FileName) -> io::Result<File> {
        File::open(self.path(name))
    }

    pub(super) fn names(&self) -> Result<Vec<FileName>> {
        let records = names_in(&self.records())?.into_iter().map(Box::new).map(FileName::Record);
        Ok(records.chain(names_in(&self.runs())?.into_iter().map(FileName::Run)).collect())
    }

    /// Removes the records that a writer of format 1 had not finished.
    pub(super) fn remove_incoming(&self) {
        let incoming = self.0.join("incoming");
        for name in names_in::<32>(&incoming).unwrap_or_default() {
            let _ = fs::remove_file(incoming.join(hex(&name)));
        }
        let _ = fs::remove_dir(incoming);
    }
}

pub(super) fn create_folder(path: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(path)
}

/// For writing a file that only its owner can read.
pub(super) fn private() -> OpenOptions {
    let mut options = OpenOptions::new();
    options.write(true).mode(0o600);
    options
}

/// The room that a payload takes in a run. Even an empty one has some, so that evicting it
/// shortens the file.
pub(super) fn padded(payload_bytes: u64) -> u64 {
    payload_bytes.max(1).next_multiple_of(SECTOR)
}

/// In the order of their inodes, which is about their order on the disk. Files with other names are
/// not ours, and are left alone.
fn names_in<const N: usize>(folder: &Path) -> Result<Vec<[u8; N]>> {
    let parse = |entry: fs::DirEntry| {
        let (text, mut name) = (entry.file_name().into_string().ok()?, [0; N]);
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
