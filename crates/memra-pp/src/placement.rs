use std::sync::Arc;

use memra_core::{Bound, Device, Stream};

use crate::error::in_range;
use crate::link::Link;
use crate::ring::Ring;
use crate::{Census, Config, Error, Receiver, Sender};

const MOST_STAGES: u64 = 1024;

/// A pipeline's stages in order, each with a device and a stream of its own.
#[derive(Clone, Debug)]
pub struct Placement {
    stages: Vec<Stage>,
}

/// What stages on one GPU share.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Contexts {
    /// They all use its primary context.
    Shared,
    /// The first uses its primary context, and each other gets a new one. They then time-slice.
    Separate,
}

impl Placement {
    /// One stage on each of `devices`, which may repeat. From 1 to 1,024.
    pub fn new(devices: &[Device]) -> Result<Self, Error> {
        in_range("the number of stages", devices.len(), 1, MOST_STAGES)?;
        let stages = devices.iter().map(|device| Ok(Stage::new(device.stream()?)));
        Ok(Self { stages: stages.collect::<Result<_, Error>>()? })
    }

    /// Opens a list such as `0,1,1,2`. Each `cpu` in it is a separate host device.
    pub fn parse(list: &str, contexts: Contexts) -> Result<Self, Error> {
        in_range("the number of stages", list.split(',').count(), 1, MOST_STAGES)?;
        let ordinal = |word: &str| match word.trim() {
            "cpu" => Ok(None),
            word => word.parse().map(Some).map_err(|_| Error::UnknownDevice(word.to_owned())),
        };
        let mut devices: Vec<Device> = Vec::new();
        for ordinal in list.split(',').map(ordinal).collect::<Result<Vec<_>, _>>()? {
            let earlier = devices.iter().find(|device| device.cuda_ordinal() == ordinal);
            devices.push(match (ordinal, earlier, contexts) {
                (None, ..) => Device::separate_cpu(),
                (Some(ordinal), None, _) => Device::cuda(ordinal)?,
                (Some(_), Some(earlier), Contexts::Shared) => earlier.clone(),
                (Some(ordinal), Some(_), Contexts::Separate) => Device::cuda_isolated(ordinal)?,
            });
        }
        Self::new(&devices)
    }

    /// The stages, the head first.
    pub fn stages(&self) -> &[Stage] {
        &self.stages
    }

    /// The device of the head stage, which is the first.
    pub fn primary(&self) -> &Device {
        self.stages[0].device()
    }

    /// The placement's devices and their peer access.
    pub fn census(&self) -> Result<Census, Error> {
        Census::of(self.stages.iter().map(Stage::device))
    }

    /// [Connects](Stage::connect) each stage to the next.
    pub fn connect(&self, config: &Config) -> Result<Vec<(Sender, Receiver)>, Error> {
        self.stages.windows(2).map(|pair| pair[0].connect(&pair[1], config)).collect()
    }
}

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
    /// A peer route that fails its probes gives way to the host route.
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
