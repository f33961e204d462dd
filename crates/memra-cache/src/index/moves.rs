//! The copies between frames that the index has planned, and which frames they touch.
//!
//! The index shows a move as done as soon as it is planned. Each frame remembers the last batch of
//! moves to read or write it, and whoever uses the frame next waits for that batch and no other.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::{Range, RangeInclusive};
use std::sync::Arc;

use smallvec::SmallVec;

use super::{ByTier, Frames, Index, NodeId, NodeRef, Tier};
use crate::model::{Checkpoint, Packed};

/// A promotion is cut into batches of about this size, so that a restore can verify the first
/// while the rest are still crossing the link. A batch must fit in half of the default staging
/// buffer even if packing made it larger, or the link rests while it is unpacked.
const PROMOTION_BYTES: u64 = 64 << 20;

/// Bytes to copy between frames.
#[derive(Debug)]
pub(crate) enum Move {
    /// An entry, to its other tier.
    Entry {
        node: NodeRef,
        to: Tier,
        frames: ByTier<Frames>,
        checkpoint: Option<Arc<Checkpoint>>,
        packed: Packed,
    },
    /// Whole frames, within the device tier.
    Frames { from: Range<u32>, to: u32 },
}

/// Moves of one kind, which can run side by side.
#[derive(Debug, Default)]
pub(crate) struct Batch {
    pub(crate) moves: Vec<Move>,
    /// The earlier batches that touch the same frames, and so must run first.
    pub(crate) after: Batches,
    pub(crate) bytes: u64,
    /// The first batch that was planned in the same call. Promotions from that one on never
    /// conflict, and wait for each other only where their host frames share a stamp.
    pub(crate) first_sibling: u64,
    /// A promotion that the restore it is for will launch, as a whole or by layer.
    for_restore: bool,
}

/// A set of batches' numbers.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Batches(SmallVec<[u64; 1]>);

impl Batches {
    #[inline]
    pub(crate) fn insert(&mut self, number: u64) {
        if let Err(place) = self.0.binary_search(&number) {
            self.0.insert(place, number);
        }
    }

    pub(crate) fn add(&mut self, more: &Self) {
        more.iter().for_each(|number| self.insert(number));
    }

