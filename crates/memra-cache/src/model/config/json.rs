//! JSON as Python writes it, and where in it the language model is.

use serde_json::{Map, Value};

use super::ConfigError;

pub(super) type Object = Map<String, Value>;

/// The keys under which a multimodal model keeps its language model's settings.
const NESTS: [&str; 4] = ["text_config", "llm_config", "language_config", "thinker_config"];

pub(super) fn parse(text: &[u8]) -> Result<Object, ConfigError> {
    let text = text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(text);
    serde_json::from_slice(&quote_non_finite(text))
        .map_err(|error| ConfigError::Syntax(error.to_string()))
}

/// The language model's settings, then each object around them, out to the whole file.
pub(super) fn parts(file: &Object) -> Vec<&Object> {
    let mut parts: Vec<_> = std::iter::successors(Some(file), |&part| {
        NESTS.iter().find_map(|key| part.get(*key)?.as_object())
    })
    .collect();
    parts.reverse();
    parts
}

/// Turns the bare words that Python writes for non-finite numbers into strings.
fn quote_non_finite(mut text: &[u8]) -> Vec<u8> {
    const WORDS: [&[u8]; 3] = [b"NaN", b"Infinity", b"-Infinity"];
    let (mut quoted, mut in_string) = (Vec::with_capacity(text.len()), false);
    while let Some(&first) = text.first() {
        if !in_string && let Some(word) = WORDS.iter().find(|word| text.starts_with(word)) {
            quoted.extend([b"\"", *word, b"\""].concat());
            text = &text[word.len()..];
            continue;
        }
        in_string ^= first == b'"';
        let (taken, rest) = text.split_at(if first == b'\\' { text.len().min(2) } else { 1 });
        quoted.extend(taken);
        text = rest;
    }
    quoted
}
