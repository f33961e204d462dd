"""Tiny random models, whose weights are large enough that every token depends on the context."""

import json
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM

VOCABULARY = 256

_COMMON = dict(
    vocab_size=VOCABULARY,
    hidden_size=64,
    intermediate_size=64,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
    max_position_embeddings=512,
    initializer_range=0.3,
    tie_word_embeddings=False,
    pad_token_id=0,
    bos_token_id=1,
    eos_token_id=2,
)

_KINDS = {
    "dense": dict(model_type="llama", head_dim=32),
    "sliding": dict(
        model_type="gemma3_text",
        head_dim=32,
        sliding_window=48,
        layer_types=["sliding_attention", "full_attention"],
        query_pre_attn_scalar=4,
    ),
    "latent": dict(
        model_type="deepseek_v2",
        num_key_value_heads=4,
        q_lora_rank=None,
        kv_lora_rank=512,
        qk_rope_head_dim=64,
        qk_nope_head_dim=32,
        v_head_dim=32,
        first_k_dense_replace=2,
    ),
    "mamba": dict(
        model_type="granitemoehybrid",
        num_local_experts=0,
        shared_intermediate_size=64,
        hidden_size=128,
        layer_types=["mamba", "attention"],
        mamba_expand=1,
        mamba_n_heads=4,
        mamba_d_head=32,
        mamba_d_state=8,
        mamba_chunk_size=32,
    ),
}


def save(kind: str, folder: Path, seed: int = 0) -> Path:
    torch.manual_seed(seed)
    config = AutoConfig.for_model(**_COMMON | _KINDS[kind])
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return folder


def save_adapter(folder: Path, seed: int) -> Path:
    """A LoRA adapter for the dense model's keys and values."""
    torch.manual_seed(seed)
    targets, shapes = ["k_proj", "v_proj"], {"A": (8, 64), "B": (64, 8)}
    weights = {
        f"base_model.model.model.layers.{layer}.self_attn.{target}.lora_{half}.weight": (
            torch.randn(shape) * 0.3
        )
        for layer in range(2)
        for target in targets
        for half, shape in shapes.items()
    }
    save_file(weights, folder / "adapter_model.safetensors")
    config = {"r": 8, "lora_alpha": 8, "target_modules": targets}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder
