//! KV events over ZeroMQ, as vLLM publishes them.
//!
//! A message is a topic, a big-endian sequence number and a batch. A router that has missed some sends
//! the first number that it lacks to the replay endpoint. It gets each message from there on, and
//! then one with the number -1.

use std::collections::VecDeque;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use memra_cache::KvEvents;
use memra_cache::service::Admin;
use tokio::time::{sleep, timeout};
use zeromq::{PubSocket, RouterSocket, Socket, SocketRecv, SocketSend, ZmqMessage};

use super::settings::Settings;

const INTERVAL: Duration = Duration::from_millis(20);
/// How long a router may take over a message or a replay, before the others are served.
const PATIENCE: Duration = Duration::from_secs(5);
/// How much is kept for replays. A router that is further behind gets a snapshot.
const KEPT_BYTES: usize = 64 << 20;

struct Publisher {
    socket: PathBuf,
    admin: Admin,
    /// `None` until the cache has a layout.
    encoder: Option<KvEvents>,
    subscribers: PubSocket,
    topic: String,
    /// The latest batches, of which the last has the number before `next`.
    kept: VecDeque<Vec<u8>>,
    kept_bytes: usize,
    next: u64,
    /// The number of the latest batch that is a snapshot.
    snapshot: u64,
}

/// Publishes on a thread of its own, if the settings ask for it.
pub(super) fn start(socket: &Path, settings: &Settings) -> Result<()> {
    let Settings { events, events_topic, events_replay, .. } = settings;
    let Some(endpoint) = events else {
        ensure!(
            events_topic.is_none() && events_replay.is_none(),
            "--events-topic and --events-replay need --events"
        );
        return Ok(());
    };
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let subscribers = runtime.block_on(bind("events", endpoint))?;
    let replays = events_replay
        .as_ref()
        .map(|endpoint| runtime.block_on(bind("replays", endpoint)))
        .transpose()?;
    let publisher = Publisher {
        socket: socket.to_owned(),
        admin: Admin::connect(socket, Duration::ZERO)?,
        encoder: None,
        subscribers,
        topic: events_topic.clone().unwrap_or_default(),
        kept: VecDeque::new(),
        kept_bytes: 0,
        next: 0,
        snapshot: 0,
    };
    std::thread::Builder::new()
        .name("memra-events".into())
        .spawn(move || runtime.block_on(publisher.run(replays)))?;
    Ok(())
}

async fn bind<S: Socket>(what: &str, endpoint: &str) -> Result<S> {
    let mut socket = S::new();
    let bound = socket.bind(&endpoint.replace("://*:", "://0.0.0.0:")).await;
    tracing::info!(
        "{what} are at {}",
        bound.with_context(|| format!("cannot listen at {endpoint}"))?
    );
    Ok(socket)
}

impl Publisher {
    async fn run(mut self, mut replays: Option<RouterSocket>) {
        loop {
            // After a failure the owner sends a snapshot, and routers see a gap in the numbers.
            if let Err(error) = self.publish().await {
                tracing::debug!(%error, "events were not published");
            }
            let Some(replays) = &mut replays else {
                sleep(INTERVAL).await;
                continue;
            };
            if let Ok(Ok(request)) = timeout(INTERVAL, replays.recv()).await
                && let Err(error) = timeout(PATIENCE, self.replay(replays, request))
                    .await
                    .unwrap_or_else(|late| Err(late.into()))
            {
                tracing::warn!(%error, "a replay of events failed");
            }
        }
    }

    async fn publish(&mut self) -> Result<()> {
        if self.encoder.is_none() {
            self.encoder = self.admin.layout()?.as_ref().map(KvEvents::new);
        }
        let Some(encoder) = &mut self.encoder else { return Ok(()) };
        let events = self.admin.take_events()?;
        let Some(batch) = encoder.encode(&events) else { return Ok(()) };
        if events.is_snapshot {
            self.snapshot = self.next;
        }
        let message = message([self.topic.as_bytes(), &self.next.to_be_bytes(), &batch]);
        while self.kept_bytes > KEPT_BYTES + self.kept.front().map_or(0, Vec::len) {
            self.kept_bytes -= self.kept.pop_front().map_or(0, |oldest| oldest.len());
        }
        (self.next, self.kept_bytes) = (self.next + 1, self.kept_bytes + batch.len());
        self.kept.push_back(batch);
        Ok(timeout(PATIENCE, self.subscribers.send(message)).await??)
    }

    async fn replay(&mut self, replays: &mut RouterSocket, request: ZmqMessage) -> Result<()> {
        let [router, _, first] = &request.into_vec()[..] else {
            anyhow::bail!("a request must be an empty frame and a sequence number");
        };
        let mut first =
            u64::from_be_bytes(first[..].try_into().context("a sequence number has 8 bytes")?);
        let oldest = self.next - self.kept.len() as u64;
        if first < oldest {
            // Lookups wait while a snapshot is made, so one that is still kept is used again.
            if self.snapshot < oldest {
                self.admin = Admin::connect(&self.socket, Duration::ZERO)?; // A new client starts with one.
                self.publish().await?;
            }
            first = self.snapshot;
        }
        let numbered = (self.next - self.kept.len() as u64..).zip(&self.kept);
        for (number, batch) in numbered.skip_while(|(number, _)| *number < first) {
            replays
                .send(message([router, &[], self.topic.as_bytes(), &number.to_be_bytes(), batch]))
                .await?;
        }
        Ok(replays.send(message([router, &[], &[], &(-1i64).to_be_bytes(), &[]])).await?)
    }
}

fn message<const FRAMES: usize>(frames: [&[u8]; FRAMES]) -> ZmqMessage {
    let mut message = ZmqMessage::from(frames[0].to_vec());
    frames[1..].iter().for_each(|frame| message.push_back(frame.to_vec().into()));
    message
}
