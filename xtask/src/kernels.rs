//! Compiles `kernels/*.cu` to PTX inside the crates that load it, and checks that later cards
//! can assemble it.
//!
//! A source names its crate in a line `// Loaded by: memra-NAME`, and may add nvcc flags in a line
//! `// Flags: ...`. Each PTX file starts with a hash of the source, its headers and the flags.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use sha2::{Digest, Sha256};

use crate::workspace_root;

const ARCHITECTURES: [&str; 2] = ["sm_80", "sm_90"];
/// The driver compiles the PTX for these cards, each from the build that Memra would load there.
const LATER_CARDS: [(&str, &str); 4] =
    [("sm_86", "sm_80"), ("sm_89", "sm_80"), ("sm_100", "sm_90"), ("sm_120", "sm_90")];
/// A newer nvcc emits PTX that drivers from 550 on cannot all load.
const NVCC_RELEASE: &str = "release 12.4";

#[derive(Debug, clap::Args)]
pub(crate) struct Options {
    /// The compiler, which must be from CUDA 12.4.
    #[arg(long, env = "NVCC", default_value = "nvcc")]
    nvcc: PathBuf,
    /// The assembler that checks the PTX for later cards, which must be from CUDA 12.8 or later.
    #[arg(long, env = "PTXAS", default_value = "ptxas")]
    ptxas: PathBuf,
    /// Compile nothing, and so need no nvcc: fail if any PTX is stale or does not assemble.
    #[arg(long)]
    check: bool,
}

pub(crate) fn run(options: &Options) -> Result<()> {
    let builds = builds(workspace_root())?;
    for build in builds.iter().filter(|build| build.is_stale()) {
        ensure!(!options.check, "{} is stale", build.output.display());
        let version = ask(&options.nvcc, "--version")?;
        ensure!(version.contains(NVCC_RELEASE), "nvcc must be {NVCC_RELEASE}, not:\n{version}");
        build.compile(&options.nvcc)?;
        eprintln!("Compiled {}", build.output.display());
    }
    let unchecked =
        "the PTX is up to date but unchecked: set PTXAS to a ptxas of CUDA 12.8 or later";
    let known = ask(&options.ptxas, "--help").context(unchecked)?;
    for (card, architecture) in LATER_CARDS {
        ensure!(
            known.contains(&format!("'{card}'")),
            "{unchecked}, since {} does not know {card} (see docs/gpu-testing.md)",
            options.ptxas.display()
        );
        let mut loaded = builds.iter().filter(|build| build.architecture == architecture);
        loaded.try_for_each(|build| assemble(&options.ptxas, &build.output, card))?;
        eprintln!("Every kernel assembles for {card}");
    }
    Ok(())
}

/// What a tool of the CUDA toolkit prints for `flag`.
fn ask(tool: &Path, flag: &str) -> Result<String> {
    let answer = Command::new(tool).arg(flag).output().with_context(|| {
        format!("cannot run {}: see docs/gpu-testing.md for getting it", tool.display())
    })?;
    Ok(String::from_utf8_lossy(&answer.stdout).into_owned())
}

fn assemble(ptxas: &Path, ptx: &Path, card: &str) -> Result<()> {
    let scratch = tempfile::tempdir()?;
    let mut command = Command::new(ptxas);
    command.args(["--gpu-name", card]).arg(ptx).arg("-o").arg(scratch.path().join("cubin"));
    ensure!(command.status()?.success(), "{} does not assemble for {card}", ptx.display());
    Ok(())
}

/// One source, for one architecture.
struct Build {
    source: PathBuf,
    architecture: &'static str,
    flags: Vec<String>,
    output: PathBuf,
    stamp: String,
}

impl Build {
    fn is_stale(&self) -> bool {
        !fs::read_to_string(&self.output).is_ok_and(|ptx| ptx.starts_with(&self.stamp))
    }

    fn compile(&self, nvcc: &Path) -> Result<()> {
        fs::create_dir_all(self.output.parent().context("no output folder")?)?;
        let status = Command::new(nvcc)
            .args(&self.flags)
            .arg(&self.source)
            .arg("-o")
            .arg(&self.output)
            .status()?;
        ensure!(status.success(), "nvcc failed on {}", self.source.display());
        let ptx = fs::read_to_string(&self.output)?;
        Ok(fs::write(&self.output, format!("{}{ptx}", self.stamp))?)
    }
}

fn builds(root: &Path) -> Result<Vec<Build>> {
    let folder = root.join("kernels");
    let mut builds = Vec::new();
    for entry in fs::read_dir(&folder)? {
        let file = entry?.file_name().to_string_lossy().into_owned();
        let Some(name) = file.strip_suffix(".cu") else { continue };
        let mut sources = BTreeMap::new();
        read_with_headers(&folder, &file, &mut sources)?;
        let setting = |key: &str| sources[&file].lines().find_map(|line| line.strip_prefix(key));
        let owner = setting("// Loaded by: ")
            .with_context(|| format!("{file} has no `// Loaded by:` line"))?;
        for architecture in ARCHITECTURES {
            let extra = setting("// Flags: ").unwrap_or_default();
            let flags = format!("--ptx -O3 -std=c++17 -arch={architecture} {extra}");
            let mut hash = Sha256::new_with_prefix(&flags);
            sources.values().for_each(|text| hash.update(Sha256::digest(text)));
            builds.push(Build {
                source: folder.join(&file),
                architecture,
                flags: flags.split_whitespace().map(str::to_owned).collect(),
                output: root.join(format!("crates/{}/ptx/{name}.{architecture}.ptx", owner.trim())),
                stamp: format!(
                    "// @generated by `cargo xtask kernels` from {file}, sha256 {:x}\n",
                    hash.finalize()
                ),
            });
        }
    }
    Ok(builds)
}

/// Reads `file`, and every header that it includes in quotes, by path from `folder`.
fn read_with_headers(
    folder: &Path,
    file: &str,
    sources: &mut BTreeMap<String, String>,
) -> Result<()> {
    if sources.contains_key(file) {
        return Ok(());
    }
    let text = fs::read_to_string(folder.join(file))
        .with_context(|| format!("cannot read kernels/{file}"))?;
    sources.insert(file.to_owned(), text.clone());
    for header in
        text.lines().filter_map(|line| line.strip_prefix("#include \"")?.split('"').next())
    {
        let beside = Path::new(file).with_file_name(header);
        read_with_headers(folder, &beside.to_string_lossy(), sources)?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_checked_in_ptx_is_current() {
        let builds = builds(workspace_root()).unwrap();
        assert!(!builds.is_empty());
        for build in builds {
            assert!(
                !build.is_stale(),
                "{} is stale: run `cargo xtask kernels`",
                build.output.display()
            );
        }
    }

    #[test]
    fn changing_a_header_makes_its_ptx_stale() {
        let root = tempfile::tempdir().unwrap();
        let write = |path: &Path, text: &str| {
            let path = root.path().join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        };
        write("kernels/a.cu".as_ref(), "// Loaded by: memra-a\n#include \"a.cuh\"\n");
        write("kernels/a.cuh".as_ref(), "int one;");
        builds(root.path()).unwrap().iter().for_each(|build| write(&build.output, &build.stamp));
        assert!(!builds(root.path()).unwrap().iter().any(Build::is_stale));
        write("kernels/a.cuh".as_ref(), "int two;");
        assert!(builds(root.path()).unwrap().iter().all(Build::is_stale));
    }
}
