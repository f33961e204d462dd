use std::sync::PoisonError;
use std::time::Duration;

use super::sync::atomic::{AtomicBool, Ordering};
use super::sync::{Condvar, Mutex, MutexGuard};

/// Messages from many threads to one, which can look for them in a spin without taking the lock.
pub(super) struct Mailbox<T> {
    state: Mutex<State<T>>,
    /// Changed only under the lock, so a stale read delays a message and never loses it.
    has_mail: AtomicBool,
    arrived: Condvar,
}

struct State<T> {
    messages: Vec<T>,
    /// Waking the receiver is a system call, which senders skip while it is awake.
    asleep: bool,
}

impl<T> Mailbox<T> {
    pub(super) fn new() -> Self {
        let state = Mutex::new(State { messages: Vec::new(), asleep: false });
        Self { state, has_mail: AtomicBool::new(false), arrived: Condvar::new() }
    }

    pub(super) fn send(&self, message: T) {
        let mut state = self.lock();
        state.messages.push(message);
        self.has_mail.store(true, Ordering::Relaxed);
        let asleep = std::mem::take(&mut state.asleep);
        drop(state);
        if asleep {
            self.arrived.notify_one();
        }
    }

    /// Moves what has arrived to the end of `into`, in order.
    pub(super) fn receive(&self, into: &mut Vec<T>) {
        if self.has_mail.load(Ordering::Relaxed) {
            let mut state = self.lock();
            into.append(&mut state.messages);
            self.has_mail.store(false, Ordering::Relaxed);
        }
    }

    /// Sleeps until there is mail or `limit` passes. It may return sooner.
    pub(super) fn sleep(&self, limit: Option<Duration>) {
        let mut state = self.lock();
        if !state.messages.is_empty() {
            return;
        }
        state.asleep = true;
        let mut state = match limit {
            None => self.arrived.wait(state).unwrap_or_else(PoisonError::into_inner),
            Some(limit) => {
                self.arrived.wait_timeout(state, limit).unwrap_or_else(PoisonError::into_inner).0
            }
        };
        state.asleep = false;
    }

    fn lock(&self) -> MutexGuard<'_, State<T>> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
