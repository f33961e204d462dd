//! Plain copies, which are not checked or pinned.

use memra_core::Stream;

use crate::{Element, Error, Root, View, ViewMut, element};

impl View<'_> {
    /// Copies a contiguous view into a new vector, after the work queued on `stream` and the work
    /// fenced on the root. Blocks. Memory without host access must be of the stream's device.
    pub fn download<T: Element>(&self, stream: &Stream) -> Result<Vec<T>, Error> {
        element::expect::<T>(self.dtype())?;
        if self.prepare_copy(stream)? == Route::InPlace {
            return Ok(self.as_slice()?.to_vec());
        }
        let mut staging = Root::from_vec(vec![T::default(); self.len()]);
        copy(&staging.view_mut(T::DTYPE, self.shape())?, self, stream)?;
        Ok(staging.into_vec()?)
    }

    fn prepare_copy(&self, stream: &Stream) -> Result<Route, Error> {
        self.check_contiguous()?;
        let in_place = self.storage.description.host_access;
        if !in_place {
            stream.device().check_owns("the view", self.device_id())?;
        }
        self.synchronize()?;
        stream.synchronize()?;
        Ok(if in_place { Route::InPlace } else { Route::Staged })
    }
}

impl ViewMut<'_> {
    /// Fills a contiguous view from `elements`, after the work queued on `stream` and the work
    /// fenced on the root. Blocks. Memory without host access must be of the stream's device.
    pub fn upload<T: Element>(&mut self, elements: &[T], stream: &Stream) -> Result<(), Error> {
        element::expect::<T>(self.dtype())?;
        if elements.len() != self.len() {
            return Err(Error::ElementCount { expected: self.len(), actual: elements.len() });
        }
        if self.0.prepare_copy(stream)? == Route::InPlace {
            // SAFETY: the bytes are ours alone, and are replaced by values of their own type.
            unsafe { self.0.host_bytes()?.as_mut() }.copy_from_slice(element::as_bytes(elements));
            return Ok(());
        }
        // A borrowed source could not be leaked if the device stopped answering.
        let staging = Root::from_vec(elements.to_vec());
        copy(self, &staging.view(T::DTYPE, self.shape())?, stream)
    }

    /// Queues a copy of `source` into this view, behind the work on `stream`, and fences both
    /// roots. Both views are contiguous, of the stream's device, and alike in dtype and length.
    pub fn copy_from(&mut self, source: &View<'_>, stream: &Stream) -> Result<(), Error> {
        if source.dtype() != self.dtype() {
            return Err(Error::DTypeMismatch { expected: self.dtype(), actual: source.dtype() });
        }
        if source.len() != self.len() {
            return Err(Error::ElementCount { expected: self.len(), actual: source.len() });
        }
        for (what, view) in [("the destination", &self.0), ("the source", source)] {
            view.check_contiguous()?;
            stream.device().check_owns(what, view.device_id())?;
        }
        if self.is_empty() {
            return Ok(());
        }
        let roots = [self.keep_alive(), source.keep_alive()];
        // SAFETY: the views are contiguous, of one size and, since one is exclusive, disjoint.
        // Their roots are fenced before the borrows end, or are leaked.
        unsafe { stream.copy(self.address(), source.address(), self.byte_len())? };
        match stream.record() {
            Ok(copied) => roots.iter().for_each(|root| root.fence(&copied)),
            Err(_) => stream.synchronize().inspect_err(|_| std::mem::forget(roots))?,
        }
        Ok(())
    }
}

#[derive(PartialEq)]
enum Route {
    InPlace,
    Staged,
}

fn copy(to: &ViewMut<'_>, from: &View<'_>, stream: &Stream) -> Result<(), Error> {
    if to.is_empty() {
        return Ok(());
    }
    // SAFETY: both views are contiguous and of one size, and stay borrowed or are leaked.
    unsafe { stream.copy(to.address(), from.address(), to.byte_len())? };
    stream.synchronize().map_err(|error| {
        std::mem::forget((to.keep_alive(), from.keep_alive()));
        error.into()
    })
}
