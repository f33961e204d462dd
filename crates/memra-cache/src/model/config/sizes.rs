//! Gives each layer its sizes.

use serde_json::Value;

use super::json::Object;
use super::pattern::{self, Kind};
use super::settings::{HEAD_DIM, HEADS, HIDDEN, KV_HEADS, Settings, WINDOW};
use super::{ConfigError, Heads, ModelLayer, Recurrent};

/// What a family's attention layers keep for a token.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Rows {
    Heads,
    /// Full layers have heads of their own size.
    GlobalHeads,
    /// `block_configs` gives each layer's heads.
    ByBlock,
    Latent,
}

/// What a family's recurrent layers are.
#[derive(Clone, Copy)]
pub(super) enum Mixer {
    GatedDelta,
    Mamba,
    /// Mamba in a model with no MLP, where `intermediate_size` is its width whatever `expand` says.
    MambaByWidth,
    Mamba2,
    /// Mamba-2 whose width is given in heads.
    Mamba2ByHeads,
    Convolution,
}

pub(super) fn layers(settings: &Settings<'_>) -> Result<Vec<ModelLayer>, ConfigError> {
    check_supported(settings)?;
    let kinds = pattern::kinds(settings)?.into_iter().enumerate();
    let sized = |(number, kind)| layer(&settings.with(overrides(settings, number)?), number, kind);
    kinds.map(sized).collect()
}

/// Refuses a variant that changes the state in a way that its family's rules do not cover.
fn check_supported(settings: &Settings<'_>) -> Result<(), ConfigError> {
    let rows = settings.family.rows;
    if rows == Rows::Latent && settings.value("use_mla").is_some_and(|used| used == false) {
        return Err(unsupported("use_mla"));
    }
    let foreign = [
        ("kv_lora_rank", rows != Rows::Latent),
        ("index_head_dim", rows != Rows::Latent),
        ("block_configs", rows != Rows::ByBlock),
        ("kv_sharing_modes", true),
        ("cross_attention_layers", true),
        ("compress_ratios", true),
        ("use_bidirectional_attention", true),
    ];
    // Attention that is bidirectional only within an image leaves a prefix's state as it is.
    let is_set = |key| settings.value(key).is_some_and(|value| value != false && value != "vision");
    match foreign.into_iter().find(|&(key, foreign)| foreign && is_set(key)) {
        Some((key, _)) => Err(unsupported(key)),
        None => Ok(()),
    }
}

fn unsupported(key: &str) -> ConfigError {
    ConfigError::Unsupported(format!("what its `{key}` does to the state is not known"))
}

/// The layer's entry in `per_layer_config`, whose keys may have leading zeros.
fn overrides<'a>(settings: &Settings<'a>, layer: usize) -> Result<Option<&'a Object>, ConfigError> {
    let key = "per_layer_config";
    let invalid = || ConfigError::Invalid { key, expected: "an object for each layer's number" };
    let Some(entries) = settings.value(key) else { return Ok(None) };
    for (number, entry) in entries.as_object().ok_or_else(invalid)? {
        if number.parse::<usize>().map_err(|_| invalid())? != layer {
            continue;
        }
        if entry["skip"].as_array().is_some_and(|skipped| !skipped.is_empty()) {
            return Err(unsupported("per_layer_config.skip"));
        }
        return entry.as_object().ok_or_else(invalid).map(Some);
    }
    Ok(None)
}

fn layer(settings: &Settings<'_>, number: usize, kind: Kind) -> Result<ModelLayer, ConfigError> {
    let windowed = |key| {
        let heads = heads(settings)?;
        Ok(match settings.window(key)? {
            Some(tokens) => ModelLayer::Windowed { heads, tokens },
            None => ModelLayer::Full(heads),
        })
    };
    match (kind, settings.family.rows) {
        (Kind::None, _) => Ok(ModelLayer::None),
        (Kind::Recurrent, _) => recurrent(settings).map(ModelLayer::Recurrent),
        (Kind::Both, _) => Ok(ModelLayer::FullAndRecurrent(heads(settings)?, recurrent(settings)?)),
        (Kind::Full, Rows::Heads) => heads(settings).map(ModelLayer::Full),
        (Kind::Full, Rows::GlobalHeads) => global_heads(settings).map(ModelLayer::Full),
        (Kind::Full, Rows::ByBlock) => block(settings, number),
        (Kind::Full, Rows::Latent) => latent(settings, number),
        (_, Rows::ByBlock | Rows::Latent) => Err(unsupported("layer_types")),
        (Kind::Sliding, _) => windowed(WINDOW),
        (Kind::Chunked, _) => windowed("attention_chunk_size"),
    }
}

fn heads(settings: &Settings<'_>) -> Result<Heads, ConfigError> {
    let query_heads = settings.need(HEADS)?;
    let kv_heads = if settings.flag("multi_query")? && !settings.flag("new_decoder_architecture")? {
        1
    } else if settings.flag("multi_query_attention")? {
        settings.need("multi_query_group_num")?
    } else {
        settings.size(KV_HEADS)?.unwrap_or(query_heads)
    };
    let head_dim = match settings.size(HEAD_DIM)? {
        Some(head_dim) => head_dim,
        None => settings.need(HIDDEN)? / query_heads,
    };
    if head_dim == 0 {
        return Err(ConfigError::Invalid { key: HIDDEN, expected: "at least the number of heads" });
    }
    Ok(Heads { kv_heads, head_dim })
}

