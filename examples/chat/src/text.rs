//! From a conversation to tokens, and from tokens to text.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, anyhow};
use minijinja::{Environment, context};
use serde::Serialize;
use serde_json::Value;
use sha2::{Digest, Sha256};
use tokenizers::Tokenizer;

/// One turn of a conversation.
#[derive(Clone, Debug, Serialize)]
pub struct Message {
    pub role: &'static str,
    pub content: String,
}

/// A model's way of writing text.
pub enum Text {
    /// The model's own tokenizer, its chat template, and its `tokenizer_config.json`.
    Tokenizer { tokenizer: Box<Tokenizer>, template: String, config: Value },
    /// For random weights: a token is written as its number, and any other word is hashed to one.
    Numbers { vocabulary: usize },
}

impl Text {
    pub fn read(folder: &Path) -> Result<Self> {
        let read = |name: &str| {
            let path = folder.join(name);
            fs::read_to_string(&path).with_context(|| format!("cannot read {}", path.display()))
        };
        let mut tokenizer: Tokenizer =
            read("tokenizer.json")?.parse().map_err(|e| anyhow!("tokenizer.json: {e}"))?;
        // These are left over from training, and transformers turns them off for a chat too.
        tokenizer.with_padding(None).with_truncation(None).map_err(|e| anyhow!(e))?;
        let config: Value = serde_json::from_str(&read("tokenizer_config.json")?)
            .context("tokenizer_config.json")?;
        // A template in a file of its own is the newer one.
        let template = if folder.join("chat_template.jinja").exists() {
            read("chat_template.jinja")?
        } else {
            configured_template(&config).context("the model has no chat template")?.to_owned()
        };
        Ok(Self::Tokenizer { tokenizer: Box::new(tokenizer), template, config })
    }

    /// The prompt that asks for the assistant's next turn.
    pub fn encode(&self, messages: &[Message]) -> Result<Vec<u32>> {
        match self {
            Self::Tokenizer { tokenizer, template, config } => {
                let prompt = render(template, config, messages).context("the chat template")?;
                Ok(tokenizer.encode(prompt, false).map_err(|e| anyhow!(e))?.get_ids().to_vec())
            }
            Self::Numbers { vocabulary } => {
                let words = messages.iter().flat_map(|message| message.content.split_whitespace());
                let hash = |word: &str| {
                    Sha256::digest(word)[..4].iter().fold(0, |n, &byte| n << 8 | u32::from(byte))
                };
                let number = |word: &str| word.parse().unwrap_or_else(|_| hash(word));
                Ok(words.map(|word| number(word) % *vocabulary as u32).collect())
            }
        }
    }

    pub fn decode(&self, tokens: &[u32]) -> Result<String> {
        match self {
            Self::Tokenizer { tokenizer, .. } => {
                tokenizer.decode(tokens, true).map_err(|e| anyhow!(e))
            }
            Self::Numbers { .. } => {
                Ok(tokens.iter().map(u32::to_string).collect::<Vec<_>>().join(" "))
            }
        }
    }
}

/// The template in a `tokenizer_config.json`, which has one or a list of named ones.
fn configured_template(config: &Value) -> Option<&str> {
    match &config["chat_template"] {
        Value::Array(named) => {
            named.iter().find(|entry| entry["name"] == "default")?["template"].as_str()
        }
        only => only.as_str(),
    }
}

fn render(template: &str, config: &Value, messages: &[Message]) -> Result<String> {
    let special = |name: &str| config[name].as_str().or(config[name]["content"].as_str());
    let mut jinja = Environment::new();
    jinja.set_trim_blocks(true);
    jinja.set_lstrip_blocks(true);
    let variables = context! {
        messages,
        add_generation_prompt => true,
        bos_token => special("bos_token").unwrap_or_default(),
        eos_token => special("eos_token").unwrap_or_default(),
    };
    Ok(jinja.render_str(template, variables)?)
}
