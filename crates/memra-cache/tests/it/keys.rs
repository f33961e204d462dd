//! What an engine with a prefix cache of its own needs: its digests as keys, restores that start part
//! of the way, and several groups of blocks.

use memra_cache::{Arrangement, Error, Layout, Plane, State, Tier};
use memra_core::testing::on_every_backend;
use memra_core::{DType, Device};
use memra_tensor::Root;

use crate::engine::{Engine, and_next, assert_idle, dense, hybrid, open, sized, text};

#[test]
fn digest_keys_hit_whole_pages_of_equal_digests() {
    let plain = Layout::new(16, [Plane::rows("k", &Device::cpu(), DType::F16, 8)]).unwrap();
    let layout = plain.clone().with_digest_keys().unwrap();
    let ((cache, scope), mut engine) = (open(sized(&layout, 0, 8)), Engine::new(&layout));
    let prompt = |digests: [u8; 3], tokens| {
        layout.digest_prompt(&digests.map(|byte| [byte; 32]), tokens).unwrap()
    };
    engine.store(&cache, &scope, &prompt([1, 2, 3], 50));
    for (digests, tokens, hit) in
        [([1, 2, 3], 49, 48), ([1, 2, 3], 48, 32), ([1, 9, 3], 60, 16), ([1, 2, 3], 40, 32)]
    {
        assert_eq!(engine.restore(&cache, &scope, &prompt(digests, tokens)).tokens(), hit);
    }
    assert!(matches!(
        layout.digest_prompt(&[[1; 32]], 32),
        Err(Error::TooFewDigests { pages: 2, digests: 1 })
    ));
    assert!(matches!(plain.digest_prompt(&[], 0), Err(Error::WrongEngine(_))));
    assert!(matches!(dense(&Device::cpu()).with_digest_keys(), Err(Error::Configuration(_))));
}

on_every_backend! {
    fn a_restore_after_some_tokens_leaves_their_rows_alone(rig) {
        for (layout, hit) in [(dense as fn(&_) -> _, 20), (hybrid, 22)] {
            let (layout, tokens) = (layout(rig.device()), text(1, 22));
            for (device_pages, start) in [(0, 8), (0, 10), (32, 8), (32, 10), (0, 20)] {
                let ((cache, scope), mut engine) = (open(sized(&layout, device_pages, 32)), Engine::new(&layout));
                engine.store(&cache, &scope, &tokens);
                engine.scribble();
                let (mut lease, streams) = (cache.lookup(&scope, &and_next(&tokens)).unwrap(), engine.streams.clone());
                let restored = lease.restore_and_wait(engine.state().blocks(&[]).after(start), streams).unwrap();
                let copied = restored.tokens_from(Tier::Device) + restored.tokens_from(Tier::Host);
                assert_eq!((restored.tokens(), copied), (hit, hit - start / 4 * 4));
                for (number, plane) in layout.planes().iter().enumerate() {
                    let (mut expected, _) = engine.expected(number, &tokens, hit);
                    expected[..start * plane.row_bytes().unwrap_or(0)].fill(0xee);
                    assert_eq!(engine.read(number, expected.len()), expected);
                }
                drop(lease);
                assert_idle(&cache);
            }
        }
    }

    fn each_group_of_planes_has_its_own_block_table(rig) {
        let plane = |name, group| Plane::rows(name, rig.device(), DType::U8, 16).group(group);
        let layout = Layout::new(4, [plane("full", 0), plane("other", 1)]).unwrap();
        let ((cache, scope), stream) = (open(sized(&layout, 0, 8)), rig.device().stream().unwrap());
        let mut pools = [(); 2].map(|()| Root::alloc(rig.device(), 8 * 64).unwrap());
        let numbered: Vec<u8> = (0..8).flat_map(|block| [block; 64]).collect();
        let mut state = State::new(&layout);
        for (number, pool) in pools.iter_mut().enumerate() {
            pool.view_mut(DType::U8, &[8 * 64]).unwrap().upload(&numbered, &stream).unwrap();
            state.bind_as(number, pool.view_mut(DType::U8, &[8, 4, 16]).unwrap(), Arrangement::Blocks).unwrap();
        }
        cache.store(&scope, &text(1, 8), state.block_groups(&[&[1, 2], &[4, 3]]), &stream).unwrap().wait().unwrap();
        let mut lease = cache.lookup(&scope, &text(1, 9)).unwrap();
        assert!(matches!(lease.restore(state.block_groups(&[&[7, 6]]), &stream), Err(Error::Plane { .. })));
        assert_eq!(lease.restore_and_wait(state.block_groups(&[&[7, 6], &[0, 5]]), &stream).unwrap().tokens(), 8);
        drop(state);
        let blocks = pools.map(|pool| {
            let bytes: Vec<u8> = pool.view(DType::U8, &[8 * 64]).unwrap().download(&stream).unwrap();
            bytes.into_iter().step_by(64).collect::<Vec<_>>()
        });
        assert_eq!(blocks, [[0, 1, 2, 3, 4, 5, 2, 1], [4, 1, 2, 3, 4, 3, 6, 7]]);
    }
}
