//! Wakes the owner's thread from other threads.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::Wake;

use rustix::event::{EventfdFlags, eventfd};

use crate::{Error, Result};

#[derive(Debug)]
pub(super) struct Bell {
    /// Readable from a ring until it is silenced.
    pub(super) file: OwnedFd,
    should_stop: AtomicBool,
}

impl Bell {
    pub(super) fn new() -> Result<Self> {
        let file = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)
            .map_err(|cause| Error::io("create an eventfd")(cause.into()))?;
        Ok(Self { file, should_stop: AtomicBool::new(false) })
    }

    fn ring(&self) {
        let _ = rustix::io::write(&self.file, &1u64.to_ne_bytes());
    }

    pub(super) fn silence(&self) {
        let _ = rustix::io::read(&self.file, &mut [0; 8]);
    }

    pub(super) fn stop(&self) {
        self.should_stop.store(true, Ordering::SeqCst);
        self.ring();
    }

    pub(super) fn should_stop(&self) -> bool {
        self.should_stop.load(Ordering::SeqCst)
    }
}

impl Wake for Bell {
    fn wake(self: Arc<Self>) {
        self.ring();
    }
}
