use std::fmt;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use memra_core::Device;

use super::Driver;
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
