//! Faults that take a file system of the test's own. Each test runs again in a private mount namespace.

use std::ffi::OsStr;
use std::fs;
use std::path::Path;
use std::process::Command;

use memra_cache::{Error, Layout, Plane, Tier, verify_disk};
use memra_core::{DType, Device};

use crate::disk::FOLDER;
use crate::durability::{copy_of_fixture, open_format_1};
use crate::engine::{Engine, and_next, open, sized, text};

fn in_a_namespace(name: &str, test: impl FnOnce(&Path)) {
    if let Some(folder) = std::env::var_os(FOLDER) {
        return test(folder.as_ref());
    }
    let (folder, mut again) = (tempfile::tempdir().unwrap(), Command::new("unshare"));
    again.args(["--map-root-user", "--mount"]).arg(std::env::current_exe().unwrap());
    let output =
        again.args([name, "--exact", "--ignored"]).env(FOLDER, folder.path()).output().unwrap();
    let said = String::from_utf8_lossy(&output.stdout);
    assert!(output.status.success() && said.contains("1 passed"), "{said}{output:?}");
}

fn run(program: &str, words: &[&dyn AsRef<OsStr>]) {
    assert!(Command::new(program).args(words).status().unwrap().success());
}

#[test]
#[ignore = "needs a user namespace"]
fn a_file_system_smaller_than_the_budget_keeps_the_newest_and_names_a_full_disk() {
    in_a_namespace(
        "mounts::a_file_system_smaller_than_the_budget_keeps_the_newest_and_names_a_full_disk",
        |folder| {
            run("mount", &[&"-t", &"tmpfs", &"-o", &"size=2m", &"small", &folder]);
            let layout =
                Layout::new(4, [Plane::rows("k", &Device::cpu(), DType::U8, 16 << 10)]).unwrap();
            let (cache, scope) = open(sized(&layout, 0, 64).disk(folder, 1 << 30));
            let mut engine = Engine::new(&layout);
            (0..30).for_each(|name| {
                _ = (engine.store(&cache, &scope, &text(name, 16)), cache.settle())
            });
            cache.clear();
            assert_eq!(
                [0, 28, 29].map(|name| engine.hit(&cache, &scope, &text(name, 16))),
                [0, 16, 16]
            );
            let disk = cache.stats().disk;
            assert_eq!((disk.errors, disk.skipped.failed, disk.used_bytes > 3 << 19), (0, 0, true));

            engine.store(&cache, &scope, &text(40, 256));
            let error = cache.flush().unwrap_err();
            assert!(
                matches!(error, Error::DiskFull(_)) && error.to_string().contains("is full"),
                "{error}"
            );
            assert_eq!(verify_disk(folder).unwrap().damaged, [].into());
            run("mount", &[&"-o", &"remount,size=64m", &folder]);
            cache.flush().unwrap();
            cache.clear();
            assert_eq!(engine.hit(&cache, &scope, &text(40, 256)), 256);
        },
    );
}

#[test]
#[ignore = "needs a user namespace"]
fn an_io_error_at_open_is_counted_and_deletes_nothing() {
    in_a_namespace("mounts::an_io_error_at_open_is_counted_and_deletes_nothing", |_| {
        let folder = copy_of_fixture("format-1");
        let on_disk = || {
            let (cache, scope) = open_format_1(folder.path());
            let tokens =
                cache.probe(&scope, &and_next(&text(1, 11))).unwrap().tokens_from(Tier::Disk);
            (tokens, cache.stats().disk.errors > 0)
        };
        for file in
            fs::read_dir(folder.path().join("records")).unwrap().map(|entry| entry.unwrap().path())
        {
            // Reading a process's memory at address zero gives EIO.
            run("mount", &[&"--bind", &format!("/proc/{}/mem", std::process::id()), &file]);
            assert_eq!(on_disk(), (0, true));
            run("umount", &[&file]);
            assert_eq!(on_disk(), (10, false));
        }
    });
}
