//! What an owner and its clients say to each other.

mod assignment;
mod description;
mod prompt;
mod wire;

use std::ops::Range;
use std::time::Duration;

pub(super) use assignment::{Assignment, assignments};
pub(super) use description::{CheckpointDescription, LayoutDescription};
use memra_core::ErrorKind;
pub(super) use prompt::{Query, Tokens};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
pub(super) use wire::{Inbox, MAX_REQUEST_BYTES, check_user, frame, send};

use crate::request::Preview;
use crate::transfer::Way;
use crate::{Error, LoadStatus, Result};

/// A client numbers its calls, and a reply has its call's number. This one asks for no reply.
pub(super) const NO_REPLY: u64 = 0;

/// A restore or a store that every rank must carry out.
///
/// The scheduler gets it from a [`Lease`](super::Lease), and sends it to its ranks in its own messages.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Job {
    /// Random, so that an owner never mistakes an earlier owner's job for its own.
    pub(super) owner: u64,
    pub(super) serial: u64,
}

impl Job {
    /// The job as bytes, for [`from_bytes`](Self::from_bytes) in another process.
    pub fn to_bytes(self) -> [u8; 16] {
        bytemuck::cast([self.owner, self.serial])
    }

    /// The job that gave these bytes.
    pub fn from_bytes(bytes: [u8; 16]) -> Self {
        let [owner, serial] = bytemuck::cast(bytes);
        Self { owner, serial }
    }
}

/// The first message of a connection. It comes with a pidfd of the client, and gets a [`Welcome`].
#[derive(Serialize, Deserialize)]
pub(super) struct Hello {
    pub(super) layout: Option<LayoutDescription>,
    /// Whether the welcome should come with the host memory's file.
    pub(super) maps_memory: bool,
    /// The client's last connection, under which it will write nothing more.
    pub(super) previous: Option<Session>,
}

/// Names a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Session {
    pub(super) owner: u64,
    pub(super) peer: u64,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) struct Welcome {
    pub(super) session: Session,
    /// How long the owner waits for a job, or for a client that has fallen silent.
    pub(super) timeout: Duration,
    pub(super) host_bytes: usize,
    pub(super) host_frame: u64,
}

/// Every later message. A lease goes by the number of the call that looked it up.
#[derive(Serialize, Deserialize)]
pub(super) enum Request {
    Ping,
    Probe(Query),
    /// Gets a [`Hit`].
    Lookup {
        query: Query,
        remote: Option<Duration>,
    },
    Share(Query),
    /// With no duration, the conversation is over.
    Hint {
        query: Query,
        keep: Option<Duration>,
    },
    Lease(u64, LeaseRequest),
    Cancel(Job),
    /// Gets a [`Plan`]. The rank may write a store's frames from then until it reports.
    Fetch {
        job: Job,
        rank: usize,
        way: Way,
    },
    /// Gets the verdict, once every rank has reported. A rank that copied nothing gives the reason.
    Report {
        job: Job,
        rank: usize,
        copied: Result<Copied, Refusal>,
    },
    Admin(AdminRequest),
}

#[derive(Serialize, Deserialize)]
pub(super) enum LeaseRequest {
    /// Gets a [`Hit`] once the load has ended, or the lease has been cut.
    Wait,
    Truncate(usize),
    /// Gets a [`Job`]. Its verdict is sent later, as the reply to the call numbered `verdict`.
    Restore {
        start: usize,
        verdict: u64,
    },
    /// Likewise. If there is nothing to copy it gets `None`, and the verdict is sent first.
    Store {
        offer: Offer,
        verdict: u64,
    },
    Release,
}

#[derive(Serialize, Deserialize)]
pub(super) enum AdminRequest {
    Stats,
    Layout,
    Events,
    Purge(String),
    Clear,
    ClearAll,
    Flush,
}

/// What a lease wants stored.
#[derive(Serialize, Deserialize)]
pub(super) struct Offer {
    /// How many tokens are the same as in the lease's last message. It is whole pages.
    pub(super) unchanged: usize,
    pub(super) rest: Tokens,
    pub(super) checkpoint: Option<CheckpointDescription>,
    pub(super) reply_tokens: usize,
}

/// The state of a lease.
#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Hit {
    pub(super) tokens: usize,
    pub(super) matched_tokens: usize,
    pub(super) checkpoint: Option<CheckpointDescription>,
    pub(super) status: LoadStatus,
}

impl Hit {
    pub(super) fn of(Preview { tokens, matched_tokens, checkpoint, status }: Preview<'_>) -> Self {
        let checkpoint = checkpoint.map(CheckpointDescription::of);
        Self { tokens, matched_tokens, checkpoint, status }
    }
}

/// Where a job's entries are in the host memory.
#[derive(Serialize, Deserialize)]
pub(super) struct Plan {
    pub(super) entries: Vec<PlannedEntry>,
    /// For a restore, how many tokens the engine has already.
    pub(super) start: usize,
    pub(super) needs_logits: bool,
}

#[derive(Serialize, Deserialize)]
pub(super) struct PlannedEntry {
    pub(super) frames: Vec<Range<u32>>,
    pub(super) packed_sizes: Vec<u64>,
    pub(super) page: usize,
    pub(super) checkpoint: Option<Box<CheckpointDescription>>,
}

/// What a rank found, in the order of its [`assignments`] and then of their entries.
#[derive(Serialize, Deserialize)]
pub(super) struct Copied {
    pub(super) checksums: Vec<u64>,
    pub(super) packed_sizes: Vec<u64>,
}

/// An error on its way to another process.
#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Refusal {
    /// Its place in [`KINDS`].
    kind: Option<usize>,
    reason: String,
}

const KINDS: [ErrorKind; 4] =
    [ErrorKind::TryLater, ErrorKind::Invalid, ErrorKind::Corrupt, ErrorKind::DeviceLost];

impl Refusal {
    pub(super) fn on_rank(self, rank: usize) -> Self {
        Self { reason: format!("on rank {rank}, {}", self.reason), ..self }
    }
}

impl From<&Error> for Refusal {
    fn from(error: &Error) -> Self {
        let reason = match error {
            Error::Owner { reason, .. } => reason.clone(),
            other => other.to_string(),
        };
        Self { kind: KINDS.iter().position(|&kind| kind == error.kind()), reason }
    }
}

impl From<Refusal> for Error {
    fn from(Refusal { kind, reason }: Refusal) -> Self {
        let kind = kind.and_then(|kind| KINDS.get(kind).copied());
        Self::Owner { kind: kind.unwrap_or(ErrorKind::Unavailable), reason }
    }
}

/// The error for a message that no correct peer sends.
pub(super) fn invalid(reason: impl ToString) -> Error {
    Error::Owner { kind: ErrorKind::Invalid, reason: reason.to_string() }
}

pub(super) fn encode(message: &impl Serialize) -> Vec<u8> {
    postcard::to_stdvec(message).expect("every message has a known length")
}

pub(super) fn decode<T: DeserializeOwned>(body: &[u8]) -> Result<T> {
    postcard::from_bytes(body).map_err(|error| invalid(format!("a malformed message: {error}")))
}

pub(super) fn encode_reply<T: Serialize>(result: Result<T, &Error>) -> Vec<u8> {
    encode(&result.map_err(Refusal::from))
}

pub(super) fn decode_reply<T: DeserializeOwned>(body: &[u8]) -> Result<T> {
    Ok(decode::<Result<T, Refusal>>(body)??)
}
