use fastrand::Rng;
use memra_core::Device;
use memra_core::testing::{CountingAllocator, Rig};
use memra_sampler::{CpuSampler, Report};

use crate::fixture::Stand;
use crate::random;

#[global_allocator]
static ALLOCATOR: CountingAllocator = CountingAllocator;

fn allocations(work: impl FnOnce()) -> usize {
    let before = ALLOCATOR.allocations();
    work();
    ALLOCATOR.allocations() - before
}

#[test]
fn a_cpu_draw_allocates_nothing() {
    assert_eq!(allocations(|| drop(std::hint::black_box(vec![1]))), 1);
    let rng = &mut Rng::with_seed(3);
    let rows = random::rows(rng, 3000, 60);
    let mut sampler = CpuSampler::new(3000).unwrap();
    for at in 0..60 {
        let mut request = random::any_request(rng, 3000);
        request.reserve(40);
        let draws = || {
            for _ in 0..20 {
                let _ = sampler.sample(rows.row(at), &mut request);
                let _ =
                    sampler.sample_with_logprobs(rows.row(at), &mut request, Report::Processed(9));
            }
        };
        assert_eq!(allocations(draws), 0, "{:?}", request.settings());
    }
}

fn a_batch_allocates_nothing(device: &Device) {
    let rng = &mut Rng::with_seed(4);
    let requests: Vec<_> = (0..16).map(|_| random::any_request(rng, 3000)).collect();
    let mut stand = Stand::new(device, &random::rows(rng, 3000, 16), &requests);
    let mut steps =
        || (0..10).for_each(|_| drop(stand.draw(|batch| batch.logprobs(Report::Raw(5)))));
    // The device's pool of events fills first.
    steps();
    assert_eq!(allocations(steps), 0);
}

#[test]
fn a_batch_on_the_host_allocates_nothing() {
    a_batch_allocates_nothing(&Device::cpu());
}

#[test]
#[ignore = "needs a GPU"]
fn a_batch_on_the_gpu_allocates_nothing() {
    a_batch_allocates_nothing(Rig::gpu().device());
}
