//! Decides whether a config of an unknown family is plainly dense.

use serde_json::Value;

use super::ConfigError;
use super::settings::{HEAD_DIM, LAYERS, Settings, WINDOW};

/// A setting with one of these in its name speaks of other layers, or of other sizes for some.
#[rustfmt::skip]
const SIGNS: &[&str] = &[
    "mamba", "ssm", "recurren", "rwkv", "lstm", "lru_", "linear_", "lightning", "delta", "kda",
    "conv_", "_conv", "state_size", "d_state", "hybrid", "mixer", "window", "sliding", "swa_",
    "_swa", "attention_chunk", "local_att", "global_", "lora_rank", "mla", "latent", "compress_",
    "index_", "indexer", "sparse_att", "sparse_config", "block_config", "block_type", "layer_type",
    "per_layer", "pattern", "attn_layer", "attention_layer", "attn_type", "attention_type",
    "full_att", "attn_config", "cross_att", "encoder_decoder", "kv_", "_kv", "key_value",
    "query_group", "head_dim", "head_size", "use_cla", "loop", "ut_steps", "cycles", "dim_head",
    "attention_group", "_heads", "gqa", "mqa", "multiquery", "every_n", "blocksparse",
];
/// A setting with one of these in its name has no bearing on the state.
const HARMLESS: &[&str] = &[
    "mlp",
    "moe",
    "ffn",
    "expert",
    "qkv",
    "token_id",
    "token_index",
    "vision",
    "image",
    "audio",
    "max_window_layers",
];

pub(super) fn check_dense(
    settings: &Settings<'_>,
    model_type: Option<&str>,
) -> Result<(), ConfigError> {
    match settings.file.iter().find(|(key, value)| is_sign(settings, key, value)) {
        Some((key, _)) => Err(ConfigError::UnknownFamily {
            model_type: model_type.map(str::to_owned),
            key: key.clone(),
        }),
        None => Ok(()),
    }
}

fn is_sign(settings: &Settings<'_>, key: &str, value: &Value) -> bool {
    let mentions = |words: &[&str]| words.iter().any(|word| key.contains(word));
    if is_off(value) || mentions(HARMLESS) {
        return false;
    }
    match key {
        "layer_types" | "layers_block_type" => !value.as_array().is_some_and(|names| {
            names.iter().all(|name| name == "full_attention" || name == "attention")
        }),
        WINDOW => {
            let turned_off = settings.value("use_sliding_window").is_some_and(|used| used == false);
            !turned_off && settings.window(WINDOW) != Ok(None)
        }
        "v_head_dim" => settings.value(HEAD_DIM) != Some(value),
        _ if Settings::is_dense_size(key) => false,
        _ => mentions(SIGNS) || differs_by_layer(settings, value),
    }
}

fn is_off(value: &Value) -> bool {
    value.is_null()
        || value == false
        || value.as_f64() == Some(0.0)
        || value.as_array().is_some_and(Vec::is_empty)
        || value.as_object().is_some_and(|object| object.is_empty())
}

fn differs_by_layer(settings: &Settings<'_>, value: &Value) -> bool {
    value.as_array().is_some_and(|items| {
        settings.number(LAYERS) == Ok(Some(items.len()))
            && items.iter().any(|item| *item != items[0])
    })
}
