use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::sync::atomic::{AtomicUsize, Ordering};

thread_local!(static ALLOCATIONS: Cell<usize> = const { Cell::new(0) });
static HELD_BYTES: AtomicUsize = AtomicUsize::new(0);

/// The system's allocator, counting each thread's allocations. A test binary makes it its
/// `#[global_allocator]`.
#[derive(Debug)]
pub struct CountingAllocator;

impl CountingAllocator {
    /// How many allocations this thread has made.
    pub fn allocations(&self) -> usize {
        ALLOCATIONS.get()
    }

    /// How many bytes the whole process has allocated and not freed.
    pub fn held_bytes(&self) -> usize {
        HELD_BYTES.load(Ordering::Relaxed)
    }
}

// SAFETY: every call goes to the system's allocator.
unsafe impl GlobalAlloc for CountingAllocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        HELD_BYTES.fetch_add(layout.size(), Ordering::Relaxed);
        // SAFETY: the caller's promises are passed on.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        HELD_BYTES.fetch_sub(layout.size(), Ordering::Relaxed);
        // SAFETY: as above.
        unsafe { System.dealloc(pointer, layout) }
    }
}
