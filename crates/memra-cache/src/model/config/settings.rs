//! Looks a setting up: in a layer's own overrides, then in the file, then in the family's defaults.

use serde_json::Value;

use super::ConfigError;
use super::families::Family;
use super::json::Object;

pub(super) const LAYERS: &str = "num_hidden_layers";
pub(super) const HIDDEN: &str = "hidden_size";
pub(super) const HEADS: &str = "num_attention_heads";
pub(super) const KV_HEADS: &str = "num_key_value_heads";
pub(super) const HEAD_DIM: &str = "head_dim";
pub(super) const WINDOW: &str = "sliding_window";
const CONTEXT: &str = "max_position_embeddings";

/// Each setting that has several spellings, under the one that this module is asked for.
const SPELLINGS: &[&[&str]] = &[
    &[LAYERS, "n_layer", "num_layers", "n_layers"],
    &[HIDDEN, "n_embd", "n_embed", "d_model"],
    &[HEADS, "n_head", "n_heads"],
    &[KV_HEADS, "num_kv_heads", "n_kv_heads", "n_head_kv"],
    &[HEAD_DIM, "attention_head_dim", "kv_channels"],
    &["layer_types", "layers_block_type"],
    &["mamba_d_state", "ssm_state_size", "state_size"],
    &["mamba_d_conv", "conv_kernel"],
    &["mamba_n_groups", "n_groups"],
    &["mamba_expand", "expand"],
    &["attn_layer_indices", "full_attn_idxs"],
];
/// No real setting comes near this, and it keeps products of two settings from overflowing.
const LARGEST: u64 = 1 << 30;
/// Stands in for the context length of a config that states none.
const LONG_CONTEXT: u64 = 128 << 10;

#[derive(Clone, Copy)]
pub(super) struct Settings<'a> {
    pub(super) file: &'a Object,
    pub(super) family: &'static Family,
    overrides: Option<&'a Object>,
}

impl<'a> Settings<'a> {
    pub(super) fn new(file: &'a Object, family: &'static Family) -> Self {
        Self { file, family, overrides: None }
    }

    /// The same settings, behind those of `overrides`.
    pub(super) fn with(self, overrides: Option<&'a Object>) -> Self {
        Self { overrides, ..self }
    }

    /// Whether `key` is a spelling of one of the sizes that describe a dense model.
    pub(super) fn is_dense_size(key: &str) -> bool {
        let sizes = [LAYERS, HIDDEN, HEADS, KV_HEADS, HEAD_DIM];
        SPELLINGS.iter().any(|names| sizes.contains(&names[0]) && names.contains(&key))
    }

    /// The setting's name and value as they are written. The value may be null.
    fn written(&self, key: &'static str) -> Option<(&'static str, &'a Value)> {
        let alone = [key];
        let spellings = SPELLINGS.iter().find(|names| names[0] == key).map_or(&alone[..], |n| n);
        self.overrides.into_iter().chain([self.file]).find_map(|object| {
            let written = spellings.iter().filter_map(|&name| Some((name, object.get(name)?)));
            written.min_by_key(|(_, value)| value.is_null())
        })
    }

    pub(super) fn value(&self, key: &'static str) -> Option<&'a Value> {
        self.written(key).map(|(_, value)| value).filter(|value| !value.is_null())
    }

    /// A null turns a setting off, and only a setting that is absent takes the family's default.
    pub(super) fn number(&self, key: &'static str) -> Result<Option<usize>, ConfigError> {
        match self.written(key) {
            None => Ok(self.family.default(key)),
            Some((_, Value::Null)) => Ok(None),
            Some((key, value)) => whole_number(key, value).map(Some),
        }
    }

    /// A number that must be above 0 if it is there.
    pub(super) fn size(&self, key: &'static str) -> Result<Option<usize>, ConfigError> {
        match self.number(key)? {
            Some(0) => Err(ConfigError::Invalid { key, expected: "above 0" }),
            size => Ok(size),
        }
    }

    pub(super) fn need(&self, key: &'static str) -> Result<usize, ConfigError> {
        self.size(key)?.ok_or(ConfigError::Missing(key))
    }

    pub(super) fn flag(&self, key: &'static str) -> Result<bool, ConfigError> {
        match self.written(key) {
            None => Ok(self.family.default(key) == Some(1)),
            Some((_, Value::Null)) => Ok(false),
            Some((key, value)) => {
                value.as_bool().ok_or(ConfigError::Invalid { key, expected: "true or false" })
            }
        }
    }

    pub(super) fn list(&self, key: &'static str) -> Result<Option<&'a [Value]>, ConfigError> {
        match self.value(key) {
            None => Ok(None),
            Some(Value::Array(items)) => Ok(Some(items)),
            Some(_) => Err(ConfigError::Invalid { key, expected: "a list" }),
        }
    }

    pub(super) fn numbers(&self, key: &'static str) -> Result<Option<Vec<usize>>, ConfigError> {
        let numbers = |items: &[Value]| items.iter().map(|item| whole_number(key, item)).collect();
        self.list(key)?.map(numbers).transpose()
    }

    /// The window that `key` gives, unless it is off or no prompt can be longer than it.
    pub(super) fn window(&self, key: &'static str) -> Result<Option<usize>, ConfigError> {
        let context = self.value(CONTEXT).and_then(Value::as_u64).unwrap_or(LONG_CONTEXT);
        Ok(self.number(key)?.filter(|&tokens| (1..context).contains(&(tokens as u64))))
    }
}

fn whole_number(key: &'static str, value: &Value) -> Result<usize, ConfigError> {
    let number = value.as_f64().or_else(|| value.as_str()?.trim().parse().ok());
    number
        .filter(|number| number.fract() == 0.0 && (0.0..=LARGEST as f64).contains(number))
        .map(|number| number as usize)
        .ok_or(ConfigError::Invalid { key, expected: "a whole number up to 2^30" })
}
