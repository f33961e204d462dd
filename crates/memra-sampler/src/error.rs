use memra_core::{DType, ErrorKind, StreamId};
use memra_pinned::wait;

/// The result of a call into this crate.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call was refused or failed.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A setting is out of range.
    #[error("{name} is {value}, and must be {expected}")]
    Setting {
        /// Which setting.
        name: &'static str,
        /// What it was.
        value: f32,
        /// What it may be.
        expected: &'static str,
    },
    /// A size or an index is outside what the crate or this sampler allows.
    #[error("{what} is {actual}, and must be from {min} to {max}")]
    OutOfRange {
        /// What was measured.
        what: &'static str,
        /// What it was.
        actual: usize,
        /// The least that is allowed.
        min: usize,
        /// The most that is allowed.
        max: usize,
    },
    /// A row, mask or list has the wrong length.
    #[error("{what} is {actual}, and must be {expected}")]
    Length {
        /// What was measured.
        what: &'static str,
        /// What it was.
        actual: usize,
        /// What it must be.
        expected: usize,
    },
    /// A logit bias names a token that does not exist.
    #[error("there is a logit bias for token {token}, but the vocabulary has {vocabulary} tokens")]
    BiasOutsideVocabulary {
        /// The token.
        token: u32,
        /// The size of the vocabulary.
        vocabulary: usize,
    },
    /// A view has the wrong element type.
    #[error("{what} cannot be {actual}")]
    DType {
        /// What the view holds.
        what: &'static str,
        /// Its type.
        actual: DType,
    },
    /// A view or pointer is not rows of adjacent, aligned elements.
    #[error("{what} must be {expected}")]
    Layout {
        /// What the memory holds.
        what: &'static str,
        /// How it must be laid out.
        expected: &'static str,
    },
    /// One slot appears twice in a batch's order.
    #[error("slot {slot} appears twice in the order")]
    RepeatedSlot {
        /// The slot.
        slot: usize,
    },
    /// The last [`arrange`](crate::Sampler::arrange) failed part of the way.
    #[error("the slots have no order: arrange them again")]
    Unarranged,
    /// The request has penalties, DRY or a banned sequence of several tokens, but the sampler was
    /// built to keep no history.
    #[error("penalties, DRY and banned sequences need a sampler built with `max_history`")]
    NoHistory,
    /// The settings have DRY, but the sampler was built without it.
    #[error("DRY needs a sampler built with `dry`")]
    NoDry,
    /// The stream is not the sampler's.
    #[error("the sampler is bound to {expected:?}, not to {actual:?}")]
    WrongStream {
        /// The sampler's stream.
        expected: StreamId,
        /// The stream that was passed.
        actual: StreamId,
    },
    /// This processor lacks the instructions of the path that was asked for.
    #[error("this processor cannot run the {0:?} path")]
    PathUnavailable(crate::CpuPath),
    /// Something wrote outside one of the sampler's buffers.
    #[error("the guard words {side} the sampler's {buffer} were overwritten")]
    GuardOverwritten {
        /// `"before"` or `"after"`.
        side: &'static str,
        /// The buffer beside them.
        buffer: &'static str,
    },
    /// The row cannot be sampled.
    #[error(transparent)]
    Row(#[from] RowError),
    /// The device failed, or memory belongs to another device.
    #[error(transparent)]
    Device(#[from] memra_core::Error),
    /// The sampler's memory could not be allocated or read.
    #[error(transparent)]
    Tensor(memra_tensor::Error),
    /// A wait failed or timed out.
    #[error(transparent)]
    Wait(wait::Error),
}

impl Error {
    /// What a caller can do about this error.
    pub fn kind(&self) -> ErrorKind {
        match self {
            Self::Row(error) => error.kind(),
            Self::Device(error) => error.kind(),
            Self::Tensor(error) => error.kind(),
            Self::Wait(error) => error.kind(),
            Self::GuardOverwritten { .. } => ErrorKind::Corrupt,
            Self::PathUnavailable(_) => ErrorKind::Unavailable,
            _ => ErrorKind::Invalid,
        }
    }
}

memra_core::errors_from_below!(memra_tensor => Tensor, wait => Wait);

/// Why one row has no token. Its request is left as it was, and other rows are not affected.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum RowError {
    /// An allowed token's logit is NaN or +inf, as given or after bias and penalties.
    #[error("an allowed token's logit is NaN or +inf")]
    NotFinite,
    /// Every token is masked, banned or -inf.
    #[error("no token is allowed")]
    NothingAllowed,
    /// No request has been loaded into the row's slot, or its last load failed.
    #[error("the slot holds no request")]
    EmptySlot,
    /// The request has penalties, DRY or a banned sequence of several tokens, and its history has
    /// outgrown the sampler's `max_history`.
    #[error("the request's history is longer than the sampler keeps")]
    HistoryFull,
    /// One of the request's drafts has a parent that is neither -1 nor an earlier draft.
    #[error("a draft's parent is neither -1 nor an earlier draft")]
    DraftTree,
    /// A draft that was tried by rejection has probabilities that are outside [0, 1], do not add up
    /// to 1 within 1/64, or give its own token none.
    #[error("a draft's probabilities are not a distribution that it can have been drawn from")]
    DraftProbabilities,
}

impl RowError {
    /// What a caller can do about this error.
    pub fn kind(&self) -> ErrorKind {
        ErrorKind::Invalid
    }
}

pub(crate) fn check_range(what: &'static str, actual: usize, min: usize, max: usize) -> Result<()> {
    let valid = (min..=max).contains(&actual);
    if valid { Ok(()) } else { Err(Error::OutOfRange { what, actual, min, max }) }
}

pub(crate) fn check_length(what: &'static str, actual: usize, expected: usize) -> Result<()> {
    if actual == expected { Ok(()) } else { Err(Error::Length { what, actual, expected }) }
}

pub(crate) fn check_setting(
    name: &'static str,
    value: f32,
    expected: &'static str,
    valid: bool,
) -> Result<()> {
    if valid { Ok(()) } else { Err(Error::Setting { name, value, expected }) }
}
