//! The cache itself.

use std::collections::BTreeMap;
use std::path::PathBuf;

use memra_cache::{Model, Pool};
use memra_tensor::dlpack::Tensor;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};

use crate::arguments::{Digest, Ids, Seconds, Size, Tables, with_options};
use crate::error::{Result, invalid};
use crate::handle::Handle;
use crate::layout::Layout;
use crate::lease::Lease;
use crate::results::{Probe, Stored};
use crate::scope::Scope;
use crate::state::{State, Transfer};
use crate::ticket::Ticket;
use crate::tiers::Tiers;
use crate::{device, stats, tensor};

/// A prefix cache over device memory, pinned host memory, a disk and a remote store.
///
/// `device_size`, `host` and `disk_size` are the tiers' budgets, in bytes or as text like `"64GiB"`.
/// `disk` is a folder that is this cache's alone until it is closed, and `remote` a Redis URL. Both
/// are read through the host tier. `tenant_share` is the most of each tier that a tenant may have,
/// and `io_timeout` bounds a load from the disk, in seconds.
///
/// `pool` makes a paged engine's blocks the device tier: a tensor for each plane that has rows and
/// no window, whose first axis is the block. The engine may then touch only the blocks of its open
/// `BlockTable`s, on the streams that it gives them.
///
/// Any thread may use it. Calls that move bytes queue their work on `stream`, which is PyTorch's
/// current one by default, and return a `Ticket`.
#[pyclass(frozen, module = "memra_llm")]
pub struct Cache {
    layout: memra_cache::Layout,
    cache: Handle<memra_cache::Cache>,
}

