//! Staying warm across restarts, and surviving what happens to files.

use std::fs;
use std::io::{BufRead, BufReader};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;

use memra_cache::{Builder, Cache, Error, Layout, Model, Plane, Tier, verify_disk};
use memra_core::testing::{on_every_backend, on_every_pair};
use memra_core::{DType, Device};
use tempfile::tempdir;

use crate::engine::{Engine, and_next, assert_idle, dense, hybrid, open, sized, text};
use crate::paged::PagedEngine;
use crate::shards::{engine_of_everything, everything};

pub(crate) fn on_disk(layout: &Layout, folder: &Path, bytes: u64) -> Builder {
    Cache::builder(layout).device_budget(16 << 10).host_budget(4 << 20).disk(folder, bytes)
}

pub(crate) fn files(folder: &Path) -> Vec<PathBuf> {
    fs::read_dir(folder.join("runs")).unwrap().map(|entry| entry.unwrap().path()).collect()
}

pub(crate) fn bytes_in(folder: &Path) -> u64 {
    files(folder).iter().map(|file| file.metadata().unwrap().len().next_multiple_of(4096)).sum()
}

/// Stores four pages, each from a new cache so that it gets a file of its own.
pub(crate) fn four_pages(layout: &Layout, folder: &Path) -> Vec<PathBuf> {
    let mut found = Vec::new();
    for pages in 1..=4 {
        let (cache, scope) = open(on_disk(layout, folder, 1 << 20));
        Engine::new(layout).store(&cache, &scope, &text(1, 4 * pages));
        cache.settle().unwrap();
        found.extend(files(folder).into_iter().find(|file| !found.contains(file)));
    }
    found
}

fn flip(file: &Path, offset: usize) {
    let mut bytes = fs::read(file).unwrap();
    bytes[offset] ^= 1;
    fs::write(file, bytes).unwrap();
}

on_every_pair! {
    fn every_kind_of_plane_comes_back_from_disk_with_its_digest(rig) {
        let (layout, folder, prompt) = (everything(rig.devices()), tempdir().unwrap(), and_next(&text(1, 15)));
        let (cache, scope) = open(on_disk(&layout, folder.path(), 1 << 20));
        engine_of_everything(&layout).store(&cache, &scope, &text(1, 15));
        let digest = cache.lookup(&scope, &prompt).unwrap().audit_digest().unwrap();
        cache.flush().unwrap();
        drop(cache);

        let (cache, scope) = open(on_disk(&layout, folder.path(), 1 << 20));
        assert_eq!((cache.probe(&scope, &prompt).unwrap().tokens_from(Tier::Disk), cache.stats().host.entries), (14, 0));
        assert_eq!(engine_of_everything(&layout).restore(&cache, &scope, &prompt).tokens_from(Tier::Disk), 14);
        assert_eq!(cache.lookup(&scope, &prompt).unwrap().audit_digest().unwrap(), digest);
        assert_idle(&cache);
    }
}

on_every_backend! {
    fn pages_large_enough_for_direct_io_come_back(rig) {
        for row in [32 << 10, (32 << 10) + 4] {
            let (layout, folder) = (Layout::new(16, [Plane::rows("k", rig.device(), DType::U8, row)]).unwrap(), tempdir().unwrap());
            let (cache, scope) = open(sized(&layout, 6, 12).disk(folder.path(), 1 << 30));
            let mut engine = Engine::new(&layout);
            engine.store(&cache, &scope, &text(1, 192));
            cache.flush().unwrap();
            cache.clear();
            assert_eq!(engine.restore(&cache, &scope, &text(1, 193)).tokens_from(Tier::Disk), 192);
        }
    }

    fn a_paged_engine_hits_the_disk(rig) {
        let (layout, folder) = (hybrid(rig.device()), tempdir().unwrap());
        for hit in [0, 13] {
            let mut engine = PagedEngine::new(&layout, 16, |builder| builder.host_budget(1 << 16).disk(folder.path(), 1 << 20));
            let tokens = text(1, 13 + hit);
            let (mut table, restored) = engine.prefill(&tokens).unwrap();
            assert_eq!((restored, engine.publish(&mut table, &tokens)), (hit, tokens.len()));
            drop(table);
            engine.cache.flush().unwrap();
        }
    }
}

