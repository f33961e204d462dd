//! A mutex on which long work gives way to short.

use std::ops::{Deref, DerefMut, Range};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use parking_lot::{Mutex, MutexGuard};

/// The lock is mostly held for less time than a sleeping thread takes to wake, so a waiter spins.
const SPIN: Duration = Duration::from_micros(50);
/// After that it offers its core to others, and after this it sleeps.
const PATIENCE: Duration = Duration::from_millis(1);

/// Stores and background threads work in short steps, and [pause](Guard::pause) between them for
/// any lookup that is waiting.
#[derive(Debug, Default)]
pub(crate) struct PriorityMutex<T> {
    inner: Mutex<T>,
    /// How many threads are in [`lock`](Self::lock).
    waiting: AtomicUsize,
}

pub(crate) struct Guard<'a, T> {
    mutex: &'a PriorityMutex<T>,
    /// `None` only during a pause.
    held: Option<MutexGuard<'a, T>>,
}

impl<T> PriorityMutex<T> {
    pub(crate) fn new(value: T) -> Self {
        Self { inner: Mutex::new(value), waiting: AtomicUsize::new(0) }
    }

    pub(crate) fn lock(&self) -> Guard<'_, T> {
        let held = self.inner.try_lock().unwrap_or_else(|| {
            self.waiting.fetch_add(1, Ordering::Relaxed);
            let held = self.acquire(|| true);
            self.waiting.fetch_sub(1, Ordering::Relaxed);
            held
        });
        Guard { mutex: self, held: Some(held) }
    }

    /// Locks once nobody is waiting in [`lock`](Self::lock), or has waited long enough.
    pub(crate) fn lock_last(&self) -> Guard<'_, T> {
        Guard { mutex: self, held: Some(self.acquire(|| !self.is_wanted())) }
    }

    fn is_wanted(&self) -> bool {
        self.waiting.load(Ordering::Relaxed) > 0
    }

    fn acquire(&self, is_our_turn: impl Fn() -> bool) -> MutexGuard<'_, T> {
        let mut start = None;
        loop {
            if is_our_turn()
                && let Some(held) = self.inner.try_lock()
            {
                return held;
            }
            match start.get_or_insert_with(Instant::now).elapsed() {
                waited if waited < SPIN => std::hint::spin_loop(),
                waited if waited < PATIENCE => std::thread::yield_now(),
                _ => return self.inner.lock(),
            }
        }
    }
}

impl<T> Guard<'_, T> {
    /// Whether a [`pause`](Self::pause) would let another thread in.
    pub(crate) fn is_wanted(&self) -> bool {
        self.mutex.is_wanted()
    }

    /// Lets any thread that is waiting have the lock, then takes it back.
    pub(crate) fn pause(&mut self) {
        if self.is_wanted() {
            self.held.take().into_iter().for_each(MutexGuard::unlock_fair);
            *self = self.mutex.lock_last();
        }
    }

    /// Calls `step` with one short range of numbers after another, from zero, for as long as it
    /// returns true, and pauses between them.
    pub(crate) fn in_steps(&mut self, mut step: impl FnMut(&T, Range<usize>) -> bool) {
        const STEP: usize = 512;
        let mut start = 0;
        while step(self, start..start + STEP) {
            start += STEP;
            self.pause();
        }
    }
}

impl<T> Deref for Guard<'_, T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        self.held.as_ref().expect("the lock is held")
    }
}

impl<T> DerefMut for Guard<'_, T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut T {
        self.held.as_mut().expect("the lock is held")
    }
}
