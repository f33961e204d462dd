//! A token's size, from a flag or from a Hugging Face `config.json`.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;

use crate::{size, trace};

const MAX_FILE_BYTES: u64 = 16 << 20;
const MAX_TOKEN_BYTES: u64 = 64 << 20;

#[derive(Debug, clap::Args)]
pub(crate) struct TokenSize {
    /// The size of one token's state.
    #[arg(long, value_name = "SIZE", value_parser = size::parse)]
    bytes_per_token: Option<u64>,
    /// Take that size from a Hugging Face config.json.
    #[arg(long, value_name = "FILE", conflicts_with = "bytes_per_token")]
    model_config: Option<PathBuf>,
}

impl TokenSize {
    pub(crate) fn bytes(&self) -> Result<Option<u64>> {
        let read = |path: &PathBuf| read(path).with_context(|| path.display().to_string());
        let bytes = self.model_config.as_ref().map(read).transpose()?.or(self.bytes_per_token);
        let in_range = bytes.is_none_or(|bytes| (1..=MAX_TOKEN_BYTES).contains(&bytes));
        ensure!(
            in_range,
            "a token's state must be from 1 byte to 64 MiB, not {} bytes",
            bytes.unwrap_or(0)
        );
        Ok(bytes)
    }
}

fn read(path: &Path) -> Result<u64> {
    let mut text = Vec::new();
    let path = if path.is_dir() { &path.join("config.json") } else { path };
    File::open(path)?.take(MAX_FILE_BYTES + 1).read_to_end(&mut text)?;
    ensure!(text.len() as u64 <= MAX_FILE_BYTES, "it is over 16 MiB, so it is not a config.json");
    token_bytes(&serde_json::from_slice(trace::plain_text(&text)?).context("it is not JSON")?)
}

fn token_bytes(whole: &Value) -> Result<u64> {
    // A multimodal model keeps its language model's settings one level down.
    let config = ["text_config", "llm_config"]
        .iter()
        .map(|key| &whole[key])
        .find(|part| part.is_object())
        .unwrap_or(whole);
    let find = |names: &[&str]| {
        let found = names.iter().find(|name| !config[name].is_null());
        found
            .map(|name| {
                trace::whole_number(&config[name])
                    .with_context(|| format!("`{name}` is not a whole number"))
            })
            .transpose()
    };
    let need = |names: &[&str]| find(names)?.with_context(|| format!("it has no `{}`", names[0]));

    let layers = match config["layer_types"].as_array() {
        // Recurrent layers keep no rows, and sliding ones no more than their window.
        Some(kinds) => {
            kinds.iter().filter(|&kind| kind == "full_attention" || kind == "attention").count()
                as u64
        }
        None => {
            need(&["num_hidden_layers", "n_layer", "num_layers"])?
                / find(&["full_attention_interval"])?.unwrap_or(1).max(1)
        }
    };
    let row = if let Some(rank) = find(&["kv_lora_rank"])? {
        rank.saturating_add(find(&["qk_rope_head_dim"])?.unwrap_or(0))
    } else {
        let heads = need(&["num_attention_heads", "n_head"])?;
        let shared = (config["multi_query"] == true && config["new_decoder_architecture"] != true)
            .then_some(1);
        let kv_heads = shared.or(find(&["num_key_value_heads", "num_kv_heads"])?).unwrap_or(heads);
        let head_dim = match find(&["head_dim"])? {
            Some(head_dim) => head_dim,
            None => need(&["hidden_size", "n_embd"])? / heads.max(1),
        };
        kv_heads.saturating_mul(head_dim).saturating_mul(2)
    };
    let dtype = [config, whole]
        .into_iter()
        .find_map(|part| part["dtype"].as_str().or(part["torch_dtype"].as_str()));
    let element = match dtype.map(|name| name.trim_start_matches("torch.")) {
        None | Some("auto" | "float16" | "bfloat16") => 2,
        Some("float32") => 4,
        Some(name) if name.starts_with("float8") => 1,
        Some(name) => bail!("its dtype `{name}` is not known: pass --bytes-per-token"),
    };
    Ok(layers.saturating_mul(row).saturating_mul(element))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn the_usual_families_are_sized() {
        let llama = json!({"num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 8, "hidden_size": 4096, "head_dim": null});
        let latent = json!({"num_hidden_layers": 61, "kv_lora_rank": 512, "qk_rope_head_dim": 64, "torch_dtype": "bfloat16"});
        let gpt2 = json!({"n_layer": 12, "n_head": 12, "n_embd": 768, "dtype": "float32"});
        let hybrid = json!({"text_config": {"layer_types": ["linear_attention", "full_attention"], "num_attention_heads": 2, "head_dim": 8}});
        let sizes = [llama, latent, gpt2, hybrid].map(|config| token_bytes(&config).unwrap());
        assert_eq!(sizes, [131_072, 70_272, 73_728, 64]);
    }

    #[test]
    fn what_is_missing_or_wrong_is_named() {
        assert!(token_bytes(&json!([])).unwrap_err().to_string().contains("num_hidden_layers"));
        assert!(
            token_bytes(&json!({"n_layer": -1}))
                .unwrap_err()
                .to_string()
                .contains("`n_layer` is not")
        );
    }
}
