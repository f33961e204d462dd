//! The forms of trace that `memra-cache` reads.

#![cfg(feature = "cli")]

use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};

use flate2::Compression;
use flate2::write::GzEncoder;
use serde_json::{Value, json};

const PLAN: &str = "plan --policy lru --pages 100000";

fn binary() -> PathBuf {
    let bundled = std::env::var_os("MEMRA_BIN_DIR").map(|bin| Path::new(&bin).join("memra-cache"));
    bundled.unwrap_or(env!("CARGO_BIN_EXE_memra-cache").into())
}

fn run_as(mut command: Command, arguments: &str, trace: impl AsRef<[u8]>) -> Output {
    let mut file = tempfile::NamedTempFile::new().unwrap();
    file.write_all(trace.as_ref()).unwrap();
    command.args(arguments.split_whitespace()).arg("--json").arg(file.path()).output().unwrap()
}

fn run(arguments: &str, trace: impl AsRef<[u8]>) -> Output {
    run_as(Command::new(binary()), arguments, trace)
}

fn stderr(output: &Output) -> String {
    String::from_utf8_lossy(&output.stderr).into_owned()
}

/// Hit tokens and prompt tokens.
fn counts(output: &Output) -> [u64; 2] {
    assert!(output.status.success(), "{}", stderr(output));
    let mut reports = serde_json::Deserializer::from_slice(&output.stdout).into_iter::<Value>();
    let report = reports.next().unwrap().unwrap();
    ["hit_tokens", "prompt_tokens"].map(|key| report[key].as_u64().unwrap())
}

#[track_caller]
fn assert_refused(output: &Output, cause: &str) {
    assert!(output.status.code() == Some(1) && stderr(output).contains(cause), "{output:?}");
}

fn lines(rows: Value) -> String {
    rows.as_array().unwrap().iter().map(|row| format!("{row}\n")).collect()
}

fn plan(flags: &str, rows: Value) -> Output {
    run(&format!("{PLAN} {flags}"), lines(rows))
}

fn fixture(extension: &str) -> Vec<u8> {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/traces");
    std::fs::read(folder.join(format!("three.{extension}"))).unwrap()
}

#[test]
fn a_delayed_turn_follows_its_sessions_history_to_the_token() {
    let trace = lines(json!([
        {"session_id": "a", "timestamp": 0, "input_length": 600, "output_length": 100, "hash_ids": [1, 2]},
        {"session_id": "a", "delay": 50, "input_length": 400, "output_length": 30, "hash_ids": [3]},
        {"session_id": "a", "delay": 0, "input_length": 70},
        {"session_id": "b", "timestamp": 10, "input_length": 600, "output_length": 100, "hash_ids": [1, 2]},
        {"session_id": "b", "delay": 50, "input_length": 400, "hash_ids": [3]},
    ]));
    // The prompts are 600, 1,100 and 1,200 tokens, then 600 and 1,100. The two replies differ.
    for (page, hit) in [(512, 3 * 512 + 1024), (16, 3 * 592 + 1088), (100, 599 + 2 * 600 + 1100)] {
        let output = run(&format!("{PLAN} --page-tokens {page}"), &trace);
        assert_eq!(counts(&output), [hit, 4600], "{page}");
    }
    for engine in ["", "--concurrency 1"] {
        let replay = format!("replay --device cpu --bytes-per-token 16 --page-tokens 16 {engine}");
        assert_eq!(counts(&run(&replay, &trace)), [3 * 592 + 1088, 4600], "{engine}");
    }
}

#[test]
fn sessions_with_no_replies_share_their_equal_turns() {
    let rows = json!([
        {"session_id": 1, "input_length": 512, "hash_ids": [1]},
        {"session_id": 1, "delay": 1, "input_length": 513, "hash_ids": [2, 3]},
        {"session_id": 2, "input_length": 512, "hash_ids": [1]},
        {"session_id": 2, "delay": 1, "input_length": 513, "hash_ids": [2, 4]},
    ]);
    let output = plan("", rows);
    assert_eq!(counts(&output), [512 + 511 + 1024, 3074]);
    assert!(stderr(&output).contains("sessions start 100 ms apart"));
}