#[pymethods]
impl Cache {
    #[new]
    #[pyo3(signature = (
        layout, *, device_size=None, host=None, disk=None, disk_size=None, remote=None, pool=None,
        eviction="adaptive", packing=None, staging=None, tenant_share=None, io_timeout=None,
    ))]
    #[expect(clippy::too_many_arguments, reason = "they are Python's keywords")]
    fn new(
        py: Python<'_>,
        layout: &Layout,
        device_size: Option<Size>,
        host: Option<Size>,
        disk: Option<PathBuf>,
        disk_size: Option<Size>,
        remote: Option<String>,
        pool: Option<Vec<Bound<'_, PyAny>>>,
        eviction: &str,
        packing: Option<bool>,
        staging: Option<Size>,
        tenant_share: Option<f64>,
        io_timeout: Option<Seconds>,
    ) -> Result<Self> {
        let layout = layout.0.clone();
        if device_size.is_some() && pool.is_some() {
            return Err(invalid(
                "give `device_size` or `pool`, not both: a pool is the device tier",
            ));
        }
        let tiers = Tiers {
            disk,
            disk_size,
            remote,
            eviction: eviction.into(),
            packing,
            tenant_share,
            io_timeout,
        };
        let builder = with_options!(
            tiers.checked()?(memra_cache::Cache::builder(&layout))?,
            device_budget(device_size.map(|size| size.0)),
            host_budget(host.map(|size| size.0)),
            pool(pool.map(|tensors| register(&layout, &tensors)).transpose()?),
            staging(staging.map(|size| size.0)),
        );
        Ok(Self { layout, cache: Handle::new("cache", py.detach(|| builder.build())?) })
    }

    /// The layout that it was built for.
    #[getter]
    fn layout(&self) -> Layout {
        Layout(self.layout.clone())
    }

    /// Gives the scope for a model whose weights have just been loaded. Earlier scopes of that name
    /// miss from now on.
    ///
    /// The disk and remote tiers need a `fingerprint` that changes whenever the weights do. Raise
    /// `layout_version` when the planes' bytes change their meaning.
    #[pyo3(signature = (name, fingerprint=None, *, layout_version=0, rank=0))]
    fn load_model(
        &self,
        py: Python<'_>,
        name: String,
        fingerprint: Option<Digest>,
        layout_version: u32,
        rank: u32,
    ) -> Result<Scope> {
        let model = Model::new(name).with_layout_version(layout_version).with_rank(rank);
        let model = with_options!(model, with_fingerprint(fingerprint.map(|digest| digest.0)));
        self.call(py, |cache| cache.load_model(model)).map(Scope)
    }

    /// Finds the longest hit for `tokens`, and leases it. A miss is a lease of no tokens.
    ///
    /// It never waits. With `remote_timeout`, it also asks the remote tier for that many seconds.
    /// What that delivers joins the hit once `Lease.poll` or `Lease.wait` has seen the load end.
    #[pyo3(signature = (scope, tokens, *, remote_timeout=None))]
    fn lookup(
        &self,
        py: Python<'_>,
        scope: &Scope,
        tokens: Ids,
        remote_timeout: Option<Seconds>,
    ) -> Result<Lease> {
        let lease = self.call(py, |cache| match remote_timeout {
            Some(timeout) => cache.lookup_remote(&scope.0, &tokens.0, timeout.0),
            None => cache.lookup(&scope.0, &tokens.0),
        })?;
        Ok(Lease::new(&self.layout, lease))
    }

    /// What `lookup` would find now. It pins nothing and counts nothing.
    fn probe(&self, py: Python<'_>, scope: &Scope, tokens: Ids) -> Result<Probe> {
        self.call(py, |cache| cache.probe(&scope.0, &tokens.0)).map(Probe::from)
    }

    /// Starts bringing a hit from the disk and remote tiers to the host, for a later `lookup`. The
    /// remote tier is given up on after `timeout` seconds.
    #[pyo3(signature = (scope, tokens, *, timeout))]
    fn prefetch(&self, py: Python<'_>, scope: &Scope, tokens: Ids, timeout: Seconds) -> Result<()> {
        self.call(py, |cache| cache.prefetch(&scope.0, &tokens.0, timeout.0).map(drop))
    }

    /// Queues storing the whole pages of `tokens` that the cache lacks, and a checkpoint if its
    /// planes are bound. `Lease.store` does the same without matching the whole context again.
    ///
    /// The eviction policy learns from `reply_tokens`, the length of the prompt's reply.
    #[pyo3(signature = (scope, tokens, state, *, blocks=None, reply_tokens=0, stream=None))]
    #[expect(clippy::too_many_arguments, reason = "they are Python's keywords")]
    fn store(
        &self,
        py: Python<'_>,
        scope: &Scope,
        tokens: Ids,
        state: &State,
        blocks: Option<Tables>,
        reply_tokens: usize,
        stream: Option<&Bound<'_, PyAny>>,
    ) -> Result<Ticket> {
        let transfer = Transfer::new(py, &self.layout, Some(state), blocks, stream)?
            .reply_tokens(reply_tokens);
        let ticket = self.call(py, |cache| {
            transfer.run(|place, streams| cache.store(&scope.0, &tokens.0, place, streams))
        })?;
        Ok(Ticket::new(ticket, Stored::from))
    }

    /// Starts writing what memory has of `tokens` to the remote tier. The ticket tells how many
    /// tokens that then has.
    fn share(&self, py: Python<'_>, scope: &Scope, tokens: Ids) -> Result<Ticket> {
        self.call(py, |cache| cache.share(&scope.0, &tokens.0)).map(Ticket::sharing)
    }

    /// Blocks until the disk and remote tiers have everything that is in memory. It raises
    /// `TryLaterError` if one could not take it all.
    fn flush(&self, py: Python<'_>) -> Result<()> {
        self.call(py, |cache| cache.flush())
    }

    /// Drops everything of one tenant's, in every tier.
    fn purge(&self, py: Python<'_>, tenant: &str) -> Result<()> {
        self.call(py, |cache| cache.purge(tenant))
    }

    /// Drops everything in the device and host tiers, or with `all_tiers` in every tier.
    #[pyo3(signature = (*, all_tiers=false))]
    fn clear(&self, py: Python<'_>, all_tiers: bool) -> Result<()> {
        self.call(py, |cache| {
            cache.clear();
            if all_tiers { cache.clear_all() } else { Ok(()) }
        })
    }

    /// How many of the pool's blocks a table could grow by now.
    #[getter]
    fn free_blocks(&self, py: Python<'_>) -> Result<usize> {
        self.cache.quick(py, |cache| cache.free_blocks())
    }

    /// The counters now, with each tier's under `"device"`, `"host"`, `"disk"` and `"remote"`.
    fn stats<'py>(&self, py: Python<'py>) -> Result<Bound<'py, PyDict>> {
        let stats = self.call(py, |cache| Result::Ok(cache.stats()))?;
        Ok(stats::to_dict(py, &stats)?)
    }

    /// All the figures, histograms included, in Prometheus's text format.
    #[pyo3(signature = (labels=None))]
    fn prometheus(
        &self,
        py: Python<'_>,
        labels: Option<BTreeMap<String, String>>,
    ) -> Result<String> {
        let labels: Vec<_> = labels.iter().flatten().map(|(k, v)| (&**k, &**v)).collect();
        self.call(py, |cache| cache.stats().to_prometheus_with(&labels))
    }

    /// Flushes the cache and gives it up. It is closed even if the `flush` raises. Its memory and
    /// folder are free once its leases and tables are closed too.
    fn close(&self, py: Python<'_>) -> Result<()> {
        let Some(cache) = self.cache.take(py) else { return Ok(()) };
        Ok(py.detach(move || cache.flush())?)
    }

    fn __enter__(slf: Py<Self>) -> Py<Self> {
        slf
    }

    #[pyo3(signature = (*_exception))]
    fn __exit__(&self, py: Python<'_>, _exception: &Bound<'_, PyTuple>) -> Result<()> {
        self.close(py)
    }
}

impl Cache {
    /// Makes a call without the GIL, and on a clone, so that one that waits holds up no other.
    fn call<R: Send, E: Into<crate::error::Error>>(
        &self,
        py: Python<'_>,
        call: impl FnOnce(&memra_cache::Cache) -> std::result::Result<R, E> + Send,
    ) -> Result<R> {
        let cache = self.cache.quick(py, |cache| cache.clone())?;
        py.detach(move || call(&cache).map_err(Into::into))
    }
}

fn register(layout: &memra_cache::Layout, objects: &[Bound<'_, PyAny>]) -> Result<Pool> {
    let planes: Vec<_> = layout.planes().iter().filter(|plane| plane.is_paged()).collect();
    if objects.len() != planes.len() {
        let (given, needed) = (objects.len(), planes.len());
        return Err(invalid(format!("{given} tensors were given for {needed} paged planes")));
    }
    let tensors = objects.iter().zip(planes).map(|(object, plane)| {
        tensor::import(object, &device::stream(object.py(), plane.device(), None)?)
    });
    let mut tensors = tensors.collect::<Result<Vec<_>>>()?;
    let views =
        tensors.iter_mut().map(Tensor::view_mut).collect::<memra_tensor::Result<Vec<_>>>()?;
    // SAFETY: the pool keeps the memory allocated. The rules for touching it are in `Cache`'s
    // docstring, and Rust holds no reference to the elements.
    Ok(unsafe { Pool::register(layout, views)? })
}
