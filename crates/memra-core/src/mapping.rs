//! Memory from the operating system: anonymous, or a file's that other processes map too.

use std::ops::Range;
use std::os::fd::BorrowedFd;
use std::ptr::{self, NonNull};
use std::thread;

use rustix::mm::{MapFlags, ProtFlags, mmap, mmap_anonymous, munmap};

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
    is_shared: bool,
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
        let mapping = Self { mapped, mapped_bytes, start, bytes, only_in: None, is_shared: false };
        mapping.ask_for_huge_pages();
        Ok(mapping)
    }

    /// Puts the start of `file` in place of the memory.
    pub(crate) fn share(&mut self, file: BorrowedFd<'_>) -> Result<()> {
        let (access, flags) =
            (ProtFlags::READ | ProtFlags::WRITE, MapFlags::SHARED | MapFlags::FIXED);
        // SAFETY: the range is ours, and borrowed exclusively.
        unsafe { mmap(self.start.as_ptr().cast(), self.bytes, access, flags, file, 0) }
            .map_err(|_| Error::OutOfMemory { what: "host", bytes: self.bytes })?;
        self.is_shared = true;
        self.ask_for_huge_pages();
        Ok(())
    }

    fn ask_for_huge_pages(&self) {
        #[cfg(target_os = "linux")]
        if self.bytes >= HUGE_PAGE {
            let advice = rustix::mm::Advice::LinuxHugepage;
            // SAFETY: the advice changes no contents. Without huge pages, small ones serve.
            let _ = unsafe { rustix::mm::madvise(self.start.as_ptr().cast(), self.bytes, advice) };
        }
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
        let (start, is_shared) = (self.start.as_ptr().expose_provenance(), self.is_shared);
        let touch = |part: Range<usize>| {
            numa::run_on(cpus);
            for offset in part.step_by(page) {
                let byte = ptr::with_exposed_provenance_mut::<u8>(start + offset);
                // SAFETY: the byte is in the mapping. Our own memory is still zero, and only a write
                // gives it a page. A file's may be in use, and a read is enough.
                unsafe { if is_shared { _ = byte.read_volatile() } else { byte.write_volatile(0) } }
            }
        };
        let share =
            (self.bytes / MOST_THREADS).max(LEAST_BYTES_A_THREAD).next_multiple_of(HUGE_PAGE);
        thread::scope(|scope| {
            let parts = (0..self.bytes).step_by(share).map(|at| at..self.bytes.min(at + share));
            for part in parts.filter(|part| part.len() >= HUGE_PAGE) {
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
