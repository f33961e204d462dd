//! Work in flight: what it waits for, and what waits for it.

use std::panic::{AssertUnwindSafe, catch_unwind};

use memra_cache::Error;
use memra_core::testing::{Rig, on_every_backend};
use memra_core::{DType, Stream};
use memra_pinned::Direction;
use memra_tensor::Root;

use crate::engine::{Engine, and_next, assert_idle, cached, dense, open, sized, text};

/// Queues a copy of each of `from`'s planes into `to`'s, as a kernel that is still running would.
fn queue_copy(stream: &Stream, from: &Engine, to: &mut Engine) {
    let copier = memra_pinned::Copier::new(stream.device()).unwrap();
    for (from, to) in from.roots.iter().zip(&mut to.roots) {
        let shape = [from.extent().len()];
        let part = memra_pinned::Part::new(
            from.view(DType::U8, &shape).unwrap(),
            to.view_mut(DType::U8, &shape).unwrap(),
        );
        // Dropping it could wake a watcher, whose polling would make a simulated device run.
        std::mem::forget(copier.copy(Direction::Local, &mut [part.unwrap()], stream).unwrap());
    }
    std::mem::forget(copier);
}

/// Each store demotes the last one's pages and takes their frames. Returns the failed checks.
fn churn(rig: &Rig) -> u64 {
    let layout = dense(rig.device());
    let ((cache, scope), mut engine) = (open(sized(&layout, 2, 16)), Engine::new(&layout));
    (1..=4).for_each(|name| _ = engine.store(&cache, &scope, &text(name, 8)));
    (1..=4).for_each(|name| _ = engine.hit(&cache, &scope, &text(name, 8)));
    cache.stats().checksum_failures
}

#[test]
fn breaking_the_fences_on_purpose_shows() {
    assert_eq!(churn(&Rig::simulated(0)), 0);
    let rig = Rig::simulated(0);
    rig.simulator().unwrap().break_fences();
    assert!(churn(&rig) > 0);
}

