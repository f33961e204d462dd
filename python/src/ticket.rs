//! Work in flight.

use std::pin::Pin;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError, TryRecvError};
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use memra_cache::memra_pinned::wait;
use memra_cache::{Sharing, service};
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::types::{PyGenericAlias, PyType};

use crate::arguments::Seconds;
use crate::error::{Error, Result, invalid, timed_out};
use crate::handle::Handle;

/// Work in flight that ends in a result. Dropping it neither cancels the work nor waits for it.
#[pyclass(frozen, module = "memra_llm")]
pub struct Ticket(Handle<Box<dyn Pending>>);

#[pymethods]
impl Ticket {
    /// Whether the work has ended, well or badly, so that `wait` will not block.
    fn done(&self, py: Python<'_>) -> Result<bool> {
        self.0.quick(py, |pending| pending.is_ready())
    }

    /// Blocks until the work ends, and gives its result once.
    ///
    /// After `timeout` seconds it raises `WaitTimeoutError`, and can be called again.
    #[pyo3(signature = (timeout=None))]
    fn wait(&self, py: Python<'_>, timeout: Option<Seconds>) -> Result<Py<PyAny>> {
        let result = self.0.blocking(py, |pending| pending.wait(timeout.map(|time| time.0)))?;
        Ok(result(py)?)
    }

    #[classmethod]
    #[pyo3(signature = (item, /))]
    fn __class_getitem__<'py>(
        class: &Bound<'py, PyType>,
        item: &Bound<'py, PyAny>,
    ) -> PyResult<Bound<'py, PyGenericAlias>> {
        PyGenericAlias::new(class.py(), class.as_any(), item)
    }
}

impl Ticket {
    /// Wraps any crate's ticket. `convert` runs without the GIL.
    pub fn new<T, E, R>(ticket: wait::Ticket<T, E>, convert: fn(T) -> R) -> Self
    where
        E: From<wait::Error> + Into<Error>,
        R: for<'py> IntoPyObject<'py> + Send + 'static,
        wait::Ticket<T, E>: Send,
    {
        Self(Handle::new("ticket", Box::new((ticket, convert))))
    }

    /// Wraps a reply that a shared cache's owner has yet to send.
    pub fn reply<T: 'static, R>(reply: service::Pending<T>, convert: fn(T) -> R) -> Self
    where
        R: for<'py> IntoPyObject<'py> + Send + 'static,
    {
        Self(Handle::new("ticket", Box::new((reply, convert))))
    }

    /// Wraps a write to the remote tier.
    pub fn sharing(sharing: Sharing) -> Self {
        Self(Handle::new("ticket", Box::new(Some(sharing))))
    }

    /// Wraps the result of a call on another thread.
    pub fn later<R>(result: Receiver<Result<R>>) -> Self
    where
        R: for<'py> IntoPyObject<'py> + Send + 'static,
    {
        Self(Handle::new("ticket", Box::new(Later { result, arrived: None })))
    }
}

/// A result that becomes a Python object once the GIL is held again.
type Outcome = Box<dyn FnOnce(Python<'_>) -> PyResult<Py<PyAny>> + Send>;

trait Pending: Send {
    fn is_ready(&mut self) -> bool;
    fn wait(&mut self, timeout: Option<Duration>) -> Result<Outcome>;
}

impl<T, E, R> Pending for (wait::Ticket<T, E>, fn(T) -> R)
where
    E: From<wait::Error> + Into<Error>,
    R: for<'py> IntoPyObject<'py> + Send + 'static,
    wait::Ticket<T, E>: Send,
{
    fn is_ready(&mut self) -> bool {
        self.0.is_ready()
    }

    fn wait(&mut self, timeout: Option<Duration>) -> Result<Outcome> {
        let (ticket, convert) = self;
        let value = match timeout {
            Some(timeout) => ticket.wait_timeout(timeout),
            None => ticket.wait_with(&mut wait::Waiter::default()),
        };
        let result = convert(value.map_err(Into::into)?);
        Ok(Box::new(|py| result.into_py_any(py)))
    }
}

impl<T, R> Pending for (service::Pending<T>, fn(T) -> R)
where
    R: for<'py> IntoPyObject<'py> + Send + 'static,
{
    fn is_ready(&mut self) -> bool {
        self.0.is_ready()
    }

    fn wait(&mut self, timeout: Option<Duration>) -> Result<Outcome> {
        let (reply, convert) = self;
        let result = convert(reply.wait_timeout(timeout.unwrap_or(Duration::MAX))?);
        Ok(Box::new(|py| result.into_py_any(py)))
    }
}

/// It is `None` once the result has been given.
impl Pending for Option<Sharing> {
    fn is_ready(&mut self) -> bool {
        self.as_ref().is_none_or(Sharing::is_ready)
    }

    fn wait(&mut self, timeout: Option<Duration>) -> Result<Outcome> {
        let mut sharing = Pin::new(self.as_mut().ok_or_else(already_taken)?);
        let (start, timeout) = (Instant::now(), timeout.unwrap_or(Duration::MAX));
        let waker = Waker::from(Arc::new(Unpark(thread::current())));
        let result = loop {
            match sharing.as_mut().poll(&mut Context::from_waker(&waker)) {
                Poll::Ready(result) => break result,
                Poll::Pending => thread::park_timeout(
                    timeout.checked_sub(start.elapsed()).ok_or_else(timed_out)?,
                ),
            }
        };
        *self = None;
        let tokens = result?;
        Ok(Box::new(move |py| tokens.into_py_any(py)))
    }
}

struct Unpark(Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

struct Later<R> {
    result: Receiver<Result<R>>,
    arrived: Option<Result<R>>,
}

impl<R> Pending for Later<R>
where
    R: for<'py> IntoPyObject<'py> + Send + 'static,
{
    fn is_ready(&mut self) -> bool {
        match self.result.try_recv() {
            Ok(result) => self.arrived = Some(result),
            Err(TryRecvError::Empty) => return self.arrived.is_some(),
            Err(TryRecvError::Disconnected) => {}
        }
        true
    }

    fn wait(&mut self, timeout: Option<Duration>) -> Result<Outcome> {
        let received = match self.arrived.take() {
            Some(result) => Ok(result),
            None => self.result.recv_timeout(timeout.unwrap_or(Duration::MAX)),
        };
        let result = received.map_err(|error| match error {
            RecvTimeoutError::Timeout => timed_out(),
            RecvTimeoutError::Disconnected => already_taken(),
        })??;
        Ok(Box::new(|py| result.into_py_any(py)))
    }
}

fn already_taken() -> Error {
    invalid("this ticket has already given its result")
}
