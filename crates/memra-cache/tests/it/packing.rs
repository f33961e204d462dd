//! Packed entries, through every tier.

use std::path::Path;

use memra_cache::{
    Builder, Cache, Error, Layout, Place, Plane, Pool, Scope, Skip, Tier, inspect_disk, verify_disk,
};
use memra_core::testing::{Rig, on_every_backend, on_every_pair};
use memra_core::{DType, Device};
use memra_pinned::Arena;
use memra_pinned::packing::most_bytes;
use memra_tensor::Root;
use tempfile::tempdir;

use crate::disk::files;
use crate::durability::copy_of_fixture;
use crate::engine::{Engine, and_next, assert_idle, cached, open, sized, text};
use crate::format::header_in;
use crate::handoff::reseal;
use crate::remote::{Map, from_remote};

/// Two layers of 16 KiB a page.
fn two_layers(device: &Device) -> Layout {
    Layout::new(
        4,
        [0, 1]
            .map(|layer| Plane::rows(format!("kv{layer}"), device, DType::BF16, 2048).layer(layer)),
    )
    .unwrap()
}

/// Parts of odd sizes on two devices, and a checkpoint that is large enough to pack.
fn sharded(devices: &[Device]) -> Layout {
    let [first, second] = devices else { panic!() };
    let planes = [
        Plane::rows("k", first, DType::BF16, 3000),
        Plane::rows("scales", second, DType::U8, 33).layer(1),
        Plane::rows("k of a peer", second, DType::BF16, 3000).layer(1),
        Plane::state("conv", first, DType::BF16),
        Plane::state("ssm", second, DType::BF16).layer(2),
    ];
    Layout::new(4, planes).unwrap()
}

/// An engine whose bf16 planes have few exponents, as a model's do.
fn lifelike(layout: &Layout) -> Engine {
    Engine { is_lifelike: true, ..Engine::with_state(layout, 30_002) }
}

/// Whether state of `plain` bytes that takes `stored` has shrunk as it should.
fn has_shrunk(plain: u64, stored: u64) -> bool {
    plain as f64 / stored as f64 > 1.3
}