#[test]
fn sessions_that_all_start_at_once_draw_a_warning() {
    let start = |id, time| json!({"session_id": id, "timestamp": time, "tokens": [1]});
    let turn = json!({"session_id": 1, "delay": 1, "tokens": [2]});
    for (time, warns) in [(0, true), (1000, false)] {
        let output = plan("", json!([start(1, 0), turn, start(2, time)]));
        assert_eq!(stderr(&output).contains("all 2 sessions start at once"), warns);
    }
}

#[test]
fn a_session_id_alone_adds_no_history() {
    let rows = json!([
        {"session_id": "a", "input_length": 600, "output_length": 9, "hash_ids": [1, 2]},
        {"session_id": "a", "delay": null, "input_length": 1100, "hash_ids": [1, 3, 4]},
    ]);
    assert_eq!(counts(&plan("", rows)), [512, 1700]);
}

#[test]
fn a_whole_prompt_with_a_delay_draws_a_warning() {
    let rows = json!([
        {"session_id": "a", "input_length": 600, "hash_ids": [1, 2]},
        {"session_id": "a", "delay": 1, "input_length": 1100, "hash_ids": [1, 3, 4]},
    ]);
    assert!(stderr(&plan("", rows)).contains("line 2 repeats its session's first ids"));
}

#[test]
fn a_session_cannot_grow_past_the_token_limit() {
    let turn = json!({"session_id": "a", "delay": 1, "input_length": 9_000_000});
    assert_refused(&plan("", json!([turn, turn])), "line 2: with its session's history");
}

#[test]
fn rows_without_ids_share_nothing() {
    let rows = json!([
        {"input_length": 1100},
        {"input_length": 1100, "hash_ids": []},
        {"input_length": 1100, "hash_ids": [0, 0, 0]},
    ]);
    let output = plan("", rows);
    assert_eq!(counts(&output), [0, 3300]);
    assert!(stderr(&output).contains("in 2 of 3 rows"));

    let tokens = json!({"prompt_token_ids": [1u32 << 31, 5, 6]});
    let rows = json!([tokens, {"input_length": 3}, tokens]);
    assert_eq!(counts(&plan("--page-tokens 1", rows)), [2, 9]);
}

#[test]
fn an_empty_list_hides_neither_a_rows_other_ids_nor_its_length() {
    for (row, hit) in [
        (json!({"hash_ids": [], "input_length": 4, "prompt_token_ids": [1, 2, 3, 4]}), 3),
        (json!({"tokens": [], "prompt_token_ids": [1, 2, 3, 4]}), 3),
        (json!({"prompt_token_ids": [], "input_length": 4}), 0),
    ] {
        assert_eq!(counts(&plan("--page-tokens 1", json!([row, row]))), [hit, 8], "{row}");
    }
}

#[test]
fn milliseconds_that_could_as_well_be_seconds_are_said_to_be_assumed() {
    for (gap, in_doubt) in [(30, true), (300, false)] {
        let rows = (0..3000).map(|row| json!({"timestamp": row * gap, "tokens": [1]}));
        let said = stderr(&plan("", rows.collect()));
        assert_eq!(said.contains("assuming timestamps in milliseconds"), in_doubt, "{said}");
    }
}

#[test]
fn the_block_size_comes_from_the_row_the_flag_or_the_lengths() {
    let rows = |size: Option<u32>| {
        json!([
            {"block_size": size, "input_length": 96, "hash_ids": [1, 2]},
            {"block_size": size, "input_length": 97, "hash_ids": [1, 3, 4]},
        ])
    };
    let inferred = plan("--page-tokens 16", rows(None));
    assert!(stderr(&inferred).contains("assuming 48 tokens"));
    assert_eq!(counts(&inferred), [48, 193]);
    assert_eq!(counts(&plan("--page-tokens 32 --block-tokens 48", rows(None))), [32, 193]);
    assert_eq!(counts(&plan("--page-tokens 48 --block-tokens 7", rows(Some(48)))), [48, 193]);
    assert_refused(&plan("--block-tokens 16", rows(None)), "line 1: 96 tokens need 6");
}

