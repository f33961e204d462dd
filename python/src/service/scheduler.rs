//! The client that looks prompts up.

use std::convert::identity;
use std::path::PathBuf;

use memra_cache::{Model, service};
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};

use super::background::Background;
use super::{CacheEvents, SharedLease};
use crate::arguments::{Digest, Ids, Seconds};
use crate::error::Result;
use crate::handle::Handle;
use crate::layout::Layout;
use crate::results::Probe;
use crate::scope::Scope;
use crate::stats;
use crate::ticket::Ticket;

/// An engine's scheduler, as a client of the shared cache at `socket`. It needs no GPU.
///
/// It waits at most `wait` seconds for an owner to start there. A call blocks for a round trip. While
/// the owner is gone, lookups miss and other calls raise `TryLaterError`, until it has reconnected
/// by itself.
#[pyclass(frozen, module = "memra_llm")]
pub struct Scheduler {
    scheduler: Handle<service::Scheduler>,
    background: Background,
}

#[pymethods]
impl Scheduler {
    #[new]
    #[pyo3(signature = (socket, layout, *, wait=None))]
    fn new(
        py: Python<'_>,
        socket: PathBuf,
        layout: &Layout,
        wait: Option<Seconds>,
    ) -> Result<Self> {
        let wait = wait.map(|time| time.0).unwrap_or_default();
        let scheduler = py.detach(|| service::Scheduler::connect(socket, &layout.0, wait))?;
        Ok(Self {
            scheduler: Handle::new("scheduler", scheduler),
            background: Background::start()?,
        })
    }

    /// Whether the owner is answering.
    #[getter]
    fn connected(&self, py: Python<'_>) -> bool {
        self.scheduler.quick(py, |scheduler| scheduler.is_connected()).unwrap_or(false)
    }

    /// The scope for a model. All clients that give the same three values share their state.
    #[pyo3(signature = (name, fingerprint, *, layout_version=0))]
    fn scope(
        &self,
        py: Python<'_>,
        name: String,
        fingerprint: Digest,
        layout_version: u32,
    ) -> Result<Scope> {
        let model = Model::new(name).with_fingerprint(fingerprint.0);
        self.call(py, |scheduler| scheduler.scope(model.with_layout_version(layout_version)))
            .map(Scope)
    }

    /// Like `Cache.lookup`.
    #[pyo3(signature = (scope, tokens, *, remote_timeout=None))]
    fn lookup(
        &self,
        py: Python<'_>,
        scope: &Scope,
        tokens: Ids,
        remote_timeout: Option<Seconds>,
    ) -> Result<SharedLease> {
        let lease = self.call(py, |scheduler| match remote_timeout {
            Some(timeout) => scheduler.lookup_remote(&scope.0, &tokens.0, timeout.0),
            None => scheduler.lookup(&scope.0, &tokens.0),
        });
        Ok(SharedLease::new(lease?, self.background.clone()))
    }

    /// What `lookup` would find now. It pins nothing and counts nothing.
    fn probe(&self, py: Python<'_>, scope: &Scope, tokens: Ids) -> Result<Probe> {
        self.call(py, |scheduler| scheduler.probe(&scope.0, &tokens.0)).map(Probe::from)
    }

    /// Starts writing what memory has of `tokens` to the remote tier. The ticket tells how many
    /// tokens that then has.
    fn share(&self, py: Python<'_>, scope: &Scope, tokens: Ids) -> Result<Ticket> {
        let shared = self.call(py, |scheduler| scheduler.share(&scope.0, &tokens.0))?;
        Ok(Ticket::reply(shared, identity))
    }

    /// Gives up a job that will not reach the ranks, so that what it holds is free at once.
    fn cancel(&self, py: Python<'_>, job: &[u8]) -> Result<()> {
        let job = super::job(job)?;
        self.call(py, |scheduler| {
            scheduler.cancel(job);
            Ok(())
        })
    }

    /// Like `Cache.stats`, for the whole cache and all its clients.
    fn stats<'py>(&self, py: Python<'py>) -> Result<Bound<'py, PyDict>> {
        let stats = self.call(py, |scheduler| scheduler.admin().stats())?;
        Ok(stats::to_dict(py, &stats)?)
    }

    /// The events since the last call. They are a snapshot the first time, after a reconnection, and
    /// after a gap.
    fn take_events(&self, py: Python<'_>) -> Result<CacheEvents> {
        let (taken, layout) = self.call(py, |scheduler| {
            Ok((scheduler.admin().take_events()?, scheduler.layout().clone()))
        })?;
        Ok(CacheEvents::new(py, taken, &layout)?)
    }

    /// Like `Cache.flush`. It does not wait for jobs that ranks have yet to finish.
    fn flush(&self, py: Python<'_>) -> Result<()> {
        self.call(py, |scheduler| scheduler.admin().flush())
    }

    /// Drops everything of one tenant's, in every tier.
    fn purge(&self, py: Python<'_>, tenant: &str) -> Result<()> {
        self.call(py, |scheduler| scheduler.admin().purge(tenant))
    }

    /// Drops everything in the host tier, or with `all_tiers` in every tier, for every client.
    #[pyo3(signature = (*, all_tiers=false))]
    fn clear(&self, py: Python<'_>, all_tiers: bool) -> Result<()> {
        self.call(py, |scheduler| {
            if all_tiers { scheduler.admin().clear_all() } else { scheduler.admin().clear() }
        })
    }

    /// Disconnects, once its leases are closed too.
    fn close(&self, py: Python<'_>) {
        self.scheduler.close(py);
    }

    fn __enter__(slf: Py<Self>) -> Py<Self> {
        slf
    }

    #[pyo3(signature = (*_exception))]
    fn __exit__(&self, py: Python<'_>, _exception: &Bound<'_, PyTuple>) {
        self.close(py);
    }
}

impl Scheduler {
    /// Makes a call without the GIL, and on a clone, so that one that waits holds up no other.
    fn call<R: Send>(
        &self,
        py: Python<'_>,
        call: impl FnOnce(&service::Scheduler) -> memra_cache::Result<R> + Send,
    ) -> Result<R> {
        let scheduler = self.scheduler.quick(py, |scheduler| scheduler.clone())?;
        Ok(py.detach(move || call(&scheduler))?)
    }
}
