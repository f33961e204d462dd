//! Damaged bytes, refused calls and lost devices.

use memra_cache::{Cache, Model};
use memra_core::ErrorKind;
use memra_core::testing::{Fault, Rig, on_every_backend};

use crate::engine::{Engine, and_next, assert_idle, cached, dense, hybrid, open, sized, text};

on_every_backend! {
    fn a_page_that_fails_its_check_is_dropped_and_those_before_it_are_good(rig) {
        for (device_pages, bad) in [(0, 0), (0, 2), (8, 1), (2, 3)] {
            let layout = dense(rig.device());
            let ((cache, scope), mut engine) = (open(sized(&layout, device_pages, 8)), Engine::new(&layout));
            engine.store(&cache, &scope, &text(1, 16));
            assert!(cache.lookup(&scope, &text(1, 17)).unwrap().flip_bit(bad, 1).unwrap());
            let restored = engine.restore(&cache, &scope, &text(1, 17));
            assert_eq!((restored.tokens(), restored.failed()), (bad * 4, true));
            let stats = cache.stats();
            assert_eq!((stats.checksum_failures, stats.device.entries + stats.host.entries), (1, bad as u64));
            engine.store(&cache, &scope, &text(1, 16));
            assert_eq!(engine.hit(&cache, &scope, &text(1, 16)), 16);
            assert_idle(&cache);
        }
    }
}

/// Stores, demotes, restores and promotes. Every byte reported good is checked.
fn exercise(cache: &Cache, engine: &mut Engine) -> usize {
    let scope = cache.load_model(Model::new("model")).unwrap();
    (1..=3).for_each(|name| _ = engine.store(cache, &scope, &text(name, 10)));
    [1, 1, 2, 2, 3, 3, 1, 1].iter().map(|&name| engine.hit(cache, &scope, &text(name, 10))).sum()
}

#[test]
fn whichever_copy_goes_wrong_no_wrong_byte_is_reported_good() {
    for (fault, layout) in
        [(Fault::FlipBit, dense as fn(&_) -> _), (Fault::Garble, hybrid), (Fault::Drop, hybrid)]
    {
        let mut caught = 0;
        for skip in 0.. {
            let rig = Rig::simulated(skip);
            let (layout, simulator) = (layout(rig.device()), rig.simulator().unwrap());
            let mut engine = Engine::new(&layout);
            let cache =
                sized(&layout, if layout.needs_checkpoint() { 8 } else { 2 }, 64).build().unwrap();
            // The cache's pieces are at most a frame, and the test's own copies are all larger.
            let mut seen = 0;
            simulator.corrupt_copies(move |copy| {
                let ours = [192, 64, 256].contains(&copy.bytes);
                seen += u64::from(ours);
                (ours && seen == skip + 1).then_some(fault)
            });
            exercise(&cache, &mut engine);
            caught += cache.stats().checksum_failures;
            assert_idle(&cache);
            if simulator.faults_injected() == 0 {
                break;
            }
        }
        assert!(caught > 5, "{fault:?} was caught {caught} times");
    }
}

#[test]
fn whichever_call_fails_nothing_leaks_and_nothing_wrong_is_served() {
    for skip in 0.. {
        let rig = Rig::simulated(skip);
        let (layout, simulator) = (hybrid(rig.device()), rig.simulator().unwrap());
        let mut engines = [1, 2].map(|name| {
            let mut engine = Engine::new(&layout);
            engine.compute(&text(name, 10));
            engine
        });
        let (stream, arena) = (
            rig.device().stream().unwrap(),
            memra_pinned::Arena::reserve(rig.device(), 1 << 16).unwrap(),
        );
        let start = simulator.calls();
        simulator.fail_call(skip);
        let Ok(cache) = sized(&layout, 8, 0).host_memory(arena.lease(1 << 16).unwrap()).build()
        else {
            assert_eq!(
                arena.stats().leased,
                0,
                "a build that fails half way gives everything back"
            );
            continue;
        };
        let scope = cache.load_model(Model::new("model")).unwrap();
        for (engine, name) in engines.iter_mut().zip(1..) {
            let _ = cache
                .store(&scope, &text(name, 10), &engine.state(), &stream)
                .and_then(|ticket| ticket.wait());
        }
        let mut lease = cache.lookup(&scope, &text(1, 11)).unwrap();
        let _ =
            lease.restore_and_wait(&engines[0].state(), &stream).map(|restored| restored.tokens());
        drop(lease);
        let failed = simulator.calls() > start + skip;
        simulator.fail_call(u64::MAX);
        assert_idle(&cache);
        (1..=2).for_each(|name| _ = engines[0].hit(&cache, &scope, &text(name, 10)));
        assert_eq!(exercise(&cache, &mut engines[0]), 80);
        if !failed {
            assert!(skip > 30);
            break;
        }
    }
}

