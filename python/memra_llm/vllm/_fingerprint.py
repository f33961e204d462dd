"""What vLLM's block hashes leave out: the weights, the element type and the order of the bytes."""

from __future__ import annotations

import hashlib
import json
import secrets
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import vllm
from vllm.config import ModelConfig, VllmConfig
from vllm.lora.request import LoRARequest

from ..errors import InvalidError, MemraError
from ..identity import fingerprint_files
from ._planes import Layer
from ._settings import Settings

_WEIGHT_SUFFIXES = {".safetensors", ".bin", ".pt", ".pth", ".gguf", ".tensors"}


def unique() -> str:
    """A fingerprint that no other process will ever have."""
    return f"unique:{secrets.token_hex(16)}"


def fingerprint(config: VllmConfig, settings: Settings, ranks: list[list[Layer]]) -> str:
    """Covers all that decides a block's bytes. It reads every weight, unless nothing is shared."""
    if not settings.outlives_engine:
        return unique()
    models, speculation = [config.model_config], config.speculative_config
    draft = speculation and speculation.draft_model_config
    if draft and draft is not config.model_config:
        models.append(draft)
    facts = {
        "vllm": vllm.__version__,
        "weights": settings.fingerprint or [_weights(config, model) for model in models],
        "models": [_arithmetic(model) for model in models],
        "speculation": speculation and speculation.method,
        "cache": [
            config.cache_config.cache_dtype,
            config.cache_config.mamba_cache_dtype,
            config.cache_config.mamba_ssm_cache_dtype,
            _convolution_order(),
        ],
        "order": [[layer.order for layer in layers] for layers in ranks],
    }
    text = json.dumps(facts, sort_keys=True, default=str)
    return f"sha256:{hashlib.sha256(text.encode()).hexdigest()}"


class Adapters:
    """Digests of adapters' files. vLLM's hashes have only an adapter's name and path."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "memra-adapters")
        self._digests: dict[tuple[int, str], Future[str]] = {}

    def digest(self, adapter: LoRARequest) -> str | None:
        """It is `None` until the files have been read."""
        key = adapter.lora_int_id, adapter.lora_path
        if key not in self._digests:
            self._digests[key] = self._thread.submit(_adapter_digest, adapter.lora_path)
        return self._digests[key].result() if self._digests[key].done() else None


def _adapter_digest(name: str) -> str:
    try:
        return fingerprint_files(
            _weight_files(name, None) + list(Path(name).glob("adapter_config.json"))
        )
    except (MemraError, OSError):
        return unique()


def _weights(config: VllmConfig, model: ModelConfig) -> str:
    if config.load_config.load_format == "dummy":
        return f"dummy:{model.seed}"
    name = model.model_weights or model.model
    files = _weight_files(name, model.revision, config.load_config.download_dir)
    if not files:
        raise InvalidError(
            f"MemraConnector found no files of weights for `{name}` on this machine: "
            "set `fingerprint` to text that changes whenever the weights do"
        )
    return fingerprint_files(files)


def _weight_files(name: str, revision: str | None, downloads: str | None = None) -> list[Path]:
    from huggingface_hub import try_to_load_from_cache

    folder = Path(name)
    if folder.is_file():
        return [folder]
    if not folder.is_dir():
        # vLLM downloads only some of a repository, so its snapshot is found by any one file.
        known = ("config.json", "model.safetensors", "model.safetensors.index.json", "params.json")
        try:
            found = [try_to_load_from_cache(name, file, downloads, revision) for file in known]
        except ValueError:
            return []
        folders = [Path(file).parent for file in found if isinstance(file, str)]
        if not folders:
            return []
        folder = folders[0]
    return [path for path in folder.iterdir() if path.suffix in _WEIGHT_SUFFIXES]


def _arithmetic(model: ModelConfig) -> dict[str, object]:
    config = model.hf_config.to_dict()
    config.pop("_name_or_path", None)
    config.pop("transformers_version", None)
    text = json.dumps(config, sort_keys=True, default=str)
    # These kinds of RoPE rotate keys by how long a context may be.
    by_length = any(f'"{kind}"' in text for kind in ("longrope", "su", "dynamic"))
    return {
        "config": text,
        "dtype": model.dtype,
        "quantization": model.quantization,
        "no window": model.disable_sliding_window,
        "length": model.max_model_len if by_length else None,
    }


def _convolution_order() -> bool:
    from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first

    return bool(is_conv_state_dim_first())
