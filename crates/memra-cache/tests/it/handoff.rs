//! Exports and imports, and the files of format 1 that every later version must open.

use std::path::Path;

use memra_cache::{Cache, Error, Imported, Layout, Metadata, Model, Scope, Skip};
use memra_core::Device;
use memra_core::testing::on_every_pair;
use sha2::{Digest, Sha256};

use crate::disk::on_disk;
use crate::durability::copy_of_fixture;
use crate::engine::{Engine, and_next, assert_idle, dense, hybrid, open, sized, text};
use crate::shards::{engine_of_everything, everything};

fn exported(cache: &Cache, max_bytes: u64) -> Vec<u8> {
    let mut stream = Vec::new();
    let exported = cache.export(&mut stream, max_bytes).finish().unwrap();
    assert!(exported.bytes == stream.len() as u64 && exported.bytes <= max_bytes);
    stream
}

/// Two prompts, each of two pages and a checkpoint.
fn small_stream(layout: &Layout) -> Vec<u8> {
    let (cache, scope) = open(sized(layout, 8, 64));
    (1..=2)
        .for_each(|name| _ = Engine::with_state(layout, 40).store(&cache, &scope, &text(name, 9)));
    exported(&cache, u64::MAX)
}

/// Imports into a new cache, checks every hit, and returns how many prompts hit.
fn imported(layout: &Layout, stream: &[u8]) -> (Imported, usize) {
    let (cache, scope) = open(sized(layout, 0, 64));
    let imported = cache.import(stream).finish().unwrap();
    assert_idle(&cache);
    assert_eq!(cache.stats().host.entries, imported.entries);
    (
        imported,
        (1..=2)
            .map(|name| Engine::with_state(layout, 40).hit(&cache, &scope, &text(name, 9)) / 9)
            .sum(),
    )
}

on_every_pair! {
    fn digests_and_charges_are_the_same_after_a_handoff(rig) {
        let layout = everything(rig.devices());
        let [(old, scope), (new, new_scope)] = [30 << 10, 0].map(|device| open(Cache::builder(&layout).device_budget(device).host_budget(1 << 20)));
        let requests = [("a", text(1, 15)), ("a", text(1, 22)), ("b", text(1, 15))];
        requests.iter().for_each(|(tenant, tokens)| _ = engine_of_everything(&layout).store(&old, &scope.tenant(*tenant), tokens));
        assert_eq!(new.import(&exported(&old, u64::MAX)[..]).finish().unwrap().entries, 5 + 3 + 3);
        let describe = |cache: &Cache, scope: &Scope| requests.each_ref().map(|(tenant, tokens)| {
            let digest = cache.lookup(&scope.tenant(*tenant), tokens).unwrap().audit_digest().unwrap();
            (digest, cache.stats().tenants[*tenant].values().sum::<u64>())
        });
        assert_eq!(describe(&new, &new_scope), describe(&old, &scope));
    }
}

#[test]
fn the_hottest_go_first_and_are_what_a_cap_or_a_small_cache_keeps() {
    let layout = dense(&Device::cpu());
    let ((cache, scope), mut engine) = (open(sized(&layout, 4, 64)), Engine::new(&layout));
    (1..=6).for_each(|name| _ = engine.store(&cache, &scope, &text(name, 8)));
    cache.lookup(&scope, &text(2, 9)).unwrap();
    let whole = exported(&cache, u64::MAX);
    for (stream, pages) in [(exported(&cache, whole.len() as u64 / 3 + 53), 64), (whole, 4)] {
        let (new, scope) = open(sized(&layout, 0, pages));
        let mut import = new.import(&stream[..]);
        assert!(import.step().unwrap() && new.stats().host.entries == 1, "a step is one record");
        assert_eq!(import.finish().unwrap().entries, 4);
        assert_eq!(
            [1, 2, 3, 4, 5, 6].map(|name| engine.hit(&new, &scope, &text(name, 8))),
            [0, 8, 0, 0, 0, 8]
        );
    }
}

#[test]
fn a_stream_cut_at_any_byte_says_so_and_keeps_what_came_before() {
    let layout = hybrid(&Device::cpu());
    let (stream, mut most) = (small_stream(&layout), 0);
    for len in 0..=stream.len() {
        let (imported, _) = imported(&layout, &stream[..len]);
        assert!(
            imported.cut == (len < stream.len())
                && imported.skipped.is_empty()
                && imported.entries >= most,
            "{len}: {imported:?}"
        );
        most = imported.entries;
    }
    assert_eq!(most, 6);
}

#[test]
fn a_flipped_bit_anywhere_costs_at_most_its_own_prompt() {
    let layout = hybrid(&Device::cpu());
    let stream = small_stream(&layout);
    for byte in 0..stream.len() {
        let mut damaged = stream.clone();
        damaged[byte] ^= 1 << (byte % 8);
        let (imported, prompts) = imported(&layout, &damaged);
        assert!(imported.skipped[&Skip::Damaged] == 1 && prompts >= 1, "{byte}: {imported:?}");
    }
}

