//! The families that are known, with the defaults of their config classes in transformers 5.27.

use memra_core::DType;

use super::pattern::Pattern;
use super::settings::{HEAD_DIM, HEADS, HIDDEN, KV_HEADS, LAYERS, WINDOW};
use super::sizes::{Mixer, Rows};

/// One row for each family: its `model_type`s; its default layers, hidden size, heads, KV heads and
/// head size; and how it differs from a dense model. A 0 stands for no default, which for the last
/// two means that they follow from the others. A flag's default is 1 for true.
#[rustfmt::skip]
static FAMILIES: &[Family] = &[
    // Full attention.
    family(&["llama", "granite", "granitemoe", "olmo", "olmo2"], [32, 4096, 32, 0, 0]),
    family(&["olmoe"], [16, 2048, 16, 0, 0]),
    family(&["qwen3_vl", "qwen3_vl_text"], [32, 4096, 32, 32, 128]),
    family(&["qwen3_vl_moe", "qwen3_vl_moe_text"], [24, 2048, 16, 16, 0]),
    family(&["gemma"], [28, 3072, 16, 16, 256]),
    family(&["glm", "glm4"], [40, 4096, 32, 2, 128]),
    family(&["glm4_moe"], [46, 4096, 96, 8, 0]),
    family(&["minimax_m2"], [62, 3072, 48, 8, 128]),
    family(&["seed_oss"], [64, 4096, 80, 8, 128]),
    family(&["cohere"], [40, 8192, 64, 0, 0]),
    family(&["phi"], [24, 2048, 32, 0, 0]),
    family(&["gpt2", "opt"], [12, 768, 12, 0, 0]),
    family(&["gptj"], [28, 4096, 16, 0, 0]),
    family(&["gpt_neox"], [44, 6144, 64, 0, 0]),
    family(&["bloom"], [2, 64, 8, 0, 0]),
    family(&["gpt_bigcode"], [12, 768, 12, 0, 0]).defaults(&[("multi_query", 1)]),
    family(&["falcon"], [32, 4544, 71, 0, 0]).defaults(&[("multi_query", 1)]),
    // These two bring their own code, so transformers has no defaults for them.
    family(&["chatglm"], [0; 5]),
    family(&["nemotron-nas"], [0; 5]).rows(Rows::ByBlock),

    // Windows.
    family(&["mistral", "ministral"], [32, 4096, 32, 8, 0]).pattern(Pattern::Windows).defaults(&[(WINDOW, 4096)]),
    family(&["mixtral", "phimoe"], [32, 4096, 32, 8, 0]).pattern(Pattern::Windows),
    family(&["ministral3"], [34, 4096, 32, 8, 128]).pattern(Pattern::Windows),
    family(&["phi3"], [32, 3072, 32, 0, 0]).pattern(Pattern::Windows),
    family(&["starcoder2"], [30, 3072, 24, 2, 0]).pattern(Pattern::Windows),
    family(&["qwen2"], [32, 4096, 32, 32, 0]).pattern(Pattern::LateWindows).defaults(QWEN),
    family(&["qwen3"], [32, 4096, 32, 32, 128]).pattern(Pattern::LateWindows).defaults(QWEN),
    family(&["qwen2_moe"], [24, 2048, 16, 16, 0]).pattern(Pattern::EarlyWindows).defaults(QWEN),
    family(&["qwen3_moe"], [24, 2048, 32, 4, 0]).pattern(Pattern::WindowsIfAsked).defaults(QWEN),
    family(&["qwen2_vl", "qwen2_vl_text", "qwen2_5_vl", "qwen2_5_vl_text"], [80, 8192, 64, 8, 0])
        .pattern(Pattern::LateWindows).defaults(&[(WINDOW, 4096), ("max_window_layers", 80)]),
    family(&["smollm3"], [36, 2048, 16, 4, 0]).pattern(Pattern::WindowsWithoutRope),
    family(&["gpt_oss"], [36, 2880, 64, 8, 64]).pattern(Pattern::FullEvery(2)).defaults(&[(WINDOW, 128)]),
    family(&["olmo3"], [32, 4096, 32, 0, 0]).pattern(Pattern::FullEvery(4)).defaults(&[(WINDOW, 4096)]),
    family(&["cohere2"], [40, 8192, 64, 0, 0]).pattern(Pattern::FullEvery(4)).defaults(&[(WINDOW, 4096)]),
    family(&["exaone4"], [32, 4096, 32, 32, 0]).pattern(Pattern::FullEvery(4)).defaults(&[(WINDOW, 4096)]),
    family(&["gemma2", "vaultgemma"], [26, 2304, 8, 4, 256]).pattern(Pattern::FullEvery(2)).defaults(&[(WINDOW, 4096)]),
    family(&["gemma3", "gemma3_text"], [26, 2304, 8, 4, 256]).pattern(Pattern::FullEvery(6)).defaults(&[(WINDOW, 4096)]),
    family(&["gemma3n", "gemma3n_text"], [35, 2048, 8, 2, 256])
        .pattern(Pattern::FullEvery(5)).defaults(&[(WINDOW, 512), ("num_kv_shared_layers", 15)]),
    family(&["gemma4", "gemma4_text"], [30, 2304, 8, 4, 256])
        .pattern(Pattern::FullEveryAndLast(6)).rows(Rows::GlobalHeads).defaults(&[(WINDOW, 512), ("global_head_dim", 512)]),
    family(&["gemma4_unified", "gemma4_unified_text"], [30, 2304, 8, 4, 256])
        .pattern(Pattern::FullEveryAndLast(6)).rows(Rows::GlobalHeads).defaults(&[(WINDOW, 1024), ("global_head_dim", 512)]),
    family(&["llama4", "llama4_text"], [48, 5120, 40, 8, 128])
        .pattern(Pattern::ChunksWithRope).defaults(&[("attention_chunk_size", 8192)]),

    // Latent attention.
    family(&["deepseek_v2"], [32, 4096, 32, 0, 0]).rows(Rows::Latent).defaults(LATENT),
    family(&["deepseek_v3", "kimi_k2"], [61, 7168, 128, 0, 0]).rows(Rows::Latent).defaults(LATENT),
    family(&["glm4_moe_lite"], [47, 2048, 20, 0, 0]).rows(Rows::Latent).defaults(LATENT),
    family(&["deepseek_v32"], [61, 7168, 128, 0, 0]).rows(Rows::Latent).defaults(INDEXED),
    family(&["glm_moe_dsa"], [78, 6144, 64, 0, 0]).rows(Rows::Latent).defaults(INDEXED),
    family(&["minicpm3"], [62, 2560, 40, 0, 0]).rows(Rows::Latent).defaults(&[("kv_lora_rank", 256), ("qk_rope_head_dim", 32)]),
    family(&["mistral4"], [36, 4096, 32, 0, 0]).rows(Rows::Latent).defaults(&[("kv_lora_rank", 256), ("qk_rope_head_dim", 64)]),

    // Recurrent layers.
    family(&["qwen3_next"], [48, 2048, 16, 2, 256]).pattern(Pattern::Interval).mixer(Mixer::GatedDelta).defaults(GATED_DELTA),
    family(&["qwen3_5", "qwen3_5_text"], [32, 4096, 16, 4, 256]).pattern(Pattern::Interval).mixer(Mixer::GatedDelta).defaults(GATED_DELTA),
    family(&["qwen3_5_moe", "qwen3_5_moe_text"], [40, 2048, 16, 2, 256]).pattern(Pattern::Interval).mixer(Mixer::GatedDelta).defaults(GATED_DELTA),
    family(&["nemotron_h"], [0, 4096, 32, 8, 128]).pattern(Pattern::Letters).mixer(Mixer::Mamba2ByHeads).ssm_dtype(DType::F32)
        .defaults(&[("mamba_num_heads", 128), ("mamba_head_dim", 64), ("mamba_d_state", 128), ("mamba_n_groups", 8), ("mamba_d_conv", 4)]),
    family(&["falcon_h1"], [32, 4096, 32, 8, 0]).pattern(Pattern::Both).mixer(Mixer::Mamba2)
        .defaults(&[("mamba_d_ssm", 1024), ("mamba_expand", 2), ("mamba_d_state", 256), ("mamba_n_groups", 1), ("mamba_d_conv", 4)]),
    family(&["bamba"], [32, 4096, 32, 8, 0]).pattern(Pattern::Listed).mixer(Mixer::Mamba2).defaults(MAMBA2),
    family(&["granitemoehybrid"], [32, 4096, 32, 0, 0]).pattern(Pattern::Listed).mixer(Mixer::Mamba2).defaults(MAMBA2),
    family(&["mamba2"], [64, 4096, 0, 0, 0]).pattern(Pattern::Listed).mixer(Mixer::Mamba2)
        .defaults(&[("mamba_expand", 2), ("mamba_d_state", 128), ("mamba_n_groups", 8), ("mamba_d_conv", 4)]),
    family(&["mamba", "falcon_mamba"], [32, 768, 0, 0, 0]).pattern(Pattern::Listed).mixer(Mixer::MambaByWidth).defaults(MAMBA),
    family(&["jamba"], [32, 4096, 32, 8, 0]).pattern(Pattern::Periodic).mixer(Mixer::Mamba)
        .defaults(&[("attn_layer_period", 8), ("attn_layer_offset", 4), ("mamba_expand", 2), ("mamba_d_state", 16), ("mamba_d_conv", 4)]),
    family(&["lfm2"], [32, 2560, 32, 8, 0]).pattern(Pattern::ListedOrFull).mixer(Mixer::Convolution).defaults(&[("conv_L_cache", 3)]),
    family(&["lfm2_moe"], [32, 2048, 32, 8, 0]).pattern(Pattern::ListedOrFull).mixer(Mixer::Convolution).defaults(&[("conv_L_cache", 3)]),
];

