//! Models' configs, in the library and in `plan` and `replay`.

#![cfg(feature = "cli")]

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};

use memra_cache::{
    CheckpointPlanner, CheckpointSizes, ConfigError, Eviction, ModelConfig, ModelLayer,
    PlannedRequest,
};
use memra_core::{DType, Device};
use serde_json::{Value, json};

fn parse(config: &Value) -> Result<ModelConfig, ConfigError> {
    ModelConfig::parse(config.to_string().as_bytes())
}

fn sizes(config: &Value) -> (u64, u64) {
    let model = parse(config).unwrap_or_else(|error| panic!("{config}: {error}"));
    (model.bytes_per_token(), model.state_bytes())
}

/// Four layers, whose keys and values are 64 bytes a token each, with `more` on top.
fn small(model_type: &str, more: Value) -> Value {
    let mut config = json!({
        "model_type": model_type, "num_hidden_layers": 4, "hidden_size": 32,
        "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8,
    });
    config.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    config
}

fn qwen_27b() -> Value {
    json!({"model_type": "qwen3_5", "text_config": {
        "num_hidden_layers": 64, "linear_num_value_heads": 48, "mamba_ssm_dtype": "float32",
    }})
}

/// Runs the binary in a folder that has `config.json` and these other files.
fn run(arguments: &str, config: &Value, files: &[(&str, &str)]) -> Output {
    let folder = tempfile::tempdir().unwrap();
    for (name, text) in [("config.json", &*config.to_string())].iter().chain(files) {
        fs::write(folder.path().join(name), text).unwrap();
    }
    let built = PathBuf::from(env!("CARGO_BIN_EXE_memra-cache"));
    let bundled = std::env::var_os("MEMRA_BIN_DIR").map(|bin| Path::new(&bin).join("memra-cache"));
    let mut command = Command::new(bundled.map_or(built, |path| path.canonicalize().unwrap()));
    command.args(arguments.split(' ')).current_dir(folder.path()).output().unwrap()
}

fn point(output: Output) -> Value {
    assert!(output.status.success(), "{output:?}");
    serde_json::from_slice(&output.stdout).unwrap()
}

#[test]
fn each_family_places_its_windows_by_its_own_rule() {
    let asked = json!({"use_sliding_window": true, "sliding_window": 10, "max_window_layers": 1});
    let window = json!({"sliding_window": 10});
    for (model_type, more, expected) in [
        ("llama", json!({}), "FFFF"),
        ("mistral", json!({}), "WWWW"),
        ("mistral", json!({"sliding_window": null}), "FFFF"),
        ("phi3", json!({"sliding_window": 4096, "max_position_embeddings": 4096}), "FFFF"),
        ("qwen2", window.clone(), "FFFF"),
        ("qwen2", asked.clone(), "FWWW"),
        ("qwen2_moe", asked.clone(), "WFFF"),
        ("qwen3_moe", asked.clone(), "WWWW"),
        ("smollm3", asked, "FFFW"),
        ("gemma2", json!({}), "WFWF"),
        ("gemma3_text", json!({"sliding_window_pattern": 3}), "WWFW"),
        ("gemma3n_text", json!({"num_kv_shared_layers": 1}), "WWW-"),
        ("gemma4_text", json!({}), "WWWF"),
        ("exaone4", json!({"sliding_window_pattern": "LLLG"}), "WWWF"),
        ("llama4_text", json!({"no_rope_layers": []}), "WWWF"),
        ("llama4_text", json!({"no_rope_layers": [0, 1, 1, 0]}), "FWWF"),
        ("llama4_text", json!({"attention_chunk_size": null}), "FFFF"),
        ("unheard_of", json!({"sliding_window": 10, "use_sliding_window": false}), "FFFF"),
    ] {
        let config = small(model_type, more);
        let letter = |layer: &ModelLayer| match layer {
            ModelLayer::Full(_) => 'F',
            ModelLayer::Windowed { .. } => 'W',
            ModelLayer::None => '-',
            other => panic!("{other:?}"),
        };
        let letters: String = parse(&config).unwrap().layers().iter().map(letter).collect();
        assert_eq!(letters, expected, "{config}");
    }
}