on_every_backend! {
    fn a_full_host_tier_holds_more_than_its_budget_however_entries_reach_it(rig) {
        for (device_pages, write_ahead) in [(0, 0), (12, 0), (12, 4 << 15)] {
            let layout = two_layers(rig.device());
            let ((cache, scope), mut engine) = (open(sized(&layout, device_pages, 200).write_ahead(write_ahead)), lifelike(&layout));
            (0..50).for_each(|name| _ = engine.store(&cache, &scope, &text(name, 32)));
            assert_idle(&cache);
            let host = cache.stats().host;
            assert!(has_shrunk(host.plain_bytes, host.capacity_bytes), "{host:?}");
            assert!(cache.stats().tenants[""][&Tier::Host].abs_diff(host.used_bytes) < host.used_bytes / 100);
            assert!((30..50).all(|name| engine.hit(&cache, &scope, &text(name, 32)) == 32));
            assert_idle(&cache);
        }
    }

    fn noise_takes_at_most_a_hundredth_more_and_the_option_turns_packing_off(rig) {
        let layout = two_layers(rig.device());
        for (mut engine, configure, most) in [(Engine::new(&layout), (|builder| builder) as fn(Builder) -> _, 1.01), (lifelike(&layout), |builder| builder.packing(false), 1.0)] {
            let (cache, scope) = open(configure(sized(&layout, 0, 64)));
            engine.store(&cache, &scope, &text(1, 64));
            let host = cache.stats().host;
            assert!((1.0..=most).contains(&(host.used_bytes as f64 / host.plain_bytes as f64)));
            assert_eq!(engine.hit(&cache, &scope, &text(1, 64)), 64);
        }
    }

    fn a_quota_goes_by_stored_bytes(rig) {
        let layout = two_layers(rig.device());
        let ((cache, scope), mut engine) = (open(sized(&layout, 0, 200).tenant_share(0.25)), lifelike(&layout));
        (0..100).for_each(|name| _ = engine.store(&cache, &scope, &text(name, 4)));
        let host = cache.stats().host;
        assert!(host.used_bytes <= host.capacity_bytes / 4 && has_shrunk(host.plain_bytes, host.capacity_bytes / 4));
        assert_idle(&cache);
    }

    fn each_layer_of_a_packed_hit_is_there_when_it_is_signalled(rig) {
        for device_pages in [0, 2, 8] {
            let layout = two_layers(rig.device());
            let ((cache, scope), mut engine) = (open(sized(&layout, device_pages, 32)), lifelike(&layout));
            engine.store(&cache, &scope, &text(1, 16));
            cache.demote().unwrap();
            engine.scribble();
            let (copies, compute) = (engine.streams[0].clone(), rig.device().stream().unwrap());
            let (state, mut batch) = (engine.state(), cache.batch());
            batch.add(&mut cache.lookup(&scope, &text(1, 17)).unwrap(), &state).unwrap();
            let (layers, ticket) = batch.launch_by_layer(&copies).unwrap();
            drop(state);
            for layer in 0..2 {
                let (expected, _) = engine.expected(layer, &text(1, 16), 16);
                let seen = Root::alloc(rig.device(), expected.len()).unwrap();
                let [from, to] = [&engine.roots[layer], &seen].map(|root| root.view(DType::U8, &[expected.len()]).unwrap());
                layers.wait(layer, &compute).unwrap();
                unsafe { compute.copy(to.address(), from.address(), expected.len()).unwrap() };
                assert!(to.download::<u8>(&compute).unwrap() == expected);
            }
            assert_eq!(ticket.wait().unwrap()[0].tokens_from(Tier::Host), 16);
        }
    }

    fn a_pools_blocks_are_packed_on_the_way_down_and_come_back(rig) {
        let (layout, stream) = (two_layers(rig.device()), rig.device().stream().unwrap());
        let mut roots = [(); 2].map(|()| Root::alloc(rig.device(), 8 << 14).unwrap());
        let views = roots.iter_mut().map(|root| root.view_mut(DType::U8, &[8, 1 << 14]).unwrap());
        let pool = unsafe { Pool::register(&layout, views) }.unwrap();
        let ((cache, scope), model) = (open(Cache::builder(&layout).pool(pool).host_budget(64 << 15)), lifelike(&layout));
        for (name, hit) in [(1, 0), (2, 0), (3, 0), (1, 24), (2, 24)] {
            let tokens = text(name, 25);
            let (mut table, restored) = cache.lookup(&scope, &tokens).unwrap().into_table(Place::NONE, &stream).unwrap();
            assert_eq!(restored.wait().unwrap().tokens(), hit);
            table.grow(25, &stream).unwrap();
            for (plane, root) in roots.iter_mut().enumerate() {
                for (&block, bytes) in table.blocks().iter().zip(model.expected(plane, &tokens, 24).0.chunks(1 << 14)) {
                    let mut view = root.view_mut(DType::U8, &[8, 1 << 14]).unwrap().select(0, block as usize).unwrap();
                    match hit {
                        0 => view.upload(bytes, &stream).unwrap(),
                        _ => assert!(view.as_view().download::<u8>(&stream).unwrap() == bytes),
                    }
                }
            }
            table.publish(&tokens, Place::NONE, &stream).unwrap().wait().unwrap();
            drop(table);
            cache.settle().unwrap();
        }
        assert_idle(&cache);
        assert!(has_shrunk(cache.stats().host.plain_bytes, cache.stats().host.used_bytes));
    }

    fn a_damaged_packed_page_ends_the_hit_before_it(rig) {
        for device_pages in [0, 8] {
            let layout = two_layers(rig.device());
            let ((cache, scope), mut engine) = (open(sized(&layout, device_pages, 32)), lifelike(&layout));
            engine.store(&cache, &scope, &text(1, 16));
            cache.demote().unwrap();
            assert!(cache.lookup(&scope, &text(1, 17)).unwrap().flip_bit(2, 1).unwrap());
            assert_eq!((engine.hit(&cache, &scope, &text(1, 16)), cache.stats().checksum_failures), (8, 1));
            assert_idle(&cache);
        }
    }

    fn threads_share_a_small_cache_that_packs_and_spills(rig) {
        let (layout, folder) = (two_layers(rig.device()), tempdir().unwrap());
        let (cache, scope) = open(sized(&layout, 16, 32).write_ahead(4 << 15).disk(folder.path(), 2 << 20));
        let work = |thread: u64| {
            let (mut rng, mut engine) = (fastrand::Rng::with_seed(thread), lifelike(&layout));
            for _ in 0..60 {
                // One tenant's state shrinks and the other's does not.
                engine.salt = rng.u64(..2);
                engine.is_lifelike = engine.salt == 0;
                let scope = scope.tenant(engine.salt.to_string());
                let tokens = [text(rng.u32(..3), 8), text(rng.u32(3..9), 4 * rng.usize(..5))].concat();
                match rng.u8(..40) {
                    0 => cache.purge(&engine.salt.to_string()).unwrap(),
                    1 => cache.demote().unwrap(),
                    _ => _ = (engine.hit(&cache, &scope, &tokens), engine.store(&cache, &scope, &tokens)),
                }
                cache.check_books();
            }
        };
        std::thread::scope(|threads| (0..4).for_each(|thread| _ = threads.spawn(move || work(thread))));
        assert_idle(&cache);
        let stats = cache.stats();
        assert!(stats.host.hits > 0 && stats.disk.hits > 0 && stats.checksum_failures == 0, "{stats:?}");
        assert_eq!(verify_disk(folder.path()).unwrap().damaged, [].into());
    }
}