#[test]
fn a_damaged_file_gives_the_pages_before_it_and_a_counter_and_is_replaced() {
    type Damage = fn(&[PathBuf]);
    let damages: [(&str, Damage); 5] = [
        ("payload bit", |files| flip(&files[2], 4100)),
        ("header bit", |files| flip(&files[2], 130)),
        ("cut", |files| {
            fs::File::options().write(true).open(&files[2]).unwrap().set_len(4200).unwrap()
        }),
        ("emptied", |files| fs::write(&files[2], "").unwrap()),
        ("deleted", |files| fs::remove_file(&files[2]).unwrap()),
    ];
    for ((name, damage), while_open) in
        // An open cache has the headers already.
        damages
            .into_iter()
            .flat_map(|damage| [(damage, false), (damage, damage.0 != "header bit")])
    {
        let (layout, folder) = (dense(&Device::cpu()), tempdir().unwrap());
        let files = four_pages(&layout, folder.path());
        let opened = while_open.then(|| open(on_disk(&layout, folder.path(), 1 << 20)));
        damage(&files);
        assert!(!verify_disk(folder.path()).unwrap().damaged.is_empty(), "{name}");
        let (cache, scope) =
            opened.unwrap_or_else(|| open(on_disk(&layout, folder.path(), 1 << 20)));
        let mut engine = Engine::new(&layout);
        assert_eq!(engine.hit(&cache, &scope, &text(1, 16)), 8, "{name}");
        assert!(cache.stats().disk.errors + cache.stats().checksum_failures > 0, "{name}");
        engine.store(&cache, &scope, &text(1, 16));
        cache.flush().unwrap();
        let report = verify_disk(folder.path()).unwrap();
        assert_eq!((report.pages, report.damaged.len()), (4, 0), "{name}");
    }
}

#[test]
fn files_that_are_swapped_under_an_open_cache_fail_their_check() {
    let (layout, folder) = (dense(&Device::cpu()), tempdir().unwrap());
    let files = four_pages(&layout, folder.path());
    let (cache, scope) = open(on_disk(&layout, folder.path(), 1 << 20));
    let [third, fourth] = [2, 3].map(|page| fs::read(&files[page]).unwrap());
    fs::write(&files[2], fourth).and(fs::write(&files[3], third)).unwrap();
    assert_eq!(Engine::new(&layout).hit(&cache, &scope, &text(1, 16)), 8);
    assert_eq!(cache.stats().checksum_failures, 2);
}

#[test]
fn a_run_grows_and_shrinks_in_one_file_and_damage_keeps_what_is_before_it() {
    let (layout, folder) = (dense(&Device::cpu()), tempdir().unwrap());
    let ((cache, scope), mut engine) =
        (open(on_disk(&layout, folder.path(), 1 << 20)), Engine::new(&layout));
    for tokens in [40, 44, 80] {
        engine.store(&cache, &scope, &text(1, tokens));
        cache.settle().unwrap();
    }
    let [file] = &files(folder.path())[..] else { panic!("a prompt has one file") };
    cache.set_disk_budget((16 << 10) + cache.stats().disk.used_bytes - 3 * 512).unwrap();
    assert_eq!((verify_disk(folder.path()).unwrap().pages, cache.stats().disk.evictions), (17, 3));
    cache.set_disk_budget(1 << 20).unwrap();
    cache.flush().unwrap();
    drop(cache);
    let report = verify_disk(folder.path()).unwrap();
    assert_eq!((report.pages, report.damaged.len(), files(folder.path()).len()), (20, 0, 2));

    let bytes = fs::read(file).unwrap();
    let mut headers = bytes.windows(8).enumerate().filter(|(_, window)| window == b"MEMRAREC");
    flip(file, headers.nth(6).unwrap().0 + 100);
    let (cache, scope) = open(on_disk(&layout, folder.path(), 1 << 20));
    assert_eq!((engine.hit(&cache, &scope, &text(1, 80)), cache.stats().disk.errors), (20, 2));
    assert_eq!(verify_disk(folder.path()).unwrap().damaged, [].into());
}

