//! Turns the crates' errors into the exceptions of `memra_llm.errors`.

use memra_core::ErrorKind;
use pyo3::{PyErr, import_exception};

import_exception!(memra_llm.errors, MemraError);
import_exception!(memra_llm.errors, InvalidError);
import_exception!(memra_llm.errors, TryLaterError);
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
    Error::new(ErrorKind::TryLater, "the wait ran out of time".into())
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

macro_rules! from_errors_with_a_kind {
    ($($error:ty),*) => {$(
        impl From<$error> for Error {
            fn from(error: $error) -> Self {
                Self::new(error.kind(), error.to_string())
            }
        }
    )*};
}

from_errors_with_a_kind!(
    memra_cache::Error,
    memra_core::Error,
    memra_sampler::Error,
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