#[test]
fn a_checkpoint_follows_the_last_whole_block_of_any_size() {
    let turn =
        |len: u32, ids: Value| json!({"block_size": 48, "input_length": len, "hash_ids": ids});
    let blocks = json!([turn(130, json!([1, 2, 3])), turn(150, json!([1, 2, 4, 5]))]);
    // A session's next turn shares the partial block too.
    let session = json!([
        {"session_id": 1, "block_size": 48, "input_length": 128, "hash_ids": [1, 2, 3]},
        {"session_id": 1, "delay": 1, "input_length": 24},
    ]);
    for (trace, hit) in [(lines(blocks), 96), (lines(session), 128)] {
        let replay = "replay --device cpu --layout hybrid";
        for command in [PLAN, replay, &format!("{replay} --concurrency 1")] {
            let model = "--page-tokens 16 --bytes-per-token 16 --checkpoint-bytes 4KiB";
            assert_eq!(
                counts(&run(&format!("{command} {model}"), &trace)),
                [hit, 280],
                "{command}"
            );
        }
    }
}

#[test]
fn lengths_that_settle_no_block_size_are_refused() {
    let several =
        json!([{"input_length": 20, "hash_ids": [1]}, {"input_length": 30, "hash_ids": [1, 2]}]);
    assert_refused(&plan("", several), "from 20 to 29 fits the trace: give it with --block-tokens");

    let whole_blocks_only = json!([{"input_length": 127, "hash_ids": [1]}, {"input_length": 128, "hash_ids": [1, 2]}, {"input_length": 191, "hash_ids": [1, 2]}, {"input_length": 192, "hash_ids": [1, 2, 3]}]);
    assert_refused(&plan("", whole_blocks_only.clone()), "line 4: ");
    let output = plan("--block-tokens 64 --page-tokens 16", whole_blocks_only);
    assert_eq!(counts(&output), [64 + 128 + 128, 638]);
}

#[test]
fn equal_ids_in_another_scope_do_not_hit() {
    let row = |mut names: Value| {
        names["input_length"] = 600.into();
        names["hash_ids"] = json!([1, 2]);
        names
    };
    let scopes = [
        json!({}),
        json!({"tenant": "a"}),
        json!({"model": "a"}),
        json!({"cache_salt": "a"}),
        json!({"model": "a", "cache_salt": "b"}),
        json!({"model": "ab"}),
        json!({"block_size": 256}),
    ];
    let rows = scopes.iter().chain(&scopes[4..5]).cloned().map(row).collect::<Value>();
    assert_eq!(counts(&plan("", rows.clone())), [512, 4800]);
    assert_eq!(counts(&plan("--tenants 1", rows)), [1024, 4800]);

    let session = json!([
        row(json!({"session_id": "s", "model": "a"})),
        {"session_id": "s", "delay": 1, "input_length": 1},
    ]);
    assert_eq!(counts(&plan("", session)), [512, 1201]);
}

#[test]
fn ids_of_any_width_stay_distinct() {
    let ids = [
        "1",
        "-1",
        "4294967297",
        "18446744073709551617",
        "18446744073709551618",
        "340282366920938463463374607431768211457",
        "340282366920938463463374607431768211458",
        "\"0xff\"",
        "\"18446744073709551618\"",
    ];
    let trace = ids.map(|id| format!("{{\"input_length\": 513, \"hash_ids\": [{id}, 0]}}\n"));
    assert_eq!(counts(&run(PLAN, trace.concat())), [512, 9 * 513]);
}

