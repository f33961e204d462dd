//! What the index knows of an entry as others come and go around it.

use memra_cache::{Eviction, Tier};
use memra_core::Device;
use tempfile::tempdir;

use crate::disk::on_disk;
use crate::engine::{Engine, and_next, assert_idle, cached, dense, hybrid, open, sized, text};
use crate::paged::PagedEngine;

#[test]
fn a_lease_does_not_fall_back_to_a_checkpoint_that_another_has_replaced() {
    let layout = hybrid(&Device::cpu());
    let ((cache, scope), mut engine) = (open(sized(&layout, 0, 13)), Engine::new(&layout));
    let _ = [4, 12].map(|len| engine.store(&cache, &scope, &text(1, len)));
    let mut lease = cache.lookup(&scope, &text(1, 13)).unwrap();
    assert!(engine.store(&cache, &scope, &text(2, 4)).has_checkpoint());
    assert_eq!(cached(&cache, &scope, &text(1, 4)), (0, 0));
    assert_eq!((lease.tokens(), lease.truncate(11)), (12, 0));
}

#[test]
fn checkpoints_of_one_length_after_one_page_are_evicted_one_by_one() {
    let layout = hybrid(&Device::cpu());
    let ((cache, scope), mut engine) =
        (open(sized(&layout, 0, 16).eviction(Eviction::Lru)), Engine::new(&layout));
    let branch = |name| [text(0, 4), text(name, 2)].concat();
    (1..=3).for_each(|name| _ = engine.store(&cache, &scope, &branch(name)));
    for (name, hits) in [(4, [0, 6, 6]), (5, [0, 0, 6]), (6, [0, 0, 0])] {
        engine.store(&cache, &scope, &text(name, 4));
        assert_eq!([1, 2, 3].map(|name| cached(&cache, &scope, &branch(name)).1), hits);
        assert_idle(&cache);
    }
}

#[test]
fn storing_more_of_a_demoted_prompt_brings_all_of_it_to_the_device() {
    let layout = dense(&Device::cpu());
    let ((cache, scope), mut engine) = (open(sized(&layout, 3, 8)), Engine::new(&layout));
    engine.store(&cache, &scope, &text(1, 8));
    cache.demote().unwrap();
    engine.store(&cache, &scope, &text(1, 12));
    assert_eq!(cached(&cache, &scope, &text(1, 12)), (12, 0));
    assert_eq!(engine.hit(&cache, &scope, &text(1, 12)), 12);
}

#[test]
fn a_parked_request_is_freed_with_its_lease() {
    let layout = dense(&Device::cpu());
    let ((cache, scope), mut engine) = (open(sized(&layout, 0, 8)), Engine::new(&layout));
    let stream = engine.streams[0].clone();
    let parked = cache.park(&scope, 11, &engine.state(), &stream).unwrap().wait().unwrap();
    assert_eq!(cache.stats().host.entries, 1);
    drop(parked);
    assert_idle(&cache);
    assert_eq!(cache.stats().host.used_bytes, 0);
}

#[test]
fn the_same_tokens_have_another_id_in_another_scope() {
    let layout = dense(&Device::cpu());
    let ((cache, scope), mut engine) = (open(sized(&layout, 2, 0).events(8)), Engine::new(&layout));
    let _ = ["a", "b"].map(|name| engine.store(&cache, &scope.tenant(name), &text(1, 4)));
    let ids: Vec<u64> = cache.take_events().events.iter().map(|event| event.id).collect();
    assert!(matches!(ids[..], [first, second] if first != second), "{ids:?}");
}

#[test]
fn evictions_refused_growth_and_pages_restored_into_a_pool_are_counted() {
    let layout = dense(&Device::cpu());
    let mut engine = PagedEngine::new(&layout, 3, |builder| builder.host_budget(1 << 16));
    let serve = |engine: &mut PagedEngine, tokens: &[u32]| {
        let (mut table, _) = engine.prefill(tokens).unwrap();
        engine.publish(&mut table, tokens);
        drop(table);
        assert_idle(&engine.cache);
        engine.cache.stats()
    };
    let stats = serve(&mut engine, &text(1, 8));
    assert_eq!(stats.tenants[""].keys().collect::<Vec<_>>(), [&Tier::Device]);
    assert_eq!(serve(&mut engine, &text(2, 12)).device.evictions, 2);
    assert_eq!(serve(&mut engine, &text(1, 9)).promotions, 2);
    assert!(engine.prefill(&text(3, 16)).is_err());
    assert_eq!(engine.cache.stats().refusals.full, 1);
}

#[test]
fn a_hit_in_memory_keeps_its_copy_on_disk_fresh() {
    let (layout, folder) = (dense(&Device::cpu()), tempdir().unwrap());
    let (cache, scope) = open(on_disk(&layout, folder.path(), 100 << 10).eviction(Eviction::Lru));
    let mut engine = Engine::new(&layout);
    for name in 0..40 {
        engine.store(&cache, &scope, &text(name, 4));
        cache.settle().unwrap();
        cache.lookup(&scope, &and_next(&text(0, 4))).unwrap();
    }
    cache.clear();
    assert_eq!([0, 1, 39].map(|name| engine.hit(&cache, &scope, &text(name, 4))), [4, 0, 4]);
}

#[test]
fn what_was_hottest_before_a_handoff_is_evicted_last_after_it() {
    for (layout, frames) in [(dense as fn(&_) -> _, 1), (hybrid, 5)] {
        let layout = layout(&Device::cpu());
        let [(old, old_scope), (new, scope)] =
            [(); 2].map(|()| open(sized(&layout, 0, 3 * frames).eviction(Eviction::Lru)));
        let (mut engine, mut stream) = (Engine::new(&layout), Vec::new());
        (1..=3).for_each(|name| _ = engine.store(&old, &old_scope, &text(name, 4)));
        old.export(&mut stream, u64::MAX).finish().unwrap();
        new.import(&stream[..]).finish().unwrap();
        engine.store(&new, &scope, &text(4, 4));
        assert_eq!([1, 2, 3].map(|name| cached(&new, &scope, &text(name, 4)).1), [0, 4, 4]);
    }
}
