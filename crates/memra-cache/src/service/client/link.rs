//! Keeps a client connected: a thread that serves its connection, and makes another when that fails.

use std::convert::Infallible;
use std::io::ErrorKind::{ConnectionRefused, NotFound};
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use flume::{Receiver, RecvTimeoutError, Sender};
use parking_lot::Mutex;

use super::connection::{Connection, MOST_PATIENCE, TICK};
use crate::service::protocol::{Hello, Inbox, Welcome};
use crate::{Error, Result};

/// The longest pause between attempts to reconnect.
const LONGEST_PAUSE: Duration = Duration::from_millis(500);

/// Makes what a client needs beside its connection, from the welcome and the file that came with it.
type Attach<T> = Box<dyn FnMut(&Welcome, Option<OwnedFd>) -> Result<T> + Send>;

#[derive(Debug)]
pub(super) struct Link<T> {
    common: Arc<Common<T>>,
    thread: Option<JoinHandle<()>>,
}

/// A connection and its attachment. A rank keeps this for as long as a copy runs, and the owner is
/// not told that the connection's copies have ended until every reference is gone.
#[derive(Debug)]
pub(super) struct Attached<T> {
    pub(super) connection: Arc<Connection>,
    pub(super) attachment: T,
    _in_use: Sender<Infallible>,
}

#[derive(Debug)]
struct Common<T> {
    current: Mutex<Option<Arc<Attached<T>>>>,
    is_dropped: AtomicBool,
}

struct Keeper<T> {
    common: Arc<Common<T>>,
    path: PathBuf,
    hello: Hello,
    attach: Attach<T>,
}

/// The thread's side of a connection.
struct Opened {
    connection: Arc<Connection>,
    inbox: Inbox,
    /// Disconnects once the [`Attached`] is gone.
    in_use: Receiver<Infallible>,
}

impl<T: Send + Sync + 'static> Link<T> {
    /// Connects, and waits at most `wait` for an owner to start listening.
    pub(super) fn connect(
        path: &Path,
        hello: Hello,
        wait: Duration,
        attach: Attach<T>,
    ) -> Result<Self> {
        let common =
            Arc::new(Common { current: Mutex::new(None), is_dropped: AtomicBool::new(false) });
        let path = path.to_owned();
        let (mut keeper, start) =
            (Keeper { common: common.clone(), path, hello, attach }, Instant::now());
        let opened = loop {
            match keeper.open(|| start.elapsed() > wait.max(MOST_PATIENCE)) {
                Err(error) if is_absence(&error) && start.elapsed() < wait => thread::sleep(TICK),
                opened => break opened?,
            }
        };
        let thread = thread::Builder::new().name("memra-link".into()).spawn(|| keeper.run(opened));
        Ok(Self { common, thread: Some(thread.map_err(Error::io("start a thread"))?) })
    }
}

impl<T> Link<T> {
    pub(super) fn attached(&self) -> Result<Arc<Attached<T>>> {
        let current = self.common.current.lock().clone();
        current.filter(|attached| attached.connection.is_open()).ok_or(Error::Disconnected)
    }

    pub(super) fn connection(&self) -> Result<Arc<Connection>> {
        Ok(self.attached()?.connection.clone())
    }
}

impl<T> Drop for Link<T> {
    fn drop(&mut self) {
        self.common.is_dropped.store(true, Ordering::SeqCst);
        self.common.current.lock().iter().for_each(|attached| attached.connection.close());
        self.thread.take().map(JoinHandle::join);
    }
}

/// Whether no owner is there, as opposed to one that refuses.
fn is_absence(error: &Error) -> bool {
    match error {
        Error::Io { cause, .. } => matches!(cause.kind(), NotFound | ConnectionRefused),
        error => matches!(error, Error::Disconnected),
    }
}

impl<T> Keeper<T> {
    fn is_dropped(&self) -> bool {
        self.common.is_dropped.load(Ordering::SeqCst)
    }

    fn open(&mut self, gives_up: impl Fn() -> bool) -> Result<Opened> {
        let gives_up = || gives_up() || self.is_dropped();
        let (connection, mut inbox) = Connection::open(&self.path, &self.hello, gives_up)?;
        let attachment = (self.attach)(&connection.welcome, inbox.file.take())?;
        let (connection, (_in_use, in_use)) = (Arc::new(connection), flume::bounded(0));
        let attached = Attached { connection: connection.clone(), attachment, _in_use };
        *self.common.current.lock() = Some(Arc::new(attached));
        Ok(Opened { connection, inbox, in_use })
    }

    fn run(mut self, first: Opened) {
        let mut next = Some(first);
        while let Some(Opened { connection, inbox, in_use }) = next.filter(|_| !self.is_dropped()) {
            connection.serve(inbox);
            self.common.current.lock().take();
            while in_use.recv_timeout(TICK) == Err(RecvTimeoutError::Timeout) {
                if self.is_dropped() {
                    return;
                }
            }
            self.hello.previous = Some(connection.welcome.session);
            next = self.reopen();
        }
        // The owner may not have had a rank's last reports, and would keep those frames for it.
        if self.hello.maps_memory {
            let farewell = Hello { layout: None, maps_memory: false, ..self.hello };
            let _ = Connection::open(&self.path, &farewell, || true);
        }
    }

    /// Tries until it succeeds, or the link is dropped.
    fn reopen(&mut self) -> Option<Opened> {
        let (mut pause, mut last_failure) = (TICK, String::new());
        while !self.is_dropped() {
            match self.open(|| false) {
                Ok(opened) => {
                    tracing::warn!(socket = %self.path.display(), "reconnected to the shared cache");
                    return Some(opened);
                }
                Err(error) if error.to_string() == last_failure => {}
                Err(error) => {
                    tracing::warn!(%error, "cannot reconnect to the shared cache yet");
                    last_failure = error.to_string();
                }
            }
            let resume = Instant::now() + pause;
            while Instant::now() < resume && !self.is_dropped() {
                thread::sleep(TICK);
            }
            pause = (2 * pause).min(LONGEST_PAUSE);
        }
        None
    }
}
