//! What a page and a checkpoint take on the host and on disk, where bf16 state is packed.

use memra_core::DType;

use crate::model_config::{ModelSizes, charged_token_bytes};

/// How many times smaller bf16 state is once packed, as measured on a real model's keys and values.
const BF16_RATIO: f64 = 1.39;
/// No packing makes state larger, or leaves less of a value than its sign and mantissa.
const RATIOS: std::ops::RangeInclusive<f64> = 1.0..=2.0;

/// The sizes of a model's entries in a tier.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Stored {
    /// The ratio that was applied to pages and to the bf16 part of checkpoints.
    pub(super) ratio: f64,
    pub(super) page_bytes: u64,
    /// 0 for a model that needs none.
    pub(super) checkpoint_bytes: u64,
}

pub(super) fn parse_ratio(text: &str) -> Result<f64, String> {
    let ratio = text.trim().parse().ok().filter(|ratio| RATIOS.contains(ratio));
    ratio.ok_or_else(|| format!("`{text}` is not a ratio from 1 (no packing) to 2, such as 1.39"))
}

/// Only a config can tell that the state is bf16, which is the one type that the cache packs.
pub(super) fn default_ratio(model: &ModelSizes) -> f64 {
    let is_bf16 = model.config.as_ref().is_some_and(|config| config.cache_dtype() == DType::BF16);
    if is_bf16 { BF16_RATIO } else { 1.0 }
}

impl Stored {
    /// `None` if the model's sizes are not known.
    pub(super) fn new(model: &ModelSizes, page_tokens: usize, ratio: f64) -> Option<Self> {
        let token_bytes = model.token_bytes?;
        let packed = |bytes: u64| (bytes as f64 / ratio).ceil() as u64;
        let mut page_bytes = charged_token_bytes(token_bytes, page_tokens) * page_tokens as u64;
        if token_bytes > 0 {
            // A page of a round size keeps the planner's frames few, and is under 0.2% larger.
            let unit = (page_bytes / 2048).next_power_of_two();
            page_bytes = packed(page_bytes).next_multiple_of(unit).min(page_bytes);
        }
        let bf16_bytes = model.checkpoint_bf16_bytes();
        let checkpoint_bytes = model.state_bytes() - bf16_bytes + packed(bf16_bytes);
        Some(Self { ratio, page_bytes, checkpoint_bytes })
    }

    pub(super) fn has_sizes_of(self, other: Self) -> bool {
        (self.page_bytes, self.checkpoint_bytes) == (other.page_bytes, other.checkpoint_bytes)
    }

    /// A sentence on what was taken to be packed.
    pub(super) fn describe(self, model: &ModelSizes) -> String {
        let what = match (model.token_bytes != Some(0), model.checkpoint_bf16_bytes() > 0) {
            (true, true) if self.ratio > 1.0 => "pages and the bf16 part of checkpoints",
            (true, false) if self.ratio > 1.0 => "pages",
            (false, true) if self.ratio > 1.0 => "checkpoints' bf16 parts",
            _ => return "Packing is not counted; --packing sets it.".to_owned(),
        };
        format!("Assuming that {what} pack {} times smaller; --packing sets it.", self.ratio)
    }
}