on_every_backend! {
    fn a_store_waits_for_the_kernel_before_it_and_not_the_reuse_after_it(rig) {
        let layout = dense(rig.device());
        let (cache, scope) = open(sized(&layout, 1, 8));
        let [mut engine, mut computed, mut garbage] = [(); 3].map(|()| Engine::new(&layout));
        computed.compute(&text(1, 16));
        garbage.scribble();
        engine.scribble();
        let stream = engine.streams[0].clone();

        queue_copy(&stream, &computed, &mut engine);
        let cancelled = cache.store(&scope, &text(1, 16), &engine.state(), &stream).unwrap();
        queue_copy(&stream, &garbage, &mut engine);
        drop((cancelled, engine));
        cache.settle().unwrap();
        assert_eq!(computed.hit(&cache, &scope, &text(1, 16)), 16);
    }

    fn a_store_shows_once_it_has_run_though_nobody_polls_its_ticket(rig) {
        let layout = dense(rig.device());
        let ((cache, scope), mut engine) = (open(sized(&layout, 8, 0)), Engine::new(&layout));
        engine.compute(&text(1, 8));
        let stream = engine.streams[0].clone();
        let _held = cache.store(&scope, &text(1, 8), &engine.state(), &stream).unwrap();
        assert_eq!(cached(&cache, &scope, &text(1, 8)), (0, 0));
        stream.synchronize().unwrap();
        assert_eq!(cache.lookup(&scope, &text(1, 9)).unwrap().tokens(), 8);
    }

    fn pins_return_wherever_a_lease_or_ticket_is_dropped_or_its_thread_panics(rig) {
        let layout = dense(rig.device());
        let ((cache, scope), mut engine) = (open(sized(&layout, 2, 32)), Engine::new(&layout));
        let stream = engine.streams[0].clone();
        for (stage, panics) in (0..5).flat_map(|stage| [(stage, false), (stage, true)]) {
            let tokens = text(stage * 2 + u32::from(panics), 16);
            engine.store(&cache, &scope, &tokens[..12]);
            let leaves = |now| now == stage && (!panics || std::panic::resume_unwind(Box::new(())));
            let _ = catch_unwind(AssertUnwindSafe(|| {
                let (state, mut batch) = (engine.state(), cache.batch());
                let mut lease = cache.lookup(&scope, &tokens).unwrap();
                if leaves(0) { return; }
                batch.add(&mut lease, &state).unwrap();
                if leaves(1) { return; }
                let _restore = batch.launch(&stream).unwrap();
                if leaves(2) { return; }
                let _store = cache.store(&scope, &tokens, &state, &stream).unwrap();
                if leaves(3) { return; }
                let _parked = cache.park(&scope, 3, &state, &stream).unwrap().wait().unwrap();
                leaves(4);
            }));
            assert_idle(&cache);
        }
    }

    fn each_layer_can_be_read_as_soon_as_it_is_signalled(rig) {
        let layout = dense(rig.device());
        let ((cache, scope), mut engine) = (open(sized(&layout, 1, 8)), Engine::new(&layout));
        engine.store(&cache, &scope, &text(1, 16));
        engine.scribble();
        let (copies, compute) = (engine.streams[0].clone(), rig.device().stream().unwrap());
        let (state, mut batch) = (engine.state(), cache.batch());
        batch.add(&mut cache.lookup(&scope, &text(1, 17)).unwrap(), &state).unwrap();
        let (layers, ticket) = batch.launch_by_layer(&copies).unwrap();
        drop(state);
        for layer in 0..2 {
            let (expected, _) = engine.expected(layer, &text(1, 16), 16);
            let seen = Root::alloc(rig.device(), expected.len()).unwrap();
            let [from, to] = [&engine.roots[layer], &seen].map(|root| root.view(DType::U8, &[expected.len()]).unwrap());
            layers.wait(layer, &compute).unwrap();
            unsafe { compute.copy(to.address(), from.address(), expected.len()).unwrap() };
            assert_eq!(to.download::<u8>(&compute).unwrap(), expected);
        }
        assert_eq!(ticket.wait().unwrap()[0].tokens(), 16);
    }

    fn what_was_computed_beside_a_restore_that_fails_is_never_stored(rig) {
        for by_layer in [false, true] {
            let layout = dense(rig.device());
            let ((cache, scope), mut engine) = (open(sized(&layout, 0, 16)), Engine::new(&layout));
            let (tokens, stream) = (text(1, 24), engine.streams[0].clone());
            engine.store(&cache, &scope, &tokens[..12]);
            let mut lease = cache.lookup(&scope, &tokens).unwrap();
            assert!(lease.flip_bit(1, 0).unwrap());

            let (state, mut batch) = (engine.state(), cache.batch());
            batch.add(&mut lease, &state).unwrap();
            let restore = if by_layer { batch.launch_by_layer(&stream).unwrap().1 } else { batch.launch(&stream).unwrap() };
            let store = || cache.store(&scope, &tokens, &state, &stream).and_then(|ticket| ticket.wait());
            assert!(matches!(store(), Err(Error::Unverified)), "queued before the verdict");
            let restored = restore.wait().unwrap();
            assert!(matches!(store(), Err(Error::Unverified)), "the engine has not looked at it");
            assert_eq!((restored[0].tokens(), cached(&cache, &scope, &tokens)), (4, (0, 4)));
            if by_layer {
                assert!(matches!(store(), Err(Error::Unverified)), "it has computed on the bad layers");
                assert_eq!(lease.restore_and_wait(&state, &stream).unwrap().tokens(), 4);
            }
            drop((state, lease));
            assert_eq!(engine.store(&cache, &scope, &tokens).tokens(), 24);
            assert_eq!(engine.restore(&cache, &scope, &and_next(&tokens)).tokens(), 24);
            assert_eq!(cache.stats().refusals.unverified, 2 + u64::from(by_layer));
        }
    }
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_capture_is_refused_and_survives_the_caches_other_work() {
    let rig = Rig::gpu();
    let layout = dense(rig.device());
    let ((cache, scope), mut engine) = (open(sized(&layout, 1, 8)), Engine::new(&layout));
    engine.store(&cache, &scope, &text(1, 16));
    let (stream, other) = (engine.streams[0].clone(), rig.device().stream().unwrap());
    let state = engine.state();
    let in_flight = cache.lookup(&scope, &text(1, 17)).unwrap().restore(&state, &other).unwrap();
    let graph = stream.capture(|| {
        drop(in_flight);
        let refused = cache.lookup(&scope, &text(1, 17))?.restore(&state, &stream);
        assert!(matches!(refused, Err(Error::Device(memra_core::Error::Capturing { .. }))));
        cache.settle()
    });
    graph.unwrap();
}