#[test]
fn a_long_prompt_is_written_side_by_side_and_reopens_whole() {
    let layout = Layout::new(4, [Plane::rows("k", &Device::cpu(), DType::U8, 100_001)]).unwrap();
    let (folder, mut engine) = (tempdir().unwrap(), Engine::new(&layout));
    let build = || open(sized(&layout, 20, 70).disk(folder.path(), 1 << 30));
    let (cache, scope) = build();
    engine.store(&cache, &scope, &text(1, 240));
    cache.flush().unwrap();
    assert!((4..=6).contains(&files(folder.path()).len()));
    assert_eq!(cache.stats().disk.written_bytes, bytes_in(folder.path()));
    drop(cache);
    let (cache, scope) = build();
    assert_eq!(engine.hit(&cache, &scope, &text(1, 240)), 240);
}

#[test]
fn a_record_that_cannot_be_opened_for_now_shortens_one_hit_and_is_kept() {
    let (layout, folder) = (dense(&Device::cpu()), tempdir().unwrap());
    let (third, aside) =
        (four_pages(&layout, folder.path()).remove(2), folder.path().join("aside"));
    let ((cache, scope), mut engine) =
        (open(on_disk(&layout, folder.path(), 1 << 20)), Engine::new(&layout));
    fs::rename(&third, &aside).and_then(|()| std::os::unix::fs::symlink(&third, &third)).unwrap();
    assert_eq!(engine.hit(&cache, &scope, &text(1, 16)), 8);
    fs::rename(&aside, &third).unwrap();
    assert_eq!(engine.hit(&cache, &scope, &text(1, 16)), 16);
}

#[test]
fn a_read_that_stalls_ends_the_hit_there_in_bounded_time() {
    let (layout, folder) = (dense(&Device::cpu()), tempdir().unwrap());
    let files = four_pages(&layout, folder.path());
    let (cache, scope) =
        open(on_disk(&layout, folder.path(), 1 << 20).io_timeout(Duration::from_secs(1)));
    // Opening a pipe blocks until something opens its other end.
    fs::remove_file(&files[2]).unwrap();
    assert!(Command::new("mkfifo").arg(&files[2]).status().unwrap().success());
    assert_eq!(
        (Engine::new(&layout).hit(&cache, &scope, &text(1, 16)), cache.stats().disk.errors),
        (8, 1)
    );
    drop(fs::File::options().write(true).open(&files[2]).unwrap());
}

#[test]
fn a_folder_that_cannot_be_written_still_serves_and_counts_its_failures() {
    let (layout, folder) = (dense(&Device::cpu()), tempdir().unwrap());
    four_pages(&layout, folder.path());
    let ((cache, scope), mut engine) =
        (open(on_disk(&layout, folder.path(), 1 << 20)), Engine::new(&layout));
    // Unlike permissions, this stops root too.
    fs::remove_file(folder.path().join("memra-store")).unwrap();
    fs::create_dir(folder.path().join("memra-store.new")).unwrap();
    engine.store(&cache, &scope, &text(2, 16));
    assert!(matches!(cache.flush(), Err(Error::Unwritten { tier: Tier::Disk, prompts: 1, .. })));
    assert_eq!((cache.stats().disk.errors, cache.stats().disk.skipped.failed), (2, 4));
    cache.clear();
    assert_eq!([1, 2].map(|name| engine.hit(&cache, &scope, &text(name, 16))), [16, 0]);
}

#[test]
fn a_store_large_enough_for_several_readers_reopens_whole() {
    let (layout, folder) = (dense(&Device::cpu()), tempdir().unwrap());
    let ((cache, scope), mut engine) =
        (open(on_disk(&layout, folder.path(), 1 << 30)), Engine::new(&layout));
    let tenant = |scope: &memra_cache::Scope, name: u32| scope.tenant((name % 3).to_string());
    (0..30).for_each(|name| _ = engine.store(&cache, &tenant(&scope, name), &text(name, 200)));
    cache.flush().unwrap();
    drop(cache);
    let (cache, scope) = open(on_disk(&layout, folder.path(), 1 << 30));
    assert_eq!((cache.stats().disk.entries, cache.stats().disk.errors), (1500, 0));
    assert!((0..30).all(|name| engine.hit(&cache, &tenant(&scope, name), &text(name, 200)) == 200));
}

