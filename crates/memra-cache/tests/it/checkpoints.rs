//! State that is true at one position only.

use memra_cache::{Cache, Error, Layout, Metadata, Plane, PlaneProblem, Tier, Value};
use memra_core::testing::on_every_backend;
use memra_core::{DType, Device};

use crate::engine::{Engine, and_next, assert_idle, cached, dense, hybrid, open, sized, text};

on_every_backend! {
    fn a_hit_is_the_deepest_checkpoint_within_the_match(rig) {
        let layout = hybrid(rig.device());
        let ((cache, scope), mut engine) = (open(sized(&layout, 12, 64)), Engine::new(&layout));
        let _ = [3, 8, 13, 14, 30].map(|len| engine.store(&cache, &scope, &text(1, len)));
        for (shared, hit, matched) in [(2, 0, 0), (3, 3, 0), (12, 8, 12), (13, 13, 12), (29, 14, 28), (40, 30, 28)] {
            let prompt = [text(1, shared), text(2, 9)].concat();
            assert_eq!(cache.lookup(&scope, &prompt).unwrap().matched_tokens(), matched);
            assert_eq!(engine.restore(&cache, &scope, &prompt).tokens(), hit);
        }
        assert_eq!(engine.restore(&cache, &scope, &text(1, 30)).tokens(), 14, "no token is applied twice");
        assert_idle(&cache);
    }

    fn a_checkpoint_that_fails_its_check_falls_back_to_an_earlier_one(rig) {
        // The last checkpoint itself, then a page that two checkpoints rest on.
        for (entry, plane, hit) in [(4, 2, 13), (2, 0, 6)] {
            let layout = hybrid(rig.device());
            let ((cache, scope), mut engine) = (open(sized(&layout, 0, 64)), Engine::new(&layout));
            let _ = [6, 13, 19].map(|len| engine.store(&cache, &scope, &text(1, len)));
            assert!(cache.lookup(&scope, &text(1, 20)).unwrap().flip_bit(entry, plane).unwrap());
            let restored = engine.restore(&cache, &scope, &text(1, 20));
            assert_eq!((restored.tokens(), restored.failed(), cache.stats().checksum_failures), (hit, true, 1));
        }
    }

    fn a_prompt_with_stored_logits_hits_whole(rig) {
        for base in [dense, hybrid] {
            let layout = base(rig.device()).with_planes([Plane::logits("logits", rig.device(), DType::F32)]).unwrap();
            let ((cache, scope), mut engine) = (open(sized(&layout, 0, 64)), Engine::new(&layout));
            let (logits, stream) = (layout.planes().len() - 1, engine.streams[0].clone());
            engine.sizes[logits] = None;
            engine.store(&cache, &scope, &text(1, 10));
            let without = if layout.needs_checkpoint() { 0 } else { 8 };
            assert_eq!(engine.restore(&cache, &scope, &text(1, 10)).tokens(), without);

            engine.sizes[logits] = Some(400);
            engine.store(&cache, &scope, &text(1, 10));
            assert_eq!(engine.restore(&cache, &scope, &text(1, 10)).tokens(), 10);
            engine.sizes[logits] = None;
            assert_eq!(engine.hit(&cache, &scope, &text(1, 10)), 10, "a longer prompt does not need them");
            let unbound = cache.lookup(&scope, &text(1, 10)).unwrap().restore(&engine.state(), stream);
            assert!(matches!(unbound, Err(Error::Plane { problem: PlaneProblem::Unbound, .. })));
        }
    }

    fn a_draft_row_that_saw_another_token_is_not_reused(rig) {
        let draft = Plane::rows("draft/1/0/1", rig.device(), DType::F16, 8).lookahead(1);
        let layout = dense(rig.device()).with_planes([draft]).unwrap();
        let ((cache, scope), mut engine) = (open(sized(&layout, 16, 0)), Engine::new(&layout));
        let [first, second] = [2, 3].map(|name| [text(1, 8), text(name, 9)].concat());
        assert_eq!(engine.store(&cache, &scope, &first).tokens(), 16);
        assert_eq!(engine.restore(&cache, &scope, &second).tokens(), 4);
        engine.store(&cache, &scope, &second);
        assert_eq!([&first, &second].map(|prompt| engine.restore(&cache, &scope, prompt).tokens()), [16, 16]);
    }

    fn a_parked_request_resumes_with_its_partial_page(rig) {
        for layout in [dense, hybrid].map(|layout| layout(rig.device())) {
            let ((cache, scope), mut engine) = (open(sized(&layout, 64, 8)), Engine::new(&layout));
            let (tokens, stream) = (text(1, 11), engine.streams[0].clone());
            engine.compute(&tokens);
            let mut parked = cache.park(&scope, 11, &engine.state(), &stream).unwrap().wait().unwrap();
            assert_eq!(cached(&cache, &scope, &tokens), (0, 0));
            let no_room = cache.park(&scope, 40, &engine.state(), &stream);
            assert!(matches!(no_room, Err(Error::NoRoom { tier: Tier::Host, .. })));
            (2..9).for_each(|name| _ = engine.store(&cache, &scope, &text(name, 100)));

            let restored = parked.restore_and_wait(&engine.state(), &stream).unwrap();
            assert!(restored.tokens_from(Tier::Host) == 11 && engine.holds(&tokens, 11));
            cache.clear();
            drop(parked);
            assert_idle(&cache);
            assert_eq!(cache.stats().host.used_bytes, 0);
        }
    }

    fn a_large_checkpoint_fits_in_fragments_and_evicts_only_what_it_needs(rig) {
        let layout = hybrid(rig.device());
        let (cache, scope) = open(sized(&layout, 0, 200));
        let (mut small, mut large) = (Engine::with_state(&layout, 200), Engine::with_state(&layout, 20_000));
        (0..100).for_each(|name| _ = small.store(&cache, &scope.tenant((name % 2).to_string()), &text(name, 4)));
        cache.purge("0").unwrap();
        assert!(large.store(&cache, &scope, &text(500, 4)).has_checkpoint());
        assert_eq!((large.hit(&cache, &scope, &text(500, 4)), cache.stats().host.evictions), (4, 0));

        let before = cache.stats().host;
        assert_eq!(Engine::with_state(&layout, 60_000).store(&cache, &scope, &text(501, 40)).tokens(), 0);
        assert_eq!(cache.stats().host, before, "the cache did not empty itself in vain");
    }
}

