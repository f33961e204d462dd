//! The disk tier loses nothing in silence.

use std::fs::{self, File};
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use memra_cache::{
    Cache, Error, Eviction, Layout, Scope, Tier, WriteLimit, inspect_disk, verify_disk,
};
use memra_core::Device;
use memra_core::testing::Simulator;
use tempfile::{TempDir, tempdir};

use crate::disk::{FOLDER, bytes_in, files, four_pages, on_disk, test_process};
use crate::engine::{Engine, and_next, dense, open, sized, text};
use crate::shards::{engine_of_everything, everything};

fn on_disk_alone(cache: &Cache, scope: &Scope, tokens: &[u32]) -> usize {
    cache.clear();
    cache.probe(scope, &and_next(tokens)).unwrap().tokens_from(Tier::Disk)
}

#[test]
fn a_tenant_whose_share_is_raised_after_each_start_keeps_its_records() {
    let (layout, folder) = (dense(&Device::cpu()), tempdir().unwrap());
    let build = || open(on_disk(&layout, folder.path(), 1 << 20).tenant_share(0.1));
    let ((cache, scope), mut engine) = (build(), Engine::new(&layout));
    cache.set_tenant_share("large", 1.0).unwrap();
    (0..60).for_each(|name| _ = engine.store(&cache, &scope.tenant("large"), &text(name, 16)));
    cache.flush().unwrap();
    drop(cache);
    let (cache, scope) = build();
    assert_eq!(cache.stats().disk.entries, 240);
    // With no larger share, the default applies from its next store.
    engine.store(&cache, &scope.tenant("large"), &text(60, 16));
    cache.flush().unwrap();
    assert!(cache.stats().tenants["large"][&Tier::Disk] <= (1 << 20) / 10);
}

#[test]
fn a_flush_writes_again_what_the_disk_drops_in_the_middle_of_it() {
    let (simulator, folder) = (Simulator::new(1), tempdir().unwrap());
    let layout = dense(&simulator.device());
    let (cache, scope) = open(on_disk(&layout, folder.path(), 1 << 20));
    // The limit keeps the second page for the flush.
    for (tokens, limit) in [(4, None), (8, Some(WriteLimit::new(0, Duration::from_secs(60))))] {
        cache.set_disk_write_limit(limit).unwrap();
        Engine::new(&layout).store(&cache, &scope, &text(1, tokens));
        cache.settle().unwrap();
    }
    cache.set_disk_write_limit(None).unwrap();
    // The disk has found the first page's record by the time that the second leaves the device.
    let ((report, dropped), mut once) = (std::sync::mpsc::channel(), Some(cache.clone()));
    simulator.corrupt_copies(move |_| {
        if let Some(cache) = once.take() {
            cache.forget_first_records();
            report.send(()).unwrap();
        }
        None
    });
    cache.flush().unwrap();
    assert!(dropped.try_recv().is_ok(), "the flush copied nothing from the device");
    assert_eq!(on_disk_alone(&cache, &scope, &text(1, 8)), 8);
}

#[test]
fn a_folder_without_a_manifest_is_known_by_its_records() {
    let (layout, folder) = (dense(&Device::cpu()), tempdir().unwrap());
    four_pages(&layout, folder.path());
    fs::write(folder.path().join("memra-store"), "").unwrap();
    let other = Layout::new(8, layout.planes().to_vec()).unwrap();
    assert!(matches!(on_disk(&other, folder.path(), 1 << 20).build(), Err(Error::OtherLayout(_))));
    let (cache, scope) = open(on_disk(&layout, folder.path(), 1 << 20));
    assert_eq!(Engine::new(&layout).hit(&cache, &scope, &text(1, 16)), 16);
    assert_eq!(verify_disk(folder.path()).unwrap().damaged, [].into());
}

#[test]
fn a_file_of_another_layout_is_reported_and_left_until_a_purge() {
    let (layout, folder, other) = (dense(&Device::cpu()), tempdir().unwrap(), tempdir().unwrap());
    four_pages(&layout, folder.path());
    let theirs =
        four_pages(&Layout::new(2, layout.planes().to_vec()).unwrap(), other.path()).remove(0);
    let stray = folder.path().join("runs").join(theirs.file_name().unwrap());
    fs::copy(&theirs, &stray).unwrap();
    let (cache, _) = open(on_disk(&layout, folder.path(), 1 << 20));
    let report = verify_disk(folder.path()).unwrap();
    assert_eq!((report.pages, report.damaged[&stray].contains("layout")), (4, true));
    assert_eq!((cache.stats().disk.entries, cache.stats().disk.errors), (4, 1));
    cache.purge("anyone").unwrap();
    assert!(!stray.exists());
}

