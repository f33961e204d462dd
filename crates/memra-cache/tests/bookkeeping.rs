//! The memory that the cache keeps about its pages. It counts allocations, so it runs alone.

use std::alloc::{GlobalAlloc, Layout as Allocation, System};
use std::sync::atomic::{AtomicUsize, Ordering};

use memra_cache::{Cache, Layout, Model, Plane, State};
use memra_core::{DType, Device};
use memra_tensor::Root;

struct Counting(AtomicUsize);

// SAFETY: it only counts, and passes each call on.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, allocation: Allocation) -> *mut u8 {
        self.0.fetch_add(allocation.size(), Ordering::Relaxed);
        // SAFETY: the caller's promises are the system's.
        unsafe { System.alloc(allocation) }
    }

    unsafe fn dealloc(&self, memory: *mut u8, allocation: Allocation) {
        self.0.fetch_sub(allocation.size(), Ordering::Relaxed);
        // SAFETY: as above.
        unsafe { System.dealloc(memory, allocation) }
    }
}

#[global_allocator]
static HEAP: Counting = Counting(AtomicUsize::new(0));

#[test]
fn a_page_costs_at_most_200_bytes_and_its_tokens_however_long_the_cache_churns() {
    for (pages, prompt_pages) in [(250_000, 8), (600_000, 100)] {
        let (cpu, before) = (Device::cpu(), HEAP.0.load(Ordering::Relaxed));
        let layout = Layout::new(16, [Plane::rows("k", &cpu, DType::U8, 1)]).unwrap();
        let cache = Cache::builder(&layout)
            .device_budget(pages / 4 * 16)
            .host_budget(pages * 3 / 4 * 16)
            .build()
            .unwrap();
        let (scope, stream) =
            (cache.load_model(Model::new("model")).unwrap(), cpu.stream().unwrap());
        let (tokens, mut state) = (prompt_pages * 16, State::new(&layout));
        let mut root = Root::alloc(&cpu, tokens).unwrap();
        state.bind(0, root.view_mut(DType::U8, &[tokens, 1]).unwrap()).unwrap();
        for prompt in 0..4 * pages as u32 / prompt_pages as u32 {
            cache.store(&scope, &vec![prompt; tokens], &state, &stream).unwrap().wait().unwrap();
        }
        let (stats, bytes) = (cache.stats(), HEAP.0.load(Ordering::Relaxed) - before);
        assert_eq!(stats.device.entries + stats.host.entries, pages);
        assert!(bytes as u64 / pages <= 200 + 16 * 4, "{} bytes a page", bytes as u64 / pages);
    }
}
