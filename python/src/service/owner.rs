//! The thread that has a shared cache's index and tiers.

use std::path::PathBuf;

use memra_cache::service;
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use crate::arguments::{Seconds, Size, with_options};
use crate::error::Result;
use crate::handle::Handle;
use crate::tiers::Tiers;

/// A shared cache's index and tiers, served at the Unix socket `socket` by a thread that needs
/// neither a GPU nor the GIL. `memra-cache serve` runs the same thing alone.
///
/// Its first client gives it its layout. `job_timeout` is how many seconds a job may wait for its
/// ranks. The other keywords are `Cache`'s. Only this user may connect, and every client is trusted
/// with every tenant's bytes.
#[pyclass(frozen, module = "memra_llm")]
pub struct Owner(Handle<service::Owner>);

#[pymethods]
impl Owner {
    #[new]
    #[pyo3(signature = (
        socket, *, host, disk=None, disk_size=None, remote=None, eviction="adaptive", packing=None,
        tenant_share=None, io_timeout=None, job_timeout=None,
    ))]
    #[expect(clippy::too_many_arguments, reason = "they are Python's keywords")]
    fn new(
        py: Python<'_>,
        socket: PathBuf,
        host: Size,
        disk: Option<PathBuf>,
        disk_size: Option<Size>,
        remote: Option<String>,
        eviction: &str,
        packing: Option<bool>,
        tenant_share: Option<f64>,
        io_timeout: Option<Seconds>,
        job_timeout: Option<Seconds>,
    ) -> Result<Self> {
        let eviction = eviction.into();
        let tiers = Tiers { disk, disk_size, remote, eviction, packing, tenant_share, io_timeout };
        let builder = service::Owner::builder(socket, host.0).configure(tiers.checked()?);
        let builder = with_options!(builder, job_timeout(job_timeout.map(|time| time.0)));
        Ok(Self(Handle::new("owner", py.detach(|| builder.start())?)))
    }

    /// Whether it is still answering.
    #[getter]
    fn running(&self, py: Python<'_>) -> bool {
        self.0.quick(py, |owner| owner.is_running()).unwrap_or(false)
    }

    /// Disconnects every client, and blocks until the disk and remote tiers have what is in memory.
    fn close(&self, py: Python<'_>) -> Result<()> {
        let Some(owner) = self.0.take(py) else { return Ok(()) };
        Ok(py.detach(|| owner.close())?)
    }

    fn __enter__(slf: Py<Self>) -> Py<Self> {
        slf
    }

    #[pyo3(signature = (*_exception))]
    fn __exit__(&self, py: Python<'_>, _exception: &Bound<'_, PyTuple>) -> Result<()> {
        self.close(py)
    }
}
