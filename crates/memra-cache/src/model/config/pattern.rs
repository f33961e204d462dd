//! Which kind each layer is: from the config's own list, or else by its family's rule.

use serde_json::Value;

use super::ConfigError;
use super::settings::{LAYERS, Settings};

const MOST_LAYERS: usize = 4096;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Kind {
    Full,
    Sliding,
    Chunked,
    Recurrent,
    Both,
    None,
}

/// A family's rule for a config that has no `layer_types`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Pattern {
    Full,
    /// Every layer slides, if there is a window.
    Windows,
    /// The same, but only with `use_sliding_window`, as for the next three.
    WindowsIfAsked,
    /// The layers from `max_window_layers` on slide.
    LateWindows,
    /// Every other layer before `max_window_layers` slides.
    EarlyWindows,
    /// The layers with no rotary embedding slide.
    WindowsWithoutRope,
    /// The layers with a rotary embedding see one chunk.
    ChunksWithRope,
    /// Every nth layer is full and the rest slide. `sliding_window_pattern` may give another n.
    FullEvery(usize),
    /// The same, and the last layer is full whatever the config says.
    FullEveryAndLast(usize),
    /// One layer in `full_attention_interval` is full, and the rest are recurrent.
    Interval,
    /// The same, by `attn_layer_period` and `attn_layer_offset`.
    Periodic,
    /// The layers in `attn_layer_indices` are full, and the rest are recurrent.
    Listed,
    /// The same, but with no list every layer is full.
    ListedOrFull,
    /// `hybrid_override_pattern` has a letter for each layer.
    Letters,
    /// Every layer is both full and recurrent.
    Both,
}

pub(super) fn kinds(settings: &Settings<'_>) -> Result<Vec<Kind>, ConfigError> {
    let pattern = settings.family.pattern;
    let mut kinds: Vec<Kind> = match settings.list("layer_types")? {
        Some(names) if pattern != Pattern::Both => {
            names.iter().map(named).collect::<Result<_, _>>()?
        }
        _ if pattern == Pattern::Letters => lettered(settings)?,
        _ => {
            let layers = checked_count(settings.need(LAYERS)?)?;
            (0..layers).map(|layer| pattern.kind(settings, layer)).collect::<Result<_, _>>()?
        }
    };
    let layers = checked_count(kinds.len())?;
    let stated = settings.value(LAYERS).filter(|_| pattern != Pattern::Letters);
    if stated.is_some() && settings.need(LAYERS)? != layers {
        return Err(ConfigError::Invalid { key: "layer_types", expected: "one for each layer" });
    }
    if matches!(pattern, Pattern::FullEveryAndLast(_)) {
        kinds[layers - 1] = Kind::Full;
    }
    let shared = settings.number("num_kv_shared_layers")?.unwrap_or(0);
    if shared >= layers {
        let expected = "fewer than the layers";
        return Err(ConfigError::Invalid { key: "num_kv_shared_layers", expected });
    }
    kinds[layers - shared..].fill(Kind::None);
    Ok(kinds)
}

