//! The memory that the cache keeps about its pages. It counts allocations, so it runs alone.

use memra_cache::{Cache, Layout, Model, Plane, State};
use memra_core::testing::CountingAllocator;
use memra_core::{DType, Device};
use memra_tensor::Root;

#[global_allocator]
static HEAP: CountingAllocator = CountingAllocator;

#[test]
fn a_page_costs_at_most_200_bytes_and_its_tokens_however_long_the_cache_churns() {
    for (pages, prompt_pages) in [(250_000, 8), (600_000, 100)] {
        let (cpu, before) = (Device::cpu(), HEAP.held_bytes());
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
        let (stats, bytes) = (cache.stats(), HEAP.held_bytes() - before);
        assert_eq!(stats.device.entries + stats.host.entries, pages);
        assert!(bytes as u64 / pages <= 200 + 16 * 4, "{} bytes a page", bytes as u64 / pages);
    }
}
