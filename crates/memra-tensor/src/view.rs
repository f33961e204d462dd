use std::fmt;
use std::ptr::{self, NonNull};
use std::sync::Arc;

use memra_core::{DType, DeviceId};

use crate::layout::Layout;
use crate::storage::Storage;
use crate::{Element, Error, KeepAlive, ProviderKind, RootId, element};

/// Elements of a root to read: a dtype, a shape and strides.
///
/// Every element lies inside the root and is aligned for its type. Making or reshaping a view
/// touches no memory, and up to six dimensions allocates nothing.
#[derive(Clone)]
pub struct View<'a> {
    pub(crate) storage: &'a Arc<Storage>,
    pub(crate) device: DeviceId,
    /// The address of the root's first byte.
    pub(crate) base: u64,
    pub(crate) layout: Layout,
}

/// The methods that only describe a view, which both kinds have.
macro_rules! describe_view {
    () => {
        /// The type of the elements.
        pub fn dtype(&self) -> DType {
            self.inner().layout.dtype
        }

        /// The size of each axis.
        pub fn shape(&self) -> &[usize] {
            &self.inner().layout.shape
        }

        /// How many elements apart the neighbours along each axis are.
        pub fn strides(&self) -> &[isize] {
            &self.inner().layout.strides
        }

        /// The number of elements.
        pub fn len(&self) -> usize {
            self.inner().layout.len()
        }

        /// Whether there are no elements.
        pub fn is_empty(&self) -> bool {
            self.len() == 0
        }

        /// The size of the elements together, without the gaps between them.
        pub fn byte_len(&self) -> usize {
            self.len() * self.dtype().size()
        }

        /// Whether the elements are in row-major order with no gaps.
        pub fn is_contiguous(&self) -> bool {
            self.inner().layout.is_contiguous()
        }

        /// The address of the element whose indices are all zero.
        pub fn address(&self) -> u64 {
            self.inner().base + self.inner().layout.offset as u64
        }

        /// The device that the address belongs to.
        pub fn device_id(&self) -> DeviceId {
            self.inner().device
        }

        /// The identity of the root.
        pub fn root_id(&self) -> RootId {
            self.inner().storage.extent.root_id()
        }

        /// Who supplied the root's memory.
        pub fn provider_kind(&self) -> ProviderKind {
            self.inner().storage.description.kind
        }

        /// A handle on the root, for work that outlasts this borrow. Does not allocate.
        pub fn keep_alive(&self) -> KeepAlive {
            KeepAlive(self.inner().storage.clone())
        }

        /// Blocks until the work fenced on the root has finished.
        pub fn synchronize(&self) -> Result<(), Error> {
            Ok(self.inner().storage.fences.wait()?)
        }
    };
}
pub(crate) use describe_view;

impl<'a> View<'a> {
    describe_view!();

    /// The `len` indices of `axis` from `start`.
    pub fn narrow(&self, axis: usize, start: usize, len: usize) -> Result<Self, Error> {
        Ok(self.with(self.layout.narrow(axis, start, len)?))
    }

    /// One index of `axis`, with that axis removed.
    pub fn select(&self, axis: usize, index: usize) -> Result<Self, Error> {
        Ok(self.with(self.layout.select(axis, index)?))
    }

    /// Axis `i` of the result is axis `axes[i]` of this view.
    pub fn permute(&self, axes: &[usize]) -> Result<Self, Error> {
        Ok(self.with(self.layout.permute(axes)?))
    }

    /// The indices of `axis` in reverse.
    pub fn flip(&self, axis: usize) -> Result<Self, Error> {
        Ok(self.with(self.layout.flip(axis)?))
    }

    /// The same elements in the same order, under another shape. Fails where that needs a copy.
    pub fn reshape(&self, shape: &[usize]) -> Result<Self, Error> {
        Ok(self.with(self.layout.reshape(shape)?))
    }

    /// The indices of `axis` before `mid`, and the rest.
    pub fn split_at(&self, axis: usize, mid: usize) -> Result<(Self, Self), Error> {
        let (head, tail) = self.layout.split_at(axis, mid)?;
        Ok((self.with(head), self.with(tail)))
    }

    /// The elements of a contiguous view with host access. Waits for work fenced on the root.
    ///
    /// Bools are checked, since a device can have written any byte.
    pub fn as_slice<T: Element>(&self) -> Result<&'a [T], Error> {
        // SAFETY: the elements are valid, and the root is borrowed for `'a`, so nothing writes.
        Ok(unsafe { self.host_elements()?.as_ref() })
    }

    /// The bytes of a contiguous view with host access. Waits for work fenced on the root.
    pub fn as_bytes(&self) -> Result<&'a [u8], Error> {
        // SAFETY: the bytes are initialised, and the root is borrowed for `'a`, so nothing writes.
        Ok(unsafe { self.host_bytes()?.as_ref() })
    }

    pub(crate) fn host_bytes(&self) -> Result<NonNull<[u8]>, Error> {
        if !self.storage.description.host_access {
            return Err(self.storage.unsupported("host access"));
        }
        self.check_contiguous()?;
        self.synchronize()?;
        let start = NonNull::new(ptr::with_exposed_provenance_mut(self.address() as usize));
        Ok(NonNull::slice_from_raw_parts(start.unwrap_or(NonNull::dangling()), self.byte_len()))
    }

    pub(crate) fn host_elements<T: Element>(&self) -> Result<NonNull<[T]>, Error> {
        element::expect::<T>(self.dtype())?;
        let bytes = self.host_bytes()?;
        // SAFETY: the bytes are initialised, and nothing writes them while `self` is borrowed.
        element::validate::<T>(unsafe { bytes.as_ref() })?;
        let start = if self.is_empty() { NonNull::dangling() } else { bytes.cast() };
        Ok(NonNull::slice_from_raw_parts(start, self.len()))
    }

    pub(crate) fn check_contiguous(&self) -> Result<(), Error> {
        if self.is_contiguous() { Ok(()) } else { Err(Error::NotContiguous) }
    }

    fn with(&self, layout: Layout) -> Self {
        Self { layout, ..*self }
    }

    fn inner(&self) -> &Self {
        self
    }
}

impl fmt::Debug for View<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("View")
            .field("provider", &self.provider_kind())
            .field("dtype", &self.dtype())
            .field("shape", &self.shape())
            .field("strides", &self.strides())
            .field("address", &format_args!("{:#x}", self.address()))
            .finish()
    }
}