#[test]
fn files_that_are_removed_or_cut_under_a_cache_are_written_again() {
    let damages: [fn(&Path); 3] = [
        |folder| files(folder).iter().for_each(|file| fs::remove_file(file).unwrap()),
        |folder| fs::remove_dir_all(folder.join("runs")).unwrap(),
        |folder| {
            File::options().write(true).open(&files(folder)[0]).unwrap().set_len(4700).unwrap()
        },
    ];
    for (damage, goes_on) in
        damages.into_iter().flat_map(|damage| [(damage, false), (damage, true)])
    {
        let (layout, folder) = (dense(&Device::cpu()), tempdir().unwrap());
        let ((cache, scope), mut engine) =
            (open(on_disk(&layout, folder.path(), 1 << 20)), Engine::new(&layout));
        engine.store(&cache, &scope, &text(1, 16));
        cache.flush().unwrap();
        damage(folder.path());
        let tokens = text(1, if goes_on { 32 } else { 16 });
        if goes_on {
            engine.store(&cache, &scope, &tokens);
            cache.settle().unwrap();
        } else {
            cache.flush().unwrap();
        }
        assert!(cache.stats().disk.errors > 0);
        drop(cache);
        let (cache, scope) = open(on_disk(&layout, folder.path(), 1 << 20));
        assert_eq!(engine.hit(&cache, &scope, &tokens), tokens.len());
    }
}

#[test]
fn a_folder_that_is_replaced_is_taken_over_unless_another_cache_has_it() {
    let (layout, above) = (dense(&Device::cpu()), tempdir().unwrap());
    let folder = &above.path().join("cache");
    let ((cache, scope), mut engine) =
        (open(on_disk(&layout, folder, 1 << 20)), Engine::new(&layout));
    engine.store(&cache, &scope, &text(1, 16));
    cache.flush().unwrap();
    fs::remove_dir_all(folder).unwrap();
    assert!(cache.flush().unwrap_err().to_string().contains("cache: No such file"));

    let (rival, its_scope) = open(on_disk(&layout, folder, 1 << 20));
    engine.store(&rival, &its_scope, &text(2, 16));
    rival.flush().unwrap();
    assert!(matches!(cache.flush(), Err(Error::FolderInUse(_))) && cache.purge("").is_err());
    drop(rival);

    engine.store(&cache, &scope, &text(1, 16));
    cache.flush().unwrap();
    assert!(matches!(on_disk(&layout, folder, 1 << 20).build(), Err(Error::FolderInUse(_))));
    cache.clear();
    assert_eq!([1, 2].map(|name| engine.hit(&cache, &scope, &text(name, 16))), [16, 16]);
}

#[test]
fn stores_that_outrun_the_disk_are_written_or_counted() {
    let (layout, folder) = (dense(&Device::cpu()), tempdir().unwrap());
    let ((cache, scope), mut engine) =
        (open(sized(&layout, 0, 75).disk(folder.path(), 1 << 30)), Engine::new(&layout));
    engine.compute(&text(0, 200));
    let (stream, state) = (engine.streams[0].clone(), engine.state());
    let store =
        |name| cache.store(&scope, &text(name, 200), &state, &stream).unwrap().wait().unwrap();
    let stored: usize = (0..500).map(|name| store(name).new_entries()).sum();
    cache.settle().unwrap();
    let (disk, resident) = (cache.stats().disk, cache.stats().host.entries);
    assert_eq!(disk.entries + disk.skipped.behind, stored as u64);
    cache.flush().unwrap();
    assert_eq!((cache.stats().disk.written_bytes, resident), (disk.written_bytes, 75));
}

#[test]
fn the_most_recently_used_prompts_survive_a_smaller_budget() {
    let (layout, folder) = (dense(&Device::cpu()), tempdir().unwrap());
    let ((cache, scope), mut engine) =
        (open(on_disk(&layout, folder.path(), 1 << 20)), Engine::new(&layout));
    (0..20).for_each(|name| _ = (engine.store(&cache, &scope, &text(name, 16)), cache.settle()));
    let each = cache.stats().disk.used_bytes / 20;
    let _ = [11, 3, 7].map(|name| engine.hit(&cache, &scope, &text(name, 16)));
    drop(cache);
    for survivors in [&[3, 7, 11, 19][..], &[3, 7], &[7]] {
        let budget = (16 << 10) + each * survivors.len() as u64;
        let (cache, scope) = open(on_disk(&layout, folder.path(), budget));
        let kept = (0..20).filter(|&name| on_disk_alone(&cache, &scope, &text(name, 16)) == 16);
        assert_eq!(kept.collect::<Vec<_>>(), survivors);
    }
}

