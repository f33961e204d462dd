//! Queues a kernel on a GPU, or its Rust twin on the host.
//!
//! Every method is unsafe for one reason: the addresses in its argument must be valid for what the
//! argument says, and free of races, until the work has run.

use std::sync::Arc;

use memra_core::{Result, Stream};
use parking_lot::Mutex;

use super::abi::{Batch, Delivery, Update};
use super::cuda::Kernels;
use super::twin::{self, Twin};

const THREADS: usize = 256;

#[derive(Debug)]
pub(super) enum Backend {
    Cuda(Kernels),
    Host(Arc<Mutex<Twin>>),
}

impl Backend {
    /// Queues a batch. Only its last kernel moves requests, so a failure leaves them as they were.
    pub(super) unsafe fn batch(&self, stream: &Stream, batch: Batch) -> Result<()> {
        let kernels = match self {
            Self::Cuda(kernels) => kernels,
            Self::Host(twin) => {
                let twin = twin.clone();
                // SAFETY: the caller vouches for the addresses.
                return stream.run_on_host(move |_| unsafe { twin.lock().batch(&batch) });
            }
        };
        let batch = Batch { table_size: kernels.table_size as u32, ..batch };
        let rows = batch.shape().rows();
        if rows == 0 {
            // SAFETY: the ledger starts with the last batch's shape.
            return unsafe { stream.fill(batch.ledger, 0, size_of_val(&batch.shape())) };
        }
        let teams = kernels.teams(rows);
        // SAFETY: the kernels take a `Batch`, and the caller vouches for its addresses.
        unsafe {
            if batch.reported != 0 {
                stream.launch(&kernels.describe, teams, &Batch { distributions: 0, ..batch })?;
            }
            if batch.distributions != 0 {
                stream.launch(&kernels.describe, teams, &Batch { raw: 0, top_n: 0, ..batch })?;
            }
            stream.launch(&kernels.draw, teams, &batch)?;
            if batch.rows_per_request > 1 {
                let shape = kernels.blocks((batch.requests as usize).div_ceil(32), 32);
                stream.launch(&kernels.accept, shape, &batch)?;
            }
        }
        Ok(())
    }

    pub(super) unsafe fn deliver(&self, stream: &Stream, delivery: Delivery) -> Result<()> {
        // SAFETY: the kernel takes a `Delivery`, and the caller vouches for its addresses.
        unsafe {
            match self {
                Self::Cuda(cuda) => {
                    stream.launch(&cuda.deliver, cuda.blocks(1, THREADS), &delivery)
                }
                Self::Host(_) => stream.run_on_host(move |_| twin::deliver(&delivery)),
            }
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