impl Pattern {
    fn kind(self, settings: &Settings<'_>, layer: usize) -> Result<Kind, ConfigError> {
        let full_unless = |differs: bool, kind| if differs { kind } else { Kind::Full };
        let slides_if_asked = |slides: bool| {
            Ok(full_unless(slides && settings.flag("use_sliding_window")?, Kind::Sliding))
        };
        let first_late = || Ok(settings.number("max_window_layers")?.unwrap_or(0));
        match self {
            Self::Full => Ok(Kind::Full),
            Self::Windows => Ok(Kind::Sliding),
            Self::WindowsIfAsked => slides_if_asked(true),
            Self::LateWindows => slides_if_asked(layer >= first_late()?),
            Self::EarlyWindows => slides_if_asked(layer.is_multiple_of(2) && layer < first_late()?),
            Self::WindowsWithoutRope => slides_if_asked(!has_rope(settings, layer)?),
            Self::ChunksWithRope => Ok(full_unless(has_rope(settings, layer)?, Kind::Chunked)),
            Self::FullEvery(period) | Self::FullEveryAndLast(period) => {
                Ok(full_unless(slides(settings, period, layer)?, Kind::Sliding))
            }
            Self::Interval => {
                let interval = settings.need("full_attention_interval")?;
                Ok(full_unless(!(layer + 1).is_multiple_of(interval), Kind::Recurrent))
            }
            Self::Periodic => {
                let place = layer % settings.need("attn_layer_period")?;
                let offset = settings.number("attn_layer_offset")?.unwrap_or(0);
                Ok(full_unless(place != offset, Kind::Recurrent))
            }
            Self::Listed | Self::ListedOrFull => {
                let listed = settings.numbers("attn_layer_indices")?;
                let full = listed.map_or(self == Self::ListedOrFull, |full| full.contains(&layer));
                Ok(full_unless(!full, Kind::Recurrent))
            }
            Self::Letters => Err(ConfigError::Missing("hybrid_override_pattern")),
            Self::Both => Ok(Kind::Both),
        }
    }
}

fn checked_count(layers: usize) -> Result<usize, ConfigError> {
    let invalid = ConfigError::Invalid { key: LAYERS, expected: "from 1 to 4,096" };
    (1..=MOST_LAYERS).contains(&layers).then_some(layers).ok_or(invalid)
}

fn named(name: &Value) -> Result<Kind, ConfigError> {
    Ok(match name.as_str().unwrap_or_default() {
        "full_attention" | "attention" | "indexed_attention" | "deepseek_sparse_attention" => {
            Kind::Full
        }
        "sliding_attention" => Kind::Sliding,
        "chunked_attention" => Kind::Chunked,
        "linear_attention" | "mamba" | "conv" => Kind::Recurrent,
        "moe" | "mlp" => Kind::None,
        _ => return Err(ConfigError::Unsupported(format!("its layer type {name} is not known"))),
    })
}

fn lettered(settings: &Settings<'_>) -> Result<Vec<Kind>, ConfigError> {
    let key = "hybrid_override_pattern";
    let invalid = || ConfigError::Invalid { key, expected: "a string of `M`, `*`, `E` and `-`" };
    let letters = settings.value(key).ok_or(ConfigError::Missing(key))?;
    let kind = |letter| match letter {
        'M' => Ok(Kind::Recurrent),
        '*' => Ok(Kind::Full),
        'E' | '-' => Ok(Kind::None),
        _ => Err(invalid()),
    };
    letters.as_str().ok_or_else(invalid)?.chars().map(kind).collect()
}

/// The pattern is a period, or a string such as `LLLG` that marks each local layer with `L`.
fn slides(settings: &Settings<'_>, period: usize, layer: usize) -> Result<bool, ConfigError> {
    let key = "sliding_window_pattern";
    let letters = settings.value(key).and_then(Value::as_str).map(str::as_bytes);
    if let Some(letters) = letters.filter(|letters| letters.starts_with(b"L")) {
        return Ok(letters[layer % letters.len()] == b'L');
    }
    Ok(!(layer + 1).is_multiple_of(settings.number(key)?.unwrap_or(period)))
}

/// Despite its name, `no_rope_layers` has a 1 for each layer that does have a rotary embedding.
fn has_rope(settings: &Settings<'_>, layer: usize) -> Result<bool, ConfigError> {
    let key = "no_rope_layers";
    let Some(marks) = settings.numbers(key)?.filter(|marks| !marks.is_empty()) else {
        let interval = settings.size("no_rope_layer_interval")?.unwrap_or(4);
        return Ok(!(layer + 1).is_multiple_of(interval));
    };
    let invalid = ConfigError::Invalid { key, expected: "one for each layer" };
    marks.get(layer).map(|&mark| mark != 0).ok_or(invalid)
}
