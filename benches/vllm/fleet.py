"""The contenders. Several stay up on one card, so that their trials can alternate."""

from __future__ import annotations

import multiprocessing
import os
from concurrent.futures import Future, ProcessPoolExecutor
from typing import Any

from engine import Engine
from workloads import AGENT_BLOCK_TOKENS, VOCABULARY

BATCH = 64
HOST_BYTES = 10 << 30

AGENT_LAYERS = 8
AGENT_BLOCK_BYTES = AGENT_BLOCK_TOKENS * AGENT_LAYERS * 2 * 8 * 128 * 2
# LRU hits a quarter of the trace in 3,000 blocks. The GPU has room for its longest prompt.
AGENT_HOST_BLOCKS, AGENT_GPU_BLOCKS = 3000, 2048

_engine: Engine


class Contender:
    """A connector by name, or `agents-` and one for the small model."""

    def __init__(self, name: str, lmcache_module: str | None, overrides: dict[str, Any]) -> None:
        model: dict[str, Any] = {}
        # A given size of pool lets engines start together, since none measures the free memory.
        arguments: dict[str, Any] = {"max_model_len": 16384, "kv_cache_memory_bytes": 7 << 29}
        host = HOST_BYTES
        if name.startswith("agents-"):
            model = {"num_hidden_layers": AGENT_LAYERS, "vocab_size": VOCABULARY}
            host = AGENT_HOST_BLOCKS * AGENT_BLOCK_BYTES
            arguments = {
                "block_size": AGENT_BLOCK_TOKENS,
                "max_model_len": (AGENT_GPU_BLOCKS - 8) * AGENT_BLOCK_TOKENS,
                "kv_cache_memory_bytes": AGENT_GPU_BLOCKS * AGENT_BLOCK_BYTES,
            }
        arguments |= {"max_num_seqs": BATCH, "gpu_memory_utilization": 0.05}
        if transfer := _transfer(name.removeprefix("agents-"), host, lmcache_module):
            arguments["kv_transfer_config"] = transfer | {"kv_role": "kv_both"}
        self._process = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        self.started: Future[None] = self._process.submit(
            _start, name, model, arguments | overrides
        )

    def call(self, method: str, *arguments: object) -> Any:
        """Calls a method of its `Engine`."""
        self.started.result()
        return self._process.submit(_call, method, *arguments).result()

    def close(self) -> None:
        if self.started.exception() is None:
            self.call("close")
        self._process.shutdown()


class Fleet(dict[str, Contender]):
    def __init__(self, lmcache_module: str | None, overrides: dict[str, Any]) -> None:
        self._options = lmcache_module, overrides

    def only(self, names: list[str]) -> None:
        """Stops every contender and starts these anew, so that none inherits a full cache."""
        while self:
            self.popitem()[1].close()
        self.update({name: Contender(name, *self._options) for name in names})
        for contender in self.values():
            contender.started.exception()


def _transfer(connector: str, host: int, lmcache_module: str | None) -> dict[str, Any]:
    choices: dict[str, dict[str, Any]] = {
        "none": {},
        "memra": {
            "kv_connector": "MemraConnector",
            "kv_connector_module_path": "memra_llm.vllm",
            # The benchmarks empty the GPU by a reset, which the peers' caches outlive too.
            "kv_connector_extra_config": {"host": host, "fixed_weights": True},
        },
        "offloader": {
            "kv_connector": "OffloadingConnector",
            "kv_connector_extra_config": {"cpu_bytes_to_use": host},
        },
        "lmcache": {
            "kv_connector": "LMCacheConnectorV1",
            "kv_connector_module_path": lmcache_module,
        },
    }
    return choices[connector]


def _start(name: str, model: dict[str, Any], arguments: dict[str, Any]) -> None:
    global _engine
    os.environ["LMCACHE_MAX_LOCAL_CPU_SIZE"] = str(HOST_BYTES >> 30)
    _engine = Engine(name, model, arguments)


def _call(method: str, *arguments: object) -> Any:
    return getattr(_engine, method)(*arguments)
