//! A root's slices and byte mappings, and the ways its vector leaves.

use std::any::Any;
use std::sync::{Arc, Weak};

use memra_core::DType;

use crate::{Element, Error, Refused, Root, Span, View, ViewMut, element};

/// Takes the vectors of roots that are destroyed, to use them again.
pub trait Recycler<T>: Send + Sync {
    /// Called on the thread that drops the root or its last keep-alive handle, after all fenced
    /// work. The vector has its length and contents still.
    fn recycle(&self, vec: Vec<T>);
}

impl Root {
    /// The elements in `span`. Waits for fenced work.
    ///
    /// `T` is the root's own type, or its complex or real partner.
    pub fn slice<T: Element>(&self, span: Span) -> Result<&[T], Error> {
        self.flat(span, T::DTYPE)?.as_slice()
    }

    /// Like [`slice`](Self::slice), to write.
    pub fn slice_mut<T: Element>(&mut self, span: Span) -> Result<&mut [T], Error> {
        ViewMut::new(self.flat(span, T::DTYPE)?)?.into_slice()
    }

    /// The bytes of the whole elements in `span`. Waits for fenced work.
    pub fn bytes(&self, span: Span) -> Result<&[u8], Error> {
        self.flat(span, self.dtype().unwrap_or(DType::U8))?.as_bytes()
    }

    /// Like [`bytes`](Self::bytes), to write. A root of bools refuses.
    pub fn bytes_mut(&mut self, span: Span) -> Result<&mut [u8], Error> {
        ViewMut::new(self.flat(span, self.dtype().unwrap_or(DType::U8))?)?.into_bytes()
    }

    /// Gives the vector back without copying it. Waits for fenced work.
    ///
    /// Fails, with the root unchanged, if it has no `Vec<T>` or a [`KeepAlive`](crate::KeepAlive)
    /// still holds it.
    pub fn into_vec<T: Element>(mut self) -> Result<Vec<T>, Refused<Self>> {
        self.take_vec().map_err(|error| Refused { error, owner: self })
    }

    /// Sends the vector to `recycler` when the root is destroyed, if the recycler is still alive
    /// then. Replaces any earlier one. An exported vector is not recycled.
    pub fn set_recycler<T: Element, R: Recycler<T> + ?Sized + 'static>(
        &mut self,
        recycler: &Arc<R>,
    ) -> Result<(), Error> {
        self.check_has_vec::<T>("recycling")?;
        let recycler: Weak<R> = Arc::downgrade(recycler);
        *self.storage.recycle.lock() = Some(Box::new(move |vec: &mut dyn Any| {
            if let Some(recycler) = recycler.upgrade()
                && let Some(Ok(vec)) = vec.downcast_mut().map(take_valid)
            {
                recycler.recycle(vec);
            }
        }));
        Ok(())
    }

    fn take_vec<T: Element>(&mut self) -> Result<Vec<T>, Error> {
        self.check_has_vec::<T>("export")?;
        let unsupported = self.storage.unsupported("export");
        let storage = self.exclusive()?;
        let vec = storage.provider.as_mut().and_then(|provider| provider.vec_mut()?.downcast_mut());
        let vec = take_valid(vec.ok_or(unsupported)?)?;
        *storage.recycle.get_mut() = None;
        Ok(vec)
    }

    fn check_has_vec<T: Element>(&self, operation: &'static str) -> Result<(), Error> {
        if !self.storage.description.export {
            return Err(self.storage.unsupported(operation));
        }
        element::expect::<T>(self.dtype().unwrap_or(DType::U8))
    }

    fn flat(&self, span: Span, dtype: DType) -> Result<View<'_>, Error> {
        self.view_strided(span, dtype, &[span.len() / dtype.size()], &[1])
    }
}

fn take_valid<T: Element>(vec: &mut Vec<T>) -> Result<Vec<T>, Error> {
    let len = vec.len() * size_of::<T>();
    // SAFETY: the bytes are initialised. They are not read as `T` until they are known to be one.
    element::validate::<T>(unsafe { std::slice::from_raw_parts(vec.as_ptr().cast(), len) })?;
    Ok(std::mem::take(vec))
}
