use memra_cache::{Cache, Error};
use memra_core::testing::on_every_backend;

use crate::engine::{Engine, and_next, assert_idle, dense, hybrid, open, sized, text};

#[test]
fn the_cache_and_what_it_hands_out_cross_threads() {
    fn shareable<T: Send + Sync>() {}
    fn sendable<T: Send>() {}
    shareable::<(Cache, memra_cache::Lease, memra_cache::Scope, memra_cache::BlockTable)>();
    sendable::<(memra_cache::State<'_>, memra_cache::Ticket<memra_cache::Restored>)>();
}

on_every_backend! {
    fn many_threads_share_a_small_cache_and_every_hit_is_right(rig) {
        for layout in [dense, hybrid].map(|layout| layout(rig.device())) {
            let (cache, scope) = open(sized(&layout, 40, 120));
            let work = |thread: u64| {
                let (mut rng, mut engine) = (fastrand::Rng::with_seed(thread), Engine::new(&layout));
                let stream = engine.streams[0].clone();
                for _ in 0..150 {
                    engine.salt = rng.u64(..2);
                    let scope = scope.tenant(engine.salt.to_string());
                    let tokens = [text(rng.u32(..3), 8), text(rng.u32(3..9), 5 * rng.usize(..5))].concat();
                    match rng.u8(..40) {
                        0 => cache.purge(&engine.salt.to_string()).unwrap(),
                        1 => _ = cache.regrow(cache.reclaim(1000).unwrap()).unwrap(),
                        2..6 => drop(cache.lookup(&scope, &and_next(&tokens)).unwrap().restore(&engine.state(), &stream).unwrap()),
                        6..12 => {
                            engine.compute(&tokens);
                            // A purge may have cut short a restore whose result this thread never read.
                            let stored = cache.store(&scope, &tokens, &engine.state(), &stream).map(drop);
                            assert!(matches!(stored, Ok(()) | Err(Error::Unverified)), "{stored:?}");
                        }
                        _ => _ = (engine.hit(&cache, &scope, &tokens), engine.store(&cache, &scope, &tokens)),
                    }
                }
            };
            std::thread::scope(|threads| (0..8).for_each(|thread| _ = threads.spawn(move || work(thread))));
            assert_idle(&cache);
            let stats = cache.stats();
            assert!(stats.device.hits > 0 && stats.host.hits > 0 && stats.demotions > 0, "{stats:?}");
            assert_eq!(stats.checksum_failures, 0);
        }
    }
}