type Defaults = &'static [(&'static str, usize)];

const QWEN: Defaults = &[(WINDOW, 4096), ("max_window_layers", 28)];
const LATENT: Defaults = &[("kv_lora_rank", 512), ("qk_rope_head_dim", 64)];
const INDEXED: Defaults =
    &[("kv_lora_rank", 512), ("qk_rope_head_dim", 64), ("index_head_dim", 128)];
const MAMBA: Defaults = &[("mamba_expand", 2), ("mamba_d_state", 16), ("mamba_d_conv", 4)];
const MAMBA2: Defaults =
    &[("mamba_expand", 2), ("mamba_d_state", 256), ("mamba_n_groups", 1), ("mamba_d_conv", 4)];
const GATED_DELTA: Defaults = &[
    ("full_attention_interval", 4),
    ("linear_conv_kernel_dim", 4),
    ("linear_key_head_dim", 128),
    ("linear_value_head_dim", 128),
    ("linear_num_key_heads", 16),
    ("linear_num_value_heads", 32),
];

/// How a config of no known family is read: dense, with no defaults.
pub(super) static UNKNOWN: Family = family(&[], [0; 5]);

pub(super) fn find(model_type: &str) -> Option<&'static Family> {
    FAMILIES.iter().find(|family| family.model_types.contains(&model_type))
}