on_every_pair! {
    fn every_lower_tier_gains_the_room_and_a_cache_that_does_not_pack_reads_it(rig) {
        let (layout, tokens) = (sharded(rig.devices()), text(1, 18));
        for device_pages in [0, 64] {
            let (folder, map, mut stream, mut engine) = (tempdir().unwrap(), Map::default(), Vec::new(), lifelike(&layout));
            let builder = || sized(&layout, device_pages, 64);
            let (cache, scope) = open(builder().disk(folder.path(), 1 << 30).remote(map.clone()));
            engine.store(&cache, &scope, &tokens);
            let digest = |(cache, scope): (&Cache, &Scope)| cache.lookup(scope, &and_next(&tokens)).unwrap().audit_digest().unwrap();
            let expected = digest((&cache, &scope));
            cache.flush().unwrap();
            let exported = cache.export(&mut stream, u64::MAX).finish().unwrap();
            let (stats, report) = (cache.stats(), verify_disk(folder.path()).unwrap());
            assert_eq!((report.plain_bytes, report.damaged.len()), (stats.disk.plain_bytes, 0));
            for stored in [report.bytes["model"][""], stats.remote.written_bytes, exported.bytes] {
                assert!(has_shrunk(report.plain_bytes, stored), "{stored} of {}", report.plain_bytes);
            }
            drop(cache);

            for configure in [(|builder| builder) as fn(Builder) -> _, |builder| builder.packing(false)] {
                let caches = [builder().disk(folder.path(), 1 << 30), builder().remote(map.clone()), builder()].map(configure).map(open);
                assert_eq!(from_remote(&mut engine, (&caches[1].0, &caches[1].1), &tokens), 18);
                assert_eq!(caches[2].0.import(&stream[..]).finish().unwrap().entries, 5);
                for (cache, scope) in &caches {
                    assert_eq!((digest((cache, scope)), engine.hit(cache, scope, &tokens)), (expected, 18));
                    cache.demote().unwrap();
                    assert_eq!((cached(cache, scope, &tokens), engine.hit(cache, scope, &tokens)), ((0, 18), 18));
                    assert_idle(cache);
                }
            }
        }
    }

    fn a_parked_request_is_packed_and_resumes(rig) {
        let (layout, tokens) = (sharded(rig.devices()), text(1, 18));
        let ((cache, scope), mut engine) = (open(sized(&layout, 0, 64)), lifelike(&layout));
        engine.compute(&tokens);
        let streams = engine.streams.clone();
        let mut lease = cache.park(&scope, 18, &engine.state(), &streams).unwrap().wait().unwrap();
        assert!(has_shrunk(cache.stats().host.plain_bytes, cache.stats().host.used_bytes));
        engine.scribble();
        assert_eq!(lease.restore_and_wait(&engine.state(), streams).unwrap().tokens(), 18);
        assert!(engine.holds(&tokens, 18));
    }
}

#[test]
fn a_cache_that_packs_reads_plain_records() {
    let (layout, folder) = (two_layers(&Device::cpu()), tempdir().unwrap());
    for (packs, tokens, hit) in [(false, 16, 0), (true, 32, 16), (false, 32, 32)] {
        let (cache, scope) =
            open(sized(&layout, 0, 64).packing(packs).disk(folder.path(), 1 << 30));
        assert_eq!(lifelike(&layout).hit(&cache, &scope, &text(1, tokens)), hit);
        lifelike(&layout).store(&cache, &scope, &text(1, tokens));
        cache.flush().unwrap();
        assert_idle(&cache);
    }
}

/// One page's handoff.
fn exported(packs: bool) -> Vec<u8> {
    let (layout, mut stream) = (two_layers(&Device::cpu()), Vec::new());
    let (cache, scope) = open(sized(&layout, 0, 64).packing(packs));
    lifelike(&layout).store(&cache, &scope, &text(1, 4));
    cache.export(&mut stream, u64::MAX).finish().unwrap();
    stream
}

