"""Calls parts of the connector that no tiny engine reaches. This runs in the engine's process."""

import importlib
import math
import time
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import torch
from vllm.lora.request import LoRARequest

import memra_llm.vllm
from memra_llm.vllm import _fingerprint, _planes


class Parts:
    def import_under(self, version: str) -> None:
        with patch("vllm.__version__", version):
            importlib.reload(memra_llm.vllm)

    def rows_of(self, order: list[int], pieces: int) -> list[list[int]]:
        """The rows of two blocks of numbered bytes, whose axes lie in memory in this order."""
        shape = [2 * pieces, 2, 2, 2]
        memory = torch.arange(16 * pieces, dtype=torch.uint8).view([shape[axis] for axis in order])
        tensor = memory.permute([order.index(axis) for axis in range(4)])
        cache = SimpleNamespace(num_blocks=2, kv_cache_layout="TEST")
        return _planes._as_rows("layer", tensor, 2 * pieces, cache).flatten(1).tolist()

    def fingerprint_of(
        self,
        name: str,
        downloads: Path,
        started: float = math.inf,
        has_media: bool = False,
        **config: str,
    ) -> str:
        loading = SimpleNamespace(load_format="auto", download_dir=str(downloads))
        model = SimpleNamespace(
            model=name,
            model_weights="",
            revision=None,
            hf_config=SimpleNamespace(**config),
            multimodal_config=has_media,
        )
        with patch.object(_fingerprint, "_process_start", lambda: started):
            return _fingerprint._weights(SimpleNamespace(load_config=loading), model)

    def digests_around_a_change(self, folder: Path, are_shared: bool) -> list[str | None]:
        """An adapter's digest twice, and again once its files have been replaced in place."""
        adapters, request = _fingerprint.Adapters(are_shared), LoRARequest("sql", 1, str(folder))
        digests = [adapters.digest(request), adapters.digest(request)]
        time.sleep(0.02)
        (folder / "model.safetensors").write_bytes(b"retrained")
        return [*digests, adapters.digest(request)]

    def adapter_digest(self, folder: Path) -> str:
        adapters = _fingerprint.Adapters(are_shared=True)
        with patch.object(_fingerprint, "_process_start", lambda: math.inf):
            while (digest := adapters.digest(LoRARequest("adapter", 1, str(folder)))) is None:
                time.sleep(0.01)
        return digest
