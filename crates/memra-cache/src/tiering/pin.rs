//! Pins and holds as owned values, which let go when they are dropped.

use std::sync::Arc;

use super::Tiers;
use crate::index::{Grip, Index, NodeId, Tier};

/// Keeps an entry, and everything before it, in the cache until it is dropped.
#[derive(Debug)]
pub(crate) struct Pin {
    tiers: Arc<Tiers>,
    node: NodeId,
    /// `None` once it has been released.
    grip: Option<Grip>,
}

impl Pin {
    pub(crate) fn node(&self) -> NodeId {
        self.node
    }

    /// Moves to another entry of the same prompt, under the caller's lock.
    pub(crate) fn move_to(&mut self, index: &mut Index, node: NodeId) {
        let grip = self.grip.expect("releasing a pin consumes it");
        index.grip(node, grip);
        index.let_go(std::mem::replace(&mut self.node, node), grip);
    }

    /// Lets go under the caller's lock.
    pub(crate) fn release(mut self, index: &mut Index) {
        self.grip.take().into_iter().for_each(|grip| index.let_go(self.node, grip));
    }

    /// Notes that an operation of the index has passed the pin on to `node`.
    pub(crate) fn passed_to(&mut self, node: NodeId) {
        self.node = node;
    }
}

impl Drop for Pin {
    fn drop(&mut self) {
        self.grip.into_iter().for_each(|grip| self.tiers.lock().let_go(self.node, grip));
    }
}

/// Keeps some frames from being reused until it is dropped. Each is named by its first frame.
#[derive(Debug)]
pub(crate) struct Holds {
    tiers: Arc<Tiers>,
    tier: Tier,
    frames: Vec<u32>,
}

impl Holds {
    /// Takes over the caller's holds.
    pub(crate) fn own(tiers: &Arc<Tiers>, tier: Tier, frames: Vec<u32>) -> Self {
        Self { tiers: tiers.clone(), tier, frames }
    }

    /// Takes over one more.
    pub(crate) fn push(&mut self, first: u32) {
        self.frames.push(first);
    }

    pub(crate) fn frames(&self) -> &[u32] {
        &self.frames
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.frames.is_empty()
    }

    /// Hands the holds to the caller.
    pub(crate) fn into_frames(mut self) -> Vec<u32> {
        std::mem::take(&mut self.frames)
    }
}

impl Drop for Holds {
    fn drop(&mut self) {
        if !self.frames.is_empty() {
            let mut index = self.tiers.lock();
            self.frames.iter().for_each(|&first| index.release(self.tier, first));
        }
    }
}

impl Tiers {
    /// Takes over a pin that the caller has on `node`.
    pub(crate) fn own_pin(self: &Arc<Self>, node: NodeId) -> Pin {
        self.own_grip(node, Grip::Pinned)
    }

    pub(crate) fn own_grip(self: &Arc<Self>, node: NodeId, grip: Grip) -> Pin {
        Pin { tiers: self.clone(), node, grip: Some(grip) }
    }

    /// Pins `node`, under the caller's lock.
    pub(crate) fn pin(self: &Arc<Self>, index: &mut Index, node: NodeId) -> Pin {
        index.pin(node);
        self.own_pin(node)
    }
}