    /// In the order that they were planned.
    pub(crate) fn iter(&self) -> impl Iterator<Item = u64> {
        self.0.iter().copied()
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

#[derive(Debug, Default)]
pub(super) struct Moves {
    /// For each frame, the low bits of the last batch to touch it. If they come round again, that
    /// costs one needless wait.
    last_batch: ByTier<Vec<u32>>,
    /// Two to this power frames share one of those. A batch waits for the one that it replaces there,
    /// so sharing only adds waits.
    group: ByTier<u32>,
    /// The batches that the call under way is adding to, by kind, with each move's entry.
    open: Vec<(u64, Kind, Batch, Vec<NodeRef>)>,
    /// The batches that nobody has launched yet.
    queued: BTreeMap<u64, Batch>,
    unfinished: BTreeSet<u64>,
    numbers_used: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    Demotion,
    Promotion { for_restore: bool },
    Compaction,
}

impl Moves {
    /// For tiers of so many frames. Nothing ever moves if the device has none.
    pub(super) fn new(frames: [u32; 2]) -> Self {
        let stamps = |count: u32| vec![0; if frames[0] > 0 { count as usize } else { 0 }];
        Self { last_batch: ByTier(frames.map(stamps)), ..Self::default() }
    }

    /// For a host tier whose frames are small parts of a page.
    pub(super) fn group_host_frames(&mut self) {
        self.group[Tier::Host] = 4;
        self.last_batch[Tier::Host] = vec![0; self.last_batch[Tier::Host].len().div_ceil(1 << 4)];
    }

    fn groups(&self, tier: Tier, run: &Range<u32>) -> RangeInclusive<usize> {
        (run.start >> self.group[tier]) as usize..=((run.end - 1) >> self.group[tier]) as usize
    }

    /// Adds the unfinished batches that touch `frames` to `batches`.
    #[inline]
    pub(super) fn touching(&self, tier: Tier, frames: &Frames, batches: &mut Batches) {
        let Some(&oldest) = self.unfinished.first() else { return };
        let (last_batch, mut seen) = (&self.last_batch[tier], 0);
        for run in frames.runs() {
            for &low_bits in &last_batch[self.groups(tier, run)] {
                let age = (self.numbers_used as u32).wrapping_sub(low_bits);
                let number = self.numbers_used.saturating_sub(age.into());
                if number >= oldest && number != seen && self.unfinished.contains(&number) {
                    batches.insert(number);
                }
                seen = number;
            }
        }
    }

    fn stamp(&mut self, tier: Tier, frames: &Frames, number: u64) {
        for run in frames.runs() {
            let groups = self.groups(tier, run);
            self.last_batch[tier][groups].fill(number as u32);
        }
    }
}

impl Index {
    /// Plans a move of `id`'s, of about `bytes`.
    pub(super) fn plan(&mut self, id: NodeId, kind: Kind, planned: Move, bytes: u64) {
        let touched = match &planned {
            Move::Entry { frames, .. } => Tier::MEMORY.map(|tier| (tier, frames[tier].clone())),
            Move::Frames { from, to } => [from.clone(), *to..to + from.len() as u32]
                .map(|run| (Tier::Device, Frames::Run(run))),
        };
        let (moves, mut after) = (&mut self.moves, Batches::default());
        touched.iter().for_each(|(tier, frames)| moves.touching(*tier, frames, &mut after));
        // A batch only ever waits for lower numbers, so batches cannot wait for each other.
        let latest = moves.open.iter().rposition(|(_, its_kind, ..)| *its_kind == kind);
        let joined = latest.filter(|&place| {
            let (number, _, batch, _) = &moves.open[place];
            after.iter().all(|earlier| earlier <= *number)
                && !(batch.for_restore && batch.bytes >= PROMOTION_BYTES)
        });
        let place = joined.unwrap_or_else(|| {
            moves.numbers_used += 1;
            moves.unfinished.insert(moves.numbers_used);
            let for_restore = kind == Kind::Promotion { for_restore: true };
            let first_sibling = moves.open.first().map_or(moves.numbers_used, |first| first.0);
            let batch = Batch { for_restore, first_sibling, ..Batch::default() };
            moves.open.push((moves.numbers_used, kind, batch, Vec::new()));
            moves.open.len() - 1
        });
        let (number, _, batch, entries) = &mut moves.open[place];
        let number = *number;
        after
            .iter()
            .filter(|&earlier| earlier < number)
            .for_each(|earlier| batch.after.insert(earlier));
        batch.moves.push(planned);
        batch.bytes += bytes;
        entries.push(self.tree.reference(id));
        touched.iter().for_each(|(tier, frames)| moves.stamp(*tier, frames, number));
    }

    /// Closes the batches that this call planned. Returns whether any of them should be launched
    /// though nobody waits for it.
    #[inline]
    pub(crate) fn seal(&mut self) -> bool {
        !self.moves.open.is_empty() && self.seal_open()
    }

    fn seal_open(&mut self) -> bool {
        let mut wanted = false;
        for (number, kind, mut batch, entries) in std::mem::take(&mut self.moves.open) {
            // A copy that the same call went on to evict has lost its frames to another entry.
            let mut entries = entries.into_iter().map(|entry| self.tree.resolve(entry));
            batch.moves.retain(|planned| match (entries.next().flatten(), planned) {
                (Some(id), Move::Entry { to, frames, .. }) => {
                    self.tree[id].frames[*to] == frames[*to]
                }
                (entry, _) => entry.is_some(),
            });
            match kind {
                Kind::Demotion => self.counters.demotions += batch.moves.len() as u64,
                Kind::Promotion { .. } => self.counters.promotions += batch.moves.len() as u64,
                Kind::Compaction => {}
            }
            if batch.moves.is_empty() && batch.after.is_empty() {
                self.moves.unfinished.remove(&number);
                continue;
            }
            wanted |= !batch.for_restore;
            self.moves.queued.insert(number, batch);
        }
        wanted
    }

    /// Takes out, in order, those of `wanted` that have not been launched, the batches that they
    /// wait for, and every batch that no restore is going to launch.
    pub(crate) fn take_batches(&mut self, wanted: &Batches) -> BTreeMap<u64, Batch> {
        let queued = &mut self.moves.queued;
        let others =
            queued.iter().filter(|(_, batch)| !batch.for_restore).map(|(&number, _)| number);
        let (mut numbers, mut taken) =
            (others.chain(wanted.iter()).collect::<Vec<_>>(), BTreeMap::new());
        while let Some(number) = numbers.pop() {
            if let Some(batch) = queued.remove(&number) {
                numbers.extend(batch.after.iter());
                taken.insert(number, batch);
            }
        }
        taken
    }

    /// Notes that a batch has run.
    pub(crate) fn finish_batch(&mut self, number: u64) {
        self.moves.unfinished.remove(&number);
    }

    /// Every batch that has been planned and is not known to have run.
    pub(crate) fn unfinished_batches(&self) -> Batches {
        Batches(self.moves.unfinished.iter().copied().collect())
    }
}
