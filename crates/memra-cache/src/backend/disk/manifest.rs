//! The file that says which format and layout a folder holds.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};

use sha2::{Digest, Sha256};

use super::files::private;
use crate::error::{Error, Result};
use crate::format::hex;

/// The format of the folders that this version writes.
pub(super) const FORMAT: u32 = 2;

#[derive(PartialEq)]
pub(super) struct Manifest {
    pub(super) format: u32,
    /// The layout's digest, in hexadecimal.
    pub(super) layout: String,
}

impl Manifest {
    pub(super) fn path(folder: &Path) -> PathBuf {
        folder.join("memra-store")
    }

    /// `None` if it is missing or damaged.
    pub(super) fn read(folder: &Path) -> Result<Option<Self>> {
        let mut text = String::new();
        let _ = File::open(Self::path(folder))
            .and_then(|file| file.take(4096).read_to_string(&mut text));
        let field = |name: &str| text.lines().find_map(|line| line.strip_prefix(name));
        let found = field("format ")
            .and_then(|format| format.parse().ok())
            .zip(field("layout "))
            .map(|(format, layout)| Self { format, layout: layout.to_owned() });
        match found.filter(|found| text.starts_with(&found.text())) {
            Some(Self { format, .. }) if format > FORMAT => Err(Error::NewerFormat(format)),
            found => Ok(found),
        }
    }

    /// Replaces the folder's manifest in one step, and durably.
    pub(super) fn write(&self, folder: &Path) -> io::Result<()> {
        let draft = Self::path(folder).with_extension("new");
        let mut file = private().create(true).truncate(true).open(&draft)?;
        file.write_all(self.text().as_bytes())?;
        file.sync_data()?;
        fs::rename(draft, Self::path(folder))?;
        File::open(folder)?.sync_all()
    }

    fn text(&self) -> String {
        let fields = format!("memra store\nformat {}\nlayout {}\n", self.format, self.layout);
        format!("{fields}check {}\n", hex(&Sha256::digest(&fields)))
    }
}
