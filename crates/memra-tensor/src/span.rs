use memra_core::DType;

use crate::{Error, RootId};

/// A range of bytes in one root. Every other root refuses it.
///
/// A span borrows nothing and grants nothing: the root checks it at each use.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Span {
    root: RootId,
    offset: usize,
    len: usize,
}

impl Span {
    pub(crate) fn whole(root: RootId, len: usize) -> Self {
        Self { root, offset: 0, len }
    }

    /// The root that the bytes belong to.
    pub fn root_id(self) -> RootId {
        self.root
    }

    /// The distance from the start of the root, in bytes.
    pub fn offset(self) -> usize {
        self.offset
    }

    /// The length in bytes.
    pub fn len(self) -> usize {
        self.len
    }

    /// Whether the span has no bytes.
    pub fn is_empty(self) -> bool {
        self.len == 0
    }

    /// The `len` bytes that start `offset` bytes into this span.
    pub fn subspan(self, offset: usize, len: usize) -> Result<Self, Error> {
        let end = offset.checked_add(len).ok_or(Error::Overflow("end of the span"))?;
        if end > self.len {
            let (start, end) = (offset as i128, end as i128);
            return Err(Error::OutOfBounds { start, end, extent: self.len });
        }
        Ok(Self { root: self.root, offset: self.offset + offset, len })
    }

    pub(crate) fn check_whole_elements(self, dtype: DType) -> Result<(), Error> {
        if self.offset.is_multiple_of(dtype.size()) && self.len.is_multiple_of(dtype.size()) {
            return Ok(());
        }
        Err(Error::PartialElement { offset: self.offset, len: self.len, dtype })
    }
}