#[test]
fn rows_play_in_time_order_in_the_unit_given() {
    let rows = json!([
        {"session_id": "a", "timestamp": 5, "input_length": 513, "hash_ids": [1, 2]},
        {"session_id": "a", "delay": 500, "input_length": 1},
        {"timestamp": 6, "input_length": 513, "hash_ids": [3, 4]},
    ]);
    // The cache has one page, so the second turn hits only if it comes before the last row.
    let run = |flag| run(&format!("plan --policy lru --pages 1 {flag}"), lines(rows.clone()));
    let (assumed, given) = (run(""), run("--time-unit s"));
    assert_eq!((counts(&assumed)[0], counts(&given)[0]), (0, 512));
    assert!(stderr(&assumed).contains("assuming timestamps in milliseconds"));
    assert_eq!(stderr(&given), "");
}

#[test]
fn compressed_traces_read_like_plain_ones() {
    for extension in ["jsonl", "jsonl.gz", "jsonl.xz", "jsonl.zst"] {
        let file = fixture(extension);
        assert_eq!(counts(&run(PLAN, &file)), [2048, 3300], "{extension}");
        assert_eq!(counts(&run(PLAN, file.repeat(2))), [5120, 6600], "{extension} twice");
    }
    let skippable_frame = b"\x50\x2a\x4d\x18\x02\0\0\0ab".to_vec();
    assert_eq!(counts(&run(PLAN, [skippable_frame, fixture("jsonl.zst")].concat())), [2048, 3300]);
}

#[test]
fn a_cut_or_damaged_archive_is_refused() {
    for (extension, format) in [("jsonl.gz", "gzip"), ("jsonl.xz", "xz"), ("jsonl.zst", "zstd")] {
        let (mut file, cause) = (fixture(extension), format!("cannot unpack the {format} data"));
        for kept in [8, file.len() / 2, file.len() - 1] {
            assert_refused(&run(PLAN, &file[..kept]), &cause);
        }
        *file.last_mut().unwrap() ^= 1;
        assert_refused(&run(PLAN, &file), &cause);
    }
}

#[test]
fn an_archive_that_expands_too_far_is_refused() {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::best());
    encoder.write_all(format!("{}\n", " ".repeat(1 << 20)).as_bytes()).unwrap();
    assert_refused(&run(PLAN, encoder.finish().unwrap().repeat(200)), "expands past the limit");
}

#[test]
fn a_line_past_the_token_limit_is_refused_in_little_memory() {
    let list = "1,".repeat(30 << 20);
    for (key, cause) in [("tokens", "over the limit"), ("hash_ids", "more `hash_ids`")] {
        let mut capped = Command::new("sh");
        capped.args(["-c", "ulimit -v 400000 && exec \"$0\" \"$@\""]).arg(binary());
        let line = format!("{{\"input_length\": 9, \"{key}\": [{list}1]}}");
        assert_refused(&run_as(capped, PLAN, line), cause);
    }
}

/// Cases from a set of vectors, where it has been put beside the checkout.
#[test]
fn the_trace_vectors_give_their_counts_where_they_are_present() {
    let path =
        Path::new(env!("CARGO_MANIFEST_DIR")).join("../../../shared/vectors/trace-forms.jsonl");
    let Ok(cases) = std::fs::read_to_string(path) else { return };
    for case in cases.lines().map(|line| serde_json::from_str::<Value>(line).unwrap()) {
        let flags = case["flags"].as_array().unwrap().iter().map(|flag| flag.as_str().unwrap());
        let mut flags = flags.collect::<Vec<_>>().join(" ");
        let config = tempfile::NamedTempFile::new().unwrap();
        if !case["config"].is_null() {
            std::fs::write(&config, case["config"].to_string()).unwrap();
            flags += &format!(" --model-config {}", config.path().display());
        }
        let output = run(&format!("plan --policy lru {flags}"), lines(case["rows"].clone()));
        let expected = ["hit_tokens", "prompt_tokens"].map(|key| case["expect"][key].as_u64());
        assert_eq!(counts(&output).map(Some), expected, "{}", case["name"]);
    }
}
