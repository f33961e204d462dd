//! `/metrics`, for Prometheus.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use memra_cache::Stats;
use memra_cache::service::Admin;
use tiny_http::{Header, Response, Server};

use super::settings::{Address, Settings};

/// Serves on a thread of its own, if the settings ask for it.
pub(super) fn start(socket: &Path, settings: &Settings) -> Result<()> {
    let labels = settings.label.clone();
    text(&Stats::default(), &labels)?;
    let Some(Address(address)) = settings.metrics else { return Ok(()) };
    let server =
        Server::http(address).map_err(|cause| anyhow!("cannot listen at {address}: {cause}"))?;
    tracing::info!("metrics are at http://{}/metrics", server.server_addr());

    let admin = Admin::connect(socket, Duration::ZERO)?;
    let format: Header =
        "Content-Type: text/plain; version=0.0.4; charset=utf-8".parse().expect("it is a header");
    std::thread::Builder::new().name("memra-metrics".into()).spawn(move || {
        for request in server.incoming_requests() {
            let is_known = request.url().split('?').next() == Some("/metrics");
            let (status, body) = match is_known.then(|| text(&admin.stats()?, &labels)) {
                Some(Ok(text)) => (200, text),
                Some(Err(error)) => (503, format!("{error}\n")),
                None => (404, "The metrics are at /metrics.\n".into()),
            };
            let _ = request.respond(
                Response::from_data(body).with_status_code(status).with_header(format.clone()),
            );
        }
    })?;
    Ok(())
}

fn text(stats: &Stats, labels: &[String]) -> Result<String> {
    let pairs = labels.iter().map(|label| {
        label.split_once('=').with_context(|| format!("label `{label}` is not NAME=VALUE"))
    });
    Ok(stats.to_prometheus_with(&pairs.collect::<Result<Vec<_>>>()?)?)
}
