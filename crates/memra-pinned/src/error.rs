use memra_core::ErrorKind;

use crate::{Headroom, wait};

/// The result of a call into this crate.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why pinned memory could not be had, or a transfer could not be queued.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// Pinning that much would risk the process being killed.
    #[error("cannot pin {wanted} bytes: {headroom}")]
    NoHeadroom {
        /// The size asked for.
        wanted: usize,
        /// The tightest limit.
        headroom: Headroom,
    },
    /// The arena has no room for a lease now.
    #[error("cannot lease {wanted} bytes: {free} are free, at most {largest} of them in one piece")]
    ArenaFull {
        /// The sizes asked for, together.
        wanted: usize,
        /// The arena's free bytes.
        free: usize,
        /// Its largest free extent.
        largest: usize,
    },
    /// Two things that must be of one size are not.
    #[error("cannot fill {expected} bytes from {actual}")]
    LengthMismatch {
        /// The destination's size.
        expected: usize,
        /// The source's size.
        actual: usize,
    },
    /// A piece names a page that its transfer does not have.
    #[error("a piece belongs to page {page}, and the transfer has {pages}")]
    NoSuchPage {
        /// The piece's page.
        page: usize,
        /// How many the transfer has.
        pages: usize,
    },
    /// A transfer has more pages than [`Copier::MAX_PAGES`](crate::Copier::MAX_PAGES).
    #[error("a transfer of {0} pages is over the limit of {max}", max = crate::Copier::MAX_PAGES)]
    TooManyPages(usize),
    /// A [`Section`](crate::Section), or one of its pieces, was refused for this reason.
    #[error("cannot move a packed section: {0}")]
    InvalidSection(&'static str),
    /// A view was refused.
    #[error(transparent)]
    Tensor(memra_tensor::Error),
    /// A wait failed.
    #[error(transparent)]
    Wait(wait::Error),
    /// The device failed, or refused a call.
    #[error(transparent)]
    Device(#[from] memra_core::Error),
}

impl Error {
    /// What a caller can do about this error.
    pub fn kind(&self) -> ErrorKind {
        match self {
            Self::NoHeadroom { .. } => ErrorKind::Unavailable,
            Self::ArenaFull { .. } => ErrorKind::TryLater,
            Self::Tensor(error) => error.kind(),
            Self::Wait(error) => error.kind(),
            Self::Device(error) => error.kind(),
            _ => ErrorKind::Invalid,
        }
    }
}

memra_core::errors_from_below!(memra_tensor => Tensor, wait => Wait);
