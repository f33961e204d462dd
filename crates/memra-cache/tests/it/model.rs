//! Random histories, against models that are too simple to be wrong.

use std::collections::{HashMap, HashSet};

use memra_cache::{Error, Eviction, Model, Tier};
use memra_core::Device;
use memra_core::testing::Rig;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use crate::engine::{Engine, PAGE, assert_idle, dense, hybrid, open, sized};
use crate::paged::PagedEngine;

/// Prompts from a small alphabet of pages, so that they share prefixes often.
pub(crate) fn prompt() -> impl Strategy<Value = Vec<u32>> {
    (prop::collection::vec(0..2u32, 0..6), 0..PAGE).prop_map(|(pages, tail)| {
        pages.iter().flat_map(|&page| [page; PAGE]).chain(std::iter::repeat_n(0, tail)).collect()
    })
}

fn policy() -> impl Strategy<Value = Eviction> {
    prop::sample::select(vec![Eviction::Adaptive, Eviction::Lru, Eviction::Segmented])
}

#[derive(Clone, Debug)]
enum Step {
    Store(Vec<u32>),
    Restore(Vec<u32>),
    Lease(Vec<u32>),
    Release,
    Finish(Vec<u32>),
    Keep(Vec<u32>),
    Reclaim,
    Purge,
    Reload,
}

