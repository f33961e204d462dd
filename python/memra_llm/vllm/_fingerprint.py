"""What vLLM's block hashes leave out: the weights, the element type and the order of the bytes."""

from __future__ import annotations

import hashlib
import json
import os
import secrets
import time
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import vllm
from vllm.config import ModelConfig, VllmConfig
from vllm.lora.request import LoRARequest

from ..errors import InvalidError, MemraError
from ._log import logger
from ._planes import Layer
from ._settings import Settings
from ._weights import WeightFiles

_DEEPEST_FOLDER = 3


def unique() -> str:
    """A fingerprint that no other process will ever have."""
    return f"unique:{secrets.token_hex(16)}"


def fingerprint(config: VllmConfig, settings: Settings, ranks: list[list[Layer]]) -> str:
    """Covers all that decides a block's bytes. It reads every weight, unless nothing is shared."""
    if not settings.outlives_engine:
        return unique()
    is_trained = config.weight_transfer_config or config.load_config.load_format == "dummy"
    if is_trained and not settings.fixed_weights:
        return _unshared("its weights may be replaced in memory, and `fixed_weights` is not set")
    models, speculation = [config.model_config], config.speculative_config
    draft = speculation and speculation.draft_model_config
    if draft and draft is not config.model_config:
        models.append(draft)
    facts = {
        "vllm": vllm.__version__,
        "weights": settings.fingerprint or [_weights(config, model) for model in models],
        "models": [_arithmetic(model) for model in models],
        "loader": config.load_config.model_loader_extra_config,
        "adapters": config.lora_config and config.lora_config.lora_dtype,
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

    def __init__(self, are_shared: bool) -> None:
        self._are_shared, self._unique = are_shared, unique()
        self._thread = ThreadPoolExecutor(1, "memra-adapters")
        self._digests: dict[str, Future[str]] = {}

    def digest(self, adapter: LoRARequest) -> str | None:
        """It is `None` until the files have been read."""
        try:
            files = WeightFiles(adapter.lora_path)
            changed = files.last_change()
        except OSError:
            return unique()
        # Nothing says which version of files that have changed under it the engine has loaded.
        if not self._are_shared or not files.has_weights or changed > _process_start():
            return f"{self._unique}:{adapter.lora_int_id}:{changed}"
        if adapter.lora_path not in self._digests:
            self._digests[adapter.lora_path] = self._thread.submit(_adapter_digest, files)
        digest = self._digests[adapter.lora_path]
        return digest.result() if digest.done() else None


def _adapter_digest(files: WeightFiles) -> str:
    try:
        return files.digest()
    except MemraError:
        return unique()


def _weights(config: VllmConfig, model: ModelConfig) -> str:
    if config.load_config.load_format == "dummy":
        return f"dummy:{model.seed}"
    name = model.model_weights or model.model
    # A branch of the hub may have moved since the model was loaded.
    revision = getattr(model.hf_config, "_commit_hash", None) if name == model.model else None
    # Some models keep their encoders of media in subfolders. Others' have only unused copies.
    depth = _DEEPEST_FOLDER if model.multimodal_config else 0
    sources = [(name, revision or model.revision, depth)]
    # Ultravox takes its language model and its encoder from other repositories.
    others = (getattr(model.hf_config, key, None) for key in ("text_model_id", "audio_model_id"))
    sources += [(other, None, 0) for other in others if other]
    return ",".join(_contents(*source, config.load_config.download_dir) for source in sources)


def _contents(name: str, revision: str | None, depth: int, downloads: str | None) -> str:
    files = WeightFiles(name, revision, downloads, depth)
    if not files.has_weights:
        raise InvalidError(
            f"MemraConnector found no files of weights for `{name}` on this machine: "
            "set `fingerprint` to text that changes whenever the weights do"
        )
    digest = files.digest()
    if Path(name).exists() and files.last_change() > _process_start():
        return _unshared(f"the files of `{name}` have changed since it started")
    return digest


def _unshared(reason: str) -> str:
    logger.warning("This engine shares no state with other processes or later runs: %s", reason)
    return unique()


def _process_start() -> float:
    ticks = int(Path("/proc/self/stat").read_text().rpartition(")")[2].split()[19])
    age = time.clock_gettime(time.CLOCK_BOOTTIME) - ticks / os.sysconf("SC_CLK_TCK")
    # The start is rounded down to a tick.
    return time.time() - age + 1 / os.sysconf("SC_CLK_TCK")


def _arithmetic(model: ModelConfig) -> dict[str, object]:
    config = model.hf_config.to_dict()
    config.pop("_name_or_path", None)
    config.pop("transformers_version", None)
    text = json.dumps(config, sort_keys=True, default=str)
    # These kinds of RoPE rotate keys by how long a context may be.
    by_length = any(f'"{kind}"' in text for kind in ("longrope", "su", "dynamic"))
    media = model.multimodal_config
    return {
        "config": text,
        "dtype": model.dtype,
        "quantization": [model.quantization, model.quantization_config],
        "media": media and [media.mm_processor_kwargs, media.media_io_kwargs],
        "no window": model.disable_sliding_window,
        "length": model.max_model_len if by_length else None,
    }


def _convolution_order() -> bool:
    from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first

    return bool(is_conv_state_dim_first())
