//! Keeps a store's frames for as long as a rank may write them, even after its job has failed.

use std::collections::HashMap;
use std::net::Shutdown;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags};

use super::peer::Peer;
use crate::request::DelegatedStore;
use crate::service::protocol::Job;

/// The stores that a client has fetched and not reported, by job and rank.
pub(super) type Writes = HashMap<(Job, usize), Arc<DelegatedStore>>;

/// A client that lost its connection in the middle of a store. Dropping this frees the frames, which
/// is done when the client reconnects or its process has exited.
pub(super) struct LostWriter {
    pub(super) peer: u64,
    _writes: Writes,
    sign: Sign,
}

/// What shows that the process has exited, and its GPU with it.
enum Sign {
    Pidfd(OwnedFd),
    /// Without a pidfd, the closing of its socket. A copy can outlast that, so time must pass too.
    Socket(OwnedFd),
    Time(Instant),
}

impl LostWriter {
    pub(super) fn of(number: u64, Peer { socket, process, writes, .. }: Peer) -> Option<Self> {
        // The client sees the end of the stream, though this end may stay open.
        let _ = socket.shutdown(Shutdown::Write);
        let sign = process.map_or_else(|| Sign::Socket(socket.into()), Sign::Pidfd);
        (!writes.is_empty()).then_some(Self { peer: number, _writes: writes, sign })
    }

    /// Whether it can write no more. `grace` is how long a copy may outlast its socket.
    pub(super) fn has_stopped(&mut self, grace: Duration) -> bool {
        match &self.sign {
            Sign::Pidfd(process) => has_exited(process),
            Sign::Socket(socket) => {
                if is_signalled(socket, PollFlags::HUP) {
                    self.sign = Sign::Time(Instant::now() + grace);
                }
                false
            }
            Sign::Time(time) => Instant::now() >= *time,
        }
    }
}

pub(super) fn has_exited(pidfd: &OwnedFd) -> bool {
    is_signalled(pidfd, PollFlags::IN)
}

fn is_signalled(file: &OwnedFd, flag: PollFlags) -> bool {
    let mut files = [PollFd::new(file, flag)];
    rustix::event::poll(&mut files, Some(&Default::default())).is_ok()
        && files[0].revents().contains(flag)
}
