use std::collections::{BTreeMap, BTreeSet};
use std::num::NonZeroUsize;
use std::ops::Range;

/// A best-fit allocator of ranges. It holds no memory, only the list of what is free.
///
/// Taking and giving back cost the logarithm of the number of free extents.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Extents {
    /// Start to length. No two extents touch.
    by_start: BTreeMap<usize, usize>,
    /// Length and start.
    by_length: BTreeSet<(usize, usize)>,
    granule: NonZeroUsize,
    free: usize,
}

impl Extents {
    /// All of `0..len` is free, and will be handed out starting at multiples of `granule`.
    pub fn new(len: usize, granule: NonZeroUsize) -> Self {
        let mut extents =
            Self { by_start: BTreeMap::new(), by_length: BTreeSet::new(), granule, free: 0 };
        extents.insert(0..len);
        extents
    }

    /// How much is free.
    pub fn free(&self) -> usize {
        self.free
    }

    /// The length of the longest free extent.
    pub fn largest(&self) -> usize {
        self.by_length.last().map_or(0, |&(len, _)| len)
    }

    /// Takes `len`, rounded up to the granule, from the shortest extent that holds it.
    pub fn take(&mut self, len: usize) -> Option<Range<usize>> {
        if len == 0 {
            return Some(0..0);
        }
        let &(whole, start) = self.by_length.range((len, 0)..).next()?;
        // Only the last extent can end off the granule.
        let end =
            start + len.checked_next_multiple_of(self.granule.get()).unwrap_or(whole).min(whole);
        self.remove(start, whole);
        self.insert(end..start + whole);
        Some(start..end)
    }

    /// Takes whatever is free within `range`, and returns how much that was.
    pub fn take_within(&mut self, range: Range<usize>) -> usize {
        let before = self.free;
        while let Some((&start, &len)) = self.by_start.range(..range.end).next_back()
            && start + len > range.start
            && !range.is_empty()
        {
            self.remove(start, len);
            self.insert(start..range.start);
            self.insert(range.end..start + len);
        }
        before - self.free
    }

    /// Frees a range that was taken.
    ///
    /// # Panics
    ///
    /// If part of it is free already, since handing it out twice would corrupt memory.
    pub fn give_back(&mut self, mut range: Range<usize>) {
        if range.is_empty() {
            return;
        }
        if let Some((&start, &len)) = self.by_start.range(..range.end).next_back() {
            assert!(start + len <= range.start, "part of {range:?} is free already");
            if start + len == range.start {
                self.remove(start, len);
                range.start = start;
            }
        }
        if let Some(&len) = self.by_start.get(&range.end) {
            self.remove(range.end, len);
            range.end += len;
        }
        self.insert(range);
    }

    fn insert(&mut self, range: Range<usize>) {
        if !range.is_empty() {
            self.by_start.insert(range.start, range.len());
            self.by_length.insert((range.len(), range.start));
            self.free += range.len();
        }
    }

    fn remove(&mut self, start: usize, len: usize) {
        self.by_start.remove(&start);
        self.by_length.remove(&(len, start));
        self.free -= len;
    }
}
