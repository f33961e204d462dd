//! Every kind of plane, over two devices.

use memra_cache::{Cache, Error, Layout, Metadata, Model, Plane, PlaneProblem, State, Tier};
use memra_core::testing::on_every_pair;
use memra_core::{DType, Device};
use memra_pinned::Arena;

use crate::engine::{Engine, and_next, assert_idle, cached, dense, hybrid, open, sized, text};

pub(crate) fn everything(devices: &[Device]) -> Layout {
    let [first, second] = devices else { panic!() };
    let planes = [
        Plane::rows("k", first, DType::BF16, 48),
        Plane::rows("v quantised", first, DType::U8, 34),
        Plane::rows("k of a peer", second, DType::BF16, 48),
        Plane::rows("latent", second, DType::F8E4M3, 72),
        Plane::rows("index/2", second, DType::F8E4M3, 9).pooled(2),
        Plane::rows("absent layer", first, DType::BF16, 0),
        Plane::rows("draft/1/0/1", second, DType::F16, 16).lookahead(1),
        Plane::rows("drafter/1/5", first, DType::F16, 8).window(5),
        Plane::state("conv", first, DType::F32),
        Plane::state("ssm", second, DType::F32),
        Plane::state("index tail", second, DType::BF16),
        Plane::state("absent state", first, DType::F32).optional(),
        Plane::state("hidden", second, DType::BF16),
        Plane::logits("logits", second, DType::F32),
    ];
    Layout::new(4, planes).unwrap()
}

pub(crate) fn engine_of_everything(layout: &Layout) -> Engine {
    let mut engine = Engine::with_state(layout, 9000);
    engine.sizes[8..].copy_from_slice(&[Some(300), Some(9000), Some(0), None, Some(62), Some(404)]);
    engine
}

on_every_pair! {
    fn every_kind_of_plane_goes_down_and_comes_back_with_its_digest(rig) {
        let layout = everything(rig.devices());
        let arena = Arena::reserve(rig.device(), 1 << 20).unwrap();
        drop(arena.lease(1 << 20).unwrap().fill(0xcc));
        let mut digests = Vec::new();
        let through_garbage = Cache::builder(&layout).host_memory(arena.lease(1 << 20).unwrap());
        for builder in [Cache::builder(&layout).host_budget(1 << 20), through_garbage] {
            let (cache, scope) = open(builder.device_budget(14 << 10));
            let (tokens, prompt) = (text(1, 15), and_next(&text(1, 15)));
            let mut digest = |tier| {
                assert_eq!(cache.probe(&scope, &prompt).unwrap().tokens_from(tier), 14);
                digests.push(cache.lookup(&scope, &prompt).unwrap().audit_digest().unwrap());
            };
            engine_of_everything(&layout).store(&cache, &scope, &tokens);
            digest(Tier::Device);
            let mut engine = engine_of_everything(&layout);
            (2..4).for_each(|name| _ = engine.store(&cache, &scope, &text(name, 15)));
            digest(Tier::Host);
            assert_eq!(engine.restore(&cache, &scope, &prompt).tokens_from(Tier::Host), 14);
            digest(Tier::Device);
            assert_eq!(engine.restore(&cache, &scope, &prompt).tokens_from(Tier::Device), 14);
            assert_idle(&cache);
        }
        assert!(digests.iter().all(|digest| *digest == digests[0]));
    }

    fn one_flipped_bit_in_any_plane_of_either_shard_is_caught(rig) {
        let layout = everything(rig.devices());
        let mut engine = engine_of_everything(&layout);
        let mut flipped = 0;
        for (device, host) in [(1 << 20, 0), (0, 1 << 20)] {
            let (cache, scope) = open(Cache::builder(&layout).device_budget(device).host_budget(host));
            for (entry, plane) in [0, 1].into_iter().flat_map(|entry| (0..14).map(move |plane| (entry, plane))) {
                engine.store(&cache, &scope, &text(1, 8));
                if cache.lookup(&scope, &text(1, 9)).unwrap().flip_bit(entry, plane).unwrap() {
                    let before = cache.stats().checksum_failures;
                    assert_eq!(engine.restore(&cache, &scope, &text(1, 9)).tokens(), 0);
                    assert_eq!((cache.stats().checksum_failures - before, cached(&cache, &scope, &text(1, 8))), (1, (0, 0)));
                    flipped += 1;
                }
            }
        }
        assert_eq!(flipped, 2 * (6 + 11));
    }

    fn long_hits_of_many_planes_come_back_from_the_device_and_from_the_host(rig) {
        let plane = |number: usize| Plane::rows(format!("p{number}"), &rig.devices()[number % 2], DType::U8, if number < 70 { 64 } else { 3 });
        let dense = Layout::new(4, (0..74).map(plane)).unwrap();
        // With a state plane, a page takes several frames.
        for layout in [dense.with_planes([Plane::state("ssm", rig.device(), DType::U8)]).unwrap(), dense] {
            let (cache, scope) = open(sized(&layout, 50, 200));
            let mut engine = Engine::new(&layout);
            for (name, tokens) in [(1, 240), (2, 12), (3, 200), (1, 240), (4, 160)] {
                engine.store(&cache, &scope, &text(name, tokens));
                assert_eq!(Engine::new(&layout).hit(&cache, &scope, &text(name, tokens)), tokens);
            }
            cache.demote().unwrap();
            assert_eq!(engine.hit(&cache, &scope, &text(4, 160)), 160);
        }
    }

    fn one_shard_failing_shortens_the_hit_for_all(rig) {
        let planes = rig.devices().iter().zip(["a", "b"]).map(|(device, name)| Plane::rows(name, device, DType::U8, 64));
        let layout = Layout::new(4, planes).unwrap();
        let builder = Cache::builder(&layout).device_budget(1 << 20).device_budget_on(&rig.devices()[1], 512);
        let ((cache, scope), mut engine) = (open(builder.host_budget(1 << 20)), Engine::new(&layout));
        engine.store(&cache, &scope, &text(1, 16));
        assert_eq!(cached(&cache, &scope, &text(1, 16)), (8, 8), "the tighter budget decides");
        assert!(cache.lookup(&scope, &text(1, 17)).unwrap().flip_bit(2, 1).unwrap());
        assert_eq!(engine.hit(&cache, &scope, &text(1, 16)), 8);

        let on_the_other = engine.roots[1].view_mut(DType::U8, &[16, 64]).unwrap();
        let refused = State::new(&layout).bind(0, on_the_other);
        assert!(matches!(refused, Err(Error::Plane { problem: PlaneProblem::Device { .. }, .. })));
        let one_stream = engine.streams[0].clone();
        let refused = cache.lookup(&scope, &text(1, 17)).unwrap().restore(&engine.state(), one_stream);
        assert!(matches!(refused, Err(Error::NoStream(device)) if device == rig.devices()[1].id()));
        assert_eq!(engine.hit(&cache, &scope, &text(1, 16)), 8);
    }
}

