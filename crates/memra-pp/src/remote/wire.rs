//! The messages on a boundary's socket, as little-endian words.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{Shutdown, TcpStream};
use std::time::Duration;

use memra_core::{DType, Stream};
use parking_lot::Mutex;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::nccl::Role;
use crate::deadline::Deadline;
use crate::label::{Label, MOST_DIMENSIONS};
use crate::slot::{Slot, bytes};
use crate::{Error, Route};

const MAGIC: u64 = u64::from_le_bytes(*b"memrapp1");
/// A payload on the host route moves in pieces of this size.
const PIECE_BYTES: usize = 4 << 20;
/// A small transfer ends sooner than a nap would.
const SPIN: Duration = Duration::from_micros(200);
const FRAME_WORDS: usize = 6 + MOST_DIMENSIONS;

/// A dtype's code is its place here.
const DTYPES: [DType; 14] = {
    use DType::*;
    [Bool, U8, I8, U32, I32, I64, F8E4M3, F8E5M2, F16, BF16, F32, F64, Complex32, Complex64]
};

#[derive(Clone, Copy)]
pub(super) struct Hello {
    role: u64,
    slots: u64,
    /// The rank of the stage's GPU among turns, or zero if it does not offer NCCL.
    nccl: u64,
    pub(super) salt: u64,
}

pub(super) enum Message {
    /// A payload follows, by this route.
    Payload(Label, Route),
    /// A failed payload follows again, through the socket.
    Again { hop: u64 },
    /// The sender has been dropped, and waits for the socket to close.
    Close,
    /// The receiver has finished with a payload, and wants later ones by this route.
    Freed { hop: u64, route: Route },
    /// The receiver wants a payload again.
    Resend { hop: u64 },
    /// This end has its turn at its GPU, for the next NCCL transfer.
    Ready,
}

pub(super) struct Wire {
    socket: TcpStream,
    /// Both of a receiver's threads send messages, which must not mingle.
    sending: Mutex<()>,
    pub(super) timeout: Duration,
}

impl Hello {
    pub(super) fn new(role: Role, slots: usize, nccl_rank: Option<u64>, salt: u64) -> Self {
        Self { role: role as u64, slots: slots as u64, nccl: nccl_rank.unwrap_or(0), salt }
    }

    pub(super) fn nccl_rank(self) -> Option<u64> {
        (self.nccl != 0).then_some(self.nccl)
    }
}

impl Wire {
    pub(super) fn new(socket: TcpStream, timeout: Duration) -> Result<Self, Error> {
        let wire = Self { socket, sending: Mutex::new(()), timeout };
        let limit = Some(timeout.max(Duration::from_millis(1)));
        let configure = || {
            wire.socket.set_nonblocking(false)?;
            wire.socket.set_nodelay(true)?;
            wire.socket.set_read_timeout(limit)?;
            wire.socket.set_write_timeout(limit)
        };
        configure().map_err(|error| wire.explain(error))?;
        Ok(wire)
    }

    pub(super) fn greet(&self, ours: Hello) -> Result<Hello, Error> {
        self.write_words([MAGIC, ours.role, ours.slots, ours.nccl, ours.salt])?;
        let disagree = |why: String| Err(Error::Connection(why));
        if self.read_words()? != [MAGIC] {
            return disagree("it does not speak this version of the protocol".into());
        }
        let [role, slots, nccl, salt] = self.read_words()?;
        if role == ours.role {
            return disagree("one end must send and the other receive".into());
        } else if slots != ours.slots {
            return disagree(format!("it has {slots} slots, and this end has {}", ours.slots));
        }
        Ok(Hello { role, slots, nccl, salt })
    }

    pub(super) fn send(&self, message: &Message) -> Result<(), Error> {
        let mut frame = [0; FRAME_WORDS];
        let head = match *message {
            Message::Payload(label, route) => {
                let dtype = DTYPES.iter().position(|&dtype| dtype == label.dtype);
                frame[3] = dtype.unwrap_or(DTYPES.len()) as u64;
                frame[4] = label.shape().len() as u64;
                frame[5] = label.attempt;
                frame[6..]
                    .iter_mut()
                    .zip(label.shape())
                    .for_each(|(word, &size)| *word = size as u64);
                [1, label.hop, (route == Route::Nccl).into()]
            }
            Message::Again { hop } => [2, hop, 0],
            Message::Close => [3, 0, 0],
            Message::Freed { hop, route } => [4, hop, (route == Route::Nccl).into()],
            Message::Resend { hop } => [5, hop, 0],
            Message::Ready => [6, 0, 0],
        };
        frame[..3].copy_from_slice(&head);
        let _sending = self.sending.lock();
        self.write_words(frame)
    }

