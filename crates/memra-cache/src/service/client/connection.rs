//! One connection to an owner: its calls, their replies and its heartbeat.

use std::collections::HashMap;
use std::net::Shutdown;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use memra_pinned::wait;
use parking_lot::Mutex;
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::process::{PidfdFlags, getpid, pidfd_open};
use serde::de::DeserializeOwned;

use super::pending::{Pending, Slot, pending};
use crate::service::protocol::{
    Hello, Inbox, MAX_REQUEST_BYTES, NO_REPLY, Request, Welcome, check_user, decode_reply, encode,
    frame, send,
};
use crate::{Error, Result};

/// The longest that a client waits for a reply that should come at once.
pub(super) const MOST_PATIENCE: Duration = Duration::from_secs(5);
/// A client pings this many times within its patience, and gives up if none is answered.
const PINGS: u32 = 4;
/// Most replies come within this time, which is too short to be worth a sleep and a wake-up.
const SPIN: Duration = Duration::from_micros(300);
/// How often a thread that waits looks whether it is still wanted.
pub(super) const TICK: Duration = Duration::from_millis(20);

#[derive(Debug)]
pub(super) struct Connection {
    socket: UnixStream,
    pub(super) welcome: Welcome,
    patience: Duration,
    writing: Mutex<()>,
    last_call: AtomicU64,
    /// The calls that wait for a reply, or `None` once the connection is closed.
    calls: Mutex<Option<HashMap<u64, Slot>>>,
}

impl Connection {
    /// Connects and says `hello`. The inbox has the file that came with the welcome.
    pub(super) fn open(
        path: &Path,
        hello: &Hello,
        gives_up: impl Fn() -> bool,
    ) -> Result<(Self, Inbox)> {
        let failed = || Error::io(format!("connect to {}", path.display()));
        let socket = UnixStream::connect(path).map_err(failed())?;
        check_user(&socket)?;
        socket.set_write_timeout(Some(MOST_PATIENCE)).map_err(failed())?;
        // Where the kernel has no pidfds, the owner goes by the socket.
        let process = pidfd_open(getpid(), PidfdFlags::empty()).ok();
        write(&socket, 1, &encode(hello), process.as_ref().map(AsFd::as_fd))?;

        let mut inbox = Inbox::new(usize::MAX);
        let welcome: Welcome = loop {
            wait_until_readable(&socket, TICK);
            inbox.fill(&socket)?;
            match inbox.next()? {
                Some((_, body)) => break decode_reply(body)?,
                None if gives_up() => return Err(Error::Disconnected),
                None => {}
            }
        };
        let patience = welcome.timeout.min(MOST_PATIENCE);
        socket.set_write_timeout(Some(patience)).map_err(failed())?;
        let (last_call, calls) = (AtomicU64::new(1), Mutex::new(Some(HashMap::new())));
        Ok((Self { socket, welcome, patience, writing: Mutex::new(()), last_call, calls }, inbox))
    }

    /// Hands out replies and sends pings, until the connection is closed or fails.
    pub(super) fn serve(&self, mut inbox: Inbox) {
        let interval = self.patience / PINGS;
        let (mut next_ping, mut unanswered) = (Instant::now() + interval, 0);
        // Pings are counted, not timed, so that being stopped for a while is not blamed on the owner.
        while unanswered <= PINGS {
            wait_until_readable(&self.socket, next_ping.saturating_duration_since(Instant::now()));
            match self.deliver(&mut inbox) {
                Ok(true) => unanswered = 0,
                Ok(false) => {}
                Err(_) => break,
            }
            if Instant::now() >= next_ping {
                (next_ping, unanswered) = (Instant::now() + interval, unanswered + 1);
                // This thread must go on reading while another waits for the owner to read.
                if !self.writing.is_locked() {
                    let _ = self.send(self.next_call(), &Request::Ping);
                }
            }
        }
        self.close();
    }

    /// Says whether any reply came.
    fn deliver(&self, inbox: &mut Inbox) -> Result<bool> {
        inbox.fill(&self.socket)?;
        let mut has_heard = false;
        while let Some((call, body)) = inbox.next()? {
            has_heard = true;
            if let Some(slot) = self.take(call) {
                let _ = slot.send(body.to_vec());
            }
        }
        Ok(has_heard)
    }

    /// Ends every call. The owner releases the connection's leases and fails its jobs.
    pub(super) fn close(&self) {
        self.calls.lock().take();
        let _ = self.socket.shutdown(Shutdown::Both);
    }

    pub(super) fn is_open(&self) -> bool {
        self.calls.lock().is_some()
    }

    fn next_call(&self) -> u64 {
        self.last_call.fetch_add(1, Ordering::Relaxed) + 1
    }

    /// Gives the number of a new call, whose reply goes to `slot`.
    pub(super) fn expect(&self, slot: Slot) -> u64 {
        let call = self.next_call();
        if let Some(calls) = &mut *self.calls.lock() {
            calls.insert(call, slot);
        }
        call
    }

    /// Stops expecting a reply.
    pub(super) fn take(&self, call: u64) -> Option<Slot> {
        self.calls.lock().as_mut()?.remove(&call)
    }

    pub(super) fn send(&self, call: u64, request: &Request) -> Result<()> {
        let body = encode(request);
        Error::check_limit("a message's size in bytes", body.len(), MAX_REQUEST_BYTES)
            .inspect_err(|_| drop(self.take(call)))?;
        let _writing = self.writing.lock();
        write(&self.socket, call, &body, None).inspect_err(|_| self.close())
    }

    /// Sends a request that has no reply. If the owner has gone, there is nobody to tell.
    pub(super) fn tell(&self, request: &Request) {
        let _ = self.send(NO_REPLY, request);
    }

    /// Starts a call that may take any time.
    pub(super) fn start<T: DeserializeOwned>(&self, request: &Request) -> Result<Pending<T>> {
        let (slot, reply) = pending();
        self.send(self.expect(slot), request).map(|()| reply)
    }

    /// Makes a call that the owner answers at once.
    pub(super) fn call<T: DeserializeOwned>(&self, request: &Request) -> Result<T> {
        self.numbered_call(request).map(|(_, reply)| reply)
    }

    /// Like [`call`](Self::call), and gives its number too.
    pub(super) fn numbered_call<T: DeserializeOwned>(&self, request: &Request) -> Result<(u64, T)> {
        let (slot, mut reply) = pending();
        let call = self.expect(slot);
        self.send(call, request)?;
        let sent = Instant::now();
        while !reply.is_ready() && sent.elapsed() < SPIN {
            std::thread::yield_now();
        }
        match reply.wait_timeout(self.patience) {
            // The owner may yet act on the call, and only closing the connection undoes that.
            Err(Error::Wait(wait::Error::Timeout(_))) => {
                self.close();
                Err(Error::Disconnected)
            }
            reply => Ok((call, reply?)),
        }
    }
}

fn write(
    socket: &UnixStream,
    call: u64,
    body: &[u8],
    mut file: Option<BorrowedFd<'_>>,
) -> Result<()> {
    let (mut message, mut sent) = (Vec::new(), 0);
    frame(&mut message, call, body);
    while sent < message.len() {
        sent += send(socket, &message[sent..], file.take()).map_err(|_| Error::Disconnected)?;
    }
    Ok(())
}

/// It may also return early, so the caller reads without blocking.
fn wait_until_readable(socket: &UnixStream, timeout: Duration) {
    let timeout = Timespec::try_from(timeout).ok();
    let _ = rustix::event::poll(&mut [PollFd::new(socket, PollFlags::IN)], timeout.as_ref());
}