#[test]
fn the_budget_changes_while_the_cache_runs() {
    let (layout, folder) = (dense(&Device::cpu()), tempdir().unwrap());
    let (cache, scope) =
        open(on_disk(&layout, folder.path(), 30_000 << 30).eviction(Eviction::Lru));
    assert_eq!(cache.stats().disk.capacity_bytes, (30_000 << 30) - (16 << 10));
    let mut engine = Engine::new(&layout);
    (0..20).for_each(|name| _ = (engine.store(&cache, &scope, &text(name, 16)), cache.settle()));
    cache.set_disk_budget(100 << 10).unwrap();
    assert!((64 << 10..=100 << 10).contains(&bytes_in(folder.path())));
    cache.set_disk_budget(1 << 20).unwrap();
    (20..40).for_each(|name| _ = (engine.store(&cache, &scope, &text(name, 16)), cache.settle()));
    assert_eq!(
        [0, 19, 20, 39].map(|name| on_disk_alone(&cache, &scope, &text(name, 16))),
        [0, 16, 16, 16]
    );
    cache.set_disk_budget(0).unwrap();
    assert_eq!(bytes_in(folder.path()), 0);
    assert!(matches!(
        open(sized(&layout, 0, 4)).0.set_disk_budget(1),
        Err(Error::Configuration(_))
    ));
}

#[test]
fn flushing_again_to_a_disk_that_is_too_small_writes_nothing_and_says_so() {
    let (layout, folder) = (dense(&Device::cpu()), tempdir().unwrap());
    let ((cache, scope), mut engine) =
        (open(on_disk(&layout, folder.path(), 120 << 10)), Engine::new(&layout));
    (0..40).for_each(|name| _ = engine.store(&cache, &scope, &text(name, 16)));
    engine.hit(&cache, &scope, &text(0, 16));
    let flush = || {
        assert!(matches!(cache.flush(), Err(Error::Unwritten { tier: Tier::Disk, prompts: 30 })));
        cache.stats().disk.written_bytes
    };
    assert_eq!([flush(); 2], [flush(), flush()]);
    assert_eq!([0, 1, 39].map(|name| on_disk_alone(&cache, &scope, &text(name, 16))), [16, 0, 16]);
}

#[test]
fn a_lock_on_either_the_folder_or_its_file_keeps_a_cache_out() {
    let (layout, folder) = (dense(&Device::cpu()), tempdir().unwrap());
    let cache = on_disk(&layout, folder.path(), 1 << 20).build().unwrap();
    let handles =
        [folder.path(), &folder.path().join("lock")].map(|path| File::open(path).unwrap());
    assert!(handles.iter().all(|handle| handle.try_lock().is_err()));
    drop(cache);
    for handle in handles {
        handle.try_lock().unwrap();
        assert!(matches!(
            on_disk(&layout, folder.path(), 1 << 20).build(),
            Err(Error::FolderInUse(_))
        ));
        handle.unlock().unwrap();
    }
}

pub(crate) fn copy_of_fixture(format: &str) -> TempDir {
    let fixtures =
        Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("tests/fixtures/{format}/store/."));
    let copy = tempdir().unwrap();
    assert!(
        Command::new("cp").arg("-r").arg(fixtures).arg(copy.path()).status().unwrap().success()
    );
    copy
}

/// A cache on a copy of the fixture, and the scope of its prompt.
pub(crate) fn open_format_1(folder: &Path) -> (Cache, Scope) {
    let (cache, scope) =
        open(on_disk(&everything(&[Device::cpu(), Device::separate_cpu()]), folder, 1 << 20));
    (cache, scope.tenant("acme").namespace("chat").media(5, "image"))
}

#[test]
fn new_records_follow_those_of_format_1_and_a_purge_reaches_both() {
    let folder = copy_of_fixture("format-1");
    assert_eq!(inspect_disk(folder.path()).unwrap().format, 1);
    let (cache, scope) = open_format_1(folder.path());
    let mut engine = engine_of_everything(cache.layout());
    engine.store(&cache, &scope, &text(1, 19));
    cache.flush().unwrap();
    drop(cache);
    let report = verify_disk(folder.path()).unwrap();
    assert_eq!(
        (report.format, report.pages, report.checkpoints, report.damaged.len()),
        (2, 4, 2, 0)
    );
    let (cache, scope) = open_format_1(folder.path());
    assert_eq!([11, 19].map(|len| on_disk_alone(&cache, &scope, &text(1, len))), [10, 18]);
    cache.purge("acme").unwrap();
    assert_eq!(
        fs::read_dir(folder.path().join("records")).unwrap().count() + files(folder.path()).len(),
        0
    );
}

