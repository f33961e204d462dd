//! The `memra-cache` binary.

use std::path::{Path, PathBuf};
use std::process::{Command, Output};

use serde_json::Value;

pub(crate) fn command() -> Command {
    let bundled =
        std::env::var_os("MEMRA_BIN_DIR").map(|folder| Path::new(&folder).join("memra-cache"));
    Command::new(bundled.unwrap_or(env!("CARGO_BIN_EXE_memra-cache").into()))
}

fn run(arguments: &str) -> Output {
    command().args(arguments.split(' ')).output().unwrap()
}

fn json(arguments: &str) -> Vec<Value> {
    let output = run(&format!("{arguments} --json"));
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    serde_json::Deserializer::from_slice(&output.stdout).into_iter().map(Result::unwrap).collect()
}

fn percent_hit(report: &Value) -> f64 {
    100.0 * report["hit_tokens"].as_f64().unwrap() / report["prompt_tokens"].as_f64().unwrap()
}

fn every_engine_and_layout(device: &str) {
    for kind in ["copying", "paged"].into_iter().flat_map(|engine| {
        ["dense", "hybrid", "latent"].map(|layout| format!("--engine {engine} --layout {layout}"))
    }) {
        let sizes = "--bytes-per-token 40 --page-tokens 64 --device-cache 1MiB --host-cache 4MiB";
        let report =
            &json(&format!("replay --device {device} --limit 250 --tenants 2 {sizes} {kind}"))[0];
        let tiers = ["device", "host"].map(|tier| {
            [&report["hit_tokens_by_tier"][tier], &report["evictions_by_tier"][tier]]
                .map(|count| count.as_u64().unwrap())
        });
        assert!(
            report["wrong_bytes"] == 0
                && report["checksum_failures"] == 0
                && !tiers.concat().contains(&0),
            "{kind}: {report}"
        );
        assert_eq!(report["hit_tokens"], tiers[0][0] + tiers[1][0]);
    }
}

fn many_requests_in_flight(device: &str) {
    for kind in [
        "paged --layout dense",
        "paged --layout hybrid",
        "copying --layout dense",
        "copying --layout latent",
    ] {
        let folder = tempfile::tempdir().unwrap();
        let sizes =
            "--bytes-per-token 16 --page-tokens 128 --device-cache 400KiB --host-cache 800KiB";
        let disk = format!("--disk {} --disk-cache 16MiB", folder.path().display());
        let report = &json(&format!(
            "replay --device {device} --limit 200 --concurrency 16 {sizes} {disk} --engine {kind}"
        ))[0];
        let [p50, p99, max] =
            ["p50", "p99", "max"].map(|key| report["scheduler_us"][key].as_f64().unwrap());
        assert!(
            report["wrong_bytes"] == 0
                && report["checksum_failures"] == 0
                && 0.0 < p50
                && p50 <= p99
                && p99 <= max,
            "{kind}: {report}"
        );
        let hits = ["device", "host", "disk"]
            .map(|tier| report["hit_tokens_by_tier"][tier].as_u64().unwrap());
        assert!(
            report["hit_tokens"] == hits.iter().sum::<u64>()
                && hits[0] > 0
                && hits[1] + hits[2] > 0,
            "{kind}: {report}"
        );
        assert_eq!(report["preemptions"] != 0, kind.starts_with("paged"), "{kind}: {report}");
    }
}

