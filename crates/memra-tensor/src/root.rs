use std::any::{Any, type_name};
use std::fmt;
use std::sync::Arc;

use memra_core::{DType, DeviceId};

use crate::element::{alignment, real_part};
use crate::layout::Layout;
use crate::storage::Storage;
use crate::{
    Error, HostAccess, KeepAlive, Provider, ProviderKind, Refused, RootId, Span, View, ViewMut,
};

/// The one owner of an allocation. A shared borrow reads it, and an exclusive one writes it.
///
/// Dropping a root waits for the work [fenced](KeepAlive::fence) on it, unless a [`KeepAlive`]
/// outlives it and takes that over. If the wait fails, the memory is leaked.
///
/// A root cannot be copied:
///
/// ```compile_fail,E0599
/// let root = memra_tensor::Root::from_vec(vec![0u8; 4]);
/// let second_owner = root.clone();
/// ```
///
/// A shared borrow cannot write:
///
/// ```compile_fail,E0596
/// fn write(root: &memra_tensor::Root) {
///     root.view_mut(memra_tensor::DType::U8, &[4]);
/// }
/// ```
///
/// Nothing reads while something writes:
///
/// ```compile_fail,E0502
/// # use memra_tensor::{DType, Root};
/// let mut root = Root::from_vec(vec![0u8; 4]);
/// let reader = root.view(DType::U8, &[4]);
/// let writer = root.view_mut(DType::U8, &[4]);
/// drop(reader);
/// ```
///
/// And a view does not outlive its root:
///
/// ```compile_fail,E0505
/// # use memra_tensor::{DType, Root};
/// let root = Root::from_vec(vec![0u8; 4]);
/// let view = root.view(DType::U8, &[4]);
/// let vec = root.into_vec::<u8>();
/// drop(view);
/// ```
pub struct Root {
    pub(crate) storage: Arc<Storage>,
}

impl Root {
    /// Takes ownership of a provider's buffer, or gives it back with what is wrong with it.
    pub fn import<P: Provider>(provider: P) -> Result<Self, Refused<P>> {
        let mut provider = Box::new(provider);
        let description = provider.describe();
        let kind = description.kind;
        let extent = description.checked_len().and_then(|len| {
            let domain = description.domain.ok_or(Error::MissingDomain(kind))?;
            let allocation = description.allocation.ok_or(Error::MissingAllocationId(kind))?;
            Ok(Span::whole(RootId { domain, allocation }, len))
        });
        let extent = match extent {
            Ok(extent) => extent,
            Err(error) => return Err(Refused { error, owner: *provider }),
        };
        let storage = Storage {
            extent,
            description,
            fences: Default::default(),
            provider: Some(provider),
            provider_name: type_name::<P>(),
            recycle: Default::default(),
        };
        Ok(Self { storage: Arc::new(storage) })
    }

    /// The root's identity.
    pub fn id(&self) -> RootId {
        self.extent().root_id()
    }

    /// All of the root's bytes.
    pub fn extent(&self) -> Span {
        self.storage.extent
    }

    /// The `len` bytes that start at `offset`.
    pub fn span(&self, offset: usize, len: usize) -> Result<Span, Error> {
        self.extent().subspan(offset, len)
    }

    /// A power of two that the first byte's address is a multiple of.
    pub fn alignment(&self) -> usize {
        self.storage.description.alignment
    }

    /// The type of the elements, or `None` for bytes that can be viewed as any type.
    pub fn dtype(&self) -> Option<DType> {
        self.storage.description.dtype
    }

    /// The device that can address the memory, if one can.
    pub fn device_id(&self) -> Option<DeviceId> {
        self.storage.description.location.map(|(device, _)| device)
    }

    /// Who supplied the memory.
    pub fn provider_kind(&self) -> ProviderKind {
        self.storage.description.kind
    }

    /// What the CPU may do with the bytes in place.
    pub fn host_access(&self) -> HostAccess {
        match (self.storage.description.host_access, self.is_read_only()) {
            (false, _) => HostAccess::None,
            (true, true) => HostAccess::Read,
            (true, false) => HostAccess::ReadWrite,
        }
    }

    /// Whether every way of writing is refused.
    pub fn is_read_only(&self) -> bool {
        self.storage.description.read_only
    }

