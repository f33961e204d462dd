use std::io;
use std::time::Duration;

use memra_core::ErrorKind;

/// Why a wait did not end in success.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The work is still in flight, and the ticket can be waited for again.
    #[error("the work did not finish within {0:?}")]
    Timeout(Duration),
    /// The ticket was asked for its result a second time.
    #[error("the ticket has already given its result")]
    Spent,
    /// The operating system refused a thread or a file descriptor.
    #[error("cannot create {what}: {cause}")]
    System {
        /// What was needed.
        what: &'static str,
        /// The system's answer.
        cause: io::ErrorKind,
    },
    /// The device failed, or refused a call.
    #[error(transparent)]
    Device(#[from] memra_core::Error),
}

impl Error {
    /// What a caller can do about this error.
    pub fn kind(&self) -> ErrorKind {
        match self {
            Self::Timeout(_) | Self::System { .. } => ErrorKind::TryLater,
            Self::Spent => ErrorKind::Invalid,
            Self::Device(error) => error.kind(),
        }
    }
}
