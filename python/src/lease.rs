//! A hit, from its lookup to its last store.

use pyo3::prelude::*;
use pyo3::types::PyTuple;

use crate::arguments::{Ids, Tables};
use crate::error::Result;
use crate::handle::Handle;
use crate::results::{Restored, Stored, status_name};
use crate::state::{State, Transfer};
use crate::table::BlockTable;
use crate::ticket::Ticket;

/// The cached start of a prompt, which nothing evicts until the lease is closed or dropped.
///
/// A hit leaves a token to compute, unless it ends at a checkpoint with logits.
#[pyclass(frozen, module = "memra_llm")]
pub struct Lease {
    layout: memra_cache::Layout,
    lease: Handle<memra_cache::Lease>,
}

impl Lease {
    pub fn new(layout: &memra_cache::Layout, lease: memra_cache::Lease) -> Self {
        Self { layout: layout.clone(), lease: Handle::new("lease", lease) }
    }
}

#[pymethods]
impl Lease {
    /// The length of the hit. It can change until its load has ended.
    #[getter]
    fn tokens(&self, py: Python<'_>) -> Result<usize> {
        self.lease.quick(py, |lease| lease.tokens())
    }

    /// How far the hit has loaded from the disk or the remote tier. It never waits.
    ///
    /// It is `"loading"`, then `"resident"`, or `"gave_up"` if some of it did not arrive. After
    /// either, the hit is what arrived, and `tokens` may have changed.
    fn poll(&self, py: Python<'_>) -> Result<&'static str> {
        self.lease.quick(py, |lease| status_name(lease.poll()))
    }

    /// Blocks until the load has ended, and returns the length of the hit that arrived.
    fn wait(&self, py: Python<'_>) -> Result<usize> {
        self.lease.blocking(py, |lease| {
            lease.wait();
            Ok(lease.tokens())
        })
    }

    /// Cuts the lease to its longest hit of at most `tokens`, and returns that length.
    fn truncate(&self, py: Python<'_>, tokens: usize) -> Result<usize> {
        self.lease.quick(py, |lease| lease.truncate(tokens))
    }

    /// The positions in this prompt at which a checkpoint is worth storing, in order. The next turn
    /// will not repeat the prompt's last `dropped_suffix` tokens.
    #[pyo3(signature = (*, dropped_suffix=0))]
    fn plan_checkpoints(&self, py: Python<'_>, dropped_suffix: usize) -> Result<Vec<usize>> {
        self.lease.quick(py, |lease| lease.plan_checkpoints(dropped_suffix))
    }

    /// Queues copying the hit into `state`. It blocks only while the hit is still loading.
    ///
    /// The ticket tells how many tokens verified. Emit nothing computed from them before that.
    /// The rows of the first `after` tokens are left as they are.
    #[pyo3(signature = (state, *, blocks=None, after=0, stream=None))]
    fn restore(
        &self,
        py: Python<'_>,
        state: &State,
        blocks: Option<Tables>,
        after: usize,
        stream: Option<&Bound<'_, PyAny>>,
    ) -> Result<Ticket> {
        let transfer = Transfer::new(py, &self.layout, Some(state), blocks, stream)?.after(after);
        let ticket = self
            .lease
            .blocking(py, |lease| transfer.run(|place, streams| lease.restore(place, streams)))?;
        Ok(Ticket::new(ticket, Restored::from))
    }

    /// For a cache with a `pool`: makes a block table of the hit, and queues bringing it there.
    ///
    /// `state` has the planes outside the pool. After `TryLaterError` nothing has changed.
    #[pyo3(signature = (state=None, *, stream=None))]
    fn restore_paged(
        &self,
        py: Python<'_>,
        state: Option<&State>,
        stream: Option<&Bound<'_, PyAny>>,
    ) -> Result<(BlockTable, Ticket)> {
        let transfer = Transfer::new(py, &self.layout, state, None, stream)?;
        let (table, ticket) = self.lease.blocking(py, |lease| {
            transfer.run(|place, streams| lease.restore_paged(place, streams))
        })?;
        Ok((BlockTable::new(&self.layout, table), Ticket::new(ticket, Restored::from)))
    }

    /// Like `Cache.store`, for tokens that go on from the hit. A call costs only its new pages.
    #[pyo3(signature = (tokens, state, *, blocks=None, reply_tokens=0, stream=None))]
    fn store(
        &self,
        py: Python<'_>,
        tokens: Ids,
        state: &State,
        blocks: Option<Tables>,
        reply_tokens: usize,
        stream: Option<&Bound<'_, PyAny>>,
    ) -> Result<Ticket> {
        let transfer = Transfer::new(py, &self.layout, Some(state), blocks, stream)?
            .reply_tokens(reply_tokens);
        let ticket = self.lease.blocking(py, |lease| {
            transfer.run(|place, streams| lease.store(&tokens.0, place, streams))
        })?;
        Ok(Ticket::new(ticket, Stored::from))
    }

    /// Lets the hit be evicted, once the copies that were queued have run.
    fn close(&self, py: Python<'_>) {
        self.lease.close(py);
    }

    fn __enter__(slf: Py<Self>) -> Py<Self> {
        slf
    }

    #[pyo3(signature = (*_exception))]
    fn __exit__(&self, py: Python<'_>, _exception: &Bound<'_, PyTuple>) {
        self.close(py);
    }
}
