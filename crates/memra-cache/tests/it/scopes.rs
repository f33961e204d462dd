//! Who may see what, and how much each may have.

use memra_cache::{Error, Model, Tier};
use memra_core::Device;
use memra_core::testing::on_every_backend;

use crate::engine::{Engine, assert_idle, cached, dense, hybrid, open, sized, text};

on_every_backend! {
    fn nothing_from_before_a_reload_is_served_stores_in_flight_included(rig) {
        let layout = dense(rig.device());
        let ((cache, old), mut engine) = (open(sized(&layout, 2, 16)), Engine::new(&layout));
        let other = cache.load_model(Model::new("other")).unwrap();
        engine.store(&cache, &other, &text(1, 4));
        engine.store(&cache, &old, &text(1, 16));
        let (mut lease, stream) = (cache.lookup(&old, &text(1, 17)).unwrap(), engine.streams[0].clone());
        let in_flight = cache.store(&old, &text(2, 16), &engine.state(), &stream).unwrap();

        let new = cache.load_model(Model::new("model").with_fingerprint("weights")).unwrap();
        assert_eq!(in_flight.wait().unwrap().tokens(), 0);
        assert_eq!(lease.restore_and_wait(&engine.state(), &stream).unwrap().tokens(), 0);
        assert_eq!(engine.store(&cache, &old, &text(3, 16)).tokens(), 0);
        assert!(matches!(cache.park(&old, 1, &engine.state(), &stream), Err(Error::Stale)));
        assert!((1..=3).all(|name| engine.hit(&cache, &new, &text(name, 16)) == 0));
        engine.store(&cache, &new, &text(4, 4));
        assert_eq!([&old, &new].map(|scope| engine.hit(&cache, scope, &text(4, 4))), [0, 4]);
        assert_idle(&cache);
        let stats = cache.stats();
        assert_eq!((stats.device.entries + stats.host.entries, stats.refusals.stale), (2, 2));
    }
}

#[test]
fn scopes_that_differ_only_in_where_a_value_sits_share_nothing() {
    let layout = dense(&Device::cpu());
    let (cache, mut engine) = (sized(&layout, 64, 0).build().unwrap(), Engine::new(&layout));
    let fields = [
        ["ab", "", "c", ""],
        ["a", "", "bc", ""],
        ["a", "", "b", "c"],
        ["a", "", "", "bc"],
        ["a", "", "b/", "c"],
        ["a", "", "b", "/c"],
        ["a", "", "b\0", "c"],
        ["a", "", "b", "\0c"],
        ["", "a", "b", "c"],
        ["", "a", "c", "b"],
    ];
    let mut models = std::collections::HashMap::new();
    let mut scopes = Vec::from(fields.map(|[name, fingerprint, tenant, namespace]| {
        let model = models.entry(name).or_insert_with(|| {
            cache.load_model(Model::new(name).with_fingerprint(fingerprint)).unwrap()
        });
        model.tenant(tenant).namespace(namespace)
    }));
    scopes.extend([
        scopes[0].clone().adapter(0, "x"),
        scopes[0].clone().media(0, "x"),
        scopes[0].clone().media(1, "x"),
    ]);
    for (salt, scope) in (0..).zip(&scopes) {
        engine.salt = salt;
        assert_eq!(engine.store(&cache, scope, &text(1, 4)).new_entries(), 1, "{scope:?}");
    }
    for (salt, scope) in (0..).zip(&scopes) {
        engine.salt = salt;
        assert_eq!(engine.hit(&cache, scope, &text(1, 4)), 4);
    }
}

#[test]
fn the_hit_ends_before_media_whose_digest_differs_by_a_bit() {
    for (layout, before) in [(dense as fn(&_) -> _, 8), (hybrid, 9)] {
        let layout = layout(&Device::cpu());
        let ((cache, scope), mut engine) = (open(sized(&layout, 64, 0)), Engine::new(&layout));
        let with = |image: u8| scope.clone().media(9, [image; 32]).adapter(2, "lora");
        let _ = [9, 10, 20].map(|len| engine.store(&cache, &with(0), &text(1, len)));
        let reordered = scope.clone().adapter(2, "lora").media(9, [0; 32]);
        let hits = [
            reordered,
            with(1),
            scope.clone().adapter(2, "lora"),
            scope.clone().adapter(2, "new lora"),
        ];
        assert_eq!(
            hits.map(|scope| engine.hit(&cache, &scope, &text(1, 20))),
            [20, before, before, 0]
        );
    }
}

#[test]
fn a_tenant_at_its_quota_loses_its_own_oldest_pages_and_nobody_elses() {
    let layout = dense(&Device::cpu());
    let ((cache, scope), mut engine) =
        (open(sized(&layout, 10, 20).tenant_share(0.45)), Engine::new(&layout));
    let [quiet, talker] = ["quiet", "talker"].map(|name| scope.tenant(name));
    engine.store(&cache, &quiet, &text(0, 40));
    for name in 1..=30 {
        assert_eq!(engine.store(&cache, &talker, &text(name, 8)).tokens(), 8);
    }
    assert_eq!(cached(&cache, &quiet, &text(0, 40)), (16, 24));
    assert_eq!(
        [24, 25, 30].map(|name| cached(&cache, &talker, &text(name, 8))),
        [(0, 0), (0, 8), (8, 0)]
    );
    let charged = layout.page_bytes() + 4 * 4;
    assert_eq!(
        cache.stats().tenants["talker"],
        [(Tier::Device, 4 * charged), (Tier::Host, 8 * charged)].into()
    );

    assert_eq!(engine.store(&cache, &talker, &text(31, 100)).tokens(), 48);
    cache.set_tenant_share("talker", 0.0).unwrap();
    assert_eq!(
        (engine.store(&cache, &talker, &text(32, 8)).tokens(), cache.stats().refusals.quota),
        (0, 2)
    );
    assert!(cache.set_tenant_share("talker", f64::NAN).is_err());

    cache.purge("talker").unwrap();
    assert_eq!(cache.stats().tenants.keys().collect::<Vec<_>>(), ["quiet"]);
    assert_eq!(engine.hit(&cache, &quiet, &text(0, 40)), 40);
}

#[test]
fn another_caches_scope_or_lease_and_an_endless_name_are_refused() {
    let layout = dense(&Device::cpu());
    let [(cache, scope), (other, foreign)] = [(); 2].map(|()| open(sized(&layout, 1, 0)));
    assert!(matches!(cache.lookup(&foreign, &[]), Err(Error::Foreign("scope"))));
    let added =
        cache.batch().add(&mut other.lookup(&foreign, &[]).unwrap(), memra_cache::Place::NONE);
    assert!(matches!(added, Err(Error::Foreign("lease"))));
    assert!(matches!(
        cache.lookup(&scope.tenant("x".repeat(5000)), &[]),
        Err(Error::TooLarge { .. })
    ));
}