#[test]
fn each_kind_of_layer_has_its_size() {
    let mamba2 = (64 * 256 + (64 + 2 * 256) * 3) * 2;
    let saved = json!({"per_layer_config": {"03": {"head_dim": 16, "num_key_value_heads": 1}}});
    let blocks = [false, true, true, true]
        .map(|no_op| json!({"attention": {"no_op": no_op, "n_heads_in_group": 4}}));
    for (config, expected) in [
        (json!({"model_type": "llava", "text_config": {"model_type": "llama"}}), (512 << 10, 0)),
        (json!({"n_layer": 12, "n_head": 12, "n_embd": 768, "dtype": "float32"}), (73_728, 0)),
        (json!({"model_type": "falcon"}), (32 * 2 * 64 * 2, 0)),
        (json!({"model_type": "deepseek_v3"}), (61 * 576 * 2, 0)),
        (json!({"model_type": "deepseek_v32"}), (61 * (576 + 128) * 2, 0)),
        (small("glm_moe_dsa", json!({"index_topk_pattern": "FSSF"})), (4 * 1152 + 2 * 256, 0)),
        (small("glm_moe_dsa", json!({"index_topk_freq": 2})), (4 * 1152 + 3 * 256, 0)),
        (small("nemotron-nas", json!({"block_configs": blocks})), (32, 0)),
        (small("gemma4", json!({})), (2 * 2 * 512 * 2, 3 * 512 * 64)),
        (small("gemma4", saved), (64, 3 * 512 * 64)),
        (qwen_27b(), (64 << 10, 48 * (48 * 128 * 128 * 4 + 80 * 128 * 3 * 2))),
        (small("bamba", json!({"attn_layer_indices": [1]})), (64, 3 * mamba2)),
        (small("falcon_h1", json!({"mamba_d_ssm": null})), (4 * 64, 4 * mamba2)),
        (
            small("jamba", json!({"attn_layer_period": 4, "attn_layer_offset": 1})),
            (64, 3 * 64 * 38),
        ),
        (small("mamba", json!({})), (0, 4 * 64 * 19 * 2)),
        (small("falcon_mamba", json!({"expand": 16, "intermediate_size": 64})), (0, 4 * 64 * 38)),
        (small("gemma4_unified", json!({})), (2 * 2 * 512 * 2, 3 * 1024 * 64)),
        (small("lfm2", json!({"full_attn_idxs": [0, 2]})), (128, 2 * 32 * 2 * 2)),
        (
            small("nemotron_h", json!({"hybrid_override_pattern": "M-*E"})),
            (64, 8192 * 128 * 4 + (8192 + 2 * 8 * 128) * 3 * 2),
        ),
    ] {
        assert_eq!(sizes(&config), expected, "{config}");
        let layout = parse(&config).unwrap().layout(&Device::cpu(), 16).unwrap();
        assert_eq!(layout.page_bytes(), 16 * expected.0, "{config}");
        assert_eq!(layout.needs_checkpoint(), expected.1 > 0, "{config}");
    }
}

#[test]
fn the_element_type_is_the_engines_then_the_quantizations_then_the_models() {
    let quantized =
        |scheme| small("llama", json!({"quantization_config": {"kv_cache_scheme": scheme}}));
    assert_eq!(sizes(&quantized(json!(null))).0, 256);
    assert_eq!(sizes(&quantized(json!({"num_bits": 8, "type": "float"}))).0, 128);
    let four_bits = quantized(json!({"num_bits": 4}));
    assert!(matches!(parse(&four_bits), Err(ConfigError::Unsupported(_))));
    let forced = ModelConfig::parse_with_dtype(four_bits.to_string().as_bytes(), DType::F32);
    assert_eq!(forced.unwrap().bytes_per_token(), 512);
}

#[test]
fn a_multimodal_models_own_type_comes_before_its_language_models() {
    for (whole, expected) in [(json!("bfloat16"), DType::BF16), (json!(null), DType::F32)] {
        let text = small("llama", json!({"dtype": "float32"}));
        let config = json!({"model_type": "llava", "torch_dtype": whole, "text_config": text});
        assert_eq!(parse(&config).unwrap().cache_dtype(), expected, "{config}");
    }
}