fn global_heads(settings: &Settings<'_>) -> Result<Heads, ConfigError> {
    let local = heads(settings)?;
    // A config that transformers has saved again gives these sizes layer by layer.
    if settings.file.contains_key("per_layer_config") {
        return Ok(local);
    }
    let own_count = settings.flag("attention_k_eq_v")?;
    let kv_heads = settings.size("num_global_key_value_heads")?.filter(|_| own_count);
    Ok(Heads {
        kv_heads: kv_heads.unwrap_or(local.kv_heads),
        head_dim: settings.size("global_head_dim")?.unwrap_or(local.head_dim),
    })
}

fn block(settings: &Settings<'_>, number: usize) -> Result<ModelLayer, ConfigError> {
    let key = "block_configs";
    let blocks = settings.list(key)?.ok_or(ConfigError::Missing(key))?;
    let attention = blocks.get(number).and_then(|block| block["attention"].as_object());
    let invalid = ConfigError::Invalid { key, expected: "an `attention` object for each layer" };
    let settings = settings.with(Some(attention.ok_or(invalid)?));
    if settings.flag("no_op")? || settings.flag("replace_with_linear")? {
        return Ok(ModelLayer::None);
    }
    if settings.value("window_length").is_some() {
        return Err(unsupported("window_length"));
    }
    let kv_heads = settings.need(HEADS)?.div_ceil(settings.need("n_heads_in_group")?);
    Ok(ModelLayer::Full(Heads { kv_heads, ..heads(&settings)? }))
}

fn latent(settings: &Settings<'_>, number: usize) -> Result<ModelLayer, ConfigError> {
    let width = settings.need("kv_lora_rank")? + settings.number("qk_rope_head_dim")?.unwrap_or(0);
    let index_width = settings.number("index_head_dim")?.unwrap_or(0);
    let indexes = index_width > 0 && has_indexer(settings, number)?;
    Ok(ModelLayer::Latent { width, index_width: if indexes { index_width } else { 0 } })
}

/// A layer that reuses an earlier one's choice of tokens keeps no index keys.
fn has_indexer(settings: &Settings<'_>, number: usize) -> Result<bool, ConfigError> {
    let mut keys = ["indexer_types", "index_topk_pattern"].into_iter();
    let Some((key, marks)) = keys.find_map(|key| Some((key, settings.value(key)?))) else {
        let period = settings.number("index_topk_freq")?.unwrap_or(1).max(1);
        let offset = settings.number("index_skip_topk_offset")?.unwrap_or(2);
        return Ok((number + 1).saturating_sub(offset).is_multiple_of(period));
    };
    let mark = match marks {
        Value::String(letters) => letters.get(number..=number),
        list => list[number].as_str(),
    };
    match mark {
        Some("F" | "full") => Ok(true),
        Some("S" | "shared") => Ok(false),
        _ => Err(ConfigError::Invalid { key, expected: "full or shared for each layer" }),
    }
}

fn recurrent(settings: &Settings<'_>) -> Result<Recurrent, ConfigError> {
    let need = |key| settings.need(key);
    let expanded = || Ok(need("mamba_expand")? * need(HIDDEN)?);
    let mamba = |width: usize, groups: usize| {
        let state = need("mamba_d_state")?;
        Ok((width + 2 * groups * state, need("mamba_d_conv")?, width.saturating_mul(state)))
    };
    let (channels, kernel, ssm_elements) = match settings.family.mixer {
        None => return Err(unsupported("layer_types")),
        Some(Mixer::Convolution) => (need(HIDDEN)?, need("conv_L_cache")?, 0),
        Some(Mixer::Mamba) => mamba(expanded()?, 0)?,
        Some(Mixer::MambaByWidth) => {
            mamba(settings.size("intermediate_size")?.map_or_else(expanded, Ok)?, 0)?
        }
        Some(Mixer::Mamba2) => {
            let width = settings.size("mamba_d_ssm")?.map_or_else(expanded, Ok)?;
            mamba(width, need("mamba_n_groups")?)?
        }
        Some(Mixer::Mamba2ByHeads) => {
            mamba(need("mamba_num_heads")? * need("mamba_head_dim")?, need("mamba_n_groups")?)?
        }
        Some(Mixer::GatedDelta) => {
            let key_dim = need("linear_key_head_dim")?;
            let keys = need("linear_num_key_heads")? * key_dim;
            let values = need("linear_num_value_heads")? * need("linear_value_head_dim")?;
            (2 * keys + values, need("linear_conv_kernel_dim")?, values.saturating_mul(key_dim))
        }
    };
    Ok(Recurrent { conv_elements: channels.saturating_mul(kernel - 1), ssm_elements })
}
