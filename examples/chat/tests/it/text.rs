//! Reading a model's tokenizer files as transformers does.

use std::fs;
use std::path::Path;

use serde_json::{Value, json};

use crate::cli::{chat, replies};
use crate::model::Model;

/// The tokens of the prompt `w7 w8`, once `change` has been made to the tiny model's folder.
fn prompt_ids(change: impl FnOnce(&Path)) -> Value {
    let folder = tempfile::tempdir().unwrap();
    Model::seeded(1).write(folder.path());
    change(folder.path());
    let mut command = chat(&["--prompt", "w7 w8", "--max-tokens", "1", "--model"]);
    replies(command.arg(folder.path()))[0]["prompt_ids"].take()
}

fn set(file: &Path, key: &str, value: Value) {
    let mut contents: Value = fs::read_to_string(file).unwrap().parse().unwrap();
    contents[key] = value;
    fs::write(file, contents.to_string()).unwrap();
}

#[test]
fn a_template_file_wins_over_the_template_in_the_config() {
    let template = "w2 {{ messages[0].content }} w3";
    let ids = prompt_ids(|folder| fs::write(folder.join("chat_template.jinja"), template).unwrap());
    assert_eq!(ids, json!([2, 7, 8, 3]));
}

#[test]
fn of_several_named_templates_the_default_is_used() {
    let templates = json!([
        { "name": "tool_use", "template": "w9" },
        { "name": "default", "template": "w4 {{ messages[0].content }}" },
    ]);
    let ids =
        prompt_ids(|folder| set(&folder.join("tokenizer_config.json"), "chat_template", templates));
    assert_eq!(ids, json!([4, 7, 8]));
}

#[test]
fn truncation_and_padding_left_over_from_training_are_ignored() {
    let truncation = json!({ "max_length": 2, "strategy": "LongestFirst", "stride": 0 });
    let padding = json!({
        "strategy": { "Fixed": 8 }, "direction": "Right", "pad_id": 0, "pad_type_id": 0,
        "pad_token": "w0",
    });
    for (key, setting) in [("truncation", truncation), ("padding", padding)] {
        let ids = prompt_ids(|folder| set(&folder.join("tokenizer.json"), key, setting));
        assert_eq!(ids, json!([1, 7, 8]), "{key}");
    }
}
