use std::fmt;

use memra_core::{DType, ErrorKind};

use crate::{MAX_RANK, ProviderKind, RootId};

/// Why an operation on a root, a span or a view was refused.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[expect(missing_docs, reason = "each variant's message explains its fields")]
pub enum Error {
    #[error("the span or request is for {actual}, but this root is {expected}")]
    ForeignRoot { expected: RootId, actual: RootId },

    #[error("bytes {start}..{end} are not within the {extent} bytes available")]
    OutOfBounds { start: i128, end: i128, extent: usize },

    #[error("the {0} overflows")]
    Overflow(&'static str),

    #[error("expected {expected} elements, but they are {actual}")]
    DTypeMismatch { expected: DType, actual: DType },

    #[error("{len} bytes at offset {offset} are not a whole number of {dtype} elements")]
    PartialElement { offset: usize, len: usize, dtype: DType },

    #[error("address {address:#x} is not aligned to {alignment} bytes")]
    Misaligned { address: u64, alignment: usize },

    #[error("element {index} holds the byte {byte}, which is not a bool")]
    InvalidBool { index: usize, byte: u8 },

    #[error("bools cannot be written as bytes")]
    BoolAsBytes,

    #[error("the element size is zero")]
    ZeroElementSize,

    #[error("the shape has {shape} dimensions, but {other} strides or axes were given")]
    RankMismatch { shape: usize, other: usize },

    #[error("{0} dimensions are more than the limit of {MAX_RANK}")]
    RankTooLarge(usize),

    #[error("axis {axis} is repeated, or is not one of {rank} dimensions")]
    BadAxis { axis: usize, rank: usize },

    #[error("{len} indices from {start} are not within axis {axis}, of size {size}")]
    BadIndex { axis: usize, start: usize, len: usize, size: usize },

    #[error("the view has {expected} elements, but {actual} were given")]
    ElementCount { expected: usize, actual: usize },

    #[error("the view's elements are not contiguous")]
    NotContiguous,

    #[error("a writable view's elements must not overlap or interleave")]
    Overlapping,

    #[error("the memory is read-only")]
    ReadOnly,

    #[error("{operation} is not supported by {provider} memory")]
    Unsupported { operation: &'static str, provider: ProviderKind },

    #[error("the {0} buffer has no allocation domain")]
    MissingDomain(ProviderKind),

    #[error("the {0} buffer has no allocation id")]
    MissingAllocationId(ProviderKind),

    #[error("the buffer's address is null")]
    NullAddress,

    #[error("the root's buffer is a {actual}, not a {expected}")]
    WrongProvider { expected: &'static str, actual: &'static str },

    #[error("{0} keep-alive handles still hold the root")]
    InUse(usize),

    #[error("the DLPack tensor cannot be used: {0}")]
    DlPack(String),

    /// A provider's own failure.
    #[error(transparent)]
    Provider(Box<dyn std::error::Error + Send + Sync>),

    /// The device failed.
    #[error(transparent)]
    Device(#[from] memra_core::Error),
}

impl Error {
    /// What the caller can do about it.
    pub fn kind(&self) -> ErrorKind {
        match self {
            Self::Device(error) => error.kind(),
            Self::InUse(_) => ErrorKind::TryLater,
            Self::InvalidBool { .. } => ErrorKind::Corrupt,
            _ => ErrorKind::Invalid,
        }
    }
}

/// The error of a call that takes ownership, with what it was given, unchanged.
#[derive(thiserror::Error)]
#[error("{error}")]
#[non_exhaustive]
pub struct Refused<T> {
    /// Why the call failed.
    pub error: Error,
    /// What the call was given.
    pub owner: T,
}

impl<T> fmt::Debug for Refused<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Refused").field("error", &self.error).finish_non_exhaustive()
    }
}

impl<T> From<Refused<T>> for Error {
    fn from(refused: Refused<T>) -> Self {
        refused.error
    }
}
