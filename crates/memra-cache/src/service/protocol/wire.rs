//! Messages and file descriptors on a Unix socket.
//!
//! A message is its body's length (4 bytes), the protocol's version (4) and its call's number (8),
//! all little-endian, and then the body.

use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::ops::Range;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;

use rustix::io::{Errno, retry_on_intr};
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags,
};

use super::invalid;
use crate::{Error, Result};

const VERSION: u32 = 1;
const HEADER_BYTES: usize = 16;
pub(in crate::service) const MAX_REQUEST_BYTES: usize = 64 << 20;
/// The size of an inbox while it holds no larger message.
const USUAL_BYTES: usize = 256 << 10;

/// Appends a message to `outbox`. Its body must be under 4 GiB.
pub(in crate::service) fn frame(outbox: &mut Vec<u8>, call: u64, body: &[u8]) {
    outbox.extend((body.len() as u32).to_le_bytes());
    outbox.extend(VERSION.to_le_bytes());
    outbox.extend(call.to_le_bytes());
    outbox.extend_from_slice(body);
}

/// Sends the start of `bytes`, with `file`, and returns how many went.
pub(in crate::service) fn send(
    socket: &UnixStream,
    bytes: &[u8],
    file: Option<BorrowedFd<'_>>,
) -> Result<usize, Errno> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    if file.is_some() {
        control.push(SendAncillaryMessage::ScmRights(file.as_slice()));
    }
    let bytes = [IoSlice::new(bytes)];
    retry_on_intr(|| rustix::net::sendmsg(socket, &bytes, &mut control, SendFlags::NOSIGNAL))
}

/// Refuses a socket whose other end is another user's.
pub(in crate::service) fn check_user(socket: &UnixStream) -> Result<()> {
    let theirs = rustix::net::sockopt::socket_peercred(socket)
        .map_err(|cause| Error::io("read the credentials of a socket's peer")(cause.into()))?;
    let (theirs, ours) = (theirs.uid.as_raw(), rustix::process::geteuid().as_raw());
    if theirs != ours {
        return Err(invalid(format!("user {ours} cannot share a cache with user {theirs}")));
    }
    Ok(())
}

/// What has been received and not yet handled.
#[derive(Debug)]
pub(in crate::service) struct Inbox {
    buffer: Vec<u8>,
    unread: Range<usize>,
    max_bytes: usize,
    /// The last descriptor that came.
    pub(in crate::service) file: Option<OwnedFd>,
}

impl Inbox {
    /// It refuses a message over `max_bytes` as soon as its header has come.
    pub(in crate::service) fn new(max_bytes: usize) -> Self {
        Self { buffer: vec![0; USUAL_BYTES], unread: 0..0, max_bytes, file: None }
    }

    /// Reads what has arrived, without blocking.
    pub(in crate::service) fn fill(&mut self, socket: &UnixStream) -> Result<()> {
        self.make_room();
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let room = &mut [IoSliceMut::new(&mut self.buffer[self.unread.end..])];
        let flags = RecvFlags::DONTWAIT | RecvFlags::CMSG_CLOEXEC;
        match rustix::net::recvmsg(socket, room, &mut control, flags).map(|got| got.bytes) {
            Err(Errno::AGAIN | Errno::INTR) => {}
            Ok(0) | Err(_) => return Err(Error::Disconnected),
            Ok(bytes) => self.unread.end += bytes,
        }
        for message in control.drain() {
            if let RecvAncillaryMessage::ScmRights(files) = message {
                self.file = files.last();
            }
        }
        Ok(())
    }

    fn make_room(&mut self) {
        if self.unread.start > 0 {
            self.buffer.copy_within(self.unread.clone(), 0);
            self.unread = 0..self.unread.len();
        }
        if self.unread.end == self.buffer.len() {
            self.buffer.resize(2 * self.buffer.len(), 0);
        } else if self.unread.is_empty() && self.buffer.len() > 16 * USUAL_BYTES {
            self.buffer = vec![0; USUAL_BYTES];
        }
    }

    /// The next whole message: its call's number, and its body.
    pub(in crate::service) fn next(&mut self) -> Result<Option<(u64, &[u8])>> {
        let unread = &self.buffer[self.unread.clone()];
        let Some((&header, rest)) = unread.split_first_chunk::<HEADER_BYTES>() else {
            return Ok(None);
        };
        let header = u128::from_le_bytes(header);
        let (bytes, version) = (header as u32 as usize, (header >> 32) as u32);
        if version != VERSION {
            return Err(invalid(format!(
                "the other process speaks protocol {version} and this one {VERSION}: run one version of Memra in both"
            )));
        }
        Error::check_limit("a message's size in bytes", bytes, self.max_bytes)?;
        let Some(body) = rest.get(..bytes) else { return Ok(None) };
        self.unread.start += HEADER_BYTES + bytes;
        Ok(Some(((header >> 64) as u64, body)))
    }
}
