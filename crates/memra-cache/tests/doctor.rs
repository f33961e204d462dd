//! `memra-cache doctor`.

#![cfg(feature = "cli")]

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};

use serde_json::Value;

fn doctor(arguments: &[&str]) -> Command {
    let built = PathBuf::from(env!("CARGO_BIN_EXE_memra-cache"));
    let bundled = std::env::var_os("MEMRA_BIN_DIR").map(|bin| Path::new(&bin).join("memra-cache"));
    let mut command = Command::new(bundled.unwrap_or(built));
    command.arg("doctor").args(arguments);
    command
}

fn without_a_gpu(arguments: &[&str]) -> Output {
    doctor(arguments).env("CUDA_VISIBLE_DEVICES", "").output().unwrap()
}

fn parse(output: &Output) -> Value {
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    serde_json::from_slice(&output.stdout).unwrap()
}

fn problem<'a>(report: &'a Value, id: &str) -> Option<&'a Value> {
    report["problems"].as_array().unwrap().iter().find(|problem| problem["id"] == id)
}

#[test]
fn with_no_gpu_it_reports_the_rest_and_says_what_to_install() {
    let report = parse(&without_a_gpu(&["--json"]));
    assert_eq!(report["gpus"], Value::Array(Vec::new()));
    assert_eq!(report["host_memory"]["pinning"], "none");
    assert!(report["host_memory"]["usable_bytes"].as_u64().unwrap() > 0);
    let fix = problem(&report, "no_cuda").unwrap()["fix"].as_str().unwrap();
    assert!(fix.contains("550"));

    let text = String::from_utf8(without_a_gpu(&[]).stdout).unwrap();
    assert!(text.contains(fix) && text.lines().count() <= 24, "{text}");
}

#[test]
fn a_host_tier_is_tried_at_the_size_asked_for() {
    for (size, fits) in [("8MiB", true), ("1PiB", false)] {
        let report = parse(&without_a_gpu(&["--json", "--host-cache", size]));
        assert_eq!(report["host_memory"]["trial"]["reserved"], fits);
        assert_eq!(problem(&report, "no_headroom").is_none(), fits);
    }
}

#[test]
fn a_folder_takes_direct_io_if_dd_can_use_it_and_is_left_empty() {
    let folder = tempfile::tempdir().unwrap();
    let report = parse(&without_a_gpu(&["--json", "--disk", folder.path().to_str().unwrap()]));
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 0);
    let mut dd = Command::new("dd");
    dd.args(["if=/dev/zero", "of=trial", "bs=64k", "count=1", "oflag=direct"]).current_dir(&folder);
    let direct = dd.output().unwrap().status.success();
    assert_eq!(report["disk"]["direct_io"], direct);
    assert_eq!(problem(&report, "no_direct_io").is_none(), direct);
}

#[test]
fn a_folder_that_is_in_memory_or_read_only_is_a_problem_and_a_missing_one_an_error() {
    for (folder, id) in [("/dev/shm", "folder_in_memory"), ("/proc", "folder_not_writable")] {
        assert!(problem(&parse(&without_a_gpu(&["--json", "--disk", folder])), id).is_some());
    }
    let missing = without_a_gpu(&["--disk", "/no/such/folder"]);
    assert_eq!(missing.status.code(), Some(1));
    assert!(String::from_utf8_lossy(&missing.stderr).contains("/no/such/folder is not a folder"));
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_the_card_is_described_and_its_link_measured() {
    let report = parse(&doctor(&["--json", "--host-cache", "64MiB"]).output().unwrap());
    let (card, device) = (&report["gpus"][0], memra_core::Device::cuda(0).unwrap());
    assert_eq!(card["name"], device.name().unwrap());
    for direction in ["upload_bytes_per_second", "download_bytes_per_second"] {
        assert!(card[direction].as_f64().unwrap() > 0.0);
    }
    assert_ne!(report["host_memory"]["pinning"], "none");
    assert_eq!(report["host_memory"]["trial"]["reserved"], true);
    assert_eq!(problem(&report, "no_cuda"), None);
}