    /// Row-major elements from the start of the root, which may be longer than they are.
    pub fn view(&self, dtype: DType, shape: &[usize]) -> Result<View<'_>, Error> {
        self.view_of(Layout::contiguous(self.extent(), dtype, shape)?)
    }

    /// Like [`view`](Self::view), to write.
    pub fn view_mut(&mut self, dtype: DType, shape: &[usize]) -> Result<ViewMut<'_>, Error> {
        ViewMut::new(self.view(dtype, shape)?)
    }

    /// Elements within `span`, the one with the lowest address at its start.
    ///
    /// Strides count elements, and may be negative or zero.
    pub fn view_strided(
        &self,
        span: Span,
        dtype: DType,
        shape: &[usize],
        strides: &[isize],
    ) -> Result<View<'_>, Error> {
        self.check_span(span, dtype)?;
        self.view_of(Layout::strided(span, dtype, shape, strides)?)
    }

    /// Like [`view_strided`](Self::view_strided), to write. Each axis must step over everything
    /// that the axes with smaller strides cover, so that no two elements share an address.
    pub fn view_strided_mut(
        &mut self,
        span: Span,
        dtype: DType,
        shape: &[usize],
        strides: &[isize],
    ) -> Result<ViewMut<'_>, Error> {
        ViewMut::new(self.view_strided(span, dtype, shape, strides)?)
    }

    /// A handle that keeps the memory allocated, even after the root is dropped.
    pub fn keep_alive(&self) -> KeepAlive {
        KeepAlive(self.storage.clone())
    }

    /// Gives up reading and writing, and only keeps the memory allocated.
    pub fn into_keep_alive(self) -> KeepAlive {
        KeepAlive(self.storage)
    }

    /// Blocks until the work fenced on the root has finished.
    pub fn synchronize(&self) -> Result<(), Error> {
        Ok(self.storage.fences.wait()?)
    }

    /// The imported buffer, if it is a `P`. Waits for fenced work.
    pub fn provider<P: Provider>(&self) -> Result<&P, Error> {
        let provider: &dyn Any = self.storage.provider();
        let (expected, actual) = (type_name::<P>(), self.storage.provider_name);
        let provider = provider.downcast_ref().ok_or(Error::WrongProvider { expected, actual })?;
        self.synchronize()?;
        Ok(provider)
    }

    /// Gives the imported buffer back, if it is a `P` and no [`KeepAlive`] holds it. Waits for
    /// fenced work.
    pub fn into_provider<P: Provider>(mut self) -> Result<P, Refused<Self>> {
        let taken = self.provider::<P>().map(drop).and_then(|()| {
            let provider: Option<Box<dyn Any>> = self.exclusive()?.provider.take().map(|p| p as _);
            Ok(*provider.and_then(|any| any.downcast().ok()).expect("the type was just checked"))
        });
        taken.map_err(|error| Refused { error, owner: self })
    }

    /// The storage, once no handle and no device can reach it.
    pub(crate) fn exclusive(&mut self) -> Result<&mut Storage, Error> {
        self.synchronize()?;
        let handles = Arc::strong_count(&self.storage) - 1;
        let storage = Arc::get_mut(&mut self.storage).ok_or(Error::InUse(handles))?;
        // A handle may have added a fence on its way out.
        storage.fences.wait()?;
        Ok(storage)
    }

    pub(crate) fn check_id(&self, actual: RootId) -> Result<(), Error> {
        if actual == self.id() {
            return Ok(());
        }
        Err(Error::ForeignRoot { expected: self.id(), actual })
    }

    pub(crate) fn check_span(&self, span: Span, dtype: DType) -> Result<(), Error> {
        self.check_id(span.root_id())?;
        // Safety must not rest on a provider never repeating an id.
        self.span(span.offset(), span.len())?;
        self.check_dtype(dtype)?;
        span.check_whole_elements(dtype)
    }

    fn check_dtype(&self, expected: DType) -> Result<(), Error> {
        match self.dtype() {
            Some(actual) if real_part(actual) != real_part(expected) => {
                Err(Error::DTypeMismatch { expected, actual })
            }
            _ => Ok(()),
        }
    }

    pub(crate) fn view_of(&self, layout: Layout) -> Result<View<'_>, Error> {
        self.check_dtype(layout.dtype)?;
        let location = self.storage.description.location;
        let (device, base) = location.ok_or_else(|| self.storage.unsupported("a view"))?;
        let alignment = alignment(layout.dtype);
        if layout.len() > 0 && !base.is_multiple_of(alignment as u64) {
            return Err(Error::Misaligned { address: base + layout.offset as u64, alignment });
        }
        Ok(View { storage: &self.storage, device, base, layout })
    }
}

impl fmt::Debug for Root {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.storage.debug("Root", f)
    }
}
