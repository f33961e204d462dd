use std::num::NonZeroU32;

const CHUNK_ITEMS: usize = 1 << 12;

/// An entry's number in the index. Numbers are dense, and reused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) struct NodeId(NonZeroU32);

impl NodeId {
    pub(crate) const FIRST: Self = Self(NonZeroU32::MIN);

    pub(crate) fn at(index: usize) -> Self {
        let number = u32::try_from(index + 1).ok().and_then(NonZeroU32::new);
        Self(number.expect("the tiers have fewer frames than there are ids"))
    }

    pub(crate) fn index(self) -> usize {
        self.0.get() as usize - 1
    }
}

/// A row of equal width for each node.
///
/// It grows by chunks, so it never holds twice what it needs or stalls to move what it has.
#[derive(Debug)]
pub(crate) struct NodeMap<T> {
    chunks: Vec<Box<[T]>>,
    width: usize,
    /// A chunk has two to this power rows.
    shift: u32,
}

impl<T: Default> NodeMap<T> {
    pub(crate) fn new(width: usize) -> Self {
        Self { chunks: Vec::new(), width, shift: (CHUNK_ITEMS / width).max(1).ilog2() }
    }

    /// Makes sure that `id` has a row, and returns it.
    #[inline]
    pub(crate) fn grow_to(&mut self, id: NodeId) -> &mut [T] {
        while self.chunks.len() <= id.index() >> self.shift {
            self.chunks
                .push(std::iter::repeat_with(T::default).take(self.width << self.shift).collect());
        }
        let (chunk, start) = self.place(id);
        &mut self.chunks[chunk][start..][..self.width]
    }
}

impl<T: Default> Default for NodeMap<T> {
    fn default() -> Self {
        Self::new(1)
    }
}

impl<T> NodeMap<T> {
    /// The first item of a node's row, if it has one.
    pub(crate) fn get(&self, id: NodeId) -> Option<&T> {
        let (chunk, start) = self.place(id);
        self.chunks.get(chunk)?.get(start)
    }

    #[inline]
    pub(crate) fn row(&self, id: NodeId) -> &[T] {
        let (chunk, start) = self.place(id);
        &self.chunks[chunk][start..][..self.width]
    }

    #[inline]
    fn place(&self, id: NodeId) -> (usize, usize) {
        (id.index() >> self.shift, (id.index() & ((1 << self.shift) - 1)) * self.width)
    }
}

/// For maps one item wide.
impl<T> std::ops::Index<NodeId> for NodeMap<T> {
    type Output = T;

    #[inline]
    fn index(&self, id: NodeId) -> &T {
        &self.chunks[id.index() / CHUNK_ITEMS][id.index() % CHUNK_ITEMS]
    }
}

impl<T> std::ops::IndexMut<NodeId> for NodeMap<T> {
    #[inline]
    fn index_mut(&mut self, id: NodeId) -> &mut T {
        &mut self.chunks[id.index() / CHUNK_ITEMS][id.index() % CHUNK_ITEMS]
    }
}
