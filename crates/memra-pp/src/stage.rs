use std::sync::Arc;

use memra_core::{Bound, Device, Stream};

use crate::link::Link;
use crate::ring::Ring;
use crate::{Config, Error, Receiver, Sender};

/// One part of a model: a stream, and through it a device. Any thread can use it.
#[derive(Clone, Debug)]
pub struct Stage {
    stream: Stream,
}

impl Stage {
    /// A stage that computes on `stream`, which can be the engine's own.
    pub fn new(stream: Stream) -> Self {
        Self { stream }
    }

    /// The stream that the stage's sends and receives are ordered on.
    pub fn stream(&self) -> &Stream {
        &self.stream
    }

    /// The stage's device.
    pub fn device(&self) -> &Device {
        self.stream.device()
    }

    /// Binds the stage's context to this thread, for code that calls CUDA itself, and gives its
    /// stream. Dropping the guard puts the caller's context back.
    pub fn enter(&self) -> Result<Entered<'_>, Error> {
        Ok(Entered { stream: &self.stream, _bound: self.device().bind()? })
    }

    /// Builds a boundary from this stage to `next`: chooses a route, grants peer access, allocates
    /// the slots and probes them in both directions. Blocks.
    ///
    /// A peer route that fails its probes gives way to the host route. A probe whose copy does not
    /// end within the timeout is [`Error::Timeout`], and the slots are then leaked.
    pub fn connect(&self, next: &Self, config: &Config) -> Result<(Sender, Receiver), Error> {
        config.check()?;
        let (route, link) = Link::between(self.device(), next.device(), config)?;
        let ends = (Some(self.stream.clone()), Some(next.stream.clone()));
        let ring = Arc::new(Ring::new(ends, route, link, crate::label::fresh_seed(), config)?);
        crate::probe::at_start(&ring)?;
        Ok((Sender::new(ring.clone()), Receiver::new(ring)))
    }
}

/// A stage that this thread is inside. See [`Stage::enter`].
#[derive(Debug)]
#[must_use = "the stage is left when the guard is dropped"]
pub struct Entered<'a> {
    stream: &'a Stream,
    _bound: Bound<'a>,
}

impl Entered<'_> {
    /// The stream to launch the stage's work on.
    pub fn stream(&self) -> &Stream {
        self.stream
    }
}
