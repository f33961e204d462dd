use memra_core::testing::{CountingAllocator, on_every_pair};

use crate::{Pair, small, uploaded, whole};

#[global_allocator]
static ALLOCATOR: CountingAllocator = CountingAllocator;

on_every_pair! {
    fn a_hop_allocates_nothing_in_steady_state(rig) {
        // A driver function allocates once, when it is looked up, and a wait may call these late.
        let event = rig.device().stream().unwrap().record().unwrap();
        event.is_complete().and(event.synchronize()).unwrap();
        for mut pair in Pair::on_each_route(rig.devices(), &small()) {
            let source = uploaded(&pair.from, &[7; 512]);
            let allocations_of_ten_hops = |()| {
                let before = ALLOCATOR.allocations();
                for _ in 0..10 {
                    pair.sender.send(&whole(&source)).unwrap();
                    assert_eq!(pair.receiver.recv().unwrap().verified().unwrap().view().len(), 512);
                }
                ALLOCATOR.allocations() - before
            };
            let counts = [(); 3].map(allocations_of_ten_hops);
            // The simulator boxes the work that it queues.
            assert_eq!(counts[2] > 0, rig.simulator().is_some(), "{counts:?}");
        }
    }
}
