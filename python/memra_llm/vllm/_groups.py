"""vLLM's groups of blocks, and which engines Memra can serve."""

from __future__ import annotations

import math
from dataclasses import dataclass

from vllm.config import VllmConfig
from vllm.v1.core.single_type_kv_cache_manager import (
    FullAttentionManager,
    MambaManager,
    SlidingWindowManager,
)
from vllm.v1.kv_cache_interface import KVCacheConfig, KVCacheGroup

from ..errors import InvalidError


@dataclass(frozen=True)
class Group:
    """Layers that share a block table."""

    block_tokens: int
    # How many last tokens' blocks a hit needs, or `None` for all of them.
    window: int | None = None
    is_recurrent: bool = False

    def needed(self, position: int) -> slice:
        """The part of a block table that a hit of `position` tokens needs."""
        start = 0 if self.window is None else max(0, position - self.window)
        return slice(start // self.block_tokens, position // self.block_tokens)


def groups_of(config: VllmConfig, cache: KVCacheConfig) -> list[Group]:
    """Describes the engine's groups, or refuses the engine with the reason."""
    parallel, algorithm = config.parallel_config, config.cache_config.prefix_caching_hash_algo
    if not algorithm.startswith("sha256"):
        raise refusal(f"the block hash {algorithm}, which can collide: use sha256")
    if parallel.decode_context_parallel_size > 1 or parallel.prefill_context_parallel_size > 1:
        raise refusal("context parallelism, which spreads a block's tokens over ranks")
    if parallel.distributed_executor_backend == "external_launcher" and parallel.world_size > 1:
        raise refusal("an external launcher, which gives each rank a scheduler of its own")
    if config.kv_transfer_config.kv_role != "kv_both":
        raise refusal(f"the kv_role {config.kv_transfer_config.kv_role}: use kv_both")
    if not cache.kv_cache_groups:
        raise refusal("a model that has no KV cache")
    return [_describe(group) for group in cache.kv_cache_groups]


def page_tokens(groups: list[Group]) -> int:
    return math.lcm(*(group.block_tokens for group in groups))


def refusal(what: str) -> InvalidError:
    return InvalidError(f"MemraConnector cannot work with {what}")


def _describe(group: KVCacheGroup) -> Group:
    block, manager = group.block_size, group.manager_cls
    if group.host_resident or not group.enable_kv_transfer or not group.prefix_cacheable:
        raise refusal(f"blocks that vLLM keeps out of its prefix cache ({manager.__name__})")
    # Their subclasses keep other blocks than they do.
    if manager is FullAttentionManager:
        return Group(block)
    if manager is SlidingWindowManager:
        return Group(block, window=max(1, -(-group.sliding_window_reach // block)) * block)
    if manager is not MambaManager:
        raise refusal(f"layers whose blocks go by {manager.__name__}")
    if not group.manager_config.params.enable_prefix_caching:
        raise refusal("recurrent layers without --enable-prefix-caching, which keeps their states")
    return Group(block, window=block, is_recurrent=True)
