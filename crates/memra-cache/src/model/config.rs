//! Reads a Hugging Face `config.json` into a description of each layer's state.

mod dtypes;
mod error;
mod families;
mod json;
mod layer;
mod pattern;
mod settings;
mod sizes;
mod unknown;

pub use error::ConfigError;
pub use layer::{Heads, ModelLayer, Recurrent};
use memra_core::{DType, Device};

use super::Layout;
use dtypes::DTypes;
use settings::Settings;

/// What a model keeps in each layer, for all ranks together.
///
/// The config's `model_type` picks a family, whose defaults fill in what the file leaves out. A
/// config of an unknown family is read only if nothing in it suggests anything but full attention.
///
/// ```
/// use memra_cache::ModelConfig;
/// use memra_core::Device;
///
/// let model = ModelConfig::parse(br#"{"model_type": "gpt_oss", "num_hidden_layers": 24}"#)?;
/// assert_eq!((model.bytes_per_token(), model.state_bytes()), (24 << 10, 3 << 20));
/// assert!(model.layout(&Device::cpu(), 16)?.needs_checkpoint());
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ModelConfig {
    model_type: Option<String>,
    known_family: bool,
    layers: Vec<ModelLayer>,
    dtypes: DTypes,
}

impl ModelConfig {
    /// Reads the text of a `config.json`. Keys and values have the type that its quantization
    /// declares for them, or else the model's, or else BF16.
    pub fn parse(text: &[u8]) -> Result<Self, ConfigError> {
        Self::read(text, None)
    }

    /// Like [`parse`](Self::parse), for an engine that keeps keys, values and latent rows as
    /// `cache_dtype`. Recurrent state keeps the config's types.
    pub fn parse_with_dtype(text: &[u8], cache_dtype: DType) -> Result<Self, ConfigError> {
        Self::read(text, Some(cache_dtype))
    }

    fn read(text: &[u8], cache_dtype: Option<DType>) -> Result<Self, ConfigError> {
        let file = json::parse(text)?;
        let parts = json::parts(&file);
        let model_type = parts.iter().find_map(|part| {
            part.get("model_type").and_then(|name| name.as_str()).filter(|name| !name.is_empty())
        });
        let family = model_type.and_then(families::find);
        let settings = Settings::new(parts[0], family.unwrap_or(&families::UNKNOWN));
        if family.is_none() {
            unknown::check_dense(&settings, model_type)?;
        }
        let config = Self {
            model_type: model_type.map(str::to_owned),
            known_family: family.is_some(),
            layers: sizes::layers(&settings)?,
            dtypes: DTypes::read(&parts, settings.family, cache_dtype)?,
        };
        if config.bytes_per_token() == 0 && config.state_bytes() == 0 {
            return Err(ConfigError::Unsupported("none of its layers keeps any state".into()));
        }
        Ok(config)
    }

    /// The language model's `model_type`, if the config has one.
    pub fn model_type(&self) -> Option<&str> {
        self.model_type.as_deref()
    }

    /// False if the family is unknown and the model was taken to be dense, which deserves a warning.
    pub fn is_known_family(&self) -> bool {
        self.known_family
    }

    /// Each layer, first to last. Draft layers for speculative decoding are not among them.
    pub fn layers(&self) -> &[ModelLayer] {
        &self.layers
    }

    /// The element type of keys, values and latent rows.
    pub fn cache_dtype(&self) -> DType {
        self.dtypes.rows
    }

    /// The element type of a recurrent layer's convolution inputs.
    pub fn conv_dtype(&self) -> DType {
        self.dtypes.conv
    }

    /// The element type of a recurrent layer's state.
    pub fn ssm_dtype(&self) -> DType {
        self.dtypes.ssm
    }

    /// What each token adds to the pages. It is 0 for a model with no full or latent layer.
    pub fn bytes_per_token(&self) -> u64 {
        self.sum(ModelLayer::bytes_per_token)
    }

    /// The size of a checkpoint at a page's end: every window, whole, and all recurrent state.
    pub fn state_bytes(&self) -> u64 {
        self.sum(|layer, dtypes| layer.state_bytes(dtypes, |_| true))
    }

    /// The part of [`state_bytes`](Self::state_bytes) whose elements are `dtype`.
    pub fn state_bytes_of(&self, dtype: DType) -> u64 {
        self.sum(|layer, dtypes| layer.state_bytes(dtypes, |other| other == dtype))
    }

    fn sum(&self, bytes: impl Fn(&ModelLayer, DTypes) -> u64) -> u64 {
        self.layers.iter().map(|layer| bytes(layer, self.dtypes)).fold(0, u64::saturating_add)
    }

    /// The model's layout on one device. Layer `n` has, in this order, those that apply of the
    /// planes `k.n`, `v.n`, `latent.n`, `index.n`, `conv.n` and `ssm.n`.
    pub fn layout(&self, device: &Device, page_tokens: usize) -> crate::error::Result<Layout> {
        let layers = self.layers.iter().enumerate();
        let planes = layers.flat_map(|(number, layer)| layer.planes(number, device, self.dtypes));
        Layout::new(page_tokens, planes)
    }
}
