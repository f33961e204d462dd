use std::collections::HashMap;
use std::time::Instant;

use memra_cache::{Change, Parent, Tier};
use memra_core::Device;

use crate::disk::on_disk;
use crate::engine::{Engine, cached, dense, open, sized, text};

#[test]
fn a_router_that_follows_the_events_knows_what_is_cached() {
    let layout = dense(&Device::cpu());
    let ((cache, scope), mut engine) =
        (open(sized(&layout, 4, 9).events(64)), Engine::new(&layout));
    let (mut rng, mut known) =
        (fastrand::Rng::with_seed(1), HashMap::<(u64, Tier), Vec<u32>>::new());
    let mut prefixes = HashMap::<u64, Vec<u32>>::new();
    for _ in 0..200 {
        let tokens = text(rng.u32(..6), rng.usize(..20));
        engine.hit(&cache, &scope.tenant("acme"), &tokens);
        engine.store(&cache, &scope.tenant("acme"), &tokens);
        let taken = cache.take_events();
        assert_eq!(taken.missed, 0);
        for event in taken.events {
            let Change::Stored { parent, tokens, .. } = event.change else {
                assert!(known.remove(&(event.id, event.tier)).is_some());
                continue;
            };
            let prefix = match parent {
                Parent::Page(id) => [&prefixes[&id], &tokens[..]].concat(),
                Parent::Scope { tenant, .. } if tenant == "acme" => tokens,
                other => panic!("{other:?}"),
            };
            prefixes.insert(event.id, prefix.clone());
            assert!(known.insert((event.id, event.tier), prefix).is_none());
        }
        let stats = cache.stats();
        assert_eq!(known.len() as u64, stats.device.entries + stats.host.entries);
        for ((_, tier), prefix) in &known {
            let (device, host) = cached(&cache, &scope.tenant("acme"), prefix);
            assert_eq!(if *tier == Tier::Device { device } else { device + host }, prefix.len());
        }
    }
}

#[test]
fn a_full_queue_loses_its_oldest_events_and_says_so() {
    let layout = dense(&Device::cpu());
    let (cache, scope) = open(sized(&layout, 16, 0).events(3));
    Engine::new(&layout).store(&cache, &scope, &text(1, 20));
    let taken = cache.take_events();
    assert_eq!((taken.events.len(), taken.missed, cache.take_events()), (3, 2, Default::default()));
}

#[test]
fn prometheus_text_keeps_a_tenants_name_as_text() {
    let layout = dense(&Device::cpu());
    let ((cache, scope), mut engine) = (open(sized(&layout, 4, 0)), Engine::new(&layout));
    let scope = scope.tenant("a\"} 1\nevil\\");
    engine.store(&cache, &scope, &text(1, 4));
    engine.hit(&cache, &scope, &text(1, 4));
    let text = cache.stats().to_prometheus();
    for line in [
        r#"memra_cache_tenant_bytes{tenant="a\"} 1\nevil\\",tier="device"} 272"#,
        r#"memra_cache_hit_tokens_total{tier="device"} 4"#,
        "# TYPE memra_cache_lookups_total counter",
        "memra_cache_lookups_total 1",
    ] {
        assert!(text.lines().any(|found| found == line), "{line}\n{text}");
    }
    assert!(text.lines().all(|line| line.starts_with("# ") || line.starts_with("memra_cache_")));
}

#[test]
fn each_kind_of_work_is_timed_and_every_sample_has_the_callers_labels() {
    let (layout, folder) = (dense(&Device::cpu()), tempfile::tempdir().unwrap());
    let ((cache, scope), mut engine) =
        (open(on_disk(&layout, folder.path(), 1 << 20)), Engine::new(&layout));
    let start = Instant::now();
    [8, 8, 12].into_iter().for_each(|len| _ = engine.store(&cache, &scope, &text(1, len)));
    cache.flush().unwrap();
    cache.clear();
    let _ = [1, 1, 1, 2].map(|name| engine.hit(&cache, &scope, &text(name, 12)));
    let (stats, latency) = (cache.stats(), cache.stats().latency);
    let histograms = [latency.lookup, latency.load, latency.restore, latency.store];
    assert_eq!(histograms.map(|histogram| histogram.count()), [4, 1, 3, 2]);
    assert!(
        histograms
            .iter()
            .all(|histogram| !histogram.sum().is_zero() && histogram.sum() < start.elapsed())
    );
    assert!(
        latency
            .load
            .buckets()
            .all(|(bound, count)| count == u64::from(latency.load.sum() <= bound))
    );

    let text = stats.to_prometheus_with(&[("model", "a\"b"), ("rank", "0")]).unwrap();
    for line in [
        "# TYPE memra_cache_load_seconds histogram",
        r#"memra_cache_lookup_seconds_bucket{model="a\"b",rank="0",le="+Inf"} 4"#,
        r#"memra_cache_store_seconds_count{model="a\"b",rank="0"} 2"#,
        r#"memra_cache_skipped_total{model="a\"b",rank="0",tier="disk",cause="behind"} 0"#,
    ] {
        assert!(text.lines().any(|found| found == line), "{line}\n{text}");
    }
    assert!(text.lines().all(|line| line.starts_with("# ") || line.contains(r#"rank="0""#)));
    for name in ["", "0th", "a b", "__name__", "tier", "rank"] {
        assert!(stats.to_prometheus_with(&[("rank", "0"), (name, "")]).is_err(), "{name}");
    }
}
