//! The process or thread that has a shared cache's index and tiers.

mod admin;
mod bell;
mod holdings;
mod jobs;
mod leases;
mod listener;
mod peer;
mod reports;
mod requests;
mod server;
mod writers;

use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use bell::Bell;
use holdings::{Configure, Holdings};
use listener::Listener;
use server::Server;

use crate::{Builder, Cache, Error, Result};

const SHORTEST_TIMEOUT: Duration = Duration::from_millis(100);
const LONGEST_TIMEOUT: Duration = Duration::from_secs(24 * 3600);

/// A running owner: one thread that answers every client. It never touches a GPU.
///
/// Dropping it stops it without a flush. Its clients then miss until another starts at its socket.
#[derive(Debug)]
pub struct Owner {
    bell: Arc<Bell>,
    thread: Option<JoinHandle<Stopped>>,
}

/// What a stopped server leaves. The listener goes last, so that no other owner starts at the socket
/// while this one still has the disk tier's folder.
struct Stopped {
    cache: Result<Option<Cache>>,
    _listener: Listener,
}

/// An owner's choices.
#[must_use]
pub struct OwnerBuilder {
    socket: PathBuf,
    host_bytes: u64,
    timeout: Duration,
    configure: Configure,
}

impl Owner {
    /// Starts describing an owner that listens at `socket`, with a host tier of `host_bytes`.
    pub fn builder(socket: impl Into<PathBuf>, host_bytes: u64) -> OwnerBuilder {
        let timeout = Duration::from_secs(30);
        OwnerBuilder { socket: socket.into(), host_bytes, timeout, configure: Box::new(Ok) }
    }

    /// Whether it is still answering. If not, [`close`](Self::close) gives the reason.
    pub fn is_running(&self) -> bool {
        self.thread.as_ref().is_some_and(|thread| !thread.is_finished())
    }

    /// Disconnects every client, and blocks while it [flushes](Cache::flush) the cache.
    pub fn close(mut self) -> Result<()> {
        let Stopped { cache, _listener } = self.stop().ok_or(Error::Disconnected)?;
        cache?.map_or(Ok(()), |cache| cache.flush())
    }

    fn stop(&mut self) -> Option<Stopped> {
        self.bell.stop();
        self.thread.take()?.join().ok()
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        self.stop();
    }
}

impl OwnerBuilder {
    /// How long a job may wait for its ranks, and a stopped client may keep its leases. It is from
    /// 0.1 s to a day, and 30 s by default.
    pub fn job_timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// Adds the lower tiers and other choices to the cache, once the first client has given its layout.
    ///
    /// If that fails, the client is refused with the reason, and the next one is tried. The cache has
    /// no device tier, and its host tier is set already.
    ///
    /// ```
    /// # use memra_cache::service::Owner;
    /// let builder = Owner::builder("/run/memra/cache.sock", 64 << 30)
    ///     .configure(|cache| Ok(cache.disk("/nvme/kv", 1 << 40)));
    /// ```
    pub fn configure(
        self,
        configure: impl FnMut(Builder) -> Result<Builder> + Send + 'static,
    ) -> Self {
        Self { configure: Box::new(configure), ..self }
    }

    /// Starts listening. It is refused if another owner has the socket, or memory is short.
    pub fn start(self) -> Result<Owner> {
        if !(SHORTEST_TIMEOUT..=LONGEST_TIMEOUT).contains(&self.timeout) {
            let reason = format!("the job timeout is from 0.1 s to a day, not {:?}", self.timeout);
            return Err(Error::Configuration(reason));
        }
        let listener = Listener::bind(self.socket)?;
        let bell = Arc::new(Bell::new()?);
        let server = Server::new(
            Holdings::new(self.host_bytes, self.configure)?,
            bell.clone(),
            self.timeout,
        );
        let run = move || Stopped { cache: server.run(&listener), _listener: listener };
        let thread = thread::Builder::new().name("memra-owner".into()).spawn(run);
        Ok(Owner { bell, thread: Some(thread.map_err(Error::io("start a thread"))?) })
    }
}

impl fmt::Debug for OwnerBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("OwnerBuilder")
            .field("socket", &self.socket)
            .field("host_bytes", &self.host_bytes)
            .finish_non_exhaustive()
    }
}