fn header_size(record: &[u8]) -> usize {
    u32::from_le_bytes(record[12..16].try_into().unwrap()) as usize
}

#[test]
fn a_packed_record_is_the_plain_one_with_the_documented_changes() {
    let (plain, mut payload) = (exported(false), Vec::new());
    let (header, rest) = plain.split_at(header_size(&plain));
    let (bytes, end) = rest.split_at(32 << 10);
    memra_pinned::packing::pack(bytes, 0, &mut payload);
    let sizes = [32 << 10, payload.len() as u64].map(u64::to_le_bytes).concat();
    let fields = [&header[20..header.len() - 32], &1u32.to_le_bytes(), &sizes].concat();
    assert!(exported(true) == [&header_in(2, &fields, 1), &payload, end].concat());
}

/// `MEMRA_FUZZ` sets the rounds.
#[test]
fn a_damaged_packed_record_is_refused_whatever_it_holds() {
    let (layout, stream, mut rng) =
        (two_layers(&Device::cpu()), exported(true), fastrand::Rng::with_seed(1));
    let (caches, header) = (
        [true, false].map(|packs| open(sized(&layout, 0, 64).packing(packs))),
        header_size(&stream),
    );
    let (mut engine, mut refused) = (lifelike(&layout), 0);
    let rounds = std::env::var("MEMRA_FUZZ").map_or(2000, |rounds| rounds.parse().unwrap());
    for (cache, scope) in caches.iter().cycle().take(rounds) {
        let mut mutant = stream.clone();
        // The sizes in the header, the table of tiles, or anywhere in the payload.
        let places = [header - 52..header - 32, header..header + 64, header..stream.len() - 53];
        for _ in 0..rng.usize(1..4) {
            let place = places[rng.usize(..3)].clone();
            mutant[rng.usize(place)] ^= [rng.u8(1..), 16][rng.usize(..2)];
        }
        reseal(&mut mutant);
        match cache.import(&mutant[..]).finish() {
            Ok(imported) if imported.entries == 1 => {
                assert_eq!(engine.hit(cache, scope, &text(1, 4)), 4)
            }
            Ok(imported) => {
                refused +=
                    usize::from(imported.cut || imported.skipped.contains_key(&Skip::Damaged))
            }
            Err(error) => assert!(matches!(error, Error::NewerFormat(_))),
        }
        assert_idle(cache);
        cache.clear();
    }
    assert!(refused > rounds * 9 / 10);
}

#[test]
fn a_run_with_any_byte_changed_opens_and_gives_nothing_wrong() {
    let (layout, folder, mut rng) =
        (two_layers(&Device::cpu()), tempdir().unwrap(), fastrand::Rng::with_seed(1));
    let (build, mut engine) =
        (|| open(sized(&layout, 0, 64).disk(folder.path(), 1 << 30)), lifelike(&layout));
    let (cache, scope) = build();
    [8, 12]
        .into_iter()
        .for_each(|len| _ = (engine.store(&cache, &scope, &text(1, len)), cache.settle()));
    drop(cache);
    let file = files(folder.path()).remove(0);
    let (sound, mut shortened) = (std::fs::read(&file).unwrap(), 0);
    let headers: Vec<_> =
        (0..sound.len()).filter(|&at| sound[at..].starts_with(b"MEMRAREC")).collect();
    for _ in 0..300 {
        let (mut mutant, header) = (sound.clone(), headers[rng.usize(..headers.len())]);
        let at = [
            header + rng.usize(12..header_size(&sound[header..]) - 32),
            rng.usize(4096..sound.len()),
        ][rng.usize(..2)];
        mutant[at] ^= rng.u8(1..);
        reseal(&mut mutant[header..]);
        mutant.truncate(if rng.u8(..8) == 0 { rng.usize(..sound.len()) } else { usize::MAX });
        std::fs::write(&file, mutant).unwrap();
        verify_disk(folder.path()).unwrap();
        let (cache, scope) = build();
        shortened += usize::from(engine.hit(&cache, &scope, &text(1, 12)) < 12);
    }
    assert!(shortened > 200);
}

fn fixture_layout() -> Layout {
    sharded(&[Device::cpu(), Device::separate_cpu()])
}

