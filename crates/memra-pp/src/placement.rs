use memra_core::Device;

use crate::error::in_range;
use crate::{Census, Config, Error, Receiver, Sender, Stage};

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
