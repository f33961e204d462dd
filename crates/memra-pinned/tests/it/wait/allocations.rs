use memra_core::testing::{CountingAllocator, on_every_backend};
use memra_pinned::wait::{Completions, Ticket};

#[global_allocator]
static ALLOCATOR: CountingAllocator = CountingAllocator;

on_every_backend! {
    fn a_wait_allocates_nothing_in_steady_state(rig) {
        let (stream, completions) = (rig.device().stream().unwrap(), Completions::new(rig.device()).unwrap());
        // A driver function allocates once, when it is looked up, and a wait may call these late.
        let event = stream.record().unwrap();
        event.is_complete().and(event.synchronize()).unwrap();
        let allocations_of_a_wait = || {
            let (before, captured) = (ALLOCATOR.allocations(), [7u64; 15]);
            let both = [(); 2].map(|()| completions.after(&stream).unwrap());
            let ticket: Ticket<u64> = Ticket::new(both, move |outcome| outcome.map(|()| captured[14]));
            assert_eq!(ticket.wait(), Ok(7));
            ALLOCATOR.allocations() - before
        };
        let counts = [(); 8].map(|()| allocations_of_a_wait());
        // The simulator boxes the work that it queues.
        assert_eq!(counts[7] > 0, rig.simulator().is_some(), "{counts:?}");
    }
}