    /// Waits without limit for a message to start, since a pipeline can be idle.
    pub(super) fn receive(&self) -> Result<Message, Error> {
        while !self.poll(PollFlags::IN, None) {}
        self.receive_due()
    }

    /// Waits for a message that is due, up to the timeout.
    pub(super) fn receive_due(&self) -> Result<Message, Error> {
        let [kind, hop, by_nccl, dtype, rank, attempt, sizes @ ..] =
            self.read_words::<FRAME_WORDS>()?;
        let route = if by_nccl == 0 { Route::Host } else { Route::Nccl };
        let sizes = sizes.map(|size| size as usize);
        Ok(match (kind, DTYPES.get(dtype as usize), sizes.get(..rank as usize)) {
            (1, Some(&dtype), Some(shape)) => {
                Message::Payload(Label::new(hop, attempt, dtype, shape)?, route)
            }
            (2, ..) => Message::Again { hop },
            (3, ..) => Message::Close,
            (4, ..) => Message::Freed { hop, route },
            (5, ..) => Message::Resend { hop },
            (6, ..) => Message::Ready,
            _ => return Err(Error::Connection("it sent a message that means nothing".into())),
        })
    }

    /// Sends a slot's header and payload.
    pub(super) fn send_slot(&self, slot: &mut Slot, copier: &Stream) -> Result<(), Error> {
        slot.drain()?;
        pieces(slot).try_for_each(|(start, len)| {
            self.write(&bytes(&mut slot.inbox, start, len)?.as_view().download::<u8>(copier)?)
        })
    }

    pub(super) fn receive_slot(&self, slot: &mut Slot, copier: &Stream) -> Result<(), Error> {
        slot.drain()?;
        let mut piece = Vec::new();
        pieces(slot).try_for_each(|(start, len)| {
            piece.resize(len, 0);
            self.read(&mut piece)?;
            Ok(bytes(&mut slot.inbox, start, len)?.upload(&piece, copier)?)
        })
    }

    /// Sleeps a little, and fails if the socket has closed or `deadline` has passed.
    pub(super) fn nap(&self, deadline: Deadline, what: &'static str) -> Result<(), Error> {
        if deadline.left().is_zero() {
            return Err(deadline.missed(what));
        }
        let young = self.timeout - deadline.left() < SPIN;
        if self.closes_within(if young { Duration::ZERO } else { super::NAP }) {
            Err(Error::Disconnected)
        } else {
            Ok(())
        }
    }

    pub(super) fn closes_within(&self, limit: Duration) -> bool {
        self.poll(PollFlags::RDHUP, Timespec::try_from(limit).ok())
    }

    /// Ends the conversation, and wakes this process's other thread too.
    pub(super) fn close(&self) {
        let _ = self.socket.shutdown(Shutdown::Both);
    }

    pub(super) fn write(&self, bytes: &[u8]) -> Result<(), Error> {
        (&self.socket).write_all(bytes).map_err(|error| self.explain(error))
    }

    pub(super) fn read(&self, bytes: &mut [u8]) -> Result<(), Error> {
        (&self.socket).read_exact(bytes).map_err(|error| self.explain(error))
    }

    fn write_words<const N: usize>(&self, words: [u64; N]) -> Result<(), Error> {
        self.write(words.map(u64::to_le_bytes).as_flattened())
    }

    fn read_words<const N: usize>(&self) -> Result<[u64; N], Error> {
        let mut words = [[0; 8]; N];
        self.read(words.as_flattened_mut())?;
        Ok(words.map(u64::from_le_bytes))
    }

    fn poll(&self, events: PollFlags, limit: Option<Timespec>) -> bool {
        poll(&mut [PollFd::new(&self.socket, events)], limit.as_ref()) == Ok(1)
    }

    fn explain(&self, error: io::Error) -> Error {
        use ErrorKind::*;
        match error.kind() {
            WouldBlock | TimedOut => Deadline::after(self.timeout).missed("answer on the socket"),
            UnexpectedEof | BrokenPipe | ConnectionReset | ConnectionAborted => Error::Disconnected,
            _ => Error::Connection(error.to_string()),
        }
    }
}

fn pieces(slot: &Slot) -> impl Iterator<Item = (usize, usize)> + use<> {
    let total = slot.wire_bytes();
    (0..total).step_by(PIECE_BYTES).map(move |start| (start, PIECE_BYTES.min(total - start)))
}
