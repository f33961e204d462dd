//! Demotions and promotions: who waits for them, how often they cross the link, and writing ahead.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use memra_cache::{Eviction, Place, Tier};
use memra_core::Device;
use memra_core::testing::{Rig, on_every_backend};

use crate::engine::{Engine, and_next, assert_idle, cached, dense, hybrid, open, sized, text};
use crate::paged::PagedEngine;

/// Counts the bytes that cross the simulated link from now on.
pub(crate) fn link_bytes(rig: &Rig) -> impl Fn() -> usize + use<> {
    let total = Arc::new(AtomicUsize::new(0));
    let counted = total.clone();
    rig.simulator().unwrap().corrupt_copies(move |copy| {
        counted.fetch_add(copy.bytes, Ordering::SeqCst);
        None
    });
    move || total.load(Ordering::SeqCst)
}

#[test]
fn growing_by_a_block_does_not_wait_for_another_requests_demotion() {
    let mut passed = 0;
    for seed in (0..32).step_by(2) {
        let rig = Rig::simulated(seed);
        let mut engine =
            PagedEngine::new(&dense(rig.device()), 40, |builder| builder.host_budget(1 << 16));
        let _ = [1, 2].map(|name| engine.serve(&text(name, 80)));
        let [large, small] = [(); 2].map(|()| rig.device().stream().unwrap());
        let table = |stream| {
            engine
                .cache
                .lookup(&engine.scope, &[])
                .unwrap()
                .into_table(Place::NONE, stream)
                .unwrap()
                .0
        };
        let (mut first, mut second, crossed) = (table(&large), table(&small), link_bytes(&rig));
        first.grow(120, &large).unwrap();
        second.grow(4, &small).unwrap();
        let before = crossed();
        small.synchronize().unwrap();
        assert!(crossed() - before <= 256, "only its own victim has to leave");
        passed += usize::from(crossed() == 256);
        large.synchronize().unwrap();
        assert_eq!(crossed(), 31 * 256);
    }
    assert!(passed > 0, "the large demotion never stayed in flight");
}

#[test]
fn a_host_hit_that_is_promoted_crosses_the_link_once() {
    for (rig, by_layer) in Rig::simulations().zip([false, true, true, false]) {
        let layout = dense(rig.device());
        let ((cache, scope), mut engine) = (open(sized(&layout, 8, 32)), Engine::new(&layout));
        engine.store(&cache, &scope, &text(1, 32));
        cache.demote().unwrap();
        engine.scribble();
        let (stream, crossed) = (engine.streams[0].clone(), link_bytes(&rig));
        let (state, mut batch) = (engine.state(), cache.batch());
        batch.add(&mut cache.lookup(&scope, &text(1, 33)).unwrap(), &state).unwrap();
        let ticket = if by_layer {
            batch.launch_by_layer(&stream).unwrap().1
        } else {
            batch.launch(&stream).unwrap()
        };
        assert_eq!(ticket.wait().unwrap()[0].tokens_from(Tier::Host), 32);
        cache.settle().unwrap();
        assert_eq!((crossed(), cached(&cache, &scope, &text(1, 32))), (8 * 256, (32, 0)));
        drop(state);
        assert!(engine.holds(&text(1, 32), 32));
    }
}

#[test]
fn evicting_what_was_written_ahead_copies_nothing() {
    let rig = Rig::simulated(0);
    let mut engine = PagedEngine::new(&dense(rig.device()), 16, |builder| {
        builder.host_budget(1 << 16).write_ahead(8 * 256)
    });
    let _ = [1, 2].map(|name| engine.serve(&text(name, 32)));
    let stats = engine.cache.stats();
    assert_eq!((stats.written_ahead, stats.device.entries, stats.device.evictions), (8, 16, 0));
    assert_eq!(
        cached(&engine.cache, &engine.scope, &text(1, 32)),
        (32, 0),
        "they can still be hit there"
    );

    // Holding the other prompt leaves nothing more to write ahead.
    let _other = engine.cache.lookup(&engine.scope, &text(2, 33)).unwrap();
    let (mut table, _) = engine
        .cache
        .lookup(&engine.scope, &[])
        .unwrap()
        .into_table(Place::NONE, &engine.stream)
        .unwrap();
    let crossed = link_bytes(&rig);
    table.grow(32, &engine.stream).unwrap();
    engine.cache.settle().unwrap();
    assert_eq!((crossed(), cached(&engine.cache, &engine.scope, &text(1, 32))), (0, (0, 32)));
}

on_every_backend! {
    fn a_thread_writes_ahead_with_no_call_to_ask_it(rig) {
        for layout in [dense, hybrid].map(|layout| layout(rig.device())) {
            let (cache, scope) = open(sized(&layout, 16, 256).write_ahead(u64::MAX));
            let (mut engine, start) = (Engine::new(&layout), Instant::now());
            let entries = engine.store(&cache, &scope, &text(1, 32)).new_entries() as u64;
            while cache.stats().written_ahead < entries {
                assert!(start.elapsed() < Duration::from_secs(60));
                std::thread::sleep(Duration::from_millis(1));
            }
            cache.demote().unwrap();
            assert_eq!(cache.stats().demotions, entries);
            assert_eq!(engine.restore(&cache, &scope, &text(1, 33)).tokens_from(Tier::Host), 32);
            assert_idle(&cache);
        }
    }
}

#[test]
fn copies_of_what_the_device_has_do_not_push_other_entries_out_of_the_host() {
    // 61 prompts in turn, in tiers that together hold 64. If LRU must lose one, it loses them all.
    for write_ahead in [0, u64::MAX] {
        let layout = dense(&Device::cpu());
        let (cache, scope) =
            open(sized(&layout, 64, 192).eviction(Eviction::Lru).write_ahead(write_ahead));
        let mut engine = Engine::new(&layout);
        for (round, name) in (0..3).flat_map(|round| (0..61).map(move |name| (round, name))) {
            let hit = engine.restore(&cache, &scope, &and_next(&text(name, 16))).tokens();
            assert_eq!(
                hit,
                if round == 0 { 0 } else { 16 },
                "{write_ahead}: round {round}, prompt {name}"
            );
            engine.store(&cache, &scope, &text(name, 16));
            assert_idle(&cache);
        }
        assert_eq!(cache.stats().written_ahead > 0, write_ahead > 0);
    }
}
