//! The sizes of a token and of a checkpoint, from flags or from a Hugging Face `config.json`.

use std::fs::File;
use std::io::{Read, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use memra_cache::{ConfigError, ModelConfig, ModelLayer};
use memra_core::DType;

use crate::{size, trace};

const MAX_FILE_BYTES: u64 = 16 << 20;
const MAX_TOKEN_BYTES: u64 = 64 << 20;
const MAX_CHECKPOINT_BYTES: u64 = 64 << 30;
/// What the cache charges for a page that has no rows.
const EMPTY_PAGE_BYTES: u64 = 4 << 10;
const BY_HAND: &str = "give its sizes with --bytes-per-token and --checkpoint-bytes";

#[derive(Debug, clap::Args)]
pub(crate) struct ModelFlags {
    /// The size of one token's state.
    #[arg(long, value_name = "SIZE", value_parser = size::parse)]
    bytes_per_token: Option<u64>,
    /// The size of a checkpoint: a model's windows and recurrent state. A model that has them hits
    /// only at checkpoints.
    #[arg(long, value_name = "SIZE", value_parser = size::parse)]
    checkpoint_bytes: Option<u64>,
    /// Take those sizes from a Hugging Face config.json.
    #[arg(long, value_name = "FILE", conflicts_with = "bytes_per_token")]
    model_config: Option<PathBuf>,
    /// The element type that the engine keeps keys and values in [default: the config's].
    #[arg(long, value_enum, value_name = "TYPE")]
    kv_dtype: Option<Element>,
}

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
enum Element {
    #[value(alias = "float32", alias = "fp32")]
    F32,
    #[value(alias = "bfloat16")]
    Bf16,
    #[value(alias = "float16", alias = "fp16")]
    F16,
    #[value(alias = "f8", alias = "fp8_e4m3", alias = "fp8_e5m2")]
    Fp8,
    #[value(alias = "i8")]
    Int8,
}

pub(crate) struct ModelSizes {
    pub(crate) token_bytes: Option<u64>,
    pub(crate) checkpoint_bytes: Option<u64>,
    pub(crate) config: Option<ModelConfig>,
}

impl ModelFlags {
    pub(crate) fn read(&self) -> Result<ModelSizes> {
        let dtype = self.kv_dtype.map(Element::dtype);
        ensure!(dtype.is_none() || self.model_config.is_some(), "--kv-dtype needs --model-config");
        let read = |path: &PathBuf| read(path, dtype).with_context(|| path.display().to_string());
        let config = self.model_config.as_ref().map(read).transpose()?;
        let state_bytes = config.as_ref().map(ModelConfig::state_bytes).filter(|&bytes| bytes > 0);
        let sizes = ModelSizes {
            token_bytes: config.as_ref().map(ModelConfig::bytes_per_token).or(self.bytes_per_token),
            checkpoint_bytes: self.checkpoint_bytes.or(state_bytes),
            config,
        };
        if let Some(bytes) = sizes.token_bytes {
            ensure!(
                bytes <= MAX_TOKEN_BYTES && (bytes > 0 || sizes.state_bytes() > 0),
                "a token's state must be from 1 byte to 64 MiB, not {bytes} bytes"
            );
        }
        ensure!(
            sizes.state_bytes() <= MAX_CHECKPOINT_BYTES,
            "a checkpoint is over the limit of 64 GiB"
        );
        Ok(sizes)
    }
}

impl Element {
    fn dtype(self) -> DType {
        match self {
            Self::F32 => DType::F32,
            Self::Bf16 => DType::BF16,
            Self::F16 => DType::F16,
            Self::Fp8 => DType::F8E4M3,
            Self::Int8 => DType::I8,
        }
    }
}

impl ModelSizes {
    /// The size of a checkpoint, or 0 for a model that needs none.
    pub(crate) fn state_bytes(&self) -> u64 {
        self.checkpoint_bytes.unwrap_or(0)
    }

    /// A checkpoint that was sized by hand has none, since recurrent state is often f32.
    pub(crate) fn checkpoint_bf16_bytes(&self) -> u64 {
        let config =
            self.config.as_ref().filter(|config| config.state_bytes() == self.state_bytes());
        config.map_or(0, |config| config.state_bytes_of(DType::BF16))
    }

    /// Says what was understood of the config, on standard error if `out` is for JSON.
    pub(crate) fn introduce(&self, json: bool, out: &mut impl Write) -> Result<()> {
        let Some(config) = &self.config else { return Ok(()) };
        if !config.is_known_family() {
            let name = config.model_type().map_or("none".to_owned(), |name| format!("{name:?}"));
            eprintln!(
                "memra-cache: warning: the model's family ({name}) is not known, so it is taken \
                 to be dense: if it is not, {BY_HAND}"
            );
        }
        let (layers, token) =
            (count_layers(config.layers()), size::bytes(config.bytes_per_token()));
        let mut line = format!("{layers}: {token} a token");
        if self.state_bytes() > 0 {
            line += &format!(", and {} a checkpoint", size::bytes(self.state_bytes()));
        }
        line += &format!(" (keys and values in {})", config.cache_dtype().name());
        if json {
            eprintln!("{line}");
        } else {
            writeln!(out, "{line}")?;
        }
        Ok(())
    }
}

/// What a token costs in a tier. A model that keeps only checkpoints still pays a frame for a page.
pub(crate) fn charged_token_bytes(token_bytes: u64, page_tokens: usize) -> u64 {
    if token_bytes > 0 { token_bytes } else { EMPTY_PAGE_BYTES.div_ceil(page_tokens.max(1) as u64) }
}

fn read(path: &Path, dtype: Option<DType>) -> Result<ModelConfig> {
    let mut text = Vec::new();
    let path = if path.is_dir() { &path.join("config.json") } else { path };
    File::open(path)?.take(MAX_FILE_BYTES + 1).read_to_end(&mut text)?;
    ensure!(text.len() as u64 <= MAX_FILE_BYTES, "it is over 16 MiB, so it is not a config.json");
    let text = trace::plain_text(&text)?;
    let config = match dtype {
        Some(dtype) => ModelConfig::parse_with_dtype(text, dtype),
        None => ModelConfig::parse(text),
    };
    config.map_err(|error| match error {
        ConfigError::Syntax(_) => error.into(),
        _ => anyhow!("{error}: {BY_HAND}"),
    })
}

/// As in "16 full layers, 48 recurrent".
fn count_layers(layers: &[ModelLayer]) -> String {
    let kind = |layer: &ModelLayer| match layer {
        ModelLayer::Full(_) => (0, "full"),
        ModelLayer::Latent { .. } => (1, "latent"),
        ModelLayer::FullAndRecurrent(..) => (2, "full and recurrent"),
        ModelLayer::Windowed { .. } => (3, "windowed"),
        ModelLayer::Recurrent(_) => (4, "recurrent"),
        ModelLayer::None => (5, "with no state"),
        _ => (6, "other"),
    };
    let mut kinds: Vec<_> = layers.iter().map(kind).collect();
    kinds.sort_unstable();
    let count = |same: &[(u8, &str)]| format!("{} {}", same.len(), same[0].1);
    let mut counts: Vec<String> = kinds.chunk_by(PartialEq::eq).map(count).collect();
    if let Some(first) = counts.first_mut() {
        *first += if first.starts_with("1 ") { " layer" } else { " layers" };
    }
    counts.join(", ")
}
