//! A Rust value that Python can close, and that never waits while it holds the GIL.

use std::sync::{Mutex, PoisonError};

use pyo3::Python;
use pyo3::sync::MutexExt;

use crate::error::{Result, invalid};

/// Threads take turns with the value. Dropping it releases the GIL, since it may wait for a device
/// or for a thread that needs the GIL to free a tensor.
pub struct Handle<T: Send> {
    name: &'static str,
    value: Mutex<Option<T>>,
}

impl<T: Send> Handle<T> {
    /// `name` is what errors call the value.
    pub fn new(name: &'static str, value: T) -> Self {
        Self { name, value: Mutex::new(Some(value)) }
    }

    /// Makes a call that never waits, and keeps the GIL.
    pub fn quick<R>(&self, py: Python<'_>, call: impl FnOnce(&mut T) -> R) -> Result<R> {
        let mut value = self.value.lock_py_attached(py).unwrap_or_else(PoisonError::into_inner);
        self.open(&mut value).map(call)
    }

    /// Makes a call that may wait, without the GIL.
    pub fn blocking<R: Send>(
        &self,
        py: Python<'_>,
        call: impl FnOnce(&mut T) -> Result<R> + Send,
    ) -> Result<R> {
        py.detach(|| self.detached(call))
    }

    /// Makes a call from a thread that has already released the GIL.
    pub fn detached<R>(&self, call: impl FnOnce(&mut T) -> Result<R>) -> Result<R> {
        let mut value = self.value.lock().unwrap_or_else(PoisonError::into_inner);
        call(self.open(&mut value)?)
    }

    /// Drops the value, if that has not been done. Later calls are refused.
    pub fn close(&self, py: Python<'_>) {
        py.detach(|| {
            let value = self.value.lock().unwrap_or_else(PoisonError::into_inner).take();
            drop(value);
        });
    }

    /// Takes the value, if it is still there. Later calls are refused.
    pub fn take(&self, py: Python<'_>) -> Option<T> {
        self.value.lock_py_attached(py).unwrap_or_else(PoisonError::into_inner).take()
    }

    fn open<'v>(&self, value: &'v mut Option<T>) -> Result<&'v mut T> {
        value.as_mut().ok_or_else(|| invalid(format!("this {} has been closed", self.name)))
    }
}

impl<T: Send> Drop for Handle<T> {
    fn drop(&mut self) {
        if self.value.get_mut().is_ok_and(|value| value.is_some()) {
            Python::try_attach(|py| self.close(py));
        }
    }
}
