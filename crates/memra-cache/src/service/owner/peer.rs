//! The owner's side of its connections. Nothing here blocks.

use std::collections::HashMap;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::time::Instant;

use rustix::event::PollFlags;
use rustix::io::Errno;
use serde::Serialize;

use super::leases::Leases;
use super::writers::Writes;
use crate::service::protocol::{Inbox, MAX_REQUEST_BYTES, NO_REPLY, encode_reply, frame, send};
use crate::{CacheEvent, Error, Result};

/// A client that has left this much unread is not listened to until it has caught up.
const MOST_UNSENT: usize = 16 << 20;

/// Where a reply goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Caller {
    pub(super) peer: u64,
    pub(super) call: u64,
}

pub(super) struct Peer {
    pub(super) socket: UnixStream,
    pub(super) inbox: Inbox,
    pub(super) outbox: Outbox,
    pub(super) last_heard: Instant,
    pub(super) has_greeted: bool,
    /// A pidfd, which becomes readable when the client's process has exited.
    pub(super) process: Option<OwnedFd>,
    pub(super) leases: Leases,
    pub(super) writes: Writes,
    /// The events that it has yet to take, or `None` if it needs a snapshot.
    pub(super) events: Option<Vec<CacheEvent>>,
}

#[derive(Default)]
pub(super) struct Outbox {
    bytes: Vec<u8>,
    sent: usize,
    /// Goes with the next bytes.
    pub(super) file: Option<OwnedFd>,
}

/// By number, which is never reused.
pub(super) type Peers = HashMap<u64, Peer>;

/// Queues a reply, unless the caller has gone or wants none.
pub(super) fn reply(peers: &mut Peers, caller: Caller, body: &[u8]) {
    if let Some(peer) = peers.get_mut(&caller.peer) {
        peer.outbox.push(caller.call, body);
    }
}

impl Peer {
    pub(super) fn new(socket: UnixStream) -> Self {
        Self {
            socket,
            inbox: Inbox::new(MAX_REQUEST_BYTES),
            outbox: Outbox::default(),
            last_heard: Instant::now(),
            has_greeted: false,
            process: None,
            leases: Leases::default(),
            writes: Writes::default(),
            events: None,
        }
    }

    /// What to wait for on its socket.
    pub(super) fn interest(&self) -> PollFlags {
        let (unsent, mut flags) = (self.outbox.bytes.len() - self.outbox.sent, PollFlags::empty());
        flags.set(PollFlags::IN, unsent < MOST_UNSENT);
        flags.set(PollFlags::OUT, unsent > 0);
        flags
    }

    /// Sends what the socket will take.
    pub(super) fn flush(&mut self) -> Result<()> {
        let Outbox { bytes, sent, file } = &mut self.outbox;
        while *sent < bytes.len() {
            match send(&self.socket, &bytes[*sent..], file.as_ref().map(AsFd::as_fd)) {
                Ok(count) => (*sent, *file) = (*sent + count, None),
                Err(Errno::AGAIN) => break,
                Err(_) => return Err(Error::Disconnected),
            }
        }
        if *sent > bytes.len() / 2 {
            (*bytes, *sent) = (bytes.split_off(*sent), 0);
        }
        Ok(())
    }
}

impl Outbox {
    pub(super) fn push(&mut self, call: u64, body: &[u8]) {
        match Error::check_limit("a reply's size in bytes", body.len(), u32::MAX as usize) {
            Ok(()) if call == NO_REPLY => {}
            Ok(()) => frame(&mut self.bytes, call, body),
            Err(error) => self.reply::<()>(call, Err(&error)),
        }
    }

    pub(super) fn reply<T: Serialize>(&mut self, call: u64, result: Result<T, &Error>) {
        self.push(call, &encode_reply(result));
    }
}