/// Once this format is released, never regenerate these: they stand for what users have stored.
#[test]
fn the_fixtures_of_format_2_open() {
    const DIGEST: &str = "351999fc4e1865cbb60af7486164df4bf527e964db7e8235426ce00f5e5b0bd7";
    let (layout, copy) = (fixture_layout(), copy_of_fixture("format-2"));
    let report = inspect_disk(copy.path()).unwrap();
    assert_eq!((report.format, report.pages, report.checkpoints), (2, 2, 1));
    let handoff = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/format-2/handoff");
    let caches =
        [sized(&layout, 0, 64).disk(copy.path(), 1 << 30), sized(&layout, 0, 64)].map(open);
    caches[1].0.import(std::fs::File::open(handoff).unwrap()).finish().unwrap();
    for (cache, scope) in caches {
        let lease = cache.lookup(&scope, &text(1, 10)).unwrap();
        assert_eq!((lease.tokens(), &*lease.audit_digest().unwrap().to_string()), (9, DIGEST));
    }
}

#[test]
fn a_payloads_padding_on_disk_has_nothing_of_its_frames_earlier_contents() {
    let layout = Layout::new(4, [Plane::rows("kv", &Device::cpu(), DType::BF16, 8192)]).unwrap();
    let (arena, folder) = (Arena::reserve(&Device::cpu(), 4 << 20).unwrap(), tempdir().unwrap());
    drop(arena.lease(4 << 20).unwrap().fill(0xcc));
    let builder = Cache::builder(&layout).host_memory(arena.lease(4 << 20).unwrap());
    let (cache, scope) = open(builder.disk(folder.path(), 1 << 30));
    Engine::new(&layout).store(&cache, &scope, &text(1, 8));
    cache.flush().unwrap();
    let (file, size) =
        (std::fs::read(&files(folder.path())[0]).unwrap(), most_bytes(64 << 10) as usize);
    let padding =
        file[4096..].chunks(size.next_multiple_of(512)).take(2).flat_map(|room| &room[size..]);
    assert!(padding.copied().eq([0; 2 * 384]));
    assert_eq!(verify_disk(folder.path()).unwrap().pages, 2);
}

fn promote_in_several_batches(rig: &Rig) {
    // Enough pages for some to be sent ahead, and more bytes than one batch takes.
    const ROW: usize = 512 << 10;
    let layout = Layout::new(1, [Plane::rows("kv", rig.device(), DType::BF16, ROW / 2)]).unwrap();
    let (mut engine, tokens, stream) =
        (lifelike(&layout), text(1, 150), rig.device().stream().unwrap());
    let (cache, scope) = open(sized(&layout, 160, 160));
    engine.store(&cache, &scope, &tokens);
    cache.demote().unwrap();
    assert_eq!(engine.restore(&cache, &scope, &and_next(&tokens)).tokens_from(Tier::Host), 150);
    assert_idle(&cache);

    let (expected, mut memory) =
        (engine.read(0, 150 * ROW), Root::alloc(rig.device(), 160 * ROW).unwrap());
    let pool =
        unsafe { Pool::register(&layout, [memory.view_mut(DType::U8, &[160, ROW]).unwrap()]) }
            .unwrap();
    let (cache, scope) = open(sized(&layout, 0, 160).pool(pool));
    let admit = || {
        cache.lookup(&scope, &and_next(&tokens)).unwrap().into_table(Place::NONE, &stream).unwrap()
    };
    let (mut table, _) = admit();
    table.grow(150, &stream).unwrap();
    for (&block, row) in table.blocks().iter().zip(expected.chunks(ROW)) {
        let all = memory.view_mut(DType::U8, &[160 * ROW]).unwrap();
        all.narrow(0, block as usize * ROW, ROW).unwrap().upload(row, &stream).unwrap();
    }
    table.publish(&tokens, Place::NONE, &stream).unwrap().wait().unwrap();
    drop(table);
    cache.settle().and_then(|()| cache.demote()).unwrap();
    memory
        .view_mut(DType::U8, &[160 * ROW])
        .unwrap()
        .upload(&vec![0xee_u8; 160 * ROW], &stream)
        .unwrap();
    stream.synchronize().unwrap();
    let (table, restored) = admit();
    assert_eq!(restored.wait().unwrap().tokens_from(Tier::Host), 150);
    let held: Vec<u8> = memory.view(DType::U8, &[160 * ROW]).unwrap().download(&stream).unwrap();
    assert!(
        table
            .blocks()
            .iter()
            .zip(expected.chunks(ROW))
            .all(|(&block, row)| held[block as usize * ROW..][..ROW] == *row)
    );
    drop(table);
    assert_idle(&cache);
}

#[test]
fn a_hit_that_is_promoted_in_several_batches_comes_back_whole() {
    promote_in_several_batches(&Rig::simulated(1));
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_hit_that_is_promoted_in_several_batches_comes_back_whole() {
    promote_in_several_batches(&Rig::gpu());
}
