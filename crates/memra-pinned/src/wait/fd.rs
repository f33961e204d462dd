use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::sync::Arc;
use std::task::{Wake, Waker};

use parking_lot::Mutex;
use rustix::event::{EventfdFlags, eventfd};

use super::{Error, Ticket};

/// A file descriptor that is readable when a watched ticket is ready, for epoll and io_uring loops.
///
/// Poll it for input, call [`take_ready`](Self::take_ready), then [`Ticket::poll`] the tickets that
/// it names. Linux only.
#[derive(Debug)]
pub struct ReadyFd(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    fd: OwnedFd,
    ready: Mutex<Vec<u64>>,
}

impl ReadyFd {
    /// Opens a non-blocking eventfd.
    pub fn new() -> Result<Self, Error> {
        let fd = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK).map_err(|errno| {
            Error::System { what: "an eventfd", cause: io::Error::from(errno).kind() }
        })?;
        Ok(Self(Arc::new(Shared { fd, ready: Mutex::default() })))
    }

    /// Reports `key` once, when `ticket` is ready. Awaiting the ticket, watching it again or
    /// dropping it before then takes the place of this.
    pub fn watch<T, E>(&self, ticket: &mut Ticket<T, E>, key: u64) -> Result<(), Error> {
        let waker = Waker::from(Arc::new(KeyWaker { shared: self.0.clone(), key }));
        if ticket.is_ready() {
            waker.wake();
            return Ok(());
        }
        ticket.wake_later(&waker, None)
    }

    /// Moves the keys that are ready to the end of `keys`, and clears the descriptor. Never blocks.
    pub fn take_ready(&self, keys: &mut Vec<u64>) {
        // Cleared first: a key that arrives meanwhile then costs an empty wake-up, and is not lost.
        let _ = rustix::io::read(&self.0.fd, &mut [0; 8]);
        keys.append(&mut self.0.ready.lock());
    }
}

struct KeyWaker {
    shared: Arc<Shared>,
    key: u64,
}

impl Wake for KeyWaker {
    fn wake(self: Arc<Self>) {
        self.shared.ready.lock().push(self.key);
        // This fails only on a full counter, which is readable already.
        let _ = rustix::io::write(&self.shared.fd, &1u64.to_ne_bytes());
    }
}

impl AsFd for ReadyFd {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.fd.as_fd()
    }
}

impl AsRawFd for ReadyFd {
    fn as_raw_fd(&self) -> RawFd {
        self.0.fd.as_raw_fd()
    }
}
