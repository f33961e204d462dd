//! Pages going down the tiers and coming back.

use std::time::Duration;

use memra_cache::{Cache, Eviction, Layout, Plane, Tier};
use memra_core::testing::on_every_backend;
use memra_core::{DType, Device};

use crate::engine::{Engine, PAGE, and_next, assert_idle, cached, dense, open, sized, text};

const POLICIES: [Eviction; 3] = [Eviction::Adaptive, Eviction::Lru, Eviction::Segmented];

on_every_backend! {
    fn prompts_share_the_pages_that_they_agree_on(rig) {
        let layout = dense(rig.device());
        let ((cache, scope), mut engine) = (open(sized(&layout, 16, 0)), Engine::new(&layout));
        let (first, second) = (text(1, 14), [text(1, 9), text(2, 7)].concat());
        assert_eq!(engine.store(&cache, &scope, &first).tokens(), 12);
        assert_eq!(engine.hit(&cache, &scope, &second), 8);
        assert_eq!(engine.store(&cache, &scope, &second).new_entries(), 2);
        assert_eq!((engine.hit(&cache, &scope, &first), engine.hit(&cache, &scope, &second)), (12, 16));
        assert_eq!(engine.restore(&cache, &scope, &second).tokens(), 15, "a token is left to compute");
        assert_eq!(cache.stats().device.used_bytes, 5 * layout.page_bytes());
        assert_idle(&cache);
    }

    fn eviction_demotes_once_and_a_hit_promotes(rig) {
        let layout = dense(rig.device());
        let ((cache, scope), mut engine) = (open(sized(&layout, 3, 8)), Engine::new(&layout));
        let [first, second] = [1, 2].map(|name| text(name, 12));
        engine.store(&cache, &scope, &first);
        engine.store(&cache, &scope, &second);
        assert_eq!(cached(&cache, &scope, &first), (0, 12));
        for prompt in [&first, &second, &first] {
            assert_eq!(engine.restore(&cache, &scope, &and_next(prompt)).tokens_from(Tier::Host), 12);
            assert_eq!(engine.restore(&cache, &scope, &and_next(prompt)).tokens_from(Tier::Device), 12);
        }
        let stats = cache.stats();
        assert_eq!((stats.demotions, stats.promotions, stats.host.hit_tokens), (6, 9, 36));
        assert_idle(&cache);
    }

    fn a_longer_hit_below_is_used_over_a_short_one_on_the_device(rig) {
        let layout = dense(rig.device());
        let ((cache, scope), mut engine) = (open(sized(&layout, 2, 8)), Engine::new(&layout));
        engine.store(&cache, &scope, &text(1, 24));
        let restored = engine.restore(&cache, &scope, &text(1, 30));
        assert_eq!((restored.tokens_from(Tier::Device), restored.tokens_from(Tier::Host)), (8, 16));
    }

    fn the_prefix_that_fits_is_stored_whichever_budget_is_zero(rig) {
        let layout = dense(rig.device());
        for (device, host) in [(0, 0), (3, 0), (0, 3), (2, 3)] {
            let ((cache, scope), mut engine) = (open(sized(&layout, device, host)), Engine::new(&layout));
            let fits = (device + host) as usize * PAGE;
            assert_eq!(engine.store(&cache, &scope, &text(1, 40)).tokens(), fits);
            assert_eq!(engine.hit(&cache, &scope, &text(1, 40)), fits);
            assert_eq!(cache.stats().refusals.full, 1);
        }
    }

    fn any_page_size_and_row_size_works(rig) {
        for (page, row) in [(1, 1), (3, 7), (7, 34), (50, 4100)] {
            let planes = ["k", "v"].map(|name| Plane::rows(name, rig.device(), DType::U8, row));
            let layout = Layout::new(page, planes).unwrap();
            let (cache, scope) = open(Cache::builder(&layout).device_budget(100 * row as u64).host_budget(4 << 20));
            let mut engine = Engine::new(&layout);
            for name in [1, 2, 1, 2] {
                engine.store(&cache, &scope, &text(name, 101));
                assert_eq!(engine.hit(&cache, &scope, &text(name, 101)), 101 / page * page);
            }
        }
    }

    fn a_lease_blocks_the_making_of_room_until_it_is_dropped(rig) {
        let layout = dense(rig.device());
        let ((cache, scope), mut engine) = (open(sized(&layout, 2, 2)), Engine::new(&layout));
        let [first, second, third] = [1, 2, 3].map(|name| text(name, 8));
        engine.store(&cache, &scope, &first);
        let on_device = cache.lookup(&scope, &and_next(&first)).unwrap();
        engine.store(&cache, &scope, &second);
        let on_host = cache.lookup(&scope, &and_next(&second)).unwrap();

        let before = cache.stats();
        assert_eq!(engine.store(&cache, &scope, &third).tokens(), 0);
        let after = cache.stats();
        assert_eq!((after.device, after.host, after.demotions), (before.device, before.host, 0));
        assert_eq!(after.device.leased_bytes, 2 * layout.page_bytes());

        drop((on_device, on_host));
        cache.lookup(&scope, &and_next(&first)).unwrap();
        assert_eq!(engine.store(&cache, &scope, &third).tokens(), 8);
        assert_eq!((cache.stats().demotions, cached(&cache, &scope, &first)), (2, (0, 8)));
        cache.clear();
        let stats = cache.stats();
        assert_eq!((stats.device.used_bytes, stats.host.used_bytes, stats.tenants.len()), (0, 0, 0));
    }

    fn demoting_empties_the_device_of_all_but_what_is_leased(rig) {
        let layout = dense(rig.device());
        let ((cache, scope), mut engine) = (open(sized(&layout, 8, 8)), Engine::new(&layout));
        (1..=2).for_each(|name| _ = engine.store(&cache, &scope, &text(name, 12)));
        let lease = cache.lookup(&scope, &and_next(&text(1, 4))).unwrap();
        cache.demote().unwrap();
        assert_eq!([1, 2].map(|name| cached(&cache, &scope, &text(name, 12))), [(4, 8), (0, 12)]);
        drop(lease);
        assert_eq!([1, 2].map(|name| engine.hit(&cache, &scope, &text(name, 12))), [12, 12]);
        assert_idle(&cache);
    }

    fn entries_cross_through_staging_both_ways_from_several_streams(rig) {
        let layout = Layout::new(16, ["k", "v"].map(|name| Plane::rows(name, rig.device(), DType::U8, 10 << 10))).unwrap();
        for device_pages in [0, 5] {
            let (cache, scope) = open(sized(&layout, device_pages, 16).staging(2 << 20));
            let mut engines = [(); 3].map(|()| Engine::new(&layout));
            engines.iter_mut().zip(1..).for_each(|(engine, name)| _ = engine.store(&cache, &scope, &text(name, 80)));
            for (engine, name) in [(0, 2), (1, 3), (2, 1), (1, 2), (0, 3)] {
                assert_eq!(engines[engine].hit(&cache, &scope, &text(name, 80)), 80);
            }
            assert_idle(&cache);
        }
    }

    fn reclaim_frees_about_what_was_asked_and_keeps_the_rest(rig) {
        let layout = dense(rig.device());
        let ((cache, scope), mut engine) = (open(sized(&layout, 500, 0).eviction(Eviction::Lru)), Engine::new(&layout));
        (0..50).for_each(|name| _ = engine.store(&cache, &scope, &text(name, 40)));
        let lease = cache.lookup(&scope, &text(49, 41)).unwrap();

        let asked = 10 * layout.page_bytes();
        let freed = cache.reclaim(asked).unwrap();
        assert!((asked..=2 * asked).contains(&freed), "{freed}");
        assert_eq!(cache.stats().device.capacity_bytes, 500 * layout.page_bytes() - freed);
        let hits: Vec<_> = (0..50).map(|name| engine.hit(&cache, &scope, &text(name, 40))).collect();
        assert_eq!((hits[0], &hits[2..]), (0, &[40; 48][..]), "only the oldest went");

        let rest = cache.reclaim(u64::MAX).unwrap();
        assert_eq!(engine.hit(&cache, &scope, &text(49, 40)), lease.tokens());
        assert_eq!(cache.regrow(u64::MAX).unwrap(), freed + rest);
        drop(lease);
        (0..50).for_each(|name| _ = engine.store(&cache, &scope, &text(name, 40)));
        assert!((0..50).all(|name| engine.hit(&cache, &scope, &text(name, 40)) == 40));
        assert_idle(&cache);
    }
}