#[test]
fn replay_keeps_many_requests_in_flight() {
    many_requests_in_flight("cpu");
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_replay_keeps_many_requests_in_flight() {
    many_requests_in_flight("cuda:0");
}

#[test]
fn replay_serves_every_engine_and_layout() {
    every_engine_and_layout("cpu");
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_replay_serves_every_engine_and_layout() {
    every_engine_and_layout("cuda:0");
}

fn packs_as_its_state_does(device: &str) {
    let noise = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&noise, crate::engine::bytes_from(1, 70_000)).unwrap();
    let replay = |flags: &str| {
        let sizes = "--bytes-per-token 64 --device-cache 1MiB --host-cache 8MiB";
        let report = &json(&format!("replay --device {device} --limit 250 {sizes} {flags}"))[0];
        let [plain, used] = ["plain_bytes_by_tier", "used_bytes_by_tier"]
            .map(|key| report[key]["host"].as_f64().unwrap());
        assert!(
            report["wrong_bytes"] == 0 && report["hit_tokens_by_tier"]["host"] != 0,
            "{report}"
        );
        (plain / used, percent_hit(report))
    };
    let (packed, plain) = (replay("--policy lru"), replay("--policy lru --no-packing"));
    assert!(packed.0 > 1.33 && plain.0 == 1.0 && packed.1 > plain.1, "{packed:?}, {plain:?}");
    assert!(replay("--engine paged --concurrency 4").0 > 1.33);
    assert!((0.99..=1.0).contains(&replay(&format!("--state {}", noise.path().display())).0));
}

#[test]
fn replay_packs_as_its_state_does() {
    packs_as_its_state_does("cpu");
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_replay_packs_as_its_state_does() {
    packs_as_its_state_does("cuda:0");
}

#[test]
fn replay_and_plan_agree() {
    for policy in ["lru", "segmented", "adaptive"] {
        let planned = percent_hit(&json(&format!("plan --pages 400 --policy {policy}"))[0]);
        let replayed = percent_hit(
            &json(&format!(
                "replay --bytes-per-token 1 --device-cache 0 --host-cache 200KiB --policy {policy}"
            ))[0],
        );
        assert!((planned - replayed).abs() < 0.5, "{policy}: {planned} and {replayed}");
    }
}

fn second_process_hits(tier: &str, flags: &str) {
    let replay = || {
        json(&format!(
            "replay --limit 60 --bytes-per-token 16 --device-cache 64KiB --host-cache 1MiB {flags}"
        ))
        .remove(0)
    };
    let (first, second) = (replay(), replay());
    assert!(
        percent_hit(&first) < 60.0
            && percent_hit(&second) > 90.0
            && second["hit_tokens_by_tier"][tier] != 0,
        "{second}"
    );
}

#[test]
fn a_second_replay_hits_the_firsts_folder_and_verify_finds_damage() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().display();
    assert!(!run(&format!("inspect {path}")).status.success());
    second_process_hits("disk", &format!("--disk {path}"));
    assert!(
        String::from_utf8(run(&format!("inspect {path}")).stdout)
            .unwrap()
            .contains("model \"memra-cache replay\"")
    );
    assert!(run(&format!("verify {path}")).status.success());
    std::fs::write(
        folder.path().join("runs").read_dir().unwrap().next().unwrap().unwrap().path(),
        "oops",
    )
    .unwrap();
    assert!(!run(&format!("verify {path}")).status.success());
}

#[test]
#[ignore = "needs redis-server"]
fn a_second_replay_hits_the_firsts_redis_server() {
    let server = crate::redis::Server::start(&[]);
    second_process_hits("remote", &format!("--remote {}", server.url()));
}

#[test]
#[ignore = "needs redis-server"]
fn replay_says_why_redis_refuses_it_and_goes_on() {
    let server = crate::redis::Server::start(&["--requirepass", "hunter2"]);
    let url = server.url().replace("//", "//:hunter3@");
    let output = run(&format!("replay --limit 5 --bytes-per-token 16 --remote {url}"));
    let said = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    assert!(
        output.status.success() && said.contains("WRONGPASS") && !said.contains("hunter"),
        "{said}"
    );
}

#[test]
fn a_chart_keeps_its_traces_name_as_text() {
    let folder = tempfile::tempdir().unwrap();
    let (trace, chart) = (folder.path().join("a<b>&.jsonl"), folder.path().join("chart.svg"));
    std::fs::write(&trace, "{\"tokens\": [1, 2, 3]}\n{\"tokens\": [1, 2, 4]}\n").unwrap();
    let points = json(&format!(
        "plan {} --page-tokens 1 --pages 8 --chart {}",
        trace.display(),
        chart.display()
    ));
    assert!(points.len() == 3 && points.iter().all(|point| point["hit_tokens"] == 2));
    assert!(std::fs::read_to_string(chart).unwrap().contains("a&lt;b&gt;&amp;.jsonl"));
}

#[test]
fn bad_flags_are_refused_with_the_cause() {
    for (arguments, cause) in [
        ("replay --device tpu", "`tpu`"),
        ("replay --device cuda:99", "CUDA"),
        ("replay --host-cache 9TiB", "cannot pin"),
        ("replay --page-tokens 0", "a token or more"),
        ("replay --state no-such-state", "no-such-state"),
        ("replay --state /dev/null", "not bf16 state"),
        ("replay no-such-trace", "no-such-trace"),
        ("plan --sizes 1GiB", "--model-config"),
        ("plan --packing 1.39", "--packing needs --model-config"),
        ("plan --bytes-per-token 1 --packing 0.72", "`0.72` is not a ratio"),
        ("plan --bytes-per-token 1 --packing NaN", "`NaN` is not a ratio"),
    ] {
        let output = run(arguments);
        assert!(
            !output.status.success() && String::from_utf8_lossy(&output.stderr).contains(cause),
            "{arguments}: {output:?}"
        );
    }
}

/// Mooncake's conversation trace, where it has been put beside the checkout.
#[test]
fn the_public_chat_trace_gives_its_known_figures_where_it_is_present() {
    let trace = PathBuf::from(env!("CARGO_MANIFEST_DIR")).join("../../../shared/traces/chat.jsonl");
    if trace.exists() {
        let points =
            json(&format!("plan {} --pages 4000 --policy lru,optimal,adaptive", trace.display()));
        let [lru, optimal, adaptive] = [0, 1, 2].map(|policy| percent_hit(&points[policy]));
        assert!(
            (lru - 9.20).abs() < 0.01 && (optimal - 32.67).abs() < 0.01 && adaptive > 15.98,
            "{lru} {optimal} {adaptive}"
        );
    }
}