#[test]
fn a_lease_tells_the_sizes_and_metadata_before_the_restore() {
    let cpu = Device::cpu();
    let layout =
        hybrid(&cpu).with_planes([Plane::state("drafter", &cpu, DType::U8).optional()]).unwrap();
    let ((cache, scope), mut engine) = (open(sized(&layout, 64, 0)), Engine::new(&layout));
    let (stream, metadata) = (
        engine.streams[0].clone(),
        Metadata::new().with("base", -3).unwrap().with("kind", "eagle").unwrap(),
    );
    engine.sizes[2..].copy_from_slice(&[Some(600), None]);
    let mut state = engine.state();
    state.set_metadata(metadata.clone());
    cache.store(&scope, &text(1, 5), &state, &stream).unwrap().wait().unwrap();

    let mut lease = cache.lookup(&scope, &text(1, 6)).unwrap();
    let checkpoint = lease.checkpoint().unwrap();
    assert_eq!(
        (checkpoint.position(), checkpoint.plane_bytes(2), checkpoint.plane_bytes(3)),
        (5, Some(600), None)
    );
    assert_eq!((checkpoint.metadata(), metadata.get("base")), (&metadata, Some(&Value::Int(-3))));
    let wrong_size = lease.restore(&Engine::new(&layout).state(), &stream).map(drop);
    assert!(matches!(
        wrong_size,
        Err(Error::Plane { problem: PlaneProblem::Size { expected: 600, actual: 1000 }, .. })
    ));
    assert!(matches!(Metadata::new().with("big", vec![0; 1 << 20]), Err(Error::TooLarge { .. })));

    let mut forgetful = Engine::new(&layout);
    forgetful.sizes[2] = None;
    let unbound = cache.store(&scope, &text(2, 5), &forgetful.state(), &stream).map(drop);
    assert!(matches!(unbound, Err(Error::Plane { problem: PlaneProblem::Unbound, .. })));
}

#[test]
fn hits_and_checkpoints_keep_to_the_alignment() {
    for (layout, hits) in [(dense as fn(&_) -> _, [6, 12, 18]), (hybrid, [0, 12, 12])] {
        let layout = layout(&Device::cpu()).with_alignment(6).unwrap();
        let ((cache, scope), mut engine) = (open(sized(&layout, 64, 0)), Engine::new(&layout));
        let checkpoints =
            [7, 12, 20].map(|len| engine.store(&cache, &scope, &text(1, len)).has_checkpoint());
        assert_eq!(checkpoints, [false, layout.needs_checkpoint(), false]);
        assert_eq!([11, 17, 30].map(|len| engine.hit(&cache, &scope, &text(1, len))), hits);
    }
}

#[test]
fn a_checkpoint_is_evicted_apart_from_its_pages() {
    let layout = hybrid(&Device::cpu());
    let ((cache, scope), mut engine) = (open(sized(&layout, 0, 13)), Engine::new(&layout));
    let _ = [8, 16, 20].map(|len| engine.store(&cache, &scope, &text(1, len)));
    assert_eq!([8, 16, 20].map(|len| engine.hit(&cache, &scope, &text(1, len))), [0, 16, 20]);
}

#[test]
fn a_model_with_no_rows_at_all_is_cached() {
    let layout = Layout::new(4, [Plane::state("ssm", &Device::cpu(), DType::F32)]).unwrap();
    let (cache, scope) =
        open(Cache::builder(&layout).device_budget(16 << 10).host_budget(64 << 10));
    let mut engine = Engine::new(&layout);
    (0..20).for_each(|name| _ = engine.store(&cache, &scope, &text(name, 10)));
    assert_eq!(
        [0, 16, 19].map(|name| engine.restore(&cache, &scope, &and_next(&text(name, 10))).tokens()),
        [0, 10, 10]
    );
    assert_idle(&cache);
}
