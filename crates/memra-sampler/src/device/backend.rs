//! Queues a kernel on a GPU, or its Rust twin on the host.
//!
//! Every method that queues is unsafe for one reason: the addresses in its argument must be valid
//! for what the argument says, and free of races, until the work has run.

use std::sync::Arc;

use memra_core::{Device, Result, Stream};
use parking_lot::Mutex;

use super::abi::{Batch, Delivery, Results, Scoring, Shape, Update};
use super::cuda::{Kernels, Limits};
use super::twin::{self, Twin};

const THREADS: usize = 256;

#[derive(Debug)]
pub(super) enum Backend {
    Cuda(Kernels),
    Host(Arc<Mutex<Twin>>),
}

impl Backend {
    pub(super) fn new(device: &Device, limits: Limits) -> Result<Self> {
        Ok(match device.is_cuda() {
            true => Self::Cuda(Kernels::load(device, limits)?),
            false => Self::Host(Arc::new(Mutex::new(Twin::new(limits.vocabulary)))),
        })
    }

    /// The device memory that the kernels need for their tables.
    pub(super) fn spill_bytes(&self) -> usize {
        if let Self::Cuda(kernels) = self { kernels.spill_bytes() } else { 0 }
    }

    /// Queues a batch. Only its last kernel moves requests, so a failure leaves them as they were.
    pub(super) unsafe fn batch(&self, stream: &Stream, batch: Batch) -> Result<()> {
        let Shape { requests, rows_per_request, .. } = batch.shape;
        // SAFETY: the kernels take a `Batch`, and the caller vouches for its addresses.
        unsafe {
            match self {
                Self::Host(twin) => {
                    let twin = twin.clone();
                    stream.run_on_host(move |_| twin.lock().batch(&batch))
                }
                Self::Cuda(_) if requests == 0 => record_no_rows(stream, batch.ledger),
                Self::Cuda(cuda) => {
                    stream.launch(&cuda.draw, cuda.teams(batch.shape.rows()), &batch)?;
                    if rows_per_request == 1 {
                        return Ok(());
                    }
                    let shape = cuda.blocks((requests as usize).div_ceil(32), 32);
                    stream.launch(&cuda.accept, shape, &batch)
                }
            }
        }
    }

    pub(super) unsafe fn score(&self, stream: &Stream, scoring: Scoring) -> Result<()> {
        let rows = scoring.shape.requests as usize;
        // SAFETY: the kernel takes a `Scoring`, and the caller vouches for its addresses.
        unsafe {
            match self {
                Self::Host(twin) => {
                    let twin = twin.clone();
                    stream.run_on_host(move |_| twin.lock().score(&scoring))
                }
                Self::Cuda(_) if rows == 0 => record_no_rows(stream, scoring.ledger),
                Self::Cuda(cuda) => stream.launch(&cuda.score, cuda.singles(rows), &scoring),
            }
        }
    }

    pub(super) unsafe fn deliver(
        &self,
        stream: &Stream,
        results: Results,
        delivery: Delivery,
    ) -> Result<()> {
        // SAFETY: the kernels take a `Delivery`, and the caller vouches for its addresses.
        unsafe {
            let Self::Cuda(cuda) = self else {
                return stream.run_on_host(move |_| twin::deliver(results, &delivery));
            };
            let kernel = match results {
                Results::Draws => &cuda.deliver_draws,
                Results::Scores => &cuda.deliver_scores,
            };
            stream.launch(kernel, cuda.blocks(1, THREADS), &delivery)
        }
    }

    pub(super) unsafe fn update(&self, stream: &Stream, update: Update) -> Result<()> {
        // SAFETY: the kernel takes an `Update`, and the caller vouches for its addresses.
        unsafe {
            match self {
                Self::Cuda(cuda) => stream.launch(&cuda.update, cuda.blocks(1, THREADS), &update),
                Self::Host(_) => stream.run_on_host(move |_| twin::update(&update)),
            }
        }
    }
}

/// A launch needs a block, so an empty batch clears the shape at the start of its ledger instead.
unsafe fn record_no_rows(stream: &Stream, ledger: u64) -> Result<()> {
    // SAFETY: the caller vouches for the ledger.
    unsafe { stream.fill(ledger, 0, size_of::<Shape>()) }
}
