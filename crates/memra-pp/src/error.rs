use std::time::Duration;

use memra_core::ErrorKind;
use memra_pinned::wait;

use crate::Route;

/// The result of a call into this crate.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a stage could not be placed, or a payload could not cross a boundary.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The payload failed its check, and whatever was computed from it is wrong.
    /// [`redeliver`](crate::Receiver::redeliver) or [`discard`](crate::Receiver::discard) it.
    #[error("hop {hop} failed its check: redeliver or discard it")]
    Corrupt {
        /// The payload's number.
        hop: u64,
    },
    /// The payload failed its check again over the host route. It can still be redelivered.
    #[error("hop {hop} failed its check again over the host route")]
    ResendFailed {
        /// The payload's number.
        hop: u64,
    },
    /// The payload crossed no link, so the damaged copy was the only one. Discard it.
    #[error("hop {hop} was damaged in its own device's memory: discard it and send it anew")]
    NoCopy {
        /// The payload's number.
        hop: u64,
    },
    /// A probe of the last route left came back wrong.
    #[error("the {route} route failed a probe of {bytes} bytes, with {wrong} of them wrong")]
    NoRoute {
        /// The route.
        route: Route,
        /// The probe's size.
        bytes: usize,
        /// How many bytes differed.
        wrong: usize,
    },
    /// The hop has not failed its check, or its payload is still held.
    #[error("hop {hop} is not a failed payload whose guard has been dropped")]
    NotFailed {
        /// The number that was given.
        hop: u64,
    },
    /// The next slot still holds a payload that is unread, unchecked or failed.
    #[error("the sender is {slots} payloads ahead of the receiver")]
    Full {
        /// How many slots the boundary has.
        slots: usize,
    },
    /// Something did not happen in time.
    #[error("no {what} within {after:?}")]
    Timeout {
        /// What was waited for.
        what: &'static str,
        /// The boundary's timeout.
        after: Duration,
    },
    /// The other end was dropped, or its process died.
    #[error("the other end of the boundary is gone")]
    Disconnected,
    /// A setting or a payload is outside what a boundary accepts.
    #[error("{what} must be from {min} to {max}, not {actual}")]
    OutOfRange {
        /// What was given.
        what: &'static str,
        /// Its value.
        actual: u64,
        /// The smallest value allowed.
        min: u64,
        /// The largest.
        max: u64,
    },
    /// A placement names something that is not a device.
    #[error("`{0}` is not a device: write `cpu`, or a GPU's number such as `0`")]
    UnknownDevice(String),
    /// The connection to another process failed, or its other end does not agree with this one.
    #[error("the connection to the other process failed: {0}")]
    Connection(String),
    /// NCCL could not be loaded, or one of its calls failed.
    #[error("NCCL: {0}")]
    Nccl(String),
    /// A view cannot be used.
    #[error(transparent)]
    Tensor(memra_tensor::Error),
    /// A wait for the device could not be made.
    #[error(transparent)]
    Wait(wait::Error),
    /// A device failed, or refused a call.
    #[error(transparent)]
    Device(#[from] memra_core::Error),
}

impl Error {
    /// What a caller can do about this error.
    pub fn kind(&self) -> ErrorKind {
        match self {
            Self::Corrupt { .. }
            | Self::ResendFailed { .. }
            | Self::NoCopy { .. }
            | Self::NoRoute { .. } => ErrorKind::Corrupt,
            Self::Full { .. } | Self::Timeout { .. } => ErrorKind::TryLater,
            Self::NotFailed { .. } | Self::OutOfRange { .. } | Self::UnknownDevice(_) => {
                ErrorKind::Invalid
            }
            Self::Disconnected | Self::Connection(_) | Self::Nccl(_) => ErrorKind::Unavailable,
            Self::Tensor(error) => error.kind(),
            Self::Wait(error) => error.kind(),
            Self::Device(error) => error.kind(),
        }
    }
}

memra_core::errors_from_below!(memra_tensor => Tensor, wait => Wait);

pub(crate) fn in_range(what: &'static str, actual: usize, min: u64, max: u64) -> Result<(), Error> {
    let actual = actual as u64;
    if (min..=max).contains(&actual) {
        return Ok(());
    }
    Err(Error::OutOfRange { what, actual, min, max })
}
