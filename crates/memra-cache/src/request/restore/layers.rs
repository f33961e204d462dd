use std::collections::BTreeMap;

use memra_core::{Event, Stream};

use crate::error::Result;

/// When each layer of a restore will have arrived. See [`RestoreBatch::launch_by_layer`](super::RestoreBatch).
#[derive(Clone, Debug, Default)]
pub struct Layers {
    /// An event for each device.
    pub(super) arrivals: BTreeMap<usize, Vec<Event>>,
}

impl Layers {
    /// Holds back `stream` until its device has every plane of `layer` and of the layers before it.
    pub fn wait(&self, layer: usize, stream: &Stream) -> Result<()> {
        let events =
            self.arrivals.range(..=layer).next_back().into_iter().flat_map(|(_, events)| events);
        Ok(events
            .filter(|event| event.device() == stream.device())
            .try_for_each(|event| stream.wait(event))?)
    }
}
