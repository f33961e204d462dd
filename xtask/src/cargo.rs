//! Building with cargo, and learning what it built.

use std::path::PathBuf;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::workspace_root;

pub(crate) struct Executable {
    pub(crate) path: PathBuf,
    /// The folder name of the package that it belongs to.
    pub(crate) package: String,
    pub(crate) name: String,
    pub(crate) is_test: bool,
}

/// Runs `cargo` with `arguments` at the workspace root, and lists the executables that it made.
pub(crate) fn build(arguments: &[&str]) -> Result<Vec<Executable>> {
    let output = Command::new(env!("CARGO"))
        .args(arguments)
        .arg("--message-format=json-render-diagnostics")
        .current_dir(workspace_root())
        .stderr(Stdio::inherit())
        .output()
        .context("cannot run cargo")?;
    ensure!(output.status.success(), "`cargo {}` failed", arguments.join(" "));
    let messages = String::from_utf8_lossy(&output.stdout);
    Ok(messages.lines().filter_map(executable).collect())
}

fn executable(message: &str) -> Option<Executable> {
    let message: Value = serde_json::from_str(message).ok()?;
    let manifest = PathBuf::from(message["manifest_path"].as_str()?);
    Some(Executable {
        path: message["executable"].as_str()?.into(),
        package: manifest.parent()?.file_name()?.to_str()?.to_owned(),
        name: message["target"]["name"].as_str()?.to_owned(),
        is_test: message["profile"]["test"].as_bool()?,
    })
}
