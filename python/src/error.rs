//! Turns the crates' errors into the exceptions of `memra_llm.errors`.

use memra_cache::memra_pinned::wait;
use memra_core::ErrorKind;
use pyo3::{PyErr, import_exception};

import_exception!(memra_llm.errors, MemraError);
import_exception!(memra_llm.errors, InvalidError);
import_exception!(memra_llm.errors, TryLaterError);
import_exception!(memra_llm.errors, WaitTimeoutError);
import_exception!(memra_llm.errors, CorruptError);
import_exception!(memra_llm.errors, DeviceLostError);
import_exception!(memra_llm.errors, UnavailableError);

pub type Result<T> = std::result::Result<T, Error>;

/// An exception, which `?` makes from any of the crates' errors. Making one needs no GIL.
pub struct Error(PyErr);

/// The error for an argument that can never work.
pub fn invalid(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::Invalid, message.into())
}

/// The error for a wait that ran out of time.
pub fn timed_out() -> Error {
    Error(WaitTimeoutError::new_err("the work has not ended yet"))
}

impl Error {
    fn new(kind: ErrorKind, message: String) -> Self {
        Self(match kind {
            ErrorKind::Invalid => InvalidError::new_err(message),
            ErrorKind::TryLater => TryLaterError::new_err(message),
            ErrorKind::Corrupt => CorruptError::new_err(message),
            ErrorKind::DeviceLost => DeviceLostError::new_err(message),
            ErrorKind::Unavailable => UnavailableError::new_err(message),
            _ => MemraError::new_err(message),
        })
    }
}

/// An error that matches the pattern after its type is a wait that ran out of time.
macro_rules! from_errors_with_a_kind {
    ($($error:ty $(: $timeout:pat)?),*) => {$(
        impl From<$error> for Error {
            fn from(error: $error) -> Self {
                $(if let $timeout = error {
                    return timed_out();
                })?
                Self::new(error.kind(), error.to_string())
            }
        }
    )*};
}

from_errors_with_a_kind!(
    memra_cache::Error: memra_cache::Error::Wait(wait::Error::Timeout(_)),
    memra_core::Error,
    memra_sampler::Error: memra_sampler::Error::Wait(wait::Error::Timeout(_)),
    memra_sampler::RowError,
    memra_tensor::Error
);

impl From<PyErr> for Error {
    fn from(error: PyErr) -> Self {
        Self(error)
    }
}

impl From<Error> for PyErr {
    fn from(error: Error) -> Self {
        error.0
    }
}
