use std::fmt;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use memra_core::{Device, HostMemory, Stream};

use super::word::has_reached;

/// Eight 64-bit words, zero at first, that a device writes and the host reads.
///
/// Dropping a line that has had a store queued drains its context first, which blocks, and which
/// CUDA forbids during a graph capture. If that fails, the page and the context are leaked.
/// [`Completions`](super::Completions) keeps lines for you and avoids the drain.
pub struct Line<D: Driver = Device> {
    driver: D,
    /// `None` only while the line is dropped or leaked.
    held: Option<(D::Context, D::Page)>,
    words: NonNull<[AtomicU64; Slot::COUNT]>,
    address: u64,
    store_queued: AtomicBool,
}

/// One of a line's words. Slot `n` is at byte `8 * n`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Slot(u8);

/// What a [`Line`] needs of a vendor's driver. [`Device`] implements it for CUDA and the host.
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

impl<D: Driver> Line<D> {
    /// Retains the context, allocates a page and maps it. A failure gives back what was taken.
    pub fn new(driver: D) -> Result<Self, D::Error> {
        let context = driver.retain()?;
        let page = match driver.allocate(&context) {
            Ok(page) => page,
            Err(error) => {
                driver.release(context);
                return Err(error);
            }
        };
        let (host, address) = match driver.map(&context, &page) {
            Ok(addresses) => addresses,
            Err(error) => {
                driver.free(&context, page);
                driver.release(context);
                return Err(error);
            }
        };
        let words = host.cast();
        // SAFETY: the driver promises 64 aligned bytes, and nothing else knows of them yet.
        unsafe { words.write_bytes(0, 1) };
        Ok(Self { driver, held: Some((context, page)), words, address, store_queued: false.into() })
    }

    /// Queues writing `sequence` to `slot`, behind the work on `stream`.
    ///
    /// A slot's numbers must arrive in order, so use it from one stream at a time.
    pub fn store(&self, stream: &D::Stream, slot: Slot, sequence: u64) -> Result<(), D::Error> {
        self.driver.check_stream(self.context(), stream)?;
        // SAFETY: the word is in the page, which is now drained before it is freed.
        unsafe { self.driver.store(self.context(), stream, self.address_of(slot), sequence)? };
        self.store_queued.store(true, Ordering::Relaxed);
        Ok(())
    }

    /// The device address of `slot`, for a kernel on `stream` to write. Counts as a queued store.
    pub fn lend(&self, stream: &D::Stream, slot: Slot) -> Result<u64, D::Error> {
        self.driver.check_stream(self.context(), stream)?;
        self.store_queued.store(true, Ordering::Relaxed);
        Ok(self.address_of(slot))
    }

    /// What `slot` holds now.
    pub fn load(&self, slot: Slot) -> u64 {
        self.word(slot).load(Ordering::Acquire)
    }

    /// Whether `slot` holds `sequence` or one of the next 2^63 - 1 numbers, with wrap-around.
    pub fn has_reached(&self, slot: Slot, sequence: u64) -> bool {
        has_reached(self.word(slot), sequence)
    }

    /// Spares the drop its drain.
    ///
    /// # Safety
    ///
    /// Every store queued so far has run.
    pub(super) unsafe fn assume_drained(&mut self) {
        *self.store_queued.get_mut() = false;
    }

    /// Leaks the page and the context, in place of the drop's drain.
    pub(super) fn leak(&mut self) {
        std::mem::forget(self.held.take());
    }

    fn word(&self, slot: Slot) -> &AtomicU64 {
        // SAFETY: the page lives as long as the line, and is only ever accessed atomically.
        unsafe { &self.words.as_ref()[slot.index()] }
    }

    fn address_of(&self, slot: Slot) -> u64 {
        self.address + 8 * u64::from(slot.0)
    }

    fn context(&self) -> &D::Context {
        &self.held.as_ref().expect("a live line holds its context").0
    }
}

impl<D: Driver> Drop for Line<D> {
    fn drop(&mut self) {
        let Some((context, page)) = self.held.take() else { return };
        if *self.store_queued.get_mut() && self.driver.drain(&context).is_err() {
            // A store may still land, and must find the page there.
            return std::mem::forget((context, page));
        }
        self.driver.free(&context, page);
        self.driver.release(context);
    }
}

// SAFETY: the pointer is to atomics in the page that the line owns.
unsafe impl<D: Driver<Context: Send, Page: Send> + Send> Send for Line<D> {}
// SAFETY: as above.
unsafe impl<D: Driver<Context: Sync, Page: Sync> + Sync> Sync for Line<D> {}

impl<D: Driver> fmt::Debug for Line<D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Line").field(&Slot::ALL.map(|slot| self.load(slot))).finish()
    }
}

impl Slot {
    pub(super) const COUNT: usize = 8;

    /// Every slot, in order.
    pub const ALL: [Self; Self::COUNT] =
        [Self(0), Self(1), Self(2), Self(3), Self(4), Self(5), Self(6), Self(7)];

    /// The slot's number, from 0 to 7.
    pub const fn index(self) -> usize {
        self.0 as usize
    }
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
