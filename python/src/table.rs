//! A paged engine's blocks.

use memra_core::Stream;
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use crate::arguments::Ids;
use crate::device;
use crate::error::Result;
use crate::handle::Handle;
use crate::results::Stored;
use crate::state::{State, Transfer};
use crate::ticket::Ticket;

/// A running request's blocks of the pool: its hit, shared and read-only, then its own.
///
/// A call that raises `TryLaterError` for want of blocks has changed nothing.
#[pyclass(frozen, module = "memra_llm")]
pub struct BlockTable {
    layout: memra_cache::Layout,
    table: Handle<memra_cache::BlockTable>,
}

#[pymethods]
impl BlockTable {
    /// The blocks, in the order of their tokens. Read them again after any call that changes them.
    #[getter]
    fn blocks(&self, py: Python<'_>) -> Result<Vec<u32>> {
        self.table.quick(py, |table| table.blocks().to_vec())
    }

    /// How many tokens it covers.
    #[getter]
    fn tokens(&self, py: Python<'_>) -> Result<usize> {
        self.table.quick(py, |table| table.tokens())
    }

    /// Adds writable blocks until the table covers `tokens`. Call it before computing.
    #[pyo3(signature = (tokens, *, stream=None))]
    fn grow(&self, py: Python<'_>, tokens: usize, stream: Option<&Bound<'_, PyAny>>) -> Result<()> {
        self.call(py, stream, |table, streams| table.grow(tokens, streams))
    }

    /// Cuts the table to its first `tokens` tokens, as when drafts are rejected.
    #[pyo3(signature = (tokens, *, stream=None))]
    fn truncate(
        &self,
        py: Python<'_>,
        tokens: usize,
        stream: Option<&Bound<'_, PyAny>>,
    ) -> Result<()> {
        self.call(py, stream, |table, streams| table.truncate(tokens, streams))
    }

    /// A second table with the state of the first `tokens` tokens, for another sample or beam.
    #[pyo3(signature = (tokens, *, stream=None))]
    fn fork(
        &self,
        py: Python<'_>,
        tokens: usize,
        stream: Option<&Bound<'_, PyAny>>,
    ) -> Result<Self> {
        let table = self.call(py, stream, |table, streams| table.fork(tokens, streams))?;
        Ok(Self::new(&self.layout, table))
    }

    /// Gives up the blocks whose pages another request published first, and returns how many.
    #[pyo3(signature = (*, stream=None))]
    fn merge(&self, py: Python<'_>, stream: Option<&Bound<'_, PyAny>>) -> Result<usize> {
        self.call(py, stream, |table, streams| table.merge(streams))
    }

    /// Publishes the full blocks of `tokens` with no copy. They are read-only from now on. `state`
    /// may have a checkpoint's planes. `reply_tokens` is as for `Cache.store`.
    #[pyo3(signature = (tokens, state=None, *, reply_tokens=0, stream=None))]
    fn publish(
        &self,
        py: Python<'_>,
        tokens: Ids,
        state: Option<&State>,
        reply_tokens: usize,
        stream: Option<&Bound<'_, PyAny>>,
    ) -> Result<Ticket> {
        // A state carries the reply's length, even if it has no planes.
        let unbound = (state.is_none() && reply_tokens > 0).then(|| State::unbound(&self.layout));
        let transfer = Transfer::new(py, &self.layout, state.or(unbound.as_ref()), None, stream)?
            .reply_tokens(reply_tokens);
        let ticket = self.table.blocking(py, |table| {
            transfer.run(|place, streams| table.publish(&tokens.0, place, streams))
        })?;
        Ok(Ticket::new(ticket, Stored::from))
    }

    /// Gives the blocks back, once the work queued on the table's streams has run.
    fn close(&self, py: Python<'_>) {
        self.table.close(py);
    }

    fn __enter__(slf: Py<Self>) -> Py<Self> {
        slf
    }

    #[pyo3(signature = (*_exception))]
    fn __exit__(&self, py: Python<'_>, _exception: &Bound<'_, PyTuple>) {
        self.close(py);
    }
}

impl BlockTable {
    pub fn new(layout: &memra_cache::Layout, table: memra_cache::BlockTable) -> Self {
        Self { layout: layout.clone(), table: Handle::new("block table", table) }
    }

    fn call<R: Send>(
        &self,
        py: Python<'_>,
        stream: Option<&Bound<'_, PyAny>>,
        call: impl FnOnce(&mut memra_cache::BlockTable, &[Stream]) -> memra_cache::Result<R> + Send,
    ) -> Result<R> {
        let streams = device::streams(py, self.layout.devices(), stream)?;
        self.table.blocking(py, |table| Ok(call(table, &streams)?))
    }
}
