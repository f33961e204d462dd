use std::fmt;
use std::sync::Arc;

use memra_core::{DType, ErrorKind};

use crate::{MAX_RANK, ProviderKind, RootId};

/// The result of a call into this crate.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why an operation on a root, a span or a view was refused.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
#[expect(missing_docs, reason = "each variant's documentation explains its fields")]
pub enum Error {
    /// A span, view or request of root `actual` was given to root `expected`.
    #[error("the span or request is for {actual}, but this root is {expected}")]
    ForeignRoot { expected: RootId, actual: RootId },
    /// Bytes `start..end` are not within the first `extent`.
    #[error("bytes {start}..{end} are not within the {extent} bytes available")]
    OutOfBounds { start: i128, end: i128, extent: usize },
    /// The quantity named is too large to compute.
    #[error("the {0} overflows")]
    Overflow(&'static str),
    /// Elements of type `actual` were used as `expected`.
    #[error("expected {expected} elements, but they are {actual}")]
    DTypeMismatch { expected: DType, actual: DType },
    /// A span's `offset` or `len`, in bytes, is not a whole number of `dtype` elements.
    #[error("{len} bytes at offset {offset} are not a whole number of {dtype} elements")]
    PartialElement { offset: usize, len: usize, dtype: DType },
    /// `address` is not a multiple of `alignment`, or that is not a power of two.
    #[error("address {address:#x} is not aligned to {alignment} bytes")]
    Misaligned { address: u64, alignment: usize },
    /// The bool at `index` holds `byte`, which is neither 0 nor 1.
    #[error("element {index} holds the byte {byte}, which is not a bool")]
    InvalidBool { index: usize, byte: u8 },
    /// Bools were asked for as writable bytes.
    #[error("bools cannot be written as bytes")]
    BoolAsBytes,
    /// A request's element size is zero.
    #[error("the element size is zero")]
    ZeroElementSize,
    /// A shape has `shape` dimensions, and its strides or permutation have `other`.
    #[error("the shape has {shape} dimensions, but {other} strides or axes were given")]
    RankMismatch { shape: usize, other: usize },
    /// A shape has this many dimensions, more than [`MAX_RANK`].
    #[error("{0} dimensions are more than the limit of {MAX_RANK}")]
    RankTooLarge(usize),
    /// `axis` is repeated, or is not below `rank`.
    #[error("axis {axis} is repeated, or is not one of {rank} dimensions")]
    BadAxis { axis: usize, rank: usize },
    /// The `len` indices from `start` run past the `size` of `axis`.
    #[error("{len} indices from {start} are not within axis {axis}, of size {size}")]
    BadIndex { axis: usize, start: usize, len: usize, size: usize },
    /// A view of `expected` elements was given a shape or a source of `actual`.
    #[error("the view has {expected} elements, but {actual} were given")]
    ElementCount { expected: usize, actual: usize },
    /// The call needs elements in row-major order with no gaps.
    #[error("the view's elements are not contiguous")]
    NotContiguous,
    /// A writable view's elements overlap or interleave.
    #[error("a writable view's elements must not overlap or interleave")]
    Overlapping,
    /// The memory cannot be written.
    #[error("the memory is read-only")]
    ReadOnly,
    /// Memory from this `provider` does not offer `operation`.
    #[error("{operation} is not supported by {provider} memory")]
    Unsupported { operation: &'static str, provider: ProviderKind },
    /// A provider's description has no [`Domain`](crate::Domain).
    #[error("the {0} buffer has no allocation domain")]
    MissingDomain(ProviderKind),
    /// A provider's description has no [`AllocationId`](crate::AllocationId).
    #[error("the {0} buffer has no allocation id")]
    MissingAllocationId(ProviderKind),
    /// A buffer that is not empty is at address zero.
    #[error("the buffer's address is null")]
    NullAddress,
    /// The root's provider is of type `actual`, not `expected`.
    #[error("the root's buffer is a {actual}, not a {expected}")]
    WrongProvider { expected: &'static str, actual: &'static str },
    /// This many [`KeepAlive`](crate::KeepAlive) handles still hold the root.
    #[error("{0} keep-alive handles still hold the root")]
    InUse(usize),
    /// A DLPack tensor was refused, for this reason.
    #[error("the DLPack tensor cannot be used: {0}")]
    DlPack(String),
    /// A provider's own failure.
    #[error(transparent)]
    Provider(Arc<dyn std::error::Error + Send + Sync>),
    /// The device failed, or refused a call.
    #[error(transparent)]
    Device(#[from] memra_core::Error),
}

impl Error {
    /// What a caller can do about this error.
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
