//! The client that copies.

use std::path::PathBuf;

use memra_cache::service::{self, Job};
use memra_core::{Device, Stream};
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use super::background::Background;
use crate::arguments::{Seconds, Tables};
use crate::device;
use crate::error::Result;
use crate::handle::Handle;
use crate::layout::Layout;
use crate::results::{Restored, Stored};
use crate::state::{State, Transfer};
use crate::ticket::Ticket;

/// One rank of an engine, as a client of the shared cache at `socket`.
///
/// It maps and pins the owner's memory, and copies its own planes of `layout` for the scheduler's
/// jobs. A `State` need bind only those. It waits at most `wait` seconds for an owner to start.
#[pyclass(frozen, module = "memra_llm")]
pub struct Rank {
    device: Device,
    rank: Handle<service::Rank>,
    background: Background,
}

#[pymethods]
impl Rank {
    #[new]
    #[pyo3(signature = (socket, layout, rank=0, *, wait=None))]
    fn new(
        py: Python<'_>,
        socket: PathBuf,
        layout: &Layout,
        rank: usize,
        wait: Option<Seconds>,
    ) -> Result<Self> {
        let (layout, wait) = (&layout.0, wait.map(|time| time.0).unwrap_or_default());
        let client = py.detach(|| service::Rank::connect(socket, layout, rank, wait))?;
        let plane = layout.planes_of(rank).next().expect("a rank with no plane cannot connect");
        Ok(Self {
            device: layout.planes()[plane].device().clone(),
            rank: Handle::new("rank", client),
            background: Background::start()?,
        })
    }

    /// Whether the owner is answering.
    #[getter]
    fn connected(&self, py: Python<'_>) -> bool {
        self.rank.quick(py, |rank| rank.is_connected()).unwrap_or(false)
    }

    /// Queues this rank's part of a job from `SharedLease.restore`, with the same `after`.
    ///
    /// The ticket ends once the copy has run and every rank has reported. It tells how many tokens
    /// all of them verified. After an error, use nothing that was restored.
    #[pyo3(signature = (job, state, *, blocks=None, after=0, stream=None))]
    fn restore(
        &self,
        py: Python<'_>,
        job: &[u8],
        state: &State,
        blocks: Option<Tables>,
        after: usize,
        stream: Option<&Bound<'_, PyAny>>,
    ) -> Result<Ticket> {
        let part = self.part(py, job, blocks, stream)?;
        py.detach(|| self.queue_restore(part, state, after))
    }

    /// Makes the call `restore` on a thread of the rank's, and returns at once with a ticket for what
    /// that returns. Only then is the copy on its stream.
    #[pyo3(signature = (job, state, *, blocks=None, after=0, stream=None))]
    fn restore_later(
        slf: &Bound<'_, Self>,
        job: &[u8],
        state: Py<State>,
        blocks: Option<Tables>,
        after: usize,
        stream: Option<&Bound<'_, PyAny>>,
    ) -> Result<Ticket> {
        let (part, rank) = (slf.get().part(slf.py(), job, blocks, stream)?, slf.clone().unbind());
        Ok(slf.get().background.run(move || rank.get().queue_restore(part, state.get(), after)))
    }

    /// Queues this rank's part of a job from `SharedLease.store`. Later work on the same stream may
    /// reuse the memory.
    #[pyo3(signature = (job, state, *, blocks=None, stream=None))]
    fn store(
        &self,
        py: Python<'_>,
        job: &[u8],
        state: &State,
        blocks: Option<Tables>,
        stream: Option<&Bound<'_, PyAny>>,
    ) -> Result<Ticket> {
        let part = self.part(py, job, blocks, stream)?;
        py.detach(|| self.queue_store(part, state))
    }

    /// Is to `store` as `restore_later` is to `restore`.
    #[pyo3(signature = (job, state, *, blocks=None, stream=None))]
    fn store_later(
        slf: &Bound<'_, Self>,
        job: &[u8],
        state: Py<State>,
        blocks: Option<Tables>,
        stream: Option<&Bound<'_, PyAny>>,
    ) -> Result<Ticket> {
        let (part, rank) = (slf.get().part(slf.py(), job, blocks, stream)?, slf.clone().unbind());
        Ok(slf.get().background.run(move || rank.get().queue_store(part, state.get())))
    }

    /// Blocks until its copies have run, and disconnects. Tickets that have not ended then fail.
    fn close(&self, py: Python<'_>) {
        py.detach(|| self.background.drain());
        self.rank.close(py);
    }

    fn __enter__(slf: Py<Self>) -> Py<Self> {
        slf
    }

    #[pyo3(signature = (*_exception))]
    fn __exit__(&self, py: Python<'_>, _exception: &Bound<'_, PyTuple>) {
        self.close(py);
    }
}

/// This rank's part of a job.
struct Part {
    job: Job,
    blocks: Option<Tables>,
    stream: Stream,
}

impl Rank {
    fn part(
        &self,
        py: Python<'_>,
        job: &[u8],
        blocks: Option<Tables>,
        stream: Option<&Bound<'_, PyAny>>,
    ) -> Result<Part> {
        Ok(Part {
            job: super::job(job)?,
            blocks,
            stream: device::stream(py, &self.device, stream)?,
        })
    }

    /// Call it without the GIL.
    fn queue_restore(&self, part: Part, state: &State, after: usize) -> Result<Ticket> {
        let transfer = Transfer::on(vec![part.stream], Some(state), part.blocks).after(after);
        let restored = self.rank.detached(|rank| {
            transfer.run(|place, streams| rank.restore(part.job, place, &streams[0]))
        })?;
        Ok(Ticket::reply(restored, Restored::from))
    }

    /// Call it without the GIL.
    fn queue_store(&self, part: Part, state: &State) -> Result<Ticket> {
        let transfer = Transfer::on(vec![part.stream], Some(state), part.blocks);
        let stored = self.rank.detached(|rank| {
            transfer.run(|place, streams| rank.store(part.job, place, &streams[0]))
        })?;
        Ok(Ticket::reply(stored, Stored::from))
    }
}
