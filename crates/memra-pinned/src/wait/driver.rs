use std::ptr::NonNull;

use memra_core::{Device, HostMemory, Stream};

use super::Slot;

/// What a [`Line`](super::Line) needs of a vendor's driver. [`Device`] implements it for CUDA and
/// the host.
///
/// A call that is given a context works in that context, whichever is current on the thread.
///
/// # Safety
///
/// The pointer from `map` is to 64 bytes, aligned to 8, that stay valid until the page is freed and
/// that only `store` and the line's user write. Once `drain` succeeds, no store is in flight.
pub unsafe trait Driver {
    /// A counted reference to a context.
    type Context;
    /// A page of pinned memory.
    type Page;
    /// A queue of work.
    type Stream: ?Sized;
    /// The driver's status, which the line passes on untouched.
    type Error;

    /// Takes a reference to the context.
    fn retain(&self) -> Result<Self::Context, Self::Error>;

    /// Allocates a pinned page.
    fn allocate(&self, context: &Self::Context) -> Result<Self::Page, Self::Error>;

    /// The page's address for the host, and for the device.
    fn map(
        &self,
        context: &Self::Context,
        page: &Self::Page,
    ) -> Result<(NonNull<u8>, u64), Self::Error>;

    /// Refuses a stream of another context.
    fn check_stream(
        &self,
        context: &Self::Context,
        stream: &Self::Stream,
    ) -> Result<(), Self::Error>;

    /// Queues an atomic store, to be made once the stream's earlier writes are visible. An error
    /// means that nothing was queued.
    ///
    /// # Safety
    ///
    /// `address` is an aligned word of a mapped page, which is not freed before the store has run.
    unsafe fn store(
        &self,
        context: &Self::Context,
        stream: &Self::Stream,
        address: u64,
        value: u64,
    ) -> Result<(), Self::Error>;

    /// Blocks until everything queued in the context has run.
    fn drain(&self, context: &Self::Context) -> Result<(), Self::Error>;

    /// Frees a page.
    fn free(&self, context: &Self::Context, page: Self::Page);

    /// Gives a reference back.
    fn release(&self, context: Self::Context);
}

// SAFETY: `HostMemory` is page-aligned and lives until it is dropped, and `synchronize` drains.
unsafe impl Driver for Device {
    type Context = Device;
    type Page = HostMemory;
    type Stream = Stream;
    type Error = memra_core::Error;

    fn retain(&self) -> memra_core::Result<Device> {
        Ok(self.clone())
    }

    fn allocate(&self, context: &Device) -> memra_core::Result<HostMemory> {
        HostMemory::new(context, 8 * Slot::COUNT)
    }

    fn map(&self, _: &Device, page: &HostMemory) -> memra_core::Result<(NonNull<u8>, u64)> {
        Ok((page.as_ptr(), page.address()))
    }

    fn check_stream(&self, context: &Device, stream: &Stream) -> memra_core::Result<()> {
        context.check_owns("the stream", stream.device().id())
    }

    unsafe fn store(
        &self,
        _: &Device,
        stream: &Stream,
        address: u64,
        value: u64,
    ) -> memra_core::Result<()> {
        // SAFETY: the caller vouches for the word.
        unsafe { stream.write_u64(address, value) }
    }

    fn drain(&self, context: &Device) -> memra_core::Result<()> {
        context.synchronize()
    }

    fn free(&self, _: &Device, _: HostMemory) {}

    fn release(&self, _: Device) {}
}
