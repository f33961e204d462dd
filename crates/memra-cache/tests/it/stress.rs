use memra_cache::{Cache, Error, Place};
use memra_core::testing::on_every_backend;
use memra_core::{DType, Stream};
use memra_tensor::Root;

use crate::engine::{
    Engine, PAGE, and_next, assert_idle, bytes_from, dense, hybrid, open, sized, text,
};
use crate::paged::PagedEngine;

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
            let (cache, scope) = open(sized(&layout, 40, 120).write_ahead(8 * 256));
            let work = |thread: u64| {
                let (mut rng, mut engine) = (fastrand::Rng::with_seed(thread), Engine::new(&layout));
                let stream = engine.streams[0].clone();
                // The last restore into this memory, if its result has not been read.
                let mut unread = None;
                for _ in 0..150 {
                    engine.salt = rng.u64(..2);
                    let scope = scope.tenant(engine.salt.to_string());
                    let tokens = [text(rng.u32(..3), 8), text(rng.u32(3..9), 5 * rng.usize(..5))].concat();
                    match rng.u8(..40) {
                        0 => cache.purge(&engine.salt.to_string()).unwrap(),
                        1 => _ = cache.regrow(cache.reclaim(1000).unwrap()).unwrap(),
                        2..6 => unread = Some(cache.lookup(&scope, &and_next(&tokens)).unwrap().restore(&engine.state(), &stream).unwrap()),
                        6..12 => {
                            engine.compute(&tokens);
                            if let Err(error) = cache.store(&scope, &tokens, &engine.state(), &stream).and_then(|ticket| ticket.wait()) {
                                // Only a restore that a purge cut short may be held against a store.
                                let restored = unread.take().unwrap().wait().unwrap();
                                assert!(matches!(error, Error::Unverified) && restored.failed() && restored.tokens() < tokens.len());
                            }
                        }
                        _ => (unread, _, _) = (None, engine.hit(&cache, &scope, &tokens), engine.store(&cache, &scope, &tokens)),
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

/// What block `page` of `tokens` holds in each byte.
fn fill_of(tokens: &[u32], page: usize) -> u8 {
    bytes_from(&tokens[..(page + 1) * PAGE], 1)[0]
}

on_every_backend! {
    fn threads_share_a_pool_with_requests_that_overlap_on_their_own_streams(rig) {
        let (layout, blocks) = (dense(rig.device()), 40);
        let engine = PagedEngine::new(&layout, blocks, |builder| builder.host_budget(48 * 256).write_ahead(8 * 256));
        let (cache, scope, pool) = (&engine.cache, &engine.scope, &engine.pool);
        let planes = [(0, 192), (1, 64)].map(|(plane, size)| (pool[plane].view(DType::U8, &[0]).unwrap().address(), size));
        let at = move |block: u32| planes.map(|(base, size)| (base + u64::from(block) * size as u64, size));
        let work = |thread: u64| {
            let (mut rng, mut served) = (fastrand::Rng::with_seed(thread), 0);
            let streams = [(); 2].map(|()| rig.device().stream().unwrap());
            let seen = Root::alloc(rig.device(), 2 * 8 * 256).unwrap();
            let seen_at = seen.view(DType::U8, &[0]).unwrap().address();
            while served < 60 {
                // Two requests are queued whole, each on a stream, before either is waited for.
                let mut queue = |(stream, lane): (&Stream, u64)| -> Result<_, Error> {
                    let tokens = [text(rng.u32(..3), 8), text(rng.u32(3..12), 4 * rng.usize(..6))].concat();
                    let lease = cache.lookup(scope, &and_next(&tokens))?;
                    let hit = lease.tokens() / PAGE;
                    let (mut table, restored) = lease.into_table(Place::NONE, stream)?;
                    table.grow(tokens.len(), stream)?;
                    for (page, &block) in table.blocks().iter().enumerate() {
                        for ((address, size), offset) in at(block).into_iter().zip([0, 192]) {
                            if page >= hit {
                                unsafe { stream.fill(address, fill_of(&tokens, page), size)? };
                            }
                            unsafe { stream.copy(seen_at + (lane * 8 + page as u64) * 256 + offset, address, size)? };
                        }
                    }
                    Ok((restored, table.publish(&tokens, Place::NONE, stream)?, tokens, lane as usize))
                };
                let queued: Vec<_> = streams.iter().zip(0..).map(&mut queue).collect();
                for request in queued {
                    let (restored, stored, tokens, lane) = match request {
                        Err(Error::NoRoom { .. }) => continue,
                        request => request.unwrap(),
                    };
                    assert!(!restored.wait().unwrap().failed());
                    stored.wait().unwrap();
                    let view = seen.view(DType::U8, &[2, 8 * 256]).unwrap().select(0, lane).unwrap();
                    let bytes = view.download::<u8>(&streams[lane]).unwrap();
                    for (page, block) in bytes.chunks(256).take(tokens.len() / PAGE).enumerate() {
                        assert_eq!(block, [fill_of(&tokens, page); 256]);
                    }
                    served += 1;
                }
            }
        };
        std::thread::scope(|threads| (0..4).for_each(|thread| _ = threads.spawn(move || work(thread))));
        assert_idle(cache);
        let stats = cache.stats();
        assert!(stats.device.hits > 0 && stats.host.hits > 0 && stats.checksum_failures == 0, "{stats:?}");
    }
}
