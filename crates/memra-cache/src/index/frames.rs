use std::ops::Range;

use memra_pinned::Extents;

/// The frames that hold one copy of an entry, in order.
///
/// A tier is cut into equal frames, and an entry may take any of them. So there is room whenever
/// enough frames are free, however they are scattered.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) enum Frames {
    #[default]
    None,
    Run(Range<u32>),
    #[expect(clippy::box_collection, reason = "a thin pointer keeps every node 16 bytes smaller")]
    Runs(Box<Vec<Range<u32>>>),
}

impl Frames {
    pub(crate) fn one(frame: u32) -> Self {
        Self::Run(frame..frame + 1)
    }

    /// Takes `count` frames, which must be free, in as few runs as it can.
    pub(super) fn take(extents: &mut Extents, count: u32) -> Self {
        let (mut frames, mut missing) = (Self::None, count as usize);
        while missing > 0 {
            let run = extents.take(missing).or_else(|| extents.take(extents.largest().max(1)));
            let run = run.expect("room was made");
            missing -= run.len();
            frames.push(run.start as u32..run.end as u32);
        }
        frames
    }

    pub(super) fn give_back(self, extents: &mut Extents) {
        self.runs().iter().for_each(|run| extents.give_back(run.start as usize..run.end as usize));
    }

    pub(super) fn push(&mut self, run: Range<u32>) {
        match self {
            Self::None => *self = Self::Run(run),
            Self::Run(first) => *self = Self::Runs(Box::new(vec![first.clone(), run])),
            Self::Runs(runs) => runs.push(run),
        }
    }

    pub(crate) fn runs(&self) -> &[Range<u32>] {
        match self {
            Self::None => &[],
            Self::Run(run) => std::slice::from_ref(run),
            Self::Runs(runs) => runs,
        }
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = u32> {
        self.runs().iter().cloned().flatten()
    }

    pub(crate) fn first(&self) -> Option<u32> {
        self.runs().first().map(|run| run.start)
    }

    pub(crate) fn count(&self) -> u64 {
        self.runs().iter().map(|run| run.len() as u64).sum()
    }

    pub(crate) fn is_empty(&self) -> bool {
        matches!(self, Self::None)
    }
}
