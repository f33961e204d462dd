//! A scheduler's hold on a hit, and the jobs that it makes of it.

use std::collections::HashMap;

use memra_cache::service::{self, Job};
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use super::background::Background;
use crate::arguments::Ids;
use crate::error::Result;
use crate::handle::Handle;
use crate::results::{Restored, Stored, status_name};
use crate::ticket::Ticket;

/// The bytes of each state or logits plane, by name.
type Sizes = HashMap<String, usize>;

/// A `Lease` in a shared cache. It copies nothing itself: it makes jobs, to be sent to every `Rank`.
///
/// `truncate`, `restore` and `store` block for a round trip to the owner.
#[pyclass(frozen, module = "memra_llm")]
pub struct SharedLease {
    lease: Handle<service::Lease>,
    background: Background,
}

impl SharedLease {
    pub(super) fn new(lease: service::Lease, background: Background) -> Self {
        Self { lease: Handle::new("lease", lease), background }
    }

    /// Call it without the GIL.
    fn offer(
        &self,
        tokens: &[u32],
        checkpoint: Option<Sizes>,
        reply_tokens: usize,
    ) -> Result<(Option<[u8; 16]>, Ticket)> {
        let (job, stored) = self.lease.detached(|lease| {
            lease.set_reply_tokens(reply_tokens);
            Ok(match checkpoint {
                Some(sizes) => {
                    lease.store_with_checkpoint(tokens, |plane| sizes.get(plane.name()).copied())
                }
                None => lease.store(tokens),
            }?)
        })?;
        Ok((job.map(Job::to_bytes), Ticket::reply(stored, Stored::from)))
    }
}

#[pymethods]
impl SharedLease {
    /// The length of the hit. It can change until its load has ended.
    #[getter]
    fn tokens(&self, py: Python<'_>) -> Result<usize> {
        self.lease.quick(py, |lease| lease.tokens())
    }

    /// Like `Lease.poll`. It takes no round trip.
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

    /// Cuts the lease to its longest hit of at most `tokens`, and returns that length. That is 0 if
    /// the owner has gone.
    fn truncate(&self, py: Python<'_>, tokens: usize) -> Result<usize> {
        self.lease.blocking(py, |lease| Ok(lease.truncate(tokens)))
    }

    /// Like `Lease.plan_checkpoints`.
    #[pyo3(signature = (*, dropped_suffix=0))]
    fn plan_checkpoints(&self, py: Python<'_>, dropped_suffix: usize) -> Result<Vec<usize>> {
        self.lease.quick(py, |lease| lease.plan_checkpoints(dropped_suffix))
    }

    /// The job that restores the hit beyond its first `after` tokens, and a ticket for the verdict
    /// over all ranks. The job keeps the hit even if the lease is closed.
    ///
    /// It raises `TryLaterError` while `poll` would give `"loading"`.
    #[pyo3(signature = (*, after=0))]
    fn restore(&self, py: Python<'_>, after: usize) -> Result<([u8; 16], Ticket)> {
        let (job, restored) = self.lease.blocking(py, |lease| Ok(lease.restore(after)?))?;
        Ok((job.to_bytes(), Ticket::reply(restored, Restored::from)))
    }

    /// The job that stores the whole pages of `tokens` that the cache lacks, and a ticket for the
    /// result. They show once every rank has stored its part.
    ///
    /// The job is `None` if there is nothing to copy, and the ticket is then done. Its `tokens` tell
    /// pages that are cached from those that found no room, are still being stored or were purged.
    ///
    /// With `checkpoint`, it also stores one at their end. That gives the size in bytes of each
    /// state or logits plane by name, so it is `{}` for windows alone. The eviction policy learns
    /// from `reply_tokens`, the length of the prompt's reply.
    #[pyo3(signature = (tokens, *, checkpoint=None, reply_tokens=0))]
    fn store(
        &self,
        py: Python<'_>,
        tokens: Ids,
        checkpoint: Option<Sizes>,
        reply_tokens: usize,
    ) -> Result<(Option<[u8; 16]>, Ticket)> {
        py.detach(|| self.offer(&tokens.0, checkpoint, reply_tokens))
    }

    /// Makes the call `store` on a thread of the scheduler's, and returns at once with a ticket for
    /// what that returns.
    #[pyo3(signature = (tokens, *, checkpoint=None, reply_tokens=0))]
    fn store_later(
        slf: &Bound<'_, Self>,
        tokens: Ids,
        checkpoint: Option<Sizes>,
        reply_tokens: usize,
    ) -> Ticket {
        let lease = slf.clone().unbind();
        slf.get().background.run(move || lease.get().offer(&tokens.0, checkpoint, reply_tokens))
    }

    /// Lets the hit be evicted, once its jobs have ended.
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