#[test]
fn ranks_with_a_cache_each_agree_on_a_length() {
    for (layout, agreed) in [(dense as fn(&_) -> _, 12), (hybrid, 5)] {
        let layout = layout(&Device::cpu());
        let mut engine = Engine::new(&layout);
        let mut leases = [(0, [5, 9, 20]), (1, [5, 11, 13])].map(|(rank, lengths)| {
            let cache = sized(&layout, 64, 0).build().unwrap();
            let scope = cache.load_model(Model::new("model").with_rank(rank)).unwrap();
            let _ = lengths.map(|len| engine.store(&cache, &scope, &text(1, len)));
            cache.lookup(&scope, &text(1, 30)).unwrap()
        });
        while leases[0].tokens() != leases[1].tokens() {
            let least = leases[0].tokens().min(leases[1].tokens());
            let _ = leases.each_mut().map(|lease| lease.truncate(least));
        }
        for mut lease in leases {
            engine.scribble();
            let streams = engine.streams.clone();
            assert_eq!(lease.restore_and_wait(&engine.state(), streams).unwrap().tokens(), agreed);
            assert!(engine.holds(&text(1, 30), agreed));
        }
    }
}

#[test]
fn the_digest_covers_everything_that_makes_up_an_entry() {
    let digest = |change: &str| {
        let [first, second] = [(); 2].map(|()| Device::separate_cpu());
        let rows =
            Plane::rows("k", &first, if change == "layout" { DType::I8 } else { DType::U8 }, 4);
        let state =
            Plane::state("s", if change == "placement" { &first } else { &second }, DType::U8)
                .optional();
        let layout = Layout::new(4, [rows, state, Plane::state("t", &first, DType::U8)]).unwrap();
        let ((cache, scope), mut engine) =
            (open(Cache::builder(&layout).host_budget(1 << 20)), Engine::new(&layout));
        let scope = match change {
            "scope" => scope.tenant("other"),
            "binding" => scope.media(5, "image"),
            _ => scope,
        };
        engine.sizes[1] = (change != "presence").then_some(0);
        engine.scribble();
        if change == "bits" {
            engine.write(2, &[0]);
        }
        let tokens = text(u32::from(change == "tokens"), 6 + usize::from(change == "position"));
        let (streams, mut state) = (engine.streams.clone(), engine.state());
        state.set_metadata(
            Metadata::new().with("floor", if change == "metadata" { -0.0 } else { 0.0 }).unwrap(),
        );
        cache.store(&scope, &tokens, &state, streams).unwrap().wait().unwrap();
        cache.lookup(&scope, &and_next(&tokens)).unwrap().audit_digest().unwrap()
    };
    let changes = [
        "",
        "scope",
        "binding",
        "layout",
        "placement",
        "position",
        "tokens",
        "metadata",
        "presence",
        "bits",
    ];
    assert_eq!(std::collections::HashSet::from(changes.map(digest)).len(), changes.len());
    assert_eq!(digest(""), digest(""));
}
