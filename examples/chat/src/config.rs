//! A model's shape, from Hugging Face's `config.json`.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use serde_json::Value;

/// The shape of a Llama model.
#[derive(Clone, Debug, Deserialize)]
pub struct Config {
    pub vocab_size: usize,
    pub max_position_embeddings: usize,
    pub(crate) hidden_size: usize,
    pub(crate) intermediate_size: usize,
    pub(crate) num_hidden_layers: usize,
    pub(crate) num_attention_heads: usize,
    num_key_value_heads: Option<usize>,
    head_dim: Option<usize>,
    pub(crate) rms_norm_eps: f64,
    rope_theta: Option<f32>,
    #[serde(default, alias = "rope_scaling")]
    rope_parameters: Value,
    #[serde(default)]
    pub(crate) tie_word_embeddings: bool,
    #[serde(default)]
    eos_token_id: Value,
    model_type: String,
    #[serde(default)]
    attention_bias: bool,
    #[serde(default)]
    mlp_bias: bool,
    /// The file as it was read, for the model's fingerprint.
    #[serde(skip)]
    pub(crate) json: String,
}

impl Config {
    pub fn read(path: &Path) -> Result<Self> {
        let read = || Self::parse(&std::fs::read_to_string(path)?);
        read().with_context(|| format!("cannot use {}", path.display()))
    }

    /// Refuses a model that this engine would run wrongly.
    pub fn parse(json: &str) -> Result<Self> {
        let config = Self { json: json.to_owned(), ..serde_json::from_str(json)? };
        ensure!(config.model_type == "llama", "the model is {}, not llama", config.model_type);
        ensure!(!config.attention_bias && !config.mlp_bias, "biases are not supported");
        let rope = &config.rope_parameters;
        ensure!(rope.is_null() || rope["rope_type"] == "default", "RoPE scaling is not supported");
        let (heads, kv_heads) = (config.num_attention_heads, config.kv_heads());
        ensure!(
            heads > 0 && heads.is_multiple_of(kv_heads),
            "{heads} attention heads do not share {kv_heads} key heads evenly"
        );
        let sizes = [
            config.vocab_size,
            config.hidden_size,
            config.intermediate_size,
            config.num_hidden_layers,
            config.head_dim(),
            heads,
        ];
        ensure!(sizes.iter().all(|size| (1..=1 << 20).contains(size)), "sizes are from 1 to 2^20");
        ensure!(config.head_dim().is_multiple_of(2), "a head's size must be even");
        Ok(config)
    }

    pub(crate) fn kv_heads(&self) -> usize {
        self.num_key_value_heads.unwrap_or(self.num_attention_heads)
    }

    pub(crate) fn head_dim(&self) -> usize {
        self.head_dim.unwrap_or(self.hidden_size / self.num_attention_heads)
    }

    pub(crate) fn rope_theta(&self) -> f32 {
        let nested = self.rope_parameters["rope_theta"].as_f64().map(|theta| theta as f32);
        nested.or(self.rope_theta).unwrap_or(10_000.0)
    }

    pub(crate) fn ends_reply(&self, token: u32) -> bool {
        match &self.eos_token_id {
            Value::Array(ids) => ids.iter().any(|id| *id == token),
            id => *id == token,
        }
    }
}