#[test]
#[ignore = "the process that another test kills"]
fn converter() {
    let Some(folder) = std::env::var_os(FOLDER) else { return };
    let (cache, scope) = open_format_1(folder.as_ref());
    engine_of_everything(cache.layout()).store(&cache, &scope, &text(1, 19));
    cache.flush().unwrap();
}

#[test]
fn a_folder_of_format_1_stays_whole_if_its_first_new_owner_is_killed() {
    let start = std::time::Instant::now();
    test_process("durability::converter", copy_of_fixture("format-1").path()).output().unwrap();
    let whole: Duration = start.elapsed();
    for step in 0..40 {
        let folder = copy_of_fixture("format-1");
        let mut child = test_process("durability::converter", folder.path()).spawn().unwrap();
        std::thread::sleep(whole.min(Duration::from_millis(100)) * step / 40);
        child.kill().and_then(|()| child.wait()).unwrap();
        assert_eq!(verify_disk(folder.path()).unwrap().damaged, [].into());
        let (cache, scope) = open_format_1(folder.path());
        assert_eq!(
            (on_disk_alone(&cache, &scope, &text(1, 11)), cache.stats().disk.errors),
            (10, 0)
        );
    }
}

#[test]
fn taking_a_folder_over_keeps_every_record_whatever_the_shares() {
    let (layout, folder) = (dense(&Device::cpu()), tempdir().unwrap());
    let ((cache, scope), mut engine) =
        (open(on_disk(&layout, folder.path(), 1 << 20)), Engine::new(&layout));
    let prompts: Vec<_> = (0..12)
        .flat_map(|name| [text(name, 16), [text(name, 8), text(100 + name, 4)].concat()])
        .collect();
    prompts.iter().for_each(|prompt| _ = (engine.store(&cache, &scope, prompt), cache.settle()));
    cache.clear();
    cache.set_tenant_share("", 0.03).unwrap();
    fs::remove_file(folder.path().join("lock")).unwrap();
    cache.flush().unwrap();
    assert_eq!(cache.stats().disk.entries, 60);
    assert!(prompts.iter().all(|prompt| engine.hit(&cache, &scope, prompt) == prompt.len()));
}

#[test]
fn a_purge_reaches_a_folder_that_has_been_replaced() {
    let (layout, above) = (dense(&Device::cpu()), tempdir().unwrap());
    let folder = &above.path().join("cache");
    let (cache, _) = open(on_disk(&layout, folder, 1 << 20));
    fs::remove_dir_all(folder).unwrap();
    four_pages(&layout, folder);
    cache.purge("").unwrap();
    assert_eq!(bytes_in(folder), 0);
}

#[test]
fn a_flush_that_cannot_fit_fails_beside_purges_and_changes_of_budget() {
    let (layout, folder) = (dense(&Device::cpu()), tempdir().unwrap());
    let ((cache, scope), mut engine) =
        (open(on_disk(&layout, folder.path(), 1 << 20)), Engine::new(&layout));
    (0..130).for_each(|name| _ = engine.store(&cache, &scope, &text(name, 16)));
    std::thread::scope(|threads| {
        let flushes = threads.spawn(|| (0..8).all(|_| cache.flush().is_err()));
        while !flushes.is_finished() {
            cache.purge("nobody").and_then(|()| cache.set_disk_budget(1 << 20)).unwrap();
            std::thread::sleep(Duration::from_millis(1));
        }
        assert!(flushes.join().unwrap());
    });
}

#[test]
fn the_file_of_a_prompts_shared_start_is_written_again_at_its_next_store() {
    let (layout, folder) = (dense(&Device::cpu()), tempdir().unwrap());
    let ((cache, scope), mut engine) =
        (open(on_disk(&layout, folder.path(), 1 << 20)), Engine::new(&layout));
    let mut store =
        |tokens: &[u32]| (engine.store(&cache, &scope, tokens), cache.settle().unwrap());
    store(&text(1, 20));
    let (first, prompt) = (files(folder.path()).remove(0), [text(1, 16), text(2, 32)].concat());
    store(&prompt[..32]);
    fs::remove_file(first).unwrap();
    store(&prompt);
    cache.clear();
    assert_eq!((engine.hit(&cache, &scope, &prompt), cache.stats().disk.errors), (48, 1));
}
