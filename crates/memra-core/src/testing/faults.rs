use std::fmt;

/// A way for a copy to report success and be wrong.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Fault {
    /// One bit, chosen by the seed, arrives inverted.
    FlipBit,
    /// Every byte arrives wrong.
    Garble,
    /// Nothing arrives, so the destination keeps what it held.
    Drop,
}

/// A copy that is about to run.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Crossing {
    /// How many copies have run since the rule was set.
    pub index: u64,
    /// Its size.
    pub bytes: usize,
    /// Whether it is a peer copy.
    pub peer: bool,
}

pub(super) type Rule = Box<dyn FnMut(Crossing) -> Option<Fault> + Send>;

/// Decides which of a simulator's copies go wrong, and damages them.
pub(crate) struct Faults {
    rule: Rule,
    index: u64,
    rng: fastrand::Rng,
    pub(super) injected: u64,
    pub(super) peer_copies: u64,
}

impl Faults {
    pub(super) fn new(seed: u64) -> Self {
        let rng = fastrand::Rng::with_seed(seed);
        Self { rule: Box::new(|_| None), index: 0, rng, injected: 0, peer_copies: 0 }
    }

    pub(super) fn set_rule(&mut self, rule: Rule) {
        (self.rule, self.index) = (rule, 0);
    }

    /// # Safety
    ///
    /// Both ranges must be valid, not empty, and must not overlap.
    pub(crate) unsafe fn copy(&mut self, to: *mut u8, from: *const u8, bytes: usize, peer: bool) {
        let fault = (self.rule)(Crossing { index: self.index, bytes, peer });
        self.index += 1;
        self.peer_copies += u64::from(peer);
        self.injected += u64::from(fault.is_some());
        if fault == Some(Fault::Drop) {
            return;
        }
        // SAFETY: the caller vouches for both ranges, and the copy initialises the destination.
        let arrived = unsafe {
            std::ptr::copy_nonoverlapping(from, to, bytes);
            std::slice::from_raw_parts_mut(to, bytes)
        };
        match fault {
            Some(Fault::FlipBit) => arrived[self.rng.usize(..bytes)] ^= 1 << self.rng.u8(..8),
            Some(Fault::Garble) => arrived.iter_mut().for_each(|byte| *byte ^= self.rng.u8(1..)),
            _ => {}
        }
    }
}

impl fmt::Debug for Faults {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Faults").field("injected", &self.injected).finish_non_exhaustive()
    }
}
