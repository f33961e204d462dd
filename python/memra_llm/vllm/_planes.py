"""vLLM's layers as Memra's planes. A layer's block is one opaque row."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from vllm.config import VllmConfig
from vllm.v1.kv_cache_interface import KVCacheConfig

from .._native import Layout, Plane
from ._groups import Group, page_tokens, refusal


@dataclass(frozen=True)
class Layer:
    name: str
    group: int
    dtype: str
    elements: int
    # How many neighbouring ranks have the same bytes.
    replicas: int
    # Whatever else gives a block's bytes their meaning.
    order: str

    def plane_name(self, rank: int) -> str:
        return f"{self.name}@{rank - rank % self.replicas}"


def layers_of(
    config: VllmConfig, cache: KVCacheConfig, tensors: dict[str, torch.Tensor]
) -> dict[Layer, torch.Tensor]:
    """One rank's layers, each with its blocks as `[blocks, 1, ...]`."""
    ranks, layers = config.parallel_config.tensor_parallel_size, {}
    for number, group in enumerate(cache.kv_cache_groups):
        addresses = set()
        for name, spec in group.kv_cache_specs.items():
            tensor = tensors[name]
            # Some layers read an earlier layer's blocks, and have none of their own.
            if tensor.data_ptr() in addresses:
                continue
            addresses.add(tensor.data_ptr())
            rows = _as_rows(name, tensor, spec.num_states, cache)
            backend = config.compilation_config.static_forward_context[name].get_attn_backend()
            order = f"{backend.get_name()} {tensor.dtype} {tensor.shape[1:]} {tensor.stride()[1:]}"
            replicas = max(1, ranks // (getattr(spec, "max_tp_shards", None) or ranks))
            layers[Layer(name, number, str(rows.dtype), rows[0].numel(), replicas, order)] = rows
    return layers


def layout_of(ranks: list[list[Layer]], groups: list[Group], device: object) -> Layout:
    """The layout of a whole engine, given each rank's layers."""
    planes = [
        Plane.rows(
            layer.plane_name(rank),
            device,
            layer.dtype,
            layer.elements,
            group=layer.group,
            pooled=groups[layer.group].block_tokens,
            window=groups[layer.group].window,
        ).on_ranks(rank, count=layer.replicas)
        for rank, layers in enumerate(ranks)
        for layer in layers
        if rank % layer.replicas == 0
    ]
    return Layout(page_tokens(groups), planes, digest_keys=True)


def _as_rows(name: str, tensor: torch.Tensor, states: int, cache: KVCacheConfig) -> torch.Tensor:
    """Views `[kernel blocks, heads, states, content]` in the order that memory has it."""
    if tensor.dim() != 4 or states % tensor.shape[2]:
        raise refusal(f"`{name}`, whose cache has the unknown shape {tuple(tensor.shape)}")
    block = tensor[0]
    if not block.permute(sorted(range(3), key=block.stride, reverse=True)).is_contiguous():
        raise refusal(f"the KV cache layout {cache.kv_cache_layout}, which scatters each block")
    # An attention kernel may cut each of the scheduler's blocks into several.
    pieces, step = states // tensor.shape[2], tensor.stride(0)
    shape = (cache.num_blocks, 1, pieces, block.numel())
    rows = tensor.as_strided(shape, (pieces * step, pieces * step, step, 1))
    # Only bf16 is packed, so any other type can travel as bytes.
    return rows if rows.dtype == torch.bfloat16 else rows.view(torch.uint8)
