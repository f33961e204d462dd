//! Getting results to the host, and keeping the caller's memory safe until they are there.

use std::sync::Arc;

use memra_core::{Event, HostMemory, Stream};
use memra_pinned::wait::Completions;
use memra_tensor::KeepAlive;

use super::abi::{Delivery, Results, Shape};
use super::backend::Backend;
use crate::{Error, Result, Ticket};

/// A stream, with pinned buffers for its results. One is free when no ticket or result shares it.
#[derive(Debug)]
pub(super) struct Outbox {
    pub(super) stream: Stream,
    completions: Completions,
    results: Results,
    mailboxes: Vec<Arc<HostMemory>>,
    bytes: usize,
}

impl Outbox {
    /// Enough for a step in flight, one being read, and two more.
    const AT_FIRST: usize = 4;

    pub(super) fn new(stream: &Stream, results: Results, largest: Shape) -> Result<Self> {
        let mut outbox = Self {
            stream: stream.clone(),
            completions: Completions::new(stream.device())?,
            results,
            mailboxes: Vec::new(),
            bytes: size_of::<Shape>() + results.bytes(largest).iter().sum::<usize>(),
        };
        (0..Self::AT_FIRST).try_for_each(|_| outbox.grow().map(drop))?;
        Ok(outbox)
    }

    pub(super) fn check_stream(&self, stream: &Stream) -> Result<()> {
        let (expected, actual) = (self.stream.id(), stream.id());
        if expected == actual { Ok(()) } else { Err(Error::WrongStream { expected, actual }) }
    }

    /// Queues the delivery of the results whose shape and parts are at these addresses.
    ///
    /// # Safety
    ///
    /// They must stay valid until the stream is idle, and the shape must be within the largest.
    pub(super) unsafe fn deliver<T: 'static>(
        &mut self,
        backend: &Backend,
        shape: u64,
        parts: [u64; 4],
        wrap: fn(Mailbox) -> T,
    ) -> Result<Ticket<T>> {
        self.stream.refuse_capture("deliver results")?;
        let (memory, results) = (self.take()?, self.results);
        let delivered = self.completions.written_by(&self.stream, |word| {
            let delivery = Delivery { shape, parts, mailbox: memory.address(), word };
            // SAFETY: the mailbox fits the largest shape, and is held until the delivery has run.
            unsafe { backend.deliver(&self.stream, results, delivery) }.map_err(Error::from)
        });
        let delivered = delivered.inspect_err(|_| {
            if self.stream.synchronize().is_err() {
                std::mem::forget(memory.clone());
            }
        })?;
        Ok(Ticket::new([delivered], move |outcome| match outcome {
            Ok(()) => Ok(wrap(Mailbox { memory, results })),
            Err(error) => {
                std::mem::forget(memory);
                Err(error.into())
            }
        }))
    }

    /// Keeps this memory from the host until what is queued has run, as `delivery` will show if
    /// there is one.
    pub(super) fn fence<T>(
        &self,
        roots: impl Iterator<Item = KeepAlive>,
        delivery: Option<&Ticket<T>>,
    ) -> Result<()> {
        let event: Option<&Event> = delivery.map(|ticket| ticket.completions()[0].event());
        match event.cloned().map_or_else(|| self.stream.record(), Ok) {
            Ok(event) => roots.for_each(|root| root.fence(&event)),
            Err(_) => {
                self.stream.synchronize().inspect_err(|_| roots.for_each(std::mem::forget))?
            }
        }
        Ok(())
    }

    /// Calls `launch`, and fences the memory that it uses unless it is only being captured.
    pub(super) fn queue(
        &self,
        roots: impl Iterator<Item = KeepAlive>,
        launch: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        if self.stream.is_capturing()? {
            return launch();
        }
        let launched = launch();
        self.fence::<()>(roots, None)?;
        launched
    }

    fn take(&mut self) -> Result<Arc<HostMemory>> {
        let free = self.mailboxes.iter_mut().position(|mailbox| Arc::get_mut(mailbox).is_some());
        free.map(|at| self.mailboxes[at].clone()).map_or_else(|| self.grow(), Ok)
    }

    fn grow(&mut self) -> Result<Arc<HostMemory>> {
        let mailbox = Arc::new(HostMemory::new(self.stream.device(), self.bytes)?);
        self.mailboxes.push(mailbox.clone());
        Ok(mailbox)
    }
}

/// A buffer that a delivery has filled. No other is queued for it while this is held.
pub(super) struct Mailbox {
    memory: Arc<HostMemory>,
    results: Results,
}

impl Mailbox {
    pub(super) fn open(&self) -> (Shape, [&[u8]; 4]) {
        // SAFETY: the memory is initialised, and is not delivered to while we hold it.
        let bytes =
            unsafe { std::slice::from_raw_parts(self.memory.as_ptr().as_ptr(), self.memory.len()) };
        let (shape, mut rest) = bytes.split_at(size_of::<Shape>());
        let shape: Shape = *bytemuck::from_bytes(shape);
        let parts = self.results.bytes(shape).map(|len| {
            let part;
            (part, rest) = rest.split_at(len);
            part
        });
        (shape, parts)
    }
}