#[test]
fn other_weights_tenants_and_layouts_get_nothing_after_a_restart() {
    let (layout, folder) = (dense(&Device::cpu()), tempdir().unwrap());
    let ((cache, scope), mut engine) =
        (open(on_disk(&layout, folder.path(), 1 << 20)), Engine::new(&layout));
    let scopes = |scope: &memra_cache::Scope| {
        [scope.tenant("../a"), scope.tenant("purged"), scope.tenant("../a").adapter(0, "v1")]
    };
    scopes(&scope).iter().for_each(|scope| _ = engine.store(&cache, scope, &text(1, 8)));
    cache.flush().unwrap();
    cache.purge("purged").unwrap();
    assert!(matches!(on_disk(&layout, folder.path(), 1 << 20).build(), Err(Error::FolderInUse(_))));
    assert!(matches!(cache.load_model(Model::new("nameless")), Err(Error::NoFingerprint(_))));
    drop(cache);

    let bf16 =
        Layout::new(4, ["k", "v"].map(|name| Plane::rows(name, &Device::cpu(), DType::BF16, 16)))
            .unwrap();
    for other in [bf16, Layout::new(8, layout.planes().to_vec()).unwrap()] {
        assert!(matches!(
            on_disk(&other, folder.path(), 1 << 20).build(),
            Err(Error::OtherLayout(_))
        ));
    }
    let (cache, scope) = open(on_disk(&layout, folder.path(), 1 << 20));
    assert_eq!(scopes(&scope).map(|scope| engine.hit(&cache, &scope, &text(1, 8))), [8, 0, 8]);
    let strangers = [scope.tenant("b"), scope.tenant("../a").adapter(0, "v2")];
    assert_eq!(strangers.map(|scope| engine.hit(&cache, &scope, &text(1, 8))), [0, 0]);
    let retrained = cache.load_model(Model::new("model").with_fingerprint("new weights")).unwrap();
    assert_eq!(
        [retrained, scope].map(|scope| engine.hit(&cache, &scope.tenant("../a"), &text(1, 8))),
        [0, 0]
    );
    for path in files(folder.path()).into_iter().chain([folder.path().join("runs")]) {
        assert_eq!(path.metadata().unwrap().permissions().mode() & 0o077, 0);
    }
}

#[test]
fn the_budget_and_the_quotas_hold_on_disk_and_when_the_budget_shrinks() {
    let (layout, folder) = (dense(&Device::cpu()), tempdir().unwrap());
    let on_disk_now = || bytes_in(folder.path());
    let ((cache, scope), mut engine) =
        (open(on_disk(&layout, folder.path(), 400 << 10).tenant_share(0.5)), Engine::new(&layout));
    for name in 0..40 {
        engine.store(
            &cache,
            &scope.tenant(if name < 5 { "quiet" } else { "talker" }),
            &text(name, 16),
        );
        cache.settle().unwrap();
        assert!(on_disk_now() <= 400 << 10);
    }
    cache.clear();
    assert_eq!(
        [("quiet", 0), ("talker", 5), ("talker", 39)].map(|(tenant, name)| engine.hit(
            &cache,
            &scope.tenant(tenant),
            &text(name, 16)
        )),
        [16, 0, 16]
    );
    assert!((190 << 10..=200 << 10).contains(&cache.stats().tenants["talker"][&Tier::Disk]));
    assert!(cache.stats().disk.used_bytes >= on_disk_now());
    drop(cache);
    let smaller = open(on_disk(&layout, folder.path(), 100 << 10));
    assert!(
        (1..=100 << 10).contains(&on_disk_now())
            && verify_disk(folder.path()).unwrap().damaged.is_empty()
    );
    drop(smaller);
    let (least, _) = open(on_disk(&layout, folder.path(), 30 << 10));
    assert_eq!((on_disk_now(), least.stats().disk.errors), (8 << 10, 0));
}

#[test]
fn a_folder_in_use_is_not_taken_for_a_damaged_one() {
    let (layout, folder) = (dense(&Device::cpu()), tempdir().unwrap());
    let ((cache, scope), mut engine) =
        (open(on_disk(&layout, folder.path(), 1 << 20)), Engine::new(&layout));
    std::thread::scope(|threads| {
        let writer = threads.spawn(move || {
            (0..100).for_each(|name| _ = engine.store(&cache, &scope, &text(name, 200)));
            cache.settle().unwrap();
        });
        while !writer.is_finished() {
            assert_eq!(verify_disk(folder.path()).unwrap().damaged, [].into());
        }
    });
}

pub(crate) const FOLDER: &str = "MEMRA_TEST_FOLDER";