#[derive(Clone, Copy)]
pub(super) struct Family {
    model_types: &'static [&'static str],
    shape: [usize; 5],
    defaults: Defaults,
    pub(super) pattern: Pattern,
    pub(super) rows: Rows,
    pub(super) mixer: Option<Mixer>,
    /// For a config that names none. Without it, recurrent state has the model's type.
    pub(super) ssm_dtype: Option<DType>,
}

const fn family(model_types: &'static [&'static str], shape: [usize; 5]) -> Family {
    let (pattern, rows) = (Pattern::Full, Rows::Heads);
    Family { model_types, shape, defaults: &[], pattern, rows, mixer: None, ssm_dtype: None }
}

impl Family {
    const fn defaults(self, defaults: Defaults) -> Self {
        Self { defaults, ..self }
    }

    const fn pattern(self, pattern: Pattern) -> Self {
        Self { pattern, ..self }
    }

    const fn rows(self, rows: Rows) -> Self {
        Self { rows, ..self }
    }

    const fn mixer(self, mixer: Mixer) -> Self {
        Self { mixer: Some(mixer), ..self }
    }

    const fn ssm_dtype(self, dtype: DType) -> Self {
        Self { ssm_dtype: Some(dtype), ..self }
    }

    pub(super) fn default(&self, key: &str) -> Option<usize> {
        let shape = [LAYERS, HIDDEN, HEADS, KV_HEADS, HEAD_DIM].into_iter().zip(self.shape);
        let mut defaults = shape.chain(self.defaults.iter().copied());
        defaults.find(|&(name, value)| name == key && value > 0).map(|(_, value)| value)
    }
}
