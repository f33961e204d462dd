//! `/metrics`, for Prometheus.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use hyper::header::CONTENT_TYPE;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Response, StatusCode, http};
use hyper_util::rt::TokioIo;
use memra_cache::Stats;
use memra_cache::service::Admin;
use tokio::net::TcpListener;
use tokio::time::{sleep, timeout};

use super::settings::{Address, Settings};

/// How long one scrape may take.
const PATIENCE: Duration = Duration::from_secs(10);
/// Scrapes must leave the process file descriptors for its engines.
const MOST_CONNECTIONS: usize = 64;

struct Page {
    admin: Admin,
    labels: Vec<String>,
}

/// Serves on a thread of its own, if the settings ask for it.
pub(super) fn start(socket: &Path, settings: &Settings) -> Result<()> {
    text(&Stats::default(), &settings.label)?;
    let Some(Address(address)) = settings.metrics else { return Ok(()) };
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let listener = runtime
        .block_on(TcpListener::bind(address))
        .with_context(|| format!("cannot listen at {address}"))?;
    tracing::info!("metrics are at http://{}/metrics", listener.local_addr()?);
    let page =
        Page { admin: Admin::connect(socket, Duration::ZERO)?, labels: settings.label.clone() };
    std::thread::Builder::new()
        .name("memra-metrics".into())
        .spawn(move || runtime.block_on(serve(listener, page.into())))?;
    Ok(())
}

async fn serve(listener: TcpListener, page: Arc<Page>) {
    loop {
        // Each connection has a reference to the page.
        let accepted = if Arc::strong_count(&page) <= MOST_CONNECTIONS {
            listener.accept().await.ok()
        } else {
            None
        };
        let Some((client, _)) = accepted else {
            sleep(Duration::from_millis(50)).await;
            continue;
        };
        let page = page.clone();
        let service =
            service_fn(move |request| std::future::ready(page.respond(request.uri().path())));
        let connection =
            http1::Builder::new().keep_alive(false).serve_connection(TokioIo::new(client), service);
        tokio::spawn(timeout(PATIENCE, connection));
    }
}

impl Page {
    fn respond(&self, path: &str) -> http::Result<Response<String>> {
        let (status, body) =
            match (path == "/metrics").then(|| text(&self.admin.stats()?, &self.labels)) {
                Some(Ok(text)) => (StatusCode::OK, text),
                Some(Err(error)) => (StatusCode::SERVICE_UNAVAILABLE, format!("{error}\n")),
                None => (StatusCode::NOT_FOUND, "The metrics are at /metrics.\n".into()),
            };
        Response::builder()
            .status(status)
            .header(CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")
            .body(body)
    }
}

fn text(stats: &Stats, labels: &[String]) -> Result<String> {
    let pairs = labels.iter().map(|label| {
        label.split_once('=').with_context(|| format!("label `{label}` is not NAME=VALUE"))
    });
    Ok(stats.to_prometheus_with(&pairs.collect::<Result<Vec<_>>>()?)?)
}