/// Rewrites the checks of the header at the start of `record`.
pub(crate) fn reseal(record: &mut [u8]) {
    let check = Sha256::digest(&record[..16]);
    record[16..20].copy_from_slice(&check[..4]);
    let size = u32::from_le_bytes(record[12..16].try_into().unwrap()) as usize;
    if (52..=record.len()).contains(&size) {
        let digest = Sha256::digest(&record[..size - 32]);
        record[size - 32..size].copy_from_slice(&digest);
    }
}

/// With its checks rewritten, a mutant reaches the fields behind them. `MEMRA_FUZZ` sets the rounds.
#[test]
fn the_parser_survives_headers_that_are_sealed_and_wrong() {
    let (layout, mut rng) = (hybrid(&Device::cpu()), fastrand::Rng::with_seed(1));
    let stream = small_stream(&layout);
    let starts: Vec<_> =
        (0..stream.len()).filter(|&at| stream[at..].starts_with(b"MEMRAREC")).collect();
    let (cache, _) = open(sized(&layout, 0, 64));
    for _ in 0..std::env::var("MEMRA_FUZZ").map_or(10_000, |rounds| rounds.parse().unwrap()) {
        let (mut mutant, start) = (stream.clone(), starts[rng.usize(..starts.len() - 1)]);
        for _ in 0..rng.usize(1..4) {
            let value =
                [0, 1, u64::MAX, 1 << rng.u32(..64), rng.u64(..)][rng.usize(..5)].to_le_bytes();
            let len = rng.usize(1..=8);
            mutant[start + rng.usize(12..230)..][..len].copy_from_slice(&value[..len]);
        }
        reseal(&mut mutant[start..]);
        assert!(matches!(cache.import(&mutant[..]).finish(), Ok(_) | Err(Error::NewerFormat(_))));
        assert_idle(&cache);
        cache.clear();
    }
}

#[test]
fn records_for_something_else_are_skipped_with_the_reason_and_leak_nothing() {
    let layout = hybrid(&Device::cpu());
    let mut stream = small_stream(&layout);
    for (builder, fingerprint, reason, count) in [
        (sized(&dense(&Device::cpu()), 0, 64), "weights", Skip::OtherLayout, 6),
        (sized(&layout, 0, 64), "other weights", Skip::OtherModel, 6),
        (sized(&layout, 0, 64).tenant_share(0.0), "weights", Skip::NoRoom, 2),
    ] {
        let cache = builder.build().unwrap();
        let _scope = cache.load_model(Model::new("model").with_fingerprint(fingerprint)).unwrap();
        assert_eq!(
            (
                cache.import(&stream[..]).finish().unwrap().skipped[&reason],
                cache.stats().host.used_bytes
            ),
            (count, 0)
        );
    }
    let (cache, _) = open(sized(&layout, 0, 64));
    cache.import(&stream[..]).finish().unwrap();
    assert_eq!(cache.import(&stream[..]).finish().unwrap().skipped, [(Skip::Present, 6)].into());
    stream[8] = 3;
    reseal(&mut stream);
    assert!(cache.import(&stream[..]).finish().unwrap_err().to_string().contains("format 3"));

    let nameless = cache.load_model(Model::new("model")).unwrap();
    Engine::new(&layout).store(&cache, &nameless, &text(1, 9));
    let exported = cache.export(std::io::sink(), u64::MAX).finish().unwrap();
    assert_eq!((exported.entries, exported.unfingerprinted), (0, 1));
}

/// Never regenerate these: they stand for what users have stored.
#[test]
fn the_fixtures_of_format_1_open() {
    const DIGEST: &str = "16c04f9df21eb02338d3fe786d96cea4f072f9592554352fffe59c266bdccdc3";
    let fixtures = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/format-1");
    let layout = everything(&[Device::cpu(), Device::separate_cpu()]);
    let lease = |cache: &Cache, scope: &Scope| {
        cache
            .lookup(
                &scope.tenant("acme").namespace("chat").media(5, "image"),
                &and_next(&text(1, 11)),
            )
            .unwrap()
    };
    let copy = copy_of_fixture("format-1");
    let (from_disk, from_stream) = (
        open(on_disk(&layout, copy.path(), 1 << 20)),
        open(Cache::builder(&layout).host_budget(1 << 20)),
    );
    from_stream.0.import(std::fs::File::open(fixtures.join("handoff")).unwrap()).finish().unwrap();
    for lease in [from_disk, from_stream].map(|(cache, scope)| lease(&cache, &scope)) {
        assert_eq!(
            (lease.tokens(), lease.audit_digest().unwrap().to_string()),
            (10, DIGEST.to_owned())
        );
        assert_eq!(lease.checkpoint().unwrap().metadata(), &metadata());
    }
}

fn metadata() -> Metadata {
    let numbers = Metadata::new().with("base", -7).unwrap().with("scale", 0.5).unwrap();
    numbers.with("kind", "eagle").unwrap().with("raw", vec![0, 255]).unwrap()
}
