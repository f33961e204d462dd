"""vLLM's compiled CPU kernels, in plain PyTorch. They read and write vLLM's real blocks."""

from itertools import pairwise

import torch
from torch import Tensor
from torch.nn.functional import silu, softplus


def cpu_attn_reshape_and_cache(
    key: Tensor,
    value: Tensor,
    keys: Tensor,
    values: Tensor,
    slots: Tensor,
    *_: object,
    **__: object,
) -> None:
    (rows,) = torch.nonzero(slots[: len(key)] >= 0, as_tuple=True)
    for new, cache in ((key, keys), (value, values)):
        by_token = cache.transpose(1, 2)
        by_token[slots[rows] // by_token.shape[1], slots[rows] % by_token.shape[1]] = new[rows]


def cpu_attention_with_kv_cache(
    *,
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    output: Tensor,
    query_start_loc: Tensor,
    seq_lens: Tensor,
    scale: float,
    sliding_window: int,
    block_table: Tensor,
    **_: object,
) -> None:
    heads_per_key = query.shape[1] // key_cache.shape[1]
    for request, (start, end) in enumerate(pairwise(query_start_loc.tolist())):
        length = int(seq_lens[request])
        distance = torch.arange(length - (end - start), length)[:, None] - torch.arange(length)
        seen = (distance >= 0) & (distance < (sliding_window if sliding_window > 0 else length))
        # Blocks that have left the window may hold anything, NaNs too.
        needed = seen.any(0)
        keys, values = (
            _rows(cache.transpose(1, 2), block_table[request], length)[needed].repeat_interleave(
                heads_per_key, 1
            )
            for cache in (key_cache, value_cache)
        )
        scores = torch.einsum("qhd,khd->hqk", query[start:end], keys) * scale
        weights = scores.masked_fill(~seen[:, needed], -torch.inf).softmax(-1)
        result = torch.einsum("hqk,khd->qhd", weights, values)
        output[start:end] = result.reshape(output[start:end].shape)


def cpu_attn_get_scheduler_metadata(**_: object) -> None:
    """The attention above needs no plan."""


def mla_decode_kvcache_cpu(
    out: Tensor, query: Tensor, cache: Tensor, scale: float, tables: Tensor, lengths: Tensor
) -> None:
    for request, length in enumerate(lengths.tolist()):
        latent = _rows(cache, tables[request], length)
        weights = (query[request] @ latent.T * scale).softmax(-1)
        out[request] = weights @ latent[:, : out.shape[-1]]


def causal_conv1d_update_cpu_vec(
    x: Tensor,
    states: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    activation: str | None,
    slots: Tensor,
    *_: object,
) -> Tensor:
    slots = slots.flatten().long()
    recent = torch.cat([states[slots], x[..., None]], -1)
    states[slots] = recent[..., 1:]
    result = (recent * weight).sum(-1) + (0 if bias is None else bias)
    return silu(result) if activation else result


def scan_prompts(
    x: Tensor,
    dt: Tensor,
    a: Tensor,
    b: Tensor,
    c: Tensor,
    *,
    D: Tensor,
    dt_bias: Tensor,
    seq_idx: Tensor,
    cu_chunk_seqlens: Tensor,
    initial_states: Tensor | None,
    out: Tensor,
    final_states_out: Tensor | None,
    final_state_indices: Tensor | None,
    **_: object,
) -> Tensor:
    """Mamba-2's prefill. It returns the state after each chunk, which vLLM's CPU form cannot."""
    shape = (int(seq_idx.max()) + 1, *x.shape[1:], b.shape[-1])
    states = torch.zeros(shape) if initial_states is None else initial_states.clone()
    steps, after_chunks = softplus(dt + dt_bias), []
    for prompt, (start, end) in zip(seq_idx, pairwise(cu_chunk_seqlens.tolist()), strict=True):
        for at in range(start, end):
            out[at] = _scan_step(states[prompt], x[at], steps[at], a, b[at], c[at], D)
        after_chunks.append(states[prompt].clone())
    if final_states_out is not None:
        final_states_out[final_state_indices] = states
    return torch.stack(after_chunks)


def selective_state_update_cpu(
    states: Tensor,
    x: Tensor,
    dt: Tensor,
    a: Tensor,
    b: Tensor,
    c: Tensor,
    d: Tensor,
    _gate: None,
    dt_bias: Tensor,
    _softplus: bool,
    sources: Tensor,
    targets: Tensor | None,
    _null_block: int,
    out: Tensor,
    *_: object,
) -> None:
    sources, targets = sources.flatten(), (sources if targets is None else targets).flatten()
    steps = softplus(dt + dt_bias)[..., 0]
    for row in range(len(x)):
        state = states[sources[row]].clone()
        out[row] = _scan_step(state, x[row], steps[row], a[:, 0, 0], b[row], c[row], d[:, 0])
        states[targets[row]] = state


def _scan_step(
    state: Tensor, x: Tensor, dt: Tensor, a: Tensor, b: Tensor, c: Tensor, d: Tensor
) -> Tensor:
    """Takes one token into a Mamba-2 state of one group, `[heads, dim, size]`."""
    state *= (dt * a).exp()[:, None, None]
    state += (dt[:, None] * x)[..., None] * b[0]
    return state @ c[0] + d[:, None] * x


def _rows(blocks: Tensor, table: Tensor, length: int) -> Tensor:
    """A request's first rows, from `[blocks, tokens, ...]`."""
    used = -(-length // blocks.shape[1])
    return blocks[table[:used].long()].flatten(0, 1)[:length]