#[test]
fn pythons_bare_infinity_and_nan_are_read() {
    let text = br#"{"a": "\" NaN", "limit": [-Infinity, Infinity, NaN], "model_type": "gpt2"}"#;
    assert_eq!(ModelConfig::parse(text).unwrap().bytes_per_token(), 36_864);
    let error = ModelConfig::parse(br#"{"model_type": "gpt2", "n_head": NaN}"#).unwrap_err();
    assert!(matches!(error, ConfigError::Invalid { key: "n_head", .. }), "{error}");
}

#[test]
fn an_unknown_family_with_any_sign_of_other_layers_is_refused() {
    for (key, value) in [
        ("sliding_window", json!(128)),
        ("layer_types", json!(["full_attention", "linear_attention"])),
        ("kv_lora_rank", json!(512)),
        ("mamba_d_state", json!(16)),
        ("v_head_dim", json!(4)),
        ("num_query_groups", json!(1)),
        ("num_attention_groups", json!(1)),
        ("n_local_heads", json!(1)),
        ("dense_attention_every_n_layers", json!(2)),
        ("window_tokens", json!(128)),
        ("flavours", json!([0, 0, 0, 1])),
    ] {
        let error = parse(&small("unheard_of", json!({key: value}))).unwrap_err();
        let ConfigError::UnknownFamily { model_type, key: named, .. } = error else {
            panic!("{error}")
        };
        assert_eq!((model_type.as_deref(), &*named), (Some("unheard_of"), key));
    }
}

#[test]
fn what_is_missing_or_wrong_is_named() {
    for (config, cause) in [
        (json!([]), "not an object"),
        (json!({}), "no `num_hidden_layers`"),
        (json!({"n_layer": -1}), "`n_layer` is not"),
        (small("llama", json!({"num_hidden_layers": 1_000_000})), "4,096"),
        (small("llama", json!({"num_attention_heads": 0})), "above 0"),
        (small("llama", json!({"kv_lora_rank": 64})), "`kv_lora_rank`"),
        (small("deepseek_v2", json!({"use_mla": false})), "`use_mla`"),
        (small("llama", json!({"dtype": "int3"})), "int3"),
        (small("gemma2", json!({"layer_types": ["full_attention"]})), "one for each layer"),
        (small("gemma2", json!({"layer_types": vec!["novel"; 4]})), "novel"),
        (small("gemma2", json!({"layer_types": vec!["mamba"; 4]})), "`layer_types`"),
        (small("gemma3n", json!({})), "fewer than the layers"),
        (small("nemotron_h", json!({"hybrid_override_pattern": "--"})), "keeps any state"),
    ] {
        let error = parse(&config).unwrap_err().to_string();
        assert!(error.contains(cause), "{config}: {error}");
    }
}

/// The cases are in `../shared/vectors`, if that is beside the checkout.
#[test]
fn published_models_have_their_sizes() {
    let shared = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../../shared/vectors");
    let Ok(cases) = fs::read_to_string(shared.join("model-configs.jsonl")) else { return };
    for line in cases.lines() {
        let mut case: Value = serde_json::from_str(line).unwrap();
        // The cases take this family's state to have the model's type, where transformers has F32.
        if case["config"]["model_type"] == "nemotron_h" {
            let config = case["config"].as_object_mut().unwrap();
            config.entry("mamba_ssm_cache_dtype").or_insert(json!("bfloat16"));
        }
        if case["may_refuse"] == true && parse(&case["config"]).is_err() {
            continue;
        }
        let expected = |key: &str| case["expect"][key].as_u64().unwrap();
        let expected = (expected("bytes_per_token"), expected("state_bytes"));
        assert_eq!(sizes(&case["config"]), expected, "{}", case["name"]);
    }
}

#[test]
fn plan_says_what_it_understood() {
    let plan = "plan --limit 5 --policy lru --sizes 8GiB --model-config config.json";
    let table = String::from_utf8(run(plan, &qwen_27b(), &[]).stdout).unwrap();
    let understood = "16 full layers, 48 recurrent: 64 KiB a token, and 146.8 MiB a checkpoint";
    assert!(table.starts_with(understood), "{table}");
    let point = point(run(&format!("{plan} --json --kv-dtype fp8"), &qwen_27b(), &[]));
    assert_eq!([&point["bytes_per_token"], &point["state_bytes"]], [32 << 10, 153_944_064]);
}

#[test]
fn plan_warns_of_an_unknown_family_or_names_the_flags_that_size_it() {
    for (more, works) in [(json!({}), true), (json!({"sliding_window": 64}), false)] {
        let plan = "plan --limit 5 --model-config config.json";
        let output = run(plan, &small("unheard_of", more), &[]);
        let said = String::from_utf8_lossy(&output.stderr);
        assert_eq!((output.status.success(), said.contains("warning")), (works, works), "{said}");
        assert!(said.contains("--bytes-per-token and --checkpoint-bytes"), "{said}");
    }
}

#[test]
fn a_hybrid_model_hits_only_at_a_checkpoint() {
    let row = |id: u32| json!({"input_length": 1537, "hash_ids": [1, 2, id, id + 1]}).to_string();
    let trace = [10, 20, 30].map(row).join("\n");
    let plan = "plan trace.jsonl --json --policy lru --sizes 8GiB --model-config config.json";
    let hits = [qwen_27b(), json!({"model_type": "mistral"}), json!({"model_type": "llama"})]
        .map(|config| point(run(plan, &config, &[("trace.jsonl", &trace)]))["hit_tokens"].clone());
    assert_eq!(hits, [1024, 1024, 2048]);
}

#[test]
fn plan_and_replay_agree_on_models_with_checkpoints() {
    let narrow = |model_type| {
        small(model_type, json!({"num_key_value_heads": 1, "head_dim": 2, "sliding_window": 2048}))
    };
    for (config, policy) in [
        (narrow("gemma2"), "lru"),
        (narrow("gemma2"), "adaptive"),
        (narrow("mistral"), "segmented"),
    ] {
        let share = |command: &str| {
            let flags = format!("--limit 600 --json --policy {policy} --model-config config.json");
            let point = point(run(&format!("{command} {flags}"), &config, &[]));
            100.0 * point["hit_tokens"].as_f64().unwrap() / point["prompt_tokens"].as_f64().unwrap()
        };
        let planned = share("plan --no-targets --sizes 4MiB");
        let replayed = share("replay --device cpu --no-packing --device-cache 0 --host-cache 4MiB");
        assert!((planned - replayed).abs() < 0.5, "{policy}: {planned} and {replayed}");
        // The tier is small enough to evict, and large enough to hit.
        let ample = share("plan --no-targets --sizes 4GiB");
        assert!(planned > 1.0 && planned + 1.0 < ample, "{policy}: {planned}");
    }
}

/// Ten prompts of one page come round twice, so LRU hits none until it holds all ten. Under
/// `config.json`, a page is 1 MiB of bf16.
fn plan_ten_pages(flags: &str) -> Output {
    let row = |id: u32| json!({"input_length": 513, "hash_ids": [id % 10, 100 + id]}).to_string();
    let trace = (0..20).map(row).collect::<Vec<_>>().join("\n");
    let config = small("llama", json!({"head_dim": 64}));
    run(&format!("plan trace.jsonl --policy lru {flags}"), &config, &[("trace.jsonl", &trace)])
}

#[test]
fn plan_finds_and_marks_the_memory_and_disk_that_reach_most_hits() {
    let chart = tempfile::NamedTempFile::new().unwrap();
    let flags = format!("--model-config config.json --chart {}", chart.path().display());
    let table = String::from_utf8(plan_ten_pages(&flags).stdout).unwrap();
    for line in [
        "never evicts hits 49.90%",
        "90% of those hits take 7.2 MiB of host memory (lru), or 7.",
        "the disk keeps up",
        "pages pack 1.39 times smaller",
    ] {
        assert!(table.contains(line), "{table}");
    }
    let chart = fs::read_to_string(chart).unwrap();
    assert!(chart.contains("99% of possible hits: 7.2 MiB of host memory"), "{chart}");
    assert_eq!(chart.matches("MiB of disk").count(), 2, "{chart}");
}

#[test]
fn targets_count_packing_by_default_only_for_a_bf16_config() {
    for (model, ratio, plain_mib) in [
        ("--model-config config.json", 1.39, 10.0),
        ("--model-config config.json --packing 1", 1.0, 10.0),
        ("--model-config config.json --kv-dtype f16", 1.0, 10.0),
        ("--model-config config.json --kv-dtype fp8", 1.0, 5.0),
        ("--bytes-per-token 2KiB", 1.0, 10.0),
        ("--bytes-per-token 2KiB --packing 1.25", 1.25, 10.0),
    ] {
        let targets = &point(plan_ten_pages(&format!("--json --pages 1 {model}")))["targets"];
        assert_eq!(targets["packing"], ratio, "{model}");
        assert_eq!(targets["possible_hit_tokens"], 5120, "{model}");
        let excess = |key: &str| {
            targets["sizes"][1][key].as_f64().unwrap() * ratio / plain_mib / f64::from(1 << 20)
        };
        assert!((1.0..1.002).contains(&excess("host_bytes")), "{model}: {targets}");
        assert!((1.002..1.05).contains(&excess("disk_bytes")), "{model}: {targets}");
    }
}

#[test]
fn sizes_count_packing_only_when_it_is_given() {
    for (flag, pages, hit_tokens) in [("", 8, 0), (" --packing 1.39", 11, 5120)] {
        let flags = format!("--json --sizes 8MiB --model-config config.json{flag}");
        let point = point(plan_ten_pages(&flags));
        let figures = ["pages", "hit_tokens", "bytes_per_token"].map(|key| &point[key]);
        assert_eq!(figures, [pages, hit_tokens, 2048], "{flag}");
    }
}

#[test]
fn only_the_bf16_part_of_a_checkpoint_is_packed() {
    let plan =
        "plan --limit 5 --json --policy lru --pages 1 --packing 2 --model-config config.json";
    let (ssm, conv) = (48 * 48 * 128 * 128 * 4, 48 * 80 * 128 * 3 * 2);
    let targets = &point(run(plan, &qwen_27b(), &[]))["targets"];
    assert_eq!(targets["stored_state_bytes"], ssm + conv / 2);
}

#[test]
fn no_disk_makes_up_for_host_memory_that_cannot_hold_a_hit() {
    let flags = "--json --pages 1 --bytes-per-token 2KiB --host-cache";
    let disk_behind = |host| {
        point(plan_ten_pages(&format!("{flags} {host}")))["targets"]["sizes"][0]["disk_bytes"]
            .as_u64()
    };
    assert_eq!(["1023KiB", "10MiB"].map(disk_behind), [None, Some(0)]);
    assert!(disk_behind("1MiB") > Some(10 << 20));
}

#[test]
fn a_replay_reaches_a_target_with_the_disk_that_plan_gives_and_not_with_half() {
    for (model, layout) in [("", "dense"), (" --checkpoint-bytes 32KiB", "hybrid")] {
        let flags = format!("--limit 300 --json --policy lru --bytes-per-token 16{model}");
        let plan = point(run(&format!("plan --pages 1 {flags}"), &json!({}), &[]));
        let target = &plan["targets"]["sizes"][0];
        let share = |disk_bytes: u64| {
            let replay = format!(
                "replay --device cpu --layout {layout} --device-cache 0 --host-cache {} \
                 --no-packing --disk disk --disk-cache {disk_bytes} {flags}",
                target["host_bytes_with_disk"]
            );
            point(run(&replay, &json!({}), &[]))["hit_tokens"].as_f64().unwrap()
                / plan["targets"]["possible_hit_tokens"].as_f64().unwrap()
        };
        let disk_bytes = target["disk_bytes"].as_u64().unwrap();
        let shares = [share(disk_bytes), share(disk_bytes / 2)];
        assert!(shares[0] > 0.89 && shares[1] < 0.89, "{layout}: {shares:?}");
    }
}

#[test]
fn a_budget_of_more_frames_than_a_tier_can_have_is_all_used() {
    let sizes = CheckpointSizes::new(1, 4096, 1 << 40);
    let mut planner = CheckpointPlanner::new(16 << 40, sizes, Eviction::Lru).unwrap();
    for first in 0..15 {
        assert_eq!(planner.request(&PlannedRequest::new("", &[first])), 0);
    }
    assert_eq!(planner.request(&PlannedRequest::new("", &[0, 1])), 1);
}
