//! Sampling batches on a device's stream.

mod abi;
mod backend;
mod batch;
mod builder;
mod cuda;
mod draws;
mod requests;
mod scratch;
mod twin;

use std::fmt;
use std::sync::Arc;

pub use batch::Batch;
pub use builder::Builder;
pub use draws::{Draw, Draws};
use memra_core::{Event, Stream};
use memra_pinned::wait::Completions;
use memra_tensor::View;
use parking_lot::Mutex;

use self::abi::{Delivery, Ledger};
use self::backend::Backend;
use self::cuda::Kernels;
use self::draws::Mailboxes;
use self::scratch::{Buffer, Scratch};
use self::twin::Twin;
use crate::{Error, Result, Ticket};

/// Draws a batch of tokens at a time on one stream, of a GPU or of the host.
///
/// It keeps a request in each of its slots: settings, bias, position and penalty counts, all on the
/// device. A draw moves them on there, so a decode loop uploads nothing and can be replayed from a
/// CUDA graph. The sampler must outlive such a graph's replays.
///
/// A draw allocates nothing, unless the results of more than four are held at once. Dropping the
/// sampler waits for its stream.
pub struct Sampler {
    sizes: Builder,
    stream: Stream,
    /// Before the kernels: dropping it waits for the stream, so they are idle when unloaded.
    scratch: Scratch,
    backend: Backend,
    completions: Completions,
    mailboxes: Mailboxes,
    /// Room for `arrange` to note the slots that it was given.
    listed: Vec<bool>,
    /// Whether the order on the device has each slot once.
    arranged: bool,
}

impl Sampler {
    /// Starts on a sampler for a vocabulary of this many tokens.
    pub fn builder(vocabulary: usize) -> Builder {
        Builder::new(vocabulary)
    }

    fn new(sizes: Builder, stream: &Stream) -> Result<Self> {
        stream.refuse_capture("build a sampler")?;
        let device = stream.device();
        let (spill_bytes, backend) = if device.is_cuda() {
            let kernels = Kernels::load(device, &sizes)?;
            (kernels.spill_bytes(), Backend::Cuda(kernels))
        } else {
            (0, Backend::Host(Arc::new(Mutex::new(Twin::new(sizes.vocabulary)))))
        };
        let mut sampler = Self {
            sizes,
            stream: stream.clone(),
            scratch: Scratch::new(&sizes, spill_bytes, stream)?,
            backend,
            completions: Completions::new(device)?,
            mailboxes: Mailboxes::new(&sizes, device)?,
            listed: vec![false; sizes.slots],
            arranged: false,
        };
        sampler.arrange(&[])?;
        stream.synchronize()?;
        Ok(sampler)
    }

    /// Queues a draw and the delivery of its results to the host: [`queue`](Self::queue), then
    /// [`read`](Self::read). If only the delivery fails, `read` can still get them.
    ///
    /// `stream` is the one that the logits are ordered on, and must be the sampler's own.
    pub fn sample(&mut self, batch: Batch<'_>, stream: &Stream) -> Result<Ticket<Draws>> {
        let argument = self.resolve(stream, &batch)?;
        self.stream.refuse_capture("deliver results")?;
        let ticket = self.launch(argument).and_then(|()| self.read());
        let event = ticket.as_ref().ok().map(|ticket| ticket.completions()[0].event());
        self.fence(&batch, event)?;
        ticket
    }

    /// Queues a draw whose results stay on the device, in [`tokens`](Self::tokens). Does not wait.
    ///
    /// This is the one call that can be captured in a CUDA graph. The batch's memory must then
    /// outlive the replays.
    pub fn queue(&mut self, batch: Batch<'_>, stream: &Stream) -> Result<()> {
        let argument = self.resolve(stream, &batch)?;
        if stream.is_capturing()? {
            return self.launch(argument);
        }
        let launched = self.launch(argument);
        self.fence(&batch, None)?;
        launched
    }

