//! A row and its settings as JSON. Numbers that JSON lacks are `"nan"`, `"inf"` and `"-inf"`.

use std::collections::BTreeMap;

use anyhow::{Context, Result, anyhow};
use memra_sampler::{Request, Settings};
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::{Value, json};

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Case {
    logits: Vec<Number>,
    /// The real size, when the row is padded.
    vocab: Option<usize>,
    allowed: Option<Vec<i64>>,
    logit_bias: Option<BTreeMap<u32, Number>>,
    history: Option<Vec<i64>>,
    last_n: Option<usize>,
    prompt_len: Option<usize>,
    repetition_penalty: Option<Number>,
    frequency_penalty: Option<Number>,
    presence_penalty: Option<Number>,
    temperature: Option<Number>,
    top_k: Option<usize>,
    top_p: Option<Number>,
    min_p: Option<Number>,
    typical_p: Option<Number>,
    top_n_sigma: Option<Number>,
    xtc_probability: Option<Number>,
    xtc_threshold: Option<Number>,
    dry_multiplier: Option<Number>,
    dry_base: Option<Number>,
    dry_allowed_length: Option<usize>,
    dry_last_n: Option<usize>,
    dry_breakers: Option<Vec<Vec<u32>>>,
    min_tokens: Option<usize>,
    stop_tokens: Option<Vec<u32>>,
    banned_sequences: Option<Vec<Vec<u32>>>,
    seed: Option<u64>,
    position: Option<u64>,
    /// A test vector's label and answer.
    #[serde(rename = "name")]
    _name: Option<IgnoredAny>,
    #[serde(rename = "expect")]
    _expect: Option<IgnoredAny>,
}

#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(try_from = "Value")]
struct Number(f32);

impl TryFrom<Value> for Number {
    type Error = String;

    fn try_from(value: Value) -> Result<Self, String> {
        let number = value.as_f64().or_else(|| value.as_str()?.parse().ok());
        number.map(|number| Self(number as f32)).ok_or_else(|| format!("{value} is not a number"))
    }
}

impl Case {
    /// Reads a line, which some editors start with a byte-order mark.
    pub(crate) fn parse(line: &[u8]) -> Result<Self> {
        let line = line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(line);
        serde_json::from_slice(line).map_err(|error| Self::bad_key(line).unwrap_or(error.into()))
    }

    /// Finds a key that is refused on its own, since the parser's error gives only a column.
    fn bad_key(line: &[u8]) -> Option<anyhow::Error> {
        let keys: BTreeMap<String, Value> = serde_json::from_slice(line).ok()?;
        keys.into_iter().find_map(|(key, value)| {
            let mut alone = json!({ "logits": [] });
            alone[&key] = value;
            Self::deserialize(alone).err().map(|error| anyhow!("{key}: {error}"))
        })
    }

    pub(crate) fn logits(&self) -> Result<Vec<f32>> {
        let vocabulary = self.vocab.unwrap_or(self.logits.len());
        let row =
            self.logits.get(..vocabulary).context("the row is shorter than the vocabulary")?;
        Ok(row.iter().map(|logit| logit.0).collect())
    }

    pub(crate) fn mask(&self, vocabulary: usize) -> Option<Vec<u32>> {
        let mut mask = vec![0; vocabulary.div_ceil(32)];
        for &id in self.allowed.as_ref()?.iter().filter(|id| (0..vocabulary as i64).contains(id)) {
            mask[id as usize / 32] |= 1 << (id % 32);
        }
        Some(mask)
    }

    pub(crate) fn request(&self) -> Result<Request> {
        let or = |number: Option<Number>, default| number.map_or(default, |number| number.0);
        let default = Settings::new();
        let settings = default
            .seed(self.seed.unwrap_or(0))
            .temperature(or(self.temperature, 1.0))
            .top_k(self.top_k.unwrap_or(0))
            .top_p(or(self.top_p, 1.0))
            .min_p(or(self.min_p, 0.0))
            .repetition_penalty(or(self.repetition_penalty, 1.0))
            .frequency_penalty(or(self.frequency_penalty, 0.0))
            .presence_penalty(or(self.presence_penalty, 0.0))
            .typical_p(or(self.typical_p, 1.0))
            .top_n_sigma(or(self.top_n_sigma, 0.0))
            .xtc_probability(or(self.xtc_probability, 0.0))
            .xtc_threshold(or(self.xtc_threshold, default.get_xtc_threshold()))
            .dry_multiplier(or(self.dry_multiplier, 0.0))
            .dry_base(or(self.dry_base, default.get_dry_base()))
            .dry_allowed_length(self.dry_allowed_length.unwrap_or(default.get_dry_allowed_length()))
            .dry_window(self.dry_last_n.unwrap_or(usize::MAX))
            .min_tokens(self.min_tokens.unwrap_or(0))
            .penalty_window(self.last_n.unwrap_or(usize::MAX));
        let history = self.history.iter().flatten();
        let history: Vec<u32> = history.map(|&id| id.try_into().unwrap_or(u32::MAX)).collect();
        let bias = self.logit_bias.iter().flatten().map(|(&id, value)| (id, value.0));
        Ok(Request::new(settings)?
            .with_history(&history, self.prompt_len.unwrap_or(0))
            .with_bias(bias)?
            .with_stop_tokens(self.stop_tokens.iter().flatten().copied())?
            .with_banned_sequences(self.banned_sequences.iter().flatten())?
            .with_dry_breakers(self.dry_breakers.iter().flatten())?
            .at(self.position.unwrap_or(0)))
    }
}
