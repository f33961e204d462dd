//! Scoring given tokens on a device's stream.

mod builder;
mod scores;
mod scoring;

use std::fmt;

pub use builder::{MAX_SCORED, ScorerBuilder};
use bytemuck::Zeroable;
use memra_core::{DType, Stream};
use memra_tensor::View;
pub use scores::{RowScores, Scores};
pub use scoring::Scoring;

use super::abi::{self, Results, Shape, Source};
use super::backend::Backend;
use super::cuda::Limits;
use super::outbox::Outbox;
use super::scratch::Scratch;
use crate::{Result, Ticket};

/// The places in the scratch of the buffers that callers can read.
const LOGPROBS: usize = 1;
const RANKS: usize = 2;

/// Finds the log-probability and rank of given tokens, as for a prompt, on one stream of a GPU or
/// of the host. It reads each row once, and keeps nothing about a row's request.
///
/// It can share a stream, a CUDA graph and a tensor of logits with a [`Sampler`](crate::Sampler),
/// and must outlive such a graph's replays. Dropping it waits for its stream.
///
/// ```
/// use memra_sampler::memra_core::{DType, Device};
/// use memra_sampler::memra_tensor::Root;
/// use memra_sampler::{Scorer, Scoring};
///
/// let device = Device::cpu();
/// let stream = device.stream()?;
/// let mut scorer = Scorer::builder(3).max_rows(2048).build(&stream)?;
///
/// // Row i is the model's output after token i of the prompt, so it scores token i + 1.
/// let (mut logits, mut next) = (Root::alloc(&device, 2 * 3 * 4)?, Root::alloc(&device, 2 * 4)?);
/// logits.view_mut(DType::F32, &[2, 3])?.upload(&[0.5f32, 2.0, 1.0].repeat(2), &stream)?;
/// next.view_mut(DType::U32, &[2])?.upload(&[1u32, 0], &stream)?;
///
/// let scoring = Scoring::new(logits.view(DType::F32, &[2, 3])?, next.view(DType::U32, &[2])?);
/// let scores = scorer.score(scoring.top(2), &stream)?.wait()?;
/// let last = scores.get(1).unwrap()?;
/// assert_eq!(last.score().rank, 3);
/// assert!(last.top().map(|(token, _)| token).eq([1, 2]));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct Scorer {
    sizes: ScorerBuilder,
    /// Before the kernels: dropping it waits for the stream, so they are idle when unloaded.
    scratch: Scratch,
    /// The part of a scoring's argument that never changes.
    template: abi::Scoring,
    backend: Backend,
    outbox: Outbox,
}

impl Scorer {
    /// Starts on a scorer for a vocabulary of this many tokens.
    pub fn builder(vocabulary: usize) -> ScorerBuilder {
        ScorerBuilder::new(vocabulary)
    }

    fn new(sizes: ScorerBuilder, stream: &Stream) -> Result<Self> {
        stream.refuse_capture("build a scorer")?;
        let ScorerBuilder { vocabulary, max_rows, .. } = sizes;
        let backend = Backend::new(stream.device(), Limits { vocabulary, max_rows, fixed: None })?;
        let (shape, spill_bytes) = (sizes.largest_scoring(), backend.spill_bytes());
        let [faults, logprobs, ranks, leaders] = Results::Scores.bytes(shape);
        let (scratch, [faults, logprobs, ranks, leaders, ledger, spill]) = Scratch::new(
            stream,
            [
                ("faults", faults),
                ("log-probabilities", logprobs),
                ("ranks", ranks),
                ("likeliest tokens", leaders),
                ("shape", size_of::<Shape>()),
                ("chunk tables", spill_bytes),
            ],
        )?;
        let spill = if spill_bytes > 0 { spill } else { 0 };
        let source = Source { spill, vocabulary: vocabulary as u32, ..Source::zeroed() };
        let template =
            abi::Scoring { source, faults, logprobs, ranks, leaders, ledger, ..Zeroable::zeroed() };
        let outbox = Outbox::new(stream, Results::Scores, shape)?;
        stream.synchronize()?;
        Ok(Self { sizes, scratch, template, backend, outbox })
    }

    /// Queues a scoring and the delivery of its results to the host: [`queue`](Self::queue), then
    /// [`read`](Self::read). If only the delivery fails, `read` can still get them.
    ///
    /// `stream` is the one that the logits are ordered on, and must be the scorer's own.
    pub fn score(&mut self, scoring: Scoring<'_>, stream: &Stream) -> Result<Ticket<Scores>> {
        self.outbox.stream.refuse_capture("deliver results")?;
        self.queue(scoring, stream)?;
        self.read()
    }

    /// Queues a scoring whose results stay on the device, in [`logprobs`](Self::logprobs) and
    /// [`ranks`](Self::ranks). Does not wait.
    ///
    /// This is the one call that can be captured in a CUDA graph. The scoring's memory must then
    /// outlive the replays.
    pub fn queue(&mut self, scoring: Scoring<'_>, stream: &Stream) -> Result<()> {
        self.outbox.check_stream(stream)?;
        let argument = scoring.resolve(&self.sizes, stream.device(), self.template)?;
        let own = self.scratch.root.keep_alive();
        // SAFETY: the scoring was checked. Its memory is fenced before the caller gets it back, or
        // is vouched for by whoever replays the capture.
        let launch = || Ok(unsafe { self.backend.score(stream, argument) }?);
        self.outbox.queue(scoring.roots().chain([own]), launch)
    }

    /// Queues the delivery of the last scoring's results to the host, whether it was queued
    /// directly or replayed. Poll the ticket, wait for it, or `.await` it.
    pub fn read(&mut self) -> Result<Ticket<Scores>> {
        let abi::Scoring { ledger, faults, logprobs, ranks, leaders, .. } = self.template;
        // SAFETY: the addresses are the scratch's, and every scoring was checked against its sizes.
        unsafe {
            self.outbox.deliver(&self.backend, ledger, [faults, logprobs, ranks, leaders], Scores)
        }
    }

    /// The last scoring's log-probabilities as `f32`, one for each of its tokens in their order,
    /// for later work on the scorer's stream. The address never changes, and entries past the
    /// scoring are left as they were. Padding, and every token of a row that failed, has NaN.
    pub fn logprobs(&self) -> View<'_> {
        self.scratch.buffer(LOGPROBS, DType::F32)
    }

    /// Like [`logprobs`](Self::logprobs), with ranks as `u32`, and 0 in place of NaN.
    pub fn ranks(&self) -> View<'_> {
        self.scratch.buffer(RANKS, DType::U32)
    }

    /// Checks the guard words around each of the scorer's device buffers. Blocks until the stream
    /// is idle.
    pub fn check_guards(&self) -> Result<()> {
        self.scratch.check_guards()
    }
}

impl fmt::Debug for Scorer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Scorer").field("sizes", &self.sizes).finish_non_exhaustive()
    }
}