#[test]
fn a_probe_changes_nothing_and_a_lookup_refreshes() {
    for looked_up in [false, true] {
        let layout = dense(&Device::cpu());
        let ((cache, scope), mut engine) = (open(sized(&layout, 2, 0)), Engine::new(&layout));
        (1..=2).for_each(|name| _ = engine.store(&cache, &scope, &text(name, 4)));
        let before = cache.stats();
        assert_eq!(cached(&cache, &scope, &text(1, 4)), (4, 0));
        assert_eq!(cache.stats(), before);
        if looked_up {
            cache.lookup(&scope, &text(1, 5)).unwrap();
        }
        engine.store(&cache, &scope, &text(3, 4));
        assert_eq!(cached(&cache, &scope, &text(1, 4)).0 == 4, looked_up);
    }
}

#[test]
fn a_conversation_that_outgrows_half_the_cache_still_hits_every_turn() {
    for policy in POLICIES {
        let layout = dense(&Device::cpu());
        let ((cache, scope), mut engine) =
            (open(sized(&layout, 0, 60).eviction(policy)), Engine::new(&layout));
        for name in (1..=12).cycle().take(600) {
            cache.lookup(&scope, &text(name, 17)).unwrap();
            engine.store(&cache, &scope, &text(name, 16));
        }
        for turn in 1..=12 {
            assert_eq!(
                engine.hit(&cache, &scope, &text(99, turn * 16)),
                (turn - 1) * 16,
                "{policy:?}"
            );
            engine.store(&cache, &scope, &text(99, turn * 16));
        }
    }
}

