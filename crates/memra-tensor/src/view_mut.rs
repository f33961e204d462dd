use memra_core::{DType, DeviceId};

use crate::view::describe_view;
use crate::{Element, Error, KeepAlive, ProviderKind, RootId, View};

/// Elements of a root to write. No two of them share an address, and no other view reaches them.
///
/// Reshaping consumes the view; [`reborrow`](Self::reborrow) first to keep it.
///
/// A part cannot be written while the whole is:
///
/// ```compile_fail,E0499
/// # use memra_tensor::{DType, Root};
/// let mut root = Root::from_vec(vec![0u8; 4]);
/// let mut whole = root.view_mut(DType::U8, &[4]).unwrap();
/// let part = whole.reborrow().narrow(0, 0, 2);
/// whole.as_mut_slice::<u8>();
/// drop(part);
/// ```
///
/// Nor can it be written while it is read:
///
/// ```compile_fail,E0502
/// # use memra_tensor::{DType, Root};
/// let mut root = Root::from_vec(vec![0u8; 4]);
/// let mut view = root.view_mut(DType::U8, &[4]).unwrap();
/// let read = view.as_view().as_slice::<u8>();
/// view.as_mut_slice::<u8>();
/// drop(read);
/// ```
#[derive(Debug)]
pub struct ViewMut<'a>(pub(crate) View<'a>);

impl<'a> ViewMut<'a> {
    /// The caller borrows the root of `view` exclusively for `'a`.
    pub(crate) fn new(view: View<'a>) -> Result<Self, Error> {
        if view.storage.description.read_only {
            return Err(Error::ReadOnly);
        }
        if !view.layout.is_nested() {
            return Err(Error::Overlapping);
        }
        Ok(Self(view))
    }

    describe_view!();

    /// The same elements, to read for a while.
    pub fn as_view(&self) -> View<'_> {
        self.0.clone()
    }

    /// The same elements, to read from now on.
    pub fn into_view(self) -> View<'a> {
        self.0
    }

    /// The same elements, to write for a while.
    pub fn reborrow(&mut self) -> ViewMut<'_> {
        ViewMut(self.0.clone())
    }

    /// See [`View::narrow`].
    pub fn narrow(self, axis: usize, start: usize, len: usize) -> Result<Self, Error> {
        self.0.narrow(axis, start, len).map(Self)
    }

    /// See [`View::select`].
    pub fn select(self, axis: usize, index: usize) -> Result<Self, Error> {
        self.0.select(axis, index).map(Self)
    }

    /// See [`View::permute`].
    pub fn permute(self, axes: &[usize]) -> Result<Self, Error> {
        self.0.permute(axes).map(Self)
    }

    /// See [`View::flip`].
    pub fn flip(self, axis: usize) -> Result<Self, Error> {
        self.0.flip(axis).map(Self)
    }

    /// See [`View::reshape`].
    pub fn reshape(self, shape: &[usize]) -> Result<Self, Error> {
        self.0.reshape(shape).map(Self)
    }

    /// The indices of `axis` before `mid`, and the rest. The parts can be written at the same time.
    pub fn split_at(self, axis: usize, mid: usize) -> Result<(Self, Self), Error> {
        let (head, tail) = self.0.split_at(axis, mid)?;
        Ok((Self(head), Self(tail)))
    }

    /// The elements of a contiguous view with host access. Waits for work fenced on the root.
    pub fn as_mut_slice<T: Element>(&mut self) -> Result<&mut [T], Error> {
        self.reborrow().into_slice()
    }

    /// Like [`as_mut_slice`](Self::as_mut_slice), for as long as the root is borrowed.
    pub fn into_slice<T: Element>(self) -> Result<&'a mut [T], Error> {
        // SAFETY: the elements are valid, and this view was the only way to them for `'a`.
        Ok(unsafe { self.0.host_elements()?.as_mut() })
    }

    /// The bytes of a contiguous view with host access, unless they are bools. Waits for work
    /// fenced on the root.
    pub fn into_bytes(self) -> Result<&'a mut [u8], Error> {
        if self.dtype() == DType::Bool {
            return Err(Error::BoolAsBytes);
        }
        // SAFETY: the bytes are initialised, and this view was the only way to them for `'a`.
        Ok(unsafe { self.0.host_bytes()?.as_mut() })
    }

    fn inner(&self) -> &View<'a> {
        &self.0
    }
}
