//! cudarc 0.19's `CudaSlice`, owned or borrowed.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;

use cudarc::driver::{CudaSlice, CudaStream, DevicePtr, DevicePtrMut};
use memra_core::Stream;

use crate::{Description, Element, Error, Provider, ProviderKind, Refused, Root, View, ViewMut};

/// The provider of a root made by [`Root::from_cuda_slice`].
#[derive(Debug)]
pub struct OwnedCudaSlice<T> {
    slice: CudaSlice<T>,
    description: Description,
}

impl<T> OwnedCudaSlice<T> {
    /// The slice.
    pub fn into_inner(self) -> CudaSlice<T> {
        self.slice
    }
}

// SAFETY: the slice is owned, and cannot be reached until the provider has been given back.
unsafe impl<T: Element> Provider for OwnedCudaSlice<T> {
    fn describe(&mut self) -> Description {
        self.description.clone()
    }
}

impl Root {
    /// Takes a cudarc slice, once the work that cudarc has queued on it has finished. Blocks.
    ///
    /// [`into_provider`](Self::into_provider) gives it back as an [`OwnedCudaSlice`].
    #[expect(clippy::result_large_err, reason = "the error gives the slice back")]
    pub fn from_cuda_slice<T: Element>(
        mut slice: CudaSlice<T>,
    ) -> Result<Self, Refused<CudaSlice<T>>> {
        match settle_to_write(&mut slice) {
            Ok(description) => Self::import(OwnedCudaSlice { slice, description })
                .map_err(|Refused { error, owner }| Refused { error, owner: owner.slice }),
            Err(error) => Err(Refused { error, owner: slice }),
        }
    }
}

impl View<'_> {
    /// Lends a cudarc slice to `work`, as one dimension.
    ///
    /// Blocks before `work`, for cudarc's work on the slice, and after it, even if it panics, for
    /// whatever it fenced. A keep-alive handle does not extend the loan.
    pub fn with_cuda_slice<T: Element, R>(
        slice: &CudaSlice<T>,
        work: impl FnOnce(View<'_>) -> R,
    ) -> Result<R, Error> {
        let address = |stream: &CudaStream| slice.device_ptr(stream).0;
        lend(settle::<T>(slice.stream(), slice.len(), address)?, |root| {
            Ok(work(root.view(T::DTYPE, &[slice.len()])?))
        })
    }
}

impl ViewMut<'_> {
    /// Like [`View::with_cuda_slice`], to write.
    pub fn with_cuda_slice<T: Element, R>(
        slice: &mut CudaSlice<T>,
        work: impl FnOnce(ViewMut<'_>) -> R,
    ) -> Result<R, Error> {
        lend(settle_to_write(slice)?, |root| Ok(work(root.view_mut(T::DTYPE, &[slice.len()])?)))
    }
}

struct Borrowed(Description);

// SAFETY: `lend` drains the root before the borrow ends, and no view of it escapes.
unsafe impl Provider for Borrowed {
    fn describe(&mut self) -> Description {
        self.0.clone()
    }
}

fn lend<R>(
    description: Description,
    work: impl FnOnce(&mut Root) -> Result<R, Error>,
) -> Result<R, Error> {
    let mut root = Root::import(Borrowed(description))?;
    let outcome = catch_unwind(AssertUnwindSafe(|| work(&mut root)));
    let drained = root.synchronize();
    let result = outcome.unwrap_or_else(|panic| resume_unwind(panic));
    drained.and(result)
}

fn settle_to_write<T: Element>(slice: &mut CudaSlice<T>) -> Result<Description, Error> {
    let stream = slice.stream().clone();
    settle::<T>(&stream, slice.len(), |stream| slice.device_ptr_mut(stream).0)
}

/// Asking for the address orders the slice's stream after the work that cudarc tracks on it.
fn settle<T: Element>(
    theirs: &Arc<CudaStream>,
    len: usize,
    address: impl FnOnce(&CudaStream) -> u64,
) -> Result<Description, Error> {
    let stream = Stream::from_cudarc(theirs)?;
    // cudarc leaves its context bound, and the guard puts the caller's back.
    let _bound = stream.device().bind()?;
    let address = address(theirs);
    stream.synchronize()?;
    Ok(Description::elements(ProviderKind::Cuda, T::DTYPE, len)
        .allocated_at(stream.device().id(), address)
        .with_alignment(align_of::<T>()))
}
