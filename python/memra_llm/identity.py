"""Fingerprints of a model's weights, for `Cache.load_model`.

A name, a path or a file's time can stay the same while the weights change, and the cache would then
serve another model's state. So these hash every byte, on several threads.
"""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING

from .errors import InvalidError, UnavailableError

if TYPE_CHECKING:
    import torch

__all__ = ["fingerprint_files", "fingerprint_tensors"]

_CHUNK_BYTES = 32 << 20
_THREADS = 8


def fingerprint_tensors(tensors: Mapping[str, torch.Tensor], settings: object = None) -> str:
    """The fingerprint of loaded weights, such as a `state_dict()`, wherever they are.

    `settings` is whatever else decides the state that they compute, such as the model's config, as
    data that JSON can hold.
    """
    import torch

    # The threads have streams of their own, which would not wait for a load on the caller's.
    for device in {tensor.device for tensor in tensors.values() if tensor.is_cuda}:
        torch.cuda.synchronize(device)
    with ThreadPoolExecutor(_THREADS) as threads:
        return _combine(threads.map(_hash_tensor, tensors.keys(), tensors.values()), settings)


def fingerprint_files(paths: Iterable[str | os.PathLike[str]], settings: object = None) -> str:
    """The fingerprint of a checkpoint's files, for a process that does not load them.

    It follows their contents, and not their names or order. `settings` is as for
    `fingerprint_tensors`.
    """
    with ThreadPoolExecutor(_THREADS) as threads:
        return _combine(threads.map(_hash_file, map(Path, paths)), settings)


def _combine(digests: Iterable[str], settings: object) -> str:
    parts = sorted(digests)
    if not parts:
        raise InvalidError("there are no weights to take a fingerprint of")
    text = json.dumps([parts, settings], sort_keys=True, default=str)
    return f"sha256:{hashlib.sha256(text.encode()).hexdigest()}"


def _hash_tensor(name: str, tensor: torch.Tensor) -> str:
    import torch

    if tensor.is_meta:
        raise InvalidError(f"`{name}` is not loaded, so its fingerprint cannot be taken")
    digest = hashlib.sha256(repr((name, tensor.dtype, tuple(tensor.shape))).encode())
    for chunk in tensor.detach().contiguous().view(-1).view(torch.uint8).split(_CHUNK_BYTES):
        digest.update(chunk.cpu().numpy().data)
    return digest.hexdigest()


def _hash_file(path: Path) -> str:
    digest = hashlib.sha256()
    try:
        with path.open("rb") as file:
            while chunk := file.read(_CHUNK_BYTES):
                digest.update(chunk)
    except OSError as error:
        raise UnavailableError(f"cannot read the weights in {path}: {error.strerror}") from error
    return digest.hexdigest()
