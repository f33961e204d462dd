//! What is free of a tier.

use std::num::NonZeroUsize;

use memra_pinned::Extents;

use super::{Frames, Index, Tier};

#[derive(Clone, Debug)]
pub(super) enum Space {
    /// Frames of memory, which each have an address.
    Addressed(Extents),
    /// Frames that are only counted. It is negative while the tier holds more than its size.
    Counted(i64),
}

impl Space {
    pub(super) fn addressed(frames: u32) -> Self {
        Self::Addressed(Extents::new(frames as usize, NonZeroUsize::MIN))
    }

    pub(super) fn free(&self) -> i64 {
        match self {
            Self::Addressed(extents) => extents.free() as i64,
            Self::Counted(free) => *free,
        }
    }

    /// The most frames that could be taken as one run.
    pub(super) fn longest(&self) -> i64 {
        match self {
            Self::Addressed(extents) => extents.largest() as i64,
            Self::Counted(free) => *free,
        }
    }

    /// Takes `count` frames, which must be free, in as few runs as it can.
    pub(super) fn take(&mut self, count: u32) -> Frames {
        let (mut frames, mut missing) = (Frames::None, count as usize);
        while missing > 0 {
            let run = match self {
                Self::Addressed(extents) => {
                    let run =
                        extents.take(missing).or_else(|| extents.take(extents.largest().max(1)));
                    run.expect("room was made")
                }
                Self::Counted(free) => {
                    *free -= missing as i64;
                    0..missing
                }
            };
            missing -= run.len();
            frames.push(run.start as u32..run.end as u32);
        }
        frames
    }

    pub(super) fn give_back(&mut self, frames: &Frames) {
        for run in frames.runs() {
            match self {
                Self::Addressed(extents) => extents.give_back(run.start as usize..run.end as usize),
                Self::Counted(free) => *free += run.len() as i64,
            }
        }
    }
}

impl Index {
    /// Changes the size of a [single tier](Self::single_tier), and tells its policy.
    pub(crate) fn resize(&mut self, frames: u64, budget: u64) {
        let tier = &mut self.tiers[Tier::Host];
        tier.space = Space::Counted(tier.space.free() + frames as i64 - tier.frames as i64);
        (tier.frames, tier.budget) = (frames, budget.max(1));
        tier.candidates
            .policy
            .resize((frames / u64::from(self.page_cost.frames[Tier::Host])) as usize);
    }

    /// Evicts one entry if a single tier holds more than its size. Returns whether it did.
    pub(crate) fn evict_excess(&mut self) -> bool {
        let tier = &self.tiers[Tier::Host];
        let evicts = tier.space.free() < 0 && tier.evictable_frames > 0;
        if evicts {
            self.evict(Tier::Host, None);
        }
        evicts
    }
}
