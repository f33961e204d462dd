use std::io::{Seek, Write};
use std::process::Command;

use serde_json::Value;

const TINY: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/models/tiny.json");

pub fn chat(arguments: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_chat"));
    command.arg("--json").args(arguments);
    command
}

fn tiny(arguments: &[&str]) -> Command {
    chat(&[&["--random-weights", TINY, "--max-tokens", "8"], arguments].concat())
}

pub fn replies(command: &mut Command) -> Vec<Value> {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap().lines().map(|line| line.parse().unwrap()).collect()
}

pub fn failure(command: &mut Command) -> String {
    let output = command.output().unwrap();
    let message = String::from_utf8(output.stderr).unwrap();
    assert_eq!(output.status.code(), Some(1), "{message}");
    message
}

#[test]
fn the_demo_answers_cold_and_from_each_tier() {
    let replies = replies(&mut tiny(&[]));
    assert_eq!((replies.len(), &replies[0]["cached_tokens"]), (4, &0.into()));
    for (reply, tier) in replies[1..].iter().zip(["device", "host", "disk"]) {
        assert!(reply["cached_from"][tier].as_u64().unwrap() > 1024);
        assert!(reply["first_token_ms"].as_f64().unwrap() > 0.0);
        assert_eq!(reply["output_ids"], replies[0]["output_ids"]);
    }
}

#[test]
fn a_new_process_goes_on_from_disk() {
    let prompt = "one two three four five ".repeat(8);
    let expected = replies(&mut tiny(&["--prompt", &prompt])).remove(0);
    for stages in ["1", "2"] {
        let disk = tempfile::tempdir().unwrap();
        for cached in [0, 32] {
            let mut command = tiny(&["--prompt", &prompt, "--stages", stages]);
            let reply = replies(command.arg("--disk").arg(disk.path())).remove(0);
            assert_eq!(reply["cached_tokens"], cached);
            assert_eq!(reply["output_ids"], expected["output_ids"]);
        }
    }
}

#[test]
fn a_seed_decides_the_reply() {
    let [first, again, other] = ["1", "1", "2"].map(|seed| {
        let mut command = tiny(&["--prompt", "hello", "--temperature", "1", "--seed", seed]);
        replies(&mut command)[0]["output_ids"].take()
    });
    assert_eq!(first, again);
    assert_ne!(first, other);
}

#[test]
fn a_chat_reuses_its_earlier_turns_and_outlives_a_line_too_long() {
    let mut input = tempfile::tempfile().unwrap();
    writeln!(input, "{}\n\n{}\nmore", "word ".repeat(30), "word ".repeat(100)).unwrap();
    input.rewind().unwrap();
    let replies = replies(tiny(&["--interactive", "--context", "64"]).stdin(input));
    let cached: Vec<_> = replies.iter().map(|reply| reply["cached_tokens"].clone()).collect();
    assert_eq!(cached, [0, 32]);
}

#[test]
fn bad_arguments_are_explained() {
    assert!(failure(&mut tiny(&["--stages", "4"])).contains("from 1 to 3 stages"));
    assert!(failure(&mut tiny(&["--temperature=-1"])).contains("temperature"));
    assert!(failure(&mut chat(&["--model", "../missing"])).contains("neither a folder"));
    assert!(failure(&mut chat(&["--random-weights", "missing.json"])).contains("missing.json"));
}

#[test]
#[ignore = "downloads SmolLM2, and needs ../shared beside the checkout"]
fn smollm2_replies_as_it_does_in_transformers() {
    let vectors = concat!(env!("CARGO_MANIFEST_DIR"), "/../../../shared/vectors");
    for line in std::fs::read_to_string(format!("{vectors}/smollm2-greedy.jsonl")).unwrap().lines()
    {
        let case: Value = line.parse().unwrap();
        for stages in ["1", "2"] {
            let disk = tempfile::tempdir().unwrap();
            for cached in [0, 32] {
                let mut command = chat(&["--max-tokens", "24", "--stages", stages]);
                command.args(["--prompt", case["prompt"].as_str().unwrap()]);
                let reply = replies(command.arg("--disk").arg(disk.path())).remove(0);
                assert_eq!(reply["cached_from"]["disk"], cached);
                for field in ["prompt_ids", "output_ids", "text"] {
                    assert_eq!(reply[field], case[field], "{field} in {stages} stage(s)");
                }
            }
        }
    }
}