pub(crate) fn test_process(name: &str, folder: &Path) -> Command {
    let mut command = Command::new(std::env::current_exe().unwrap());
    command
        .args([name, "--exact", "--ignored", "--nocapture"])
        .env(FOLDER, folder)
        .stdout(Stdio::piped());
    command
}

#[test]
#[ignore = "the process that keeps a folder from another test"]
fn holder() {
    let Some(folder) = std::env::var_os(FOLDER) else { return };
    let _cache = open(on_disk(&dense(&Device::cpu()), folder.as_ref(), 1 << 20));
    println!("holding");
    std::io::stdin().read_line(&mut String::new()).unwrap();
}

#[test]
#[ignore = "the process that another test kills"]
fn writer() {
    let Some(folder) = std::env::var_os(FOLDER) else { return };
    let layout = killed_layout(folder.as_ref());
    let ((cache, scope), mut engine) =
        (open(on_disk(&layout, folder.as_ref(), 1 << 20)), Engine::new(&layout));
    for name in (std::process::id() % 4000 * 1000..).take(900) {
        // The second store of a prompt adds to the first one's file.
        for tokens in [4, 14] {
            engine.store(&cache, &scope, &text(name, tokens));
            cache.settle().unwrap();
        }
        println!("written {name}");
    }
}

fn killed_layout(folder: &Path) -> Layout {
    if folder.ends_with("hybrid") { hybrid(&Device::cpu()) } else { dense(&Device::cpu()) }
}

/// `settle` is `flush` without the sync, which matters to a power cut and not to a kill.
#[test]
fn killed_at_any_moment_a_store_reopens_with_what_was_written_and_nothing_torn() {
    let (folders, mut rng) = (tempdir().unwrap(), fastrand::Rng::with_seed(1));
    for (name, hit) in [("hybrid", 14), ("dense", 12)].into_iter().cycle().take(200) {
        let folder = &folders.path().join(name);
        let layout = killed_layout(folder);
        let mut child = test_process("disk::writer", folder).spawn().unwrap();
        let lines = BufReader::new(child.stdout.take().unwrap()).lines();
        let mut written = lines
            .map_while(Result::ok)
            .filter_map(|line| line.rsplit_once("written ")?.1.parse::<u32>().ok());
        let before: Vec<_> = written.by_ref().take(rng.usize(..4)).collect();
        std::thread::sleep(Duration::from_micros(rng.u64(..3000)));
        child.kill().unwrap();
        child.wait().unwrap();

        let last = before.into_iter().chain(written).last();
        let ((cache, scope), mut engine) =
            (open(on_disk(&layout, folder, 1 << 20)), Engine::new(&layout));
        if let Some(last) = last {
            assert_eq!(engine.hit(&cache, &scope, &text(last, 14)), hit);
            engine.hit(&cache, &scope, &text(last + 1, 14));
        }
        assert_eq!((cache.stats().disk.errors, cache.stats().checksum_failures), (0, 0));
        assert_eq!(verify_disk(folder).unwrap().damaged, [].into());
    }
}

#[test]
fn a_folder_is_refused_while_another_process_has_it() {
    let (layout, folder) = (dense(&Device::cpu()), tempdir().unwrap());
    let mut holder =
        test_process("disk::holder", folder.path()).stdin(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(holder.stdout.take().unwrap()).lines();
    assert!(lines.any(|line| line.unwrap().ends_with("holding")));
    assert!(matches!(on_disk(&layout, folder.path(), 1 << 20).build(), Err(Error::FolderInUse(_))));
    // Waiting closes its input.
    assert!(holder.wait().unwrap().success());
    on_disk(&layout, folder.path(), 1 << 20).build().unwrap();
}

#[test]
fn a_purge_fails_for_as_long_as_a_record_cannot_be_removed() {
    let (layout, folder) = (dense(&Device::cpu()), tempdir().unwrap());
    let file = four_pages(&layout, folder.path()).remove(0);
    let (cache, _) = open(on_disk(&layout, folder.path(), 1 << 20));
    let aside = folder.path().join("aside");
    fs::rename(&file, &aside).and_then(|()| fs::create_dir(&file)).unwrap();
    assert!(cache.purge("").is_err() && cache.purge("").is_err());
    fs::remove_dir(&file).and_then(|()| fs::rename(&aside, &file)).unwrap();
    cache.purge("").unwrap();
    assert!(files(folder.path()).is_empty());
}