#[test]
fn hints_decide_what_goes_first_until_they_lapse() {
    for policy in POLICIES {
        let (layout, now) =
            (dense(&Device::cpu()), std::sync::Arc::new(std::sync::Mutex::new(Duration::ZERO)));
        let clock = now.clone();
        let (cache, scope) =
            open(sized(&layout, 0, 6).eviction(policy).clock(move || *clock.lock().unwrap()));
        let mut engine = Engine::new(&layout);
        let [kept, other, finished] = [text(1, 8), text(2, 8), [text(2, 4), text(3, 8)].concat()];
        let _ = [&kept, &other, &finished].map(|tokens| engine.store(&cache, &scope, tokens));
        cache.hint_keep(&scope, &kept, Duration::from_secs(60)).unwrap();
        cache.hint_finished(&scope, &finished).unwrap();
        engine.store(&cache, &scope, &text(4, 8));
        assert_eq!(
            [&kept, &other, &finished].map(|tokens| cached(&cache, &scope, tokens).1),
            [8, 8, 4]
        );

        (5..9).for_each(|name| _ = engine.store(&cache, &scope, &text(name, 8)));
        assert_eq!(cached(&cache, &scope, &kept).1, 8);
        *now.lock().unwrap() = Duration::from_secs(61);
        engine.store(&cache, &scope, &text(9, 8));
        assert_eq!(cached(&cache, &scope, &kept).1, 0, "{policy:?}");

        cache.hint_keep(&scope, &text(9, 8), Duration::MAX).unwrap();
        assert_eq!(engine.store(&cache, &scope, &text(10, 24)).tokens(), 24, "a hint is not a pin");
        assert_idle(&cache);
    }
}

#[test]
fn the_host_tier_stays_in_a_budget_just_over_a_power_of_two() {
    let layout = dense(&Device::cpu());
    let (cache, _) = open(Cache::builder(&layout).host_budget((1 << 20) + 300));
    assert_eq!(cache.stats().host.capacity_bytes, (1 << 20) + 256);
}