#[test]
fn a_reclaim_frees_its_memory_even_if_the_entries_cannot_be_moved() {
    let rig = Rig::simulated(0);
    let layout = dense(rig.device());
    let ((cache, scope), mut engine) = (open(sized(&layout, 4, 4)), Engine::new(&layout));
    engine.store(&cache, &scope, &text(1, 16));
    rig.simulator().unwrap().fail_call(0);
    assert_eq!(cache.reclaim(u64::MAX).unwrap(), 4 * layout.page_bytes());
    assert_eq!(engine.hit(&cache, &scope, &text(1, 16)), 0);
}

#[test]
fn a_lost_device_ends_every_wait_with_an_error_and_keeps_the_memory() {
    let rig = Rig::simulated(0);
    let (layout, arena) =
        (dense(rig.device()), memra_pinned::Arena::reserve(rig.device(), 4096).unwrap());
    let (cache, scope) = open(Cache::builder(&layout).host_memory(arena.lease(4096).unwrap()));
    let mut engine = Engine::new(&layout);
    engine.store(&cache, &scope, &text(1, 8));
    assert_eq!(cached(&cache, &scope, &text(1, 8)), (0, 8));
    let stream = engine.streams[0].clone();
    let ticket = cache.store(&scope, &text(2, 8), &engine.state(), &stream).unwrap();
    rig.simulator().unwrap().lose(rig.device());
    assert_eq!(ticket.wait().unwrap_err().kind(), ErrorKind::DeviceLost);
    assert_eq!(
        cache.lookup(&scope, &and_next(&text(1, 8))).unwrap_err().kind(),
        ErrorKind::DeviceLost
    );
    drop(cache);
    assert_eq!(arena.stats().leased, 4096, "the device may still write it");
}

on_every_backend! {
    fn what_is_computed_from_a_lease_that_shrank_before_its_restore_is_not_stored(rig) {
        let layout = dense(rig.device());
        let ((cache, scope), mut engine) = (open(sized(&layout, 0, 16)), Engine::new(&layout));
        engine.store(&cache, &scope, &text(1, 16));
        let mut lease = cache.lookup(&scope, &text(1, 20)).unwrap();
        assert_eq!(lease.tokens(), 16);
        // Another request finds the third page bad.
        assert!(lease.flip_bit(2, 1).unwrap());
        assert_eq!(engine.hit(&cache, &scope, &text(1, 16)), 8);

        let stream = engine.streams[0].clone();
        let (state, mut batch) = (engine.state(), cache.batch());
        batch.add(&mut lease, &state).unwrap();
        let (_, restored) = batch.launch_by_layer(&stream).unwrap();
        let stored = cache.store(&scope, &text(1, 20), &state, &stream).and_then(|ticket| ticket.wait());
        assert_eq!(stored.unwrap_err().kind(), ErrorKind::Corrupt);
        let restored = &restored.wait().unwrap()[0];
        assert_eq!((restored.tokens(), restored.failed()), (8, true));
        assert_eq!(cached(&cache, &scope, &text(1, 20)), (0, 8));
    }

    fn memory_or_streams_that_would_race_are_refused(rig) {
        let layout = dense(rig.device());
        let ((cache, scope), mut engine) = (open(sized(&layout, 8, 0)), Engine::new(&layout));
        (1..=2).for_each(|name| _ = engine.store(&cache, &scope, &text(name, 8)));
        let [mut first, mut second] = [1, 2].map(|name| cache.lookup(&scope, &text(name, 9)).unwrap());
        let [one, other] = [(); 2].map(|()| rig.device().stream().unwrap());
        let state = engine.state();
        let refused = cache.store(&scope, &text(3, 8), &state, [one.clone(), other]);
        assert!(matches!(refused, Err(memra_cache::Error::TwoStreams(_))));

        let mut batch = cache.batch();
        batch.add(&mut first, &state).unwrap();
        assert!(matches!(batch.add(&mut second, &state), Err(memra_cache::Error::SameMemory)));
        let restored = batch.launch([one.clone(), one]).unwrap().wait().unwrap();
        assert_eq!(restored.iter().map(|restored| restored.tokens()).collect::<Vec<_>>(), [8]);
    }

    fn the_hits_of_one_batch_do_not_take_each_others_frames_as_they_are_promoted(rig) {
        let layout = dense(rig.device());
        let (cache, scope) = open(sized(&layout, 2, 2).eviction(memra_cache::Eviction::Lru));
        let mut engines = [(); 2].map(|()| Engine::new(&layout));
        (1..=4).for_each(|name| _ = engines[0].store(&cache, &scope, &text(name, 4)));
        let stream = engines[0].streams[0].clone();
        let (states, mut batch) = (engines.each_mut().map(Engine::state), cache.batch());
        for (state, name) in states.iter().zip(1..) {
            assert_eq!(cached(&cache, &scope, &text(name, 4)), (0, 4));
            batch.add(&mut cache.lookup(&scope, &text(name, 5)).unwrap(), state).unwrap();
        }
        assert!(batch.launch(&stream).unwrap().wait().unwrap().iter().all(|restored| restored.tokens() == 4));
        drop(states);
        (1..=2).for_each(|name| assert_eq!(engines[0].hit(&cache, &scope, &text(name, 4)), 4));
        assert_eq!(cache.stats().checksum_failures, 0);
    }
}
