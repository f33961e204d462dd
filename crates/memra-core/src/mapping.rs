//! Anonymous memory from the operating system.

use std::ptr::{self, NonNull};
use std::thread;

use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous, munmap};

use crate::{Error, Result, numa};

const HUGE_PAGE: usize = 2 << 20;
/// Faulting pages in is bound by the kernel's zeroing, which scales to about this many cores.
const MOST_THREADS: usize = 16;
const LEAST_BYTES_A_THREAD: usize = 32 << 20;

/// Zeroed, page-aligned memory, on huge pages if it is large enough and the system allows them.
#[derive(Debug)]
pub(crate) struct Mapping {
    mapped: NonNull<u8>,
    mapped_bytes: usize,
    start: NonNull<u8>,
    /// The size asked for, rounded up to whole pages, and never zero.
    bytes: usize,
    /// The only process that has the memory, if its children do not inherit it.
    only_in: Option<u32>,
}

// SAFETY: the mapping is plain memory with one owner.
unsafe impl Send for Mapping {}
// SAFETY: a shared reference gives out only the address.
unsafe impl Sync for Mapping {}

impl Mapping {
    pub(crate) fn new(wanted: usize) -> Result<Self> {
        let refused = || Error::OutOfMemory { what: "host", bytes: wanted };
        let page = rustix::param::page_size();
        let bytes = wanted.max(1).checked_next_multiple_of(page).ok_or_else(refused)?;
        // The slack is address space only: it is never touched or pinned.
        let alignment = if bytes >= HUGE_PAGE { HUGE_PAGE.max(page) } else { page };
        let mapped_bytes = bytes.checked_add(alignment - page).ok_or_else(refused)?;
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: a new anonymous mapping aliases nothing.
        let mapped =
            unsafe { mmap_anonymous(ptr::null_mut(), mapped_bytes, access, MapFlags::PRIVATE) };
        let mapped =
            mapped.ok().and_then(|at| NonNull::new(at.cast::<u8>())).ok_or_else(refused)?;
        // SAFETY: the offset is within the slack.
        let start = unsafe { mapped.add(mapped.align_offset(alignment)) };
        #[cfg(target_os = "linux")]
        if bytes >= HUGE_PAGE {
            let advice = rustix::mm::Advice::LinuxHugepage;
            // SAFETY: the advice changes no contents. Without huge pages, small ones serve.
            let _ = unsafe { rustix::mm::madvise(start.as_ptr().cast(), bytes, advice) };
        }
        Ok(Self { mapped, mapped_bytes, start, bytes, only_in: None })
    }

    /// Leaves the memory out of forked children. Linux cannot share pinned pages with a child, so
    /// from 5.9 on `fork` copies them all at once.
    pub(crate) fn keep_from_children(&mut self) {
        #[cfg(target_os = "linux")]
        {
            let (all, advice) = (self.mapped.as_ptr().cast(), rustix::mm::Advice::LinuxDontFork);
            // SAFETY: the advice changes nothing in this process.
            let taken = unsafe { rustix::mm::madvise(all, self.mapped_bytes, advice) };
            self.only_in = taken.is_ok().then(std::process::id);
        }
    }

    pub(crate) fn start(&self) -> NonNull<u8> {
        self.start
    }

    pub(crate) fn bytes(&self) -> usize {
        self.bytes
    }

    /// Faults every page in, on several threads, which run on `cpus` if there are any. The driver
    /// would do it on one, wherever that is.
    pub(crate) fn populate(&mut self, cpus: &[usize]) {
        let page = rustix::param::page_size();
        let touch = |part: &mut [u8]| {
            numa::run_on(cpus);
            for byte in part.iter_mut().step_by(page) {
                // SAFETY: a reference is valid to write. Volatile, because the byte is already 0.
                unsafe { ptr::write_volatile(byte, 0) };
            }
        };
        // SAFETY: the mapping is initialised, and borrowed exclusively.
        let all = unsafe { std::slice::from_raw_parts_mut(self.start.as_ptr(), self.bytes) };
        let share =
            (self.bytes / MOST_THREADS).max(LEAST_BYTES_A_THREAD).next_multiple_of(HUGE_PAGE);
        thread::scope(|scope| {
            for part in all.chunks_mut(share).filter(|part| part.len() >= HUGE_PAGE) {
                // A part whose thread cannot start is faulted in when it is pinned.
                let _ = thread::Builder::new().spawn_scoped(scope, move || touch(part));
            }
        });
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // In a forked child these addresses were free, and something else may be there by now.
        if self.only_in.is_some_and(|process| process != std::process::id()) {
            return;
        }
        // SAFETY: this is the whole mapping, and its owner is gone.
        let _ = unsafe { munmap(self.mapped.as_ptr().cast(), self.mapped_bytes) };
    }
}