fn step() -> impl Strategy<Value = Step> {
    prop_oneof![
        10 => prompt().prop_map(Step::Store),
        8 => prompt().prop_map(Step::Restore),
        3 => prompt().prop_map(Step::Lease),
        2 => Just(Step::Release),
        1 => prompt().prop_map(Step::Finish),
        1 => prompt().prop_map(Step::Keep),
        1 => Just(Step::Reclaim),
        1 => Just(Step::Purge),
        1 => Just(Step::Reload),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, cases: 128, ..Default::default() })]

    #[test]
    fn the_index_evicts_as_a_list_of_prefixes_in_order_of_use_does(
        capacity in 1..12usize,
        prompts in prop::collection::vec(prompt(), 1..60),
    ) {
        let layout = dense(&Device::cpu());
        let (cache, scope) = open(sized(&layout, 0, capacity as u64).eviction(Eviction::Lru));
        let (mut engine, mut recent) = (Engine::new(&layout), Vec::<Vec<u32>>::new());
        for tokens in prompts {
            let prefixes: Vec<_> = (1..=tokens.len() / PAGE).map(|pages| tokens[..pages * PAGE].to_vec()).collect();
            prop_assert_eq!(engine.hit(&cache, &scope, &tokens), PAGE * prefixes.iter().filter(|prefix| recent.contains(prefix)).count());
            engine.store(&cache, &scope, &tokens);
            recent.retain(|prefix| !prefixes.contains(prefix));
            recent.splice(0..0, prefixes);
            recent.truncate(capacity);
            prop_assert_eq!((cache.stats().host.entries, cache.check_books()), (recent.len() as u64, 0));
        }
    }

    #[test]
    fn scopes_generations_quotas_and_checkpoints_hold_together(
        (seed, recurrent, roomy, policy) in (0..4u64, any::<bool>(), any::<bool>(), policy()),
        (device, host, share) in (0..20u64, 0..40u64, prop::sample::select(vec![0.4, 1.0])),
        steps in prop::collection::vec((0..2usize, 0..2usize, step()), 1..70),
    ) {
        let rig = Rig::simulated(seed);
        let layout = if recurrent { hybrid(rig.device()) } else { dense(rig.device()) };
        let host = if roomy { 4096 } else { host };
        let cache = sized(&layout, device, host).tenant_share(share).eviction(policy).write_ahead(seed / 2 * 1024).build().unwrap();
        let load = |model: usize| cache.load_model(Model::new(model.to_string())).unwrap();
        let (mut engine, mut models, mut leases) = (Engine::new(&layout), [load(0), load(1)], Vec::new());
        // For each model and tenant: what its state is salted with, and the positions it has stored.
        let mut owners = HashMap::<(usize, usize), (u64, HashSet<Vec<u32>>)>::new();
        for (salt, (model, tenant, step)) in (0..).zip(steps) {
            let scope = models[model].tenant(tenant.to_string());
            let (salt, stored) = owners.entry((model, tenant)).or_insert((salt, HashSet::new()));
            engine.salt = *salt;
            match step {
                Step::Store(tokens) => {
                    engine.store(&cache, &scope, &tokens);
                    let ends = (1..=tokens.len()).filter(|&end| if recurrent { end == tokens.len() } else { end % PAGE == 0 });
                    stored.extend(ends.map(|end| tokens[..end].to_vec()));
                }
                Step::Restore(tokens) => {
                    let best = (1..=tokens.len()).rfind(|&end| stored.contains(&tokens[..end])).unwrap_or(0);
                    let hit = engine.hit(&cache, &scope, &tokens);
                    prop_assert!(hit == best || !roomy && (hit == 0 || stored.contains(&tokens[..hit])));
                }
                Step::Lease(tokens) => leases.push(((model, tenant), *salt, cache.lookup(&scope, &tokens).unwrap(), tokens)),
                Step::Release => if let Some((owner, salt, mut lease, tokens)) = leases.pop() {
                    let current = owners.get(&owner).is_some_and(|(now, _)| *now == salt);
                    let (leased, streams) = (lease.tokens(), engine.streams.clone());
                    engine.salt = salt;
                    let hit = lease.restore_and_wait(&engine.state(), streams).unwrap().tokens();
                    assert!(hit == if current { leased } else { 0 } && engine.holds(&tokens, hit));
                },
                Step::Finish(tokens) => cache.hint_finished(&scope, &tokens).unwrap(),
                Step::Keep(tokens) => cache.hint_keep(&scope, &tokens, std::time::Duration::MAX).unwrap(),
                Step::Reclaim => _ = (cache.regrow(512).unwrap(), cache.reclaim(700).unwrap()),
                Step::Purge => {
                    cache.purge(&tenant.to_string()).unwrap();
                    owners.retain(|owner, _| owner.1 != tenant);
                }
                Step::Reload => {
                    models[model] = load(model);
                    owners.retain(|owner, _| owner.0 != model);
                }
            }
            let stats = cache.stats();
            prop_assert_eq!((cache.check_books(), stats.checksum_failures), (0, 0));
            for (&tier, &bytes) in stats.tenants.values().flatten().filter(|_| share < 1.0) {
                assert!(bytes as f64 <= share * (256 * if tier == Tier::Device { device } else { host }) as f64);
            }
        }
        drop(leases);
        assert_idle(&cache);
        cache.clear();
        prop_assert_eq!(cache.stats().device.used_bytes + cache.stats().host.used_bytes, 0);
    }

    #[test]
    fn overlapping_paged_requests_never_see_a_wrong_byte_or_lose_a_block(
        (seed, recurrent, policy) in (0..4u64, any::<bool>(), policy()),
        (blocks, host, share) in (1..24usize, 0..30u64, prop::sample::select(vec![0.3, 1.0])),
        steps in prop::collection::vec((0..8u8, prompt()), 1..40),
    ) {
        let rig = Rig::simulated(seed);
        let layout = if recurrent { hybrid(rig.device()) } else { dense(rig.device()) };
        let mut engine = PagedEngine::new(&layout, blocks, |builder| builder.host_budget(host * 256).tenant_share(share).eviction(policy));
        let mut running = Vec::new();
        for (action, tokens) in steps {
            match (action, running.len()) {
                (0, _) => engine.cache.clear(),
                (1..=4, ..3) => {
                    engine.cache.settle().unwrap();
                    // A checkpoint that it hits in the pool takes up to five blocks more.
                    let fits = tokens.len().div_ceil(PAGE) + 5 * usize::from(recurrent) <= engine.cache.free_blocks();
                    match engine.prefill(&tokens) {
                        Ok((table, _)) => running.push((table, tokens)),
                        Err(error) => prop_assert!(!fits && matches!(error, Error::NoRoom { .. }), "{error}"),
                    }
                }
                (_, 1..) => {
                    let (mut table, tokens) = running.remove(usize::from(action) % running.len());
                    engine.model.compute(&tokens);
                    engine.publish(&mut table, &tokens[..if recurrent { tokens.len() } else { tokens.len() / 2 }]);
                    engine.publish(&mut table, &tokens);
                }
                _ => {}
            }
            engine.cache.check_books();
        }
        drop(running);
        assert_idle(&engine.cache);
        prop_assert_eq!(engine.cache.stats().checksum_failures, 0);
    }
}
