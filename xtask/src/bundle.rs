//! A folder of stripped executables with a `run` script.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

const ARCHIVE: &str = "files.tar.gz";
const MOST_BYTES: u64 = 55 << 20;

pub(crate) struct Bundle {
    folder: PathBuf,
    files: Vec<String>,
}

impl Bundle {
    /// Starts a bundle in `folder`. Files of the same names are replaced and others left alone.
    pub(crate) fn new(folder: &Path) -> Result<Self> {
        fs::create_dir_all(folder)
            .with_context(|| format!("cannot create {}", folder.display()))?;
        Ok(Self { folder: folder.to_owned(), files: Vec::new() })
    }

    pub(crate) fn add_executable(&mut self, from: &Path, name: &str) -> Result<()> {
        let to = self.folder.join(name);
        let stripped = Command::new("strip").arg("-o").arg(&to).arg(from).status();
        ensure!(stripped.context("cannot run strip")?.success(), "cannot strip {}", from.display());
        self.files.push(name.into());
        Ok(())
    }

    pub(crate) fn add_file(&mut self, from: &Path, name: &str) -> Result<()> {
        let contents = fs::read(from).with_context(|| format!("cannot read {}", from.display()))?;
        self.files.push(name.into());
        Ok(fs::write(self.folder.join(name), contents)?)
    }

    /// Writes the `run` script, then runs it, or compresses the files and says where it is.
    pub(crate) fn finish(self, script: &str, run_now: bool) -> Result<()> {
        let (run, archive) = (self.folder.join("run"), self.folder.join(ARCHIVE));
        let unpack = format!("\n(cd \"$(dirname \"$0\")\" && tar -xzf {ARCHIVE}) || exit\n");
        fs::write(&run, if run_now { script.into() } else { script.replacen('\n', &unpack, 1) })?;
        fs::set_permissions(&run, fs::Permissions::from_mode(0o755))?;
        if run_now {
            let status = Command::new(&run).status()?;
            ensure!(status.success(), "{} failed", run.display());
            return Ok(());
        }
        let mut tar = Command::new("tar");
        tar.current_dir(&self.folder)
            .args(["--remove-files", "-czf", ARCHIVE, "--"])
            .args(&self.files);
        ensure!(
            tar.status().context("cannot run tar")?.success(),
            "cannot write {}",
            archive.display()
        );
        let bytes = archive.metadata()?.len();
        ensure!(bytes <= MOST_BYTES, "the bundle is {} MiB, over 55: select less", bytes >> 20);
        eprintln!("Bundled {} MiB. On the GPU host, run {}", bytes >> 20, run.display());
        Ok(())
    }
}

/// Quotes words for a POSIX shell.
pub(crate) fn quoted(words: &[String]) -> String {
    let words: Vec<_> =
        words.iter().map(|word| format!("'{}'", word.replace('\'', r"'\''"))).collect();
    words.join(" ")
}
