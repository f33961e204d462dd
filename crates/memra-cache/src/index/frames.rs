use std::ops::Range;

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

    pub(super) fn push(&mut self, run: Range<u32>) {
        match self {
            Self::None => *self = Self::Run(run),
            Self::Run(first) => *self = Self::Runs(Box::new(vec![first.clone(), run])),
            Self::Runs(runs) => runs.push(run),
        }
    }

    /// Like [`push`](Self::push), and a run that follows the last becomes part of it.
    pub(super) fn join(&mut self, run: Range<u32>) {
        let last = match self {
            Self::None => None,
            Self::Run(last) => Some(last),
            Self::Runs(runs) => runs.last_mut(),
        };
        match last {
            Some(last) if last.end == run.start => last.end = run.end,
            _ if run.is_empty() => {}
            _ => self.push(run),
        }
    }

    /// Adds the first `count` frames to `other`, and returns the rest.
    pub(super) fn move_first(&self, mut count: u32, other: &mut Self) -> Self {
        let mut rest = Self::None;
        for run in self.runs() {
            let middle = run.start + count.min(run.end - run.start);
            count -= middle - run.start;
            other.join(run.start..middle);
            rest.join(middle..run.end);
        }
        rest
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
