//! Tests of memra-pp, through its public API.

#![allow(clippy::undocumented_unsafe_blocks, reason = "each test owns its memory and drains it")]

mod allocations;
mod boundary;
mod faults;
mod placement;
#[cfg(feature = "nccl")]
mod processes;
#[cfg(feature = "cli")]
mod smoke;

use std::time::Duration;

use memra_core::Device;
use memra_pp::{Config, Error, Payload, Receiver, Sender, Stage};
use memra_tensor::{DType, Root, View};

fn small() -> Config {
    Config::new().planned_bytes(1024).timeout(Duration::from_secs(30))
}

fn stage(device: &Device) -> Stage {
    Stage::new(device.stream().unwrap())
}

fn pattern(seed: u64, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

fn uploaded(stage: &Stage, bytes: &[u8]) -> Root {
    let mut root = Root::alloc(stage.device(), bytes.len()).unwrap();
    let stream = stage.device().stream().unwrap();
    root.view_mut(DType::U8, &[bytes.len()]).unwrap().upload(bytes, &stream).unwrap();
    root
}

fn whole(root: &Root) -> View<'_> {
    root.view(DType::U8, &[root.extent().len()]).unwrap()
}

fn read(payload: &Payload, stage: &Stage) -> Vec<u8> {
    payload.view().download(stage.stream()).unwrap()
}

/// Two stages and the boundary between them.
struct Pair {
    from: Stage,
    to: Stage,
    sender: Sender,
    receiver: Receiver,
    /// Freeing a source would run all queued work, and hide a missing fence.
    sources: Vec<Root>,
}

impl Pair {
    fn new(from: &Device, to: &Device, config: &Config) -> Self {
        let (from, to) = (stage(from), stage(to));
        let (sender, receiver) = from.connect(&to, config).unwrap();
        Self { from, to, sender, receiver, sources: Vec::new() }
    }

    /// Within the first device, to the last, and to the last through the host.
    fn on_each_route(devices: &[Device], config: &Config) -> [Self; 3] {
        let (first, last) = (&devices[0], &devices[devices.len() - 1]);
        let bounced = config.clone().host_bounce(true);
        [
            Self::new(first, first, config),
            Self::new(first, last, config),
            Self::new(first, last, &bounced),
        ]
    }

    fn send(&mut self, bytes: &[u8]) -> Result<u64, Error> {
        self.sources.push(uploaded(&self.from, bytes));
        self.sender.send(&whole(self.sources.last().unwrap()))
    }

    fn receive(&mut self) -> Result<Vec<u8>, Error> {
        Ok(read(&self.receiver.recv()?.verified()?, &self.to))
    }

    fn assert_passes(&mut self, seed: u64, len: usize) {
        self.send(&pattern(seed, len)).unwrap();
        assert!(self.receive().unwrap() == pattern(seed, len), "{len} bytes arrived wrong");
    }
}

// Which types can cross threads is part of the API.
const _: () = {
    use memra_pp::*;
    const fn shared<T: Send + Sync>() {}
    const fn sent<T: Send>() {}
    shared::<Placement>();
    shared::<Stage>();
    shared::<Sender>();
    shared::<Receiver>();
    shared::<Payload>();
    shared::<Error>();
    sent::<Verdict>();
};
