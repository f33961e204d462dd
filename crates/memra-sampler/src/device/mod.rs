//! Sampling and scoring batches on a device's stream.

mod abi;
mod backend;
mod batch;
mod buffers;
mod builder;
mod cuda;
mod draws;
mod matrix;
mod outbox;
mod requests;
mod scorer;
mod scratch;
mod twin;

use std::fmt;

pub use batch::Batch;
pub use builder::Builder;
pub use draws::{Draw, Draws};
use memra_core::{DType, Stream};
use memra_tensor::{KeepAlive, View};
pub use scorer::{MAX_SCORED, RowScores, Scorer, ScorerBuilder, Scores, Scoring};

use self::abi::{Ledger, Results};
use self::backend::Backend;
use self::buffers::Buffer;
use self::cuda::Limits;
use self::outbox::Outbox;
use self::scratch::Scratch;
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
    /// Before the kernels: dropping it waits for the stream, so they are idle when unloaded.
    scratch: Scratch,
    /// The part of a batch's argument that never changes.
    template: abi::Batch,
    backend: Backend,
    outbox: Outbox,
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
        let limits = Limits {
            vocabulary: sizes.vocabulary,
            max_rows: sizes.max_rows(),
            fixed: sizes.launch,
        };
        let backend = Backend::new(stream.device(), limits)?;
        let (scratch, template) = buffers::allocate(&sizes, backend.spill_bytes(), stream)?;
        let mut sampler = Self {
            sizes,
            scratch,
            template,
            backend,
            outbox: Outbox::new(stream, Results::Draws, sizes.largest_batch())?,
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
        self.outbox.stream.refuse_capture("deliver results")?;
        let ticket = self.launch(argument).and_then(|()| self.read());
        self.outbox.fence(self.roots(&batch), ticket.as_ref().ok())?;
        ticket
    }

    /// Queues a draw whose results stay on the device, in [`tokens`](Self::tokens). Does not wait.
    ///
    /// This is the one call that can be captured in a CUDA graph. The batch's memory must then
    /// outlive the replays.
    pub fn queue(&mut self, batch: Batch<'_>, stream: &Stream) -> Result<()> {
        let argument = self.resolve(stream, &batch)?;
        self.outbox.queue(self.roots(&batch), || self.launch(argument))
    }

    /// Queues the delivery of the last draw's results to the host, whether that draw was queued
    /// directly or replayed. Poll the ticket, wait for it, or `.await` it.
    pub fn read(&mut self) -> Result<Ticket<Draws>> {
        let abi::Batch { ledger, outcomes, leaders, .. } = self.template;
        // SAFETY: the addresses are the scratch's, and every batch was checked against its sizes.
        unsafe { self.outbox.deliver(&self.backend, ledger, [outcomes, leaders, 0, 0], Draws) }
    }

    /// The last draw's next token for each request, as `u32`, for later work on the sampler's
    /// stream. The address never changes, and entries past the batch are left as they were.
    ///
    /// A row that failed has token 0, so that a lookup by it stays in bounds. Only
    /// [`read`](Self::read) tells that it failed.
    pub fn tokens(&self) -> View<'_> {
        self.words(Buffer::Tokens)
    }

    /// Like [`tokens`](Self::tokens), with the number of drafts that each request accepted.
    pub fn accepted(&self) -> View<'_> {
        self.words(Buffer::Accepted)
    }

    /// Like [`tokens`](Self::tokens), with [`max_drafts`](Builder::max_drafts) entries for each
    /// request. The first [`accepted`](Self::accepted) of them are the places among its drafts of
    /// those that it accepted, so that an engine can compact a tree's state on the device.
    pub fn paths(&self) -> View<'_> {
        self.words(Buffer::Paths)
    }

    /// How many rows have been drawn, replays included. Blocks until the stream is idle.
    pub fn rows_drawn(&self) -> Result<u64> {
        self.outbox.stream.refuse_capture("count draws")?;
        let words = self.words(Buffer::Ledger).download::<u32>(&self.outbox.stream)?;
        Ok(bytemuck::pod_read_unaligned::<Ledger>(bytemuck::cast_slice(&words)).draws)
    }

    /// Checks the guard words around each of the sampler's device buffers. Blocks until the stream
    /// is idle.
    pub fn check_guards(&self) -> Result<()> {
        self.scratch.check_guards()
    }

    fn resolve(&self, stream: &Stream, batch: &Batch<'_>) -> Result<abi::Batch> {
        self.outbox.check_stream(stream)?;
        if !self.arranged {
            return Err(Error::Unarranged);
        }
        let mut argument = self.template;
        batch.resolve(&self.sizes, stream.device(), &mut argument)?;
        Ok(argument)
    }

    fn launch(&self, argument: abi::Batch) -> Result<()> {
        // SAFETY: the batch was checked. Its memory is fenced before the caller gets it back, or
        // is vouched for by whoever replays the capture.
        Ok(unsafe { self.backend.batch(&self.outbox.stream, argument) }?)
    }

    /// The memory that a batch's kernels use.
    fn roots(&self, batch: &Batch<'_>) -> impl Iterator<Item = KeepAlive> {
        batch.roots().chain([self.scratch.root.keep_alive()])
    }

    fn words(&self, buffer: Buffer) -> View<'_> {
        self.scratch.buffer(buffer as usize, DType::U32)
    }
}

impl fmt::Debug for Sampler {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Sampler")
            .field("stream", &self.outbox.stream)
            .field("sizes", &self.sizes)
            .finish_non_exhaustive()
    }
}
