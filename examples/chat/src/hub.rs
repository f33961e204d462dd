//! Downloading a model from the Hugging Face hub, once.

use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{env, fs, io};

use anyhow::{Context, Result, ensure};
use indicatif::{ProgressBar, ProgressStyle};
use tempfile::NamedTempFile;
use ureq::Agent;
use ureq::config::RedirectAuthHeaders;
use ureq::tls::{RootCerts, TlsConfig};

use crate::weights::{INDEX_FILE, weight_files};

/// The folder `model` if there is one, or else the local copy of the hub's model of that name.
pub fn model_folder(model: &str) -> Result<PathBuf> {
    if Path::new(model).is_dir() {
        return Ok(model.into());
    }
    let is_name = |part: &str| {
        part.starts_with(|c: char| c.is_ascii_alphanumeric())
            && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
    };
    ensure!(
        model.split_once('/').is_some_and(|(owner, name)| is_name(owner) && is_name(name)),
        "{model} is neither a folder nor a hub name such as OWNER/MODEL"
    );
    let caches = env::var_os("XDG_CACHE_HOME").map(PathBuf::from);
    let caches = caches.or_else(|| Some(env::home_dir()?.join(".cache")));
    let folder = caches.context("there is no home folder")?.join("memra-chat").join(model);
    let complete = folder.join(".complete");
    if !complete.exists() {
        download(model, &folder).with_context(|| {
            format!(
                "cannot download {model}. If this host is offline, pass --model DIR, or \
                 --random-weights examples/chat/models/tiny.json"
            )
        })?;
        fs::write(complete, "")?;
    }
    Ok(folder)
}

fn download(model: &str, folder: &Path) -> Result<()> {
    let hub = env::var("HF_ENDPOINT").unwrap_or_else(|_| "https://huggingface.co".into());
    let agent = Agent::config_builder()
        .tls_config(TlsConfig::builder().root_certs(RootCerts::PlatformVerifier).build())
        // The hub redirects within itself for a renamed model, and to other hosts for weights.
        .redirect_auth_headers(RedirectAuthHeaders::SameHost)
        .timeout_connect(Some(Duration::from_secs(15)))
        .timeout_recv_response(Some(Duration::from_secs(300)))
        .build()
        .new_agent();
    let fetch = |file: &str| {
        let url = format!("{}/{model}/resolve/main/{file}", hub.trim_end_matches('/'));
        save(&agent, &url, folder, file).context(url)
    };
    for file in ["config.json", "tokenizer.json", "tokenizer_config.json"] {
        fetch(file)?;
    }
    for optional in ["chat_template.jinja", INDEX_FILE] {
        if let Err(error) = fetch(optional)
            && !matches!(error.downcast_ref(), Some(ureq::Error::StatusCode(403 | 404)))
        {
            return Err(error);
        }
    }
    weight_files(folder)?.iter().try_for_each(|file| fetch(file))
}

/// The file appears whole or not at all, so an interrupted download is never taken for a model.
fn save(agent: &Agent, url: &str, folder: &Path, file: &str) -> Result<()> {
    if folder.join(file).exists() {
        return Ok(());
    }
    let mut request = agent.get(url);
    if let Ok(token) = env::var("HF_TOKEN") {
        request = request.header("Authorization", format!("Bearer {token}"));
    }
    let body = request.call()?.into_body();
    eprintln!("Downloading {file} to {}", folder.display());
    let style = ProgressStyle::with_template("{wide_bar} {bytes}/{total_bytes}, {eta} left")?;
    let progress = ProgressBar::new(body.content_length().unwrap_or(0)).with_style(style);
    fs::create_dir_all(folder)?;
    let mut partial = NamedTempFile::new_in(folder)?;
    io::copy(&mut progress.wrap_read(body.into_reader()), &mut partial)?;
    progress.finish_and_clear();
    partial.persist(folder.join(file))?;
    Ok(())
}
