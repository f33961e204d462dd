//! Cases in the `explain` example's format, with the distribution or the error that each expects.

#[path = "../../examples/explain/case.rs"]
mod case;

use std::fs;
use std::path::Path;

use case::Case;
use memra_core::Device;
use memra_core::testing::on_every_backend;
use memra_sampler::CpuSampler;
use serde_json::Value;

use crate::fixture::{Rows, everywhere};

const OWN: &str = r#"{"logits": [3, "nan", 3, 7], "vocab": 3, "allowed": [0, 2], "expect": {"ids": [0, 2], "probs": [0.5, 0.5]}}
{"logits": [1, 0, 5], "logit_bias": {"1": 0.5, "2": "-inf"}, "history": [1, -1, 0], "last_n": 2, "frequency_penalty": 0.5, "expect": {"ids": [0, 1], "probs": [0.5, 0.5]}}
{"logits": [0, 0, 0, -100], "top_n_sigma": 2, "xtc_probability": 1, "xtc_threshold": 0.4, "typical_p": 0.1, "expect": {"ids": [0, 1, 2], "probs": [0.333333, 0.333333, 0.333333]}}
{"logits": [0, 0, 2], "history": [0, 1, 2, 0, 1], "dry_multiplier": 1, "dry_base": 2, "dry_allowed_length": 1, "dry_last_n": 5, "dry_breakers": [[9]], "min_tokens": 6, "stop_tokens": [0], "expect": {"ids": [1, 2], "probs": [0.5, 0.5]}}
{"logits": [0, 0], "history": [0], "banned_sequences": [[0, 0]], "expect": {"ids": [1], "probs": [1]}}
{"logits": [1, 2], "vocab": 3, "expect": {"error": true}}
{"logits": [1, 2], "allowed": [], "expect": {"error": true}}"#;

/// Our own cases, and those of `../shared/vectors` if it is beside the checkout.
fn lines() -> Vec<String> {
    let shared = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../../shared/vectors");
    let files = ["sampler-edges.jsonl", "sampler-transformers.jsonl", "sampler-llama-cpp.jsonl"];
    let texts = files.iter().filter_map(|file| fs::read_to_string(shared.join(file)).ok());
    texts
        .chain([OWN.to_owned()])
        .flat_map(|text| text.lines().map(str::to_owned).collect::<Vec<_>>())
        .collect()
}

fn distribution(case: &Case, device: &Device) -> anyhow::Result<Vec<f32>> {
    let (logits, request) = (case.logits()?, case.request()?);
    CpuSampler::new(logits.len())?;
    let rows = Rows::new(&[&logits]).masked(case.mask(logits.len()));
    Ok(everywhere(device, &rows, &request)?.1)
}

#[test]
fn a_line_can_start_with_a_byte_order_mark() {
    let case = Case::parse("\u{feff}{\"logits\": [1]}\r".as_bytes()).unwrap();
    assert_eq!(case.logits().unwrap(), [1.0]);
}

#[test]
fn a_misspelt_key_is_refused_by_name() {
    let refused = Case::parse(br#"{"logits": [1], "top-p": 0.5}"#).unwrap_err().to_string();
    assert!(refused.contains("`top-p`") && refused.contains("`top_p`"), "{refused}");
}

#[test]
fn a_value_of_the_wrong_type_is_refused_by_its_key() {
    for (key, value) in [("dry_last_n", "-1"), ("dry_breakers", r#"[":"]"#), ("top_p", "true")] {
        let line = format!(r#"{{"logits": [1], "logit_bias": {{"0": 1}}, "{key}": {value}}}"#);
        let refused = Case::parse(line.as_bytes()).unwrap_err().to_string();
        assert!(refused.starts_with(key), "{refused}");
    }
}

on_every_backend! {
    fn every_case_gets_its_expected_distribution_or_error(rig) {
        for line in lines() {
            let json: Value = serde_json::from_str(&line).unwrap();
            let (name, expect) = (&json["name"], &json["expect"]);
            let result = distribution(&Case::parse(line.as_bytes()).unwrap(), rig.device());
            assert_eq!(result.is_err(), expect["error"] == true, "{name}: {result:?}");
            let Ok(mut left) = result else { continue };
            let mut distance = 0.0;
            for (at, id) in expect["ids"].as_array().unwrap().iter().enumerate() {
                let actual = std::mem::take(&mut left[id.as_u64().unwrap() as usize]);
                distance += (f64::from(actual) - expect["probs"][at].as_f64().unwrap()).abs() / 2.0;
            }
            assert!(distance <= 2e-5 && left.iter().all(|&p| p == 0.0), "{name}: {distance}");
        }
    }
}
