use std::any::Any;

use crate::layout::reach;
use crate::storage::Storage;
use crate::{Error, ProviderKind, Root, RootId};

/// Asks for strided elements of a root on its device, in terms that need no address or dtype.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct AccessRequest<'a> {
    /// The root that the caller means.
    pub root: RootId,
    /// How many bytes from the start of the root the caller takes to be there.
    pub len: usize,
    /// The size of an element in bytes.
    pub element_size: usize,
    /// The size of each axis.
    pub shape: &'a [usize],
    /// How many elements apart the neighbours along each axis are.
    pub strides: &'a [isize],
    /// Elements from the start of the root to the one whose indices are all zero.
    pub offset: usize,
}

impl<'a> AccessRequest<'a> {
    /// Elements within the first `len` bytes of `root`, at offset zero.
    pub fn new(
        root: RootId,
        len: usize,
        element_size: usize,
        shape: &'a [usize],
        strides: &'a [isize],
    ) -> Self {
        Self { root, len, element_size, shape, strides, offset: 0 }
    }

    /// Sets the [`offset`](Self::offset).
    #[must_use]
    pub fn at(self, offset: usize) -> Self {
        Self { offset, ..self }
    }
}

/// An [`AccessRequest`] whose every element is inside its root. Only the root can make one.
pub struct CheckedRequest<'a> {
    request: AccessRequest<'a>,
    storage: &'a Storage,
}

impl<'a> CheckedRequest<'a> {
    /// What was asked for.
    pub fn request(&self) -> &AccessRequest<'a> {
        &self.request
    }

    /// Bytes from the start of the buffer to the element whose indices are all zero.
    pub fn byte_offset(&self) -> usize {
        self.request.offset * self.request.element_size
    }

    pub(crate) fn by_address(&self) -> Result<Access, Error> {
        let description = &self.storage.description;
        match description.location {
            Some((_, base)) if description.kind != ProviderKind::Cpu => {
                Ok(Access::Address(base + self.byte_offset() as u64))
            }
            _ => Err(self.storage.unsupported("device access")),
        }
    }
}

impl std::fmt::Debug for CheckedRequest<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("CheckedRequest").field(&self.request).finish()
    }
}

/// A provider's answer to an [`AccessRequest`].
#[derive(Debug)]
#[non_exhaustive]
pub enum Access {
    /// The device address of the element whose indices are all zero.
    Address(u64),
    /// Something of the provider's own, such as a WebGPU buffer binding.
    Handle(Box<dyn Any + Send + Sync>),
}

impl Root {
    /// Checks `request` against the root, and only then passes it to the provider, once.
    ///
    /// Ordinary host memory answers a valid request with [`Error::Unsupported`].
    pub fn access(&self, request: AccessRequest<'_>) -> Result<Access, Error> {
        self.check_id(request.root)?;
        if request.element_size == 0 {
            return Err(Error::ZeroElementSize);
        }
        let extent = self.span(0, request.len)?.len();
        let reach = reach(request.shape, request.strides, request.element_size)?;
        let first = request.offset.checked_mul(request.element_size);
        let first = first.ok_or(Error::Overflow("request's offset"))? as i128;
        let (start, end) = (first + reach.start as i128, first + reach.end as i128);
        if start < 0 || end > extent as i128 {
            return Err(Error::OutOfBounds { start, end, extent });
        }
        self.storage.provider().access(&CheckedRequest { request, storage: &self.storage })
    }
}
