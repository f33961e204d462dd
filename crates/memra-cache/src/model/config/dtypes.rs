//! The element types of a model's state.

use memra_core::DType;
use serde_json::Value;

use super::ConfigError;
use super::families::Family;
use super::json::Object;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct DTypes {
    pub(super) rows: DType,
    pub(super) conv: DType,
    pub(super) ssm: DType,
}

impl DTypes {
    /// The first of `parts` to name a type decides it, except that the last decides the model's:
    /// transformers loads every part of a multimodal model in the type of the whole.
    pub(super) fn read(
        parts: &[&Object],
        family: &Family,
        rows: Option<DType>,
    ) -> Result<Self, ConfigError> {
        let outermost_first: Vec<_> = parts.iter().rev().copied().collect();
        let model = named(&outermost_first, &["dtype", "torch_dtype"])?.unwrap_or(DType::BF16);
        let rows = match rows {
            Some(rows) => rows,
            None => quantized(parts)?.unwrap_or(model),
        };
        // FP8 as a model's type describes its weights. Recurrent state is never that narrow.
        let conv = if model.size() == 1 { DType::BF16 } else { model };
        let ssm = named(parts, &["mamba_ssm_cache_dtype", "mamba_ssm_dtype"])?;
        Ok(Self { rows, conv, ssm: ssm.or(family.ssm_dtype).unwrap_or(conv) })
    }
}

fn first<'a>(parts: &[&'a Object], keys: &[&str]) -> Option<&'a Value> {
    let mut values = parts.iter().flat_map(|&part| keys.iter().filter_map(|key| part.get(*key)));
    values.find(|&value| !value.is_null() && value != "auto")
}

fn named(parts: &[&Object], keys: &[&str]) -> Result<Option<DType>, ConfigError> {
    let Some(value) = first(parts, keys) else { return Ok(None) };
    Ok(Some(match value.as_str().unwrap_or_default().trim_start_matches("torch.") {
        "bfloat16" | "bf16" => DType::BF16,
        "float16" | "fp16" | "half" => DType::F16,
        "float32" | "fp32" | "float" => DType::F32,
        name if name.starts_with("float8_e5m2") => DType::F8E5M2,
        name if name.starts_with("float8") => DType::F8E4M3,
        _ => return Err(ConfigError::Unsupported(format!("its dtype {value} is not known"))),
    }))
}

/// The type that a quantized model declares for its keys and values.
fn quantized(parts: &[&Object]) -> Result<Option<DType>, ConfigError> {
    let Some(outer) = first(parts, &["quantization_config", "compression_config"]) else {
        return Ok(None);
    };
    let places: Vec<_> =
        [outer, &outer["quantization"]].into_iter().filter_map(Value::as_object).collect();
    let Some(scheme) = first(&places, &["kv_cache_scheme", "kv_cache_quant_algo"]) else {
        return Ok(None);
    };
    match scheme.as_str().map(str::to_ascii_lowercase).as_deref() {
        Some("none") => Ok(None),
        Some("fp8") => Ok(Some(DType::F8E4M3)),
        Some("int8") => Ok(Some(DType::I8)),
        None if scheme["num_bits"] == 8 && scheme["type"] == "int" => Ok(Some(DType::I8)),
        None if scheme["num_bits"] == 8 => Ok(Some(DType::F8E4M3)),
        _ => Err(ConfigError::Unsupported(format!(
            "its cache is quantized as {scheme}, whose size is not known"
        ))),
    }
}
