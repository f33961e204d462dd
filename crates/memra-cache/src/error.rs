use std::path::PathBuf;

use memra_core::{DType, DeviceId, ErrorKind};

/// The result of a call into this crate.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why the cache refused a call, or could not finish it.
///
/// A miss is not an error, and neither is a page that fails its check: both give a shorter hit.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A layout or a cache was described in a way that cannot work.
    #[error("invalid configuration: {0}")]
    Configuration(String),
    /// An argument is beyond a stated limit.
    #[error("{what} is {actual}, over the limit of {limit}")]
    TooLarge {
        /// What was measured.
        what: &'static str,
        /// Its size.
        actual: usize,
        /// The most that is allowed.
        limit: usize,
    },
    /// The layout has no plane of this number.
    #[error("there is no plane {number}: the layout has {planes}")]
    NoSuchPlane {
        /// The number asked for.
        number: usize,
        /// How many planes there are.
        planes: usize,
    },
    /// The engine's memory for a plane does not suit the layout or the entry. Nothing was written.
    #[error("plane `{plane}` {problem}")]
    Plane {
        /// The plane's name.
        plane: String,
        /// What is wrong with it.
        problem: PlaneProblem,
    },
    /// A scope, lease or state was made for another cache or layout.
    #[error("this {0} belongs to another cache")]
    Foreign(&'static str),
    /// No stream was given for one of the layout's devices.
    #[error("no stream was given for {0}")]
    NoStream(DeviceId),
    /// A call was given two streams of one device, and would be in order with only one of them.
    #[error("two different streams were given for {0}: make one wait for the other, and give that")]
    TwoStreams(DeviceId),
    /// Two requests of a batch would be restored into the same memory.
    #[error("another request of this batch has the same memory")]
    SameMemory,
    /// A call for paged engines was made on a copying cache, or the reverse.
    #[error("{0}")]
    WrongEngine(&'static str),
    /// The tokens are not those that a block table holds.
    #[error("the tokens differ from those in the block table, from token {position} on")]
    Diverged {
        /// The start of the first page that differs.
        position: usize,
    },
    /// A block table is too short for the tokens.
    #[error("{tokens} tokens need more than the table's {blocks} blocks")]
    TableTooShort {
        /// How many tokens were given.
        tokens: usize,
        /// How many blocks the table has.
        blocks: usize,
    },
    /// A prompt has more whole pages than digests.
    #[error("a prompt of {pages} pages needs more than {digests} digests")]
    TooFewDigests {
        /// How many whole pages it has.
        pages: usize,
        /// How many digests were given.
        digests: usize,
    },
    /// A block table was to be forked or truncated beyond its end.
    #[error("the block table has {len} tokens, not {tokens}")]
    PastTheEnd {
        /// The length asked for.
        tokens: usize,
        /// The table's.
        len: usize,
    },
    /// Leases and work in flight hold too much of a tier. Nothing was evicted.
    #[error("the {tier} tier cannot make room for {bytes} bytes now")]
    NoRoom {
        /// The tier.
        tier: crate::Tier,
        /// The size that was needed.
        bytes: u64,
    },
    /// An entry that was being read failed its check, and has been dropped.
    #[error("the entry failed its check")]
    Corrupt,
    /// The scope is of an earlier generation of its model.
    #[error("the model has been reloaded since this scope was made")]
    Stale,
    /// The state was computed from a restore that failed its check, or may have been.
    #[error("this state comes from a restore that failed its check: restore into it again first")]
    Unverified,
    /// A disk or remote tier needs to know the weights, and the model has only a name.
    #[error("model `{0}` needs a fingerprint of its weights for its state to outlive the process")]
    NoFingerprint(String),
    /// A flush left some prompts out of a lower tier, wholly or in part.
    #[error(
        "the {tier} tier could not take {prompts} of the cached prompts: it failed, is too small, or reached its write limit"
    )]
    Unwritten {
        /// The nearest such tier.
        tier: crate::Tier,
        /// How many prompts it lacks.
        prompts: u64,
    },
    /// The file system has less room than the disk tier's budget, and too little for what was to be
    /// written even after evicting.
    #[error("the disk that holds {} is full", .0.display())]
    DiskFull(PathBuf),
    /// Another cache has the disk tier's folder open.
    #[error("{} is in use by another cache: give each process a folder of its own", .0.display())]
    FolderInUse(PathBuf),
    /// The folder holds state with other planes, types, shards or page size.
    #[error("{} holds state of another layout: use another folder, or delete that one", .0.display())]
    OtherLayout(PathBuf),
    /// The folder has no store in it.
    #[error("{} is not a cache's folder", .0.display())]
    NotAStore(PathBuf),
    /// A store or a stream was written by a later version.
    #[error("this is in format {0}, and this version of Memra reads formats 1 and 2")]
    NewerFormat(u32),
    /// The owner of a shared cache has gone, or does not answer. Its clients reconnect by themselves.
    #[error("the shared cache's owner is not answering")]
    Disconnected,
    /// A shared cache's lease cannot be restored until its load has ended.
    #[error("the lease is still loading: restore it once its load has ended")]
    Loading,
    /// The owner of a shared cache refused a call, or gave up on a job.
    #[error("the shared cache: {reason}")]
    #[non_exhaustive]
    Owner {
        /// What can be done about it.
        kind: ErrorKind,
        /// The owner's message.
        reason: String,
    },
    /// The system refused a read, a write or a thread.
    #[error("cannot {action}: {cause}")]
    Io {
        /// What was being done.
        action: String,
        /// The system's answer.
        cause: std::io::Error,
    },
    /// The remote tier could not be reached.
    #[error(transparent)]
    Remote(#[from] crate::RemoteError),
    /// Pinned memory or a transfer was refused.
    #[error(transparent)]
    Pinned(memra_pinned::Error),
    /// Device memory was refused.
    #[error(transparent)]
    Tensor(memra_tensor::Error),
    /// A wait failed.
    #[error(transparent)]
    Wait(memra_pinned::wait::Error),
    /// The device refused a call.
    #[error(transparent)]
    Device(#[from] memra_core::Error),
}

/// What is wrong with the memory given for a plane.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum PlaneProblem {
    /// The plane is needed and has no memory.
    #[error("is not bound")]
    Unbound,
    /// A restore must write the plane.
    #[error("is bound read-only")]
    ReadOnly,
    /// The memory is another device's or context's.
    #[error("is on {expected}, and its view is on {actual}")]
    Device {
        /// The layout's device.
        expected: DeviceId,
        /// The view's.
        actual: DeviceId,
    },
    /// The view has neither the plane's element type nor bytes.
    #[error("holds {expected}, and its view holds {actual}")]
    DType {
        /// The layout's type.
        expected: DType,
        /// The view's.
        actual: DType,
    },
    /// A row, a block or a checkpoint plane has another size.
    #[error("needs {expected} bytes, and its view has {actual}")]
    Size {
        /// The size in the layout or the entry.
        expected: usize,
        /// The view's.
        actual: usize,
    },
    /// The view, or its block table, does not reach some rows.
    #[error("needs rows {first}..{end}, which its view and block table do not all hold")]
    Rows {
        /// The first row needed.
        first: usize,
        /// One past the last.
        end: usize,
    },
    /// The view's axes or strides cannot be used.
    #[error("cannot use this view: {0}")]
    Shape(&'static str),
}

impl Error {
    /// What a caller can do about this error.
    pub fn kind(&self) -> ErrorKind {
        match self {
            Self::Io { .. } | Self::NewerFormat(_) => ErrorKind::Unavailable,
            Self::NoRoom { .. }
            | Self::Unwritten { .. }
            | Self::DiskFull(_)
            | Self::FolderInUse(_)
            | Self::Disconnected
            | Self::Loading
            | Self::Remote(_) => ErrorKind::TryLater,
            Self::Corrupt | Self::Unverified => ErrorKind::Corrupt,
            Self::Owner { kind, .. } => *kind,
            Self::Pinned(error) => error.kind(),
            Self::Tensor(error) => error.kind(),
            Self::Wait(error) => error.kind(),
            Self::Device(error) => error.kind(),
            _ => ErrorKind::Invalid,
        }
    }

    pub(crate) fn io(action: impl Into<String>) -> impl FnOnce(std::io::Error) -> Self {
        move |cause| Self::Io { action: action.into(), cause }
    }

    pub(crate) fn check_limit(what: &'static str, actual: usize, limit: usize) -> Result<()> {
        if actual > limit { Err(Self::TooLarge { what, actual, limit }) } else { Ok(()) }
    }
}

memra_core::errors_from_below!(memra_pinned => Pinned, memra_tensor => Tensor, memra_pinned::wait => Wait);