    /// Queues the delivery of the last draw's results to the host, whether that draw was queued
    /// directly or replayed. Poll the ticket, wait for it, or `.await` it.
    pub fn read(&mut self) -> Result<Ticket<Draws>> {
        self.stream.refuse_capture("deliver results")?;
        let mailbox = self.mailboxes.take(self.stream.device())?;
        let abi::Batch { ledger, outcomes, leaders, .. } = self.scratch.template;
        let delivered = self.completions.written_by(&self.stream, |word| {
            let delivery = Delivery { ledger, outcomes, leaders, mailbox: mailbox.address(), word };
            // SAFETY: the mailbox fits the largest batch, and is held until the delivery has run.
            unsafe { self.backend.deliver(&self.stream, delivery) }.map_err(Error::from)
        });
        let delivered = delivered.inspect_err(|_| {
            if self.stream.synchronize().is_err() {
                std::mem::forget(mailbox.clone());
            }
        })?;
        Ok(Ticket::new([delivered], |outcome| match outcome {
            // SAFETY: the delivery has run, and the sampler queues no other while this is held.
            Ok(()) => Ok(unsafe { Draws::new(mailbox) }),
            Err(error) => {
                std::mem::forget(mailbox);
                Err(error.into())
            }
        }))
    }

    /// The last draw's next token for each request, as `u32`, for later work on the sampler's
    /// stream. The address never changes, and entries past the batch are left as they were.
    ///
    /// A row that failed has token 0, so that a lookup by it stays in bounds. Only
    /// [`read`](Self::read) tells that it failed.
    pub fn tokens(&self) -> View<'_> {
        self.scratch.words(Buffer::Tokens)
    }

    /// Like [`tokens`](Self::tokens), with the number of drafts that each request accepted.
    pub fn accepted(&self) -> View<'_> {
        self.scratch.words(Buffer::Accepted)
    }

    /// How many rows have been drawn, replays included. Blocks until the stream is idle.
    pub fn rows_drawn(&self) -> Result<u64> {
        self.stream.refuse_capture("count draws")?;
        let words = self.scratch.words(Buffer::Ledger).download::<u32>(&self.stream)?;
        Ok(bytemuck::pod_read_unaligned::<Ledger>(bytemuck::cast_slice(&words)).draws)
    }

    /// Checks the guard words around each of the sampler's device buffers. Blocks until the stream
    /// is idle.
    pub fn check_guards(&self) -> Result<()> {
        self.stream.refuse_capture("check the guards")?;
        self.scratch.check_guards()
    }

    fn resolve(&self, stream: &Stream, batch: &Batch<'_>) -> Result<abi::Batch> {
        if stream.id() != self.stream.id() {
            return Err(Error::WrongStream { expected: self.stream.id(), actual: stream.id() });
        }
        if !self.arranged {
            return Err(Error::Unarranged);
        }
        let mut argument = self.scratch.template;
        batch.resolve(&self.sizes, stream.device(), &mut argument)?;
        Ok(argument)
    }

    fn launch(&self, argument: abi::Batch) -> Result<()> {
        // SAFETY: the batch was checked. Its memory is fenced before the caller gets it back, or
        // is vouched for by whoever replays the capture.
        Ok(unsafe { self.backend.batch(&self.stream, argument) }?)
    }

    /// Keeps the batch's memory from the host until what is queued has run.
    fn fence(&self, batch: &Batch<'_>, event: Option<&Event>) -> Result<()> {
        let roots = batch.roots().chain([self.scratch.root.keep_alive()]);
        match event.cloned().map_or_else(|| self.stream.record(), Ok) {
            Ok(event) => roots.for_each(|root| root.fence(&event)),
            Err(_) => {
                self.stream.synchronize().inspect_err(|_| roots.for_each(std::mem::forget))?
            }
        }
        Ok(())
    }
}

impl fmt::Debug for Sampler {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Sampler")
            .field("stream", &self.stream)
            .field("sizes", &self.sizes)
            .finish_non_exhaustive()
    }
}
