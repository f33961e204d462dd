//! Rows on the GPU, and timing the draws from them.

use std::thread;

use anyhow::{Result, ensure};
use memra_core::{DType, Stream};
use memra_sampler::{Batch, Builder, Request, Sampler};
use memra_tensor::{Element, Root, View};

use super::rows::Kind;
use crate::harness::{Figure, median};

/// How many calls a graph has, and how many times it is timed.
const CALLS: usize = 16;
const TIMINGS: usize = 7;

pub(super) fn generate(kind: Kind, rows: usize, vocabulary: usize) -> Vec<f32> {
    const ROWS_A_THREAD: usize = 16;
    let mut logits = vec![0.0; rows * vocabulary];
    thread::scope(|scope| {
        for (first, group) in
            (0..).step_by(ROWS_A_THREAD).zip(logits.chunks_mut(ROWS_A_THREAD * vocabulary))
        {
            let rows = (first..).zip(group.chunks_mut(vocabulary));
            scope.spawn(move || rows.for_each(|(row, logits)| kind.fill(row, logits)));
        }
    });
    logits
}

pub(super) fn upload<T: Element>(stream: &Stream, elements: &[T]) -> Result<Root> {
    let mut root = Root::alloc(stream.device(), size_of_val(elements))?;
    root.view_mut(T::DTYPE, &[elements.len()])?.upload(elements, stream)?;
    Ok(root)
}

/// Rows on the GPU.
pub(super) struct Stand<'a> {
    stream: &'a Stream,
    logits: Root,
    dtype: DType,
    vocabulary: usize,
}

impl<'a> Stand<'a> {
    pub(super) fn new<T: Element>(
        stream: &'a Stream,
        logits: &[T],
        vocabulary: usize,
    ) -> Result<Self> {
        Ok(Self { stream, logits: upload(stream, logits)?, dtype: T::DTYPE, vocabulary })
    }

    pub(super) fn logits(&self, rows: usize) -> Result<View<'_>> {
        Ok(self.logits.view(self.dtype, &[rows, self.vocabulary])?)
    }

    /// A sampler with `request` in each slot, each time with another seed.
    pub(super) fn sampler(
        &self,
        builder: Builder,
        rows: usize,
        request: &Request,
    ) -> Result<Sampler> {
        let mut sampler = builder.slots(rows).build(self.stream)?;
        for slot in 0..rows {
            sampler.load(slot, request)?;
            sampler.configure(slot, request.settings().seed(42 + slot as u64))?;
        }
        Ok(sampler)
    }

    /// A builder with room for what `request` uses, and for no more.
    pub(super) fn builder_for(&self, request: &Request) -> Builder {
        let history = request.history().len();
        let builder = Sampler::builder(self.vocabulary).max_history(4 * history);
        builder.dry(request.settings().get_dry_multiplier() > 0.0)
    }

    /// Microseconds a draw, each at a new position.
    pub(super) fn device_time<'b>(
        &'b self,
        rows: usize,
        request: &Request,
        shape: impl Fn(Batch<'b>) -> Batch<'b>,
    ) -> Result<f64> {
        let sampler = self.sampler(self.builder_for(request), rows, request)?;
        self.time_sampler(sampler, rows, shape)
    }

    pub(super) fn time_sampler<'b>(
        &'b self,
        mut sampler: Sampler,
        rows: usize,
        shape: impl Fn(Batch<'b>) -> Batch<'b>,
    ) -> Result<f64> {
        let draw = || Ok(sampler.queue(shape(Batch::new(self.logits(rows)?)), self.stream)?);
        // SAFETY: the sampler and the batch's memory outlive the call.
        let time = unsafe { time_in_a_graph(self.stream, draw) }?;
        ensure!(sampler.rows_drawn()? == (2 * TIMINGS * CALLS * rows) as u64, "draws are missing");
        sampler.read()?.wait()?.tokens().try_for_each(|token| token.map(drop))?;
        Ok(time)
    }
}

/// Microseconds a call: the median of 7 replays of a graph of 16 calls.
///
/// # Safety
///
/// What `call` queues must stay valid until this returns.
pub(super) unsafe fn time_in_a_graph(
    stream: &Stream,
    mut call: impl FnMut() -> Result<()>,
) -> Result<f64> {
    let graph = stream.capture(|| (0..CALLS).try_for_each(|_| call()))?;
    // SAFETY: the caller vouches for the work, and each replay is waited for below.
    let replay = || unsafe { stream.replay(&graph) }.and_then(|()| stream.record_timed());
    let time = |_| {
        // The first replay hides the launch of the second.
        let (start, end) = (replay()?, replay()?);
        end.synchronize()?;
        Ok(end.elapsed_since(&start)?.as_secs_f64() * 1e6 / CALLS as f64)
    };
    Ok(median((0..TIMINGS).map(time).collect::<Result<_>>()?))
}

/// The geometric means of our times and of the baseline's, in microseconds.
pub(super) fn mean_of(cells: &[[f64; 2]]) -> Figure {
    let mean = |side: usize| {
        (cells.iter().map(|cell| cell[side].ln()).sum::<f64>() / cells.len() as f64).exp()
    };
    Figure::cost(mean(0), mean(1), "us")
}
