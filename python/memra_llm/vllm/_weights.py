"""The files that vLLM loads a model or an adapter from."""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from ..identity import fingerprint_files

_WEIGHT_SUFFIXES = {".safetensors", ".bin", ".pt", ".pth", ".gguf", ".tensors"}
# The ends of the names of files that say how the weights are read, or how media are prepared.
_DESCRIPTIONS = (
    ".index.json",
    "adapter_config.json",
    "processor_config.json",
    "quant_config.json",
    "quantize_config.json",
)
# Hidden folders and trainers' checkpoints.
_SKIPPED_FOLDERS = (".", "checkpoint-", "global_step")


class WeightFiles:
    """Those of a file, a folder or a downloaded repository, with `depth` levels of subfolders."""

    def __init__(
        self, name: str, revision: str | None = None, downloads: str | None = None, depth: int = 0
    ) -> None:
        path = Path(name)
        folder = path if path.exists() else _snapshot(name, revision, downloads)
        # Each file by its name within the model.
        self._files: dict[str, Path] = {}
        if path.is_file():
            self._files[path.name] = path
        elif folder is not None:
            found = {str(file.relative_to(folder)): file for file in _files_in(folder, depth)}
            self._files = {key: found[key] for key in sorted(found) if _matters(key)}

    @property
    def has_weights(self) -> bool:
        return any(not name.endswith(".json") for name in self._files)

    def digest(self) -> str:
        with ThreadPoolExecutor(8) as threads:
            digests = threads.map(lambda file: fingerprint_files([file]), self._files.values())
            text = json.dumps(dict(zip(self._files, digests, strict=True)))
        return hashlib.sha256(text.encode()).hexdigest()

    def last_change(self) -> float:
        """When a file last changed, or a link or a folder on the way to one was put in its place.

        Unlike a modification time, a change time cannot be set back.
        """
        files = {way for file in self._files.values() for way in (file.absolute(), file.resolve())}
        times = [file.lstat().st_ctime for file in files]
        for folder in {folder for file in files for folder in file.parents}:
            # A new entry sets both times of a folder, and a move sets only its change time.
            status = folder.lstat()
            if folder.is_symlink() or status.st_ctime_ns != status.st_mtime_ns:
                times.append(status.st_ctime)
        return max(times, default=0)


def _snapshot(name: str, revision: str | None, downloads: str | None) -> Path | None:
    """vLLM downloads only some of a repository, so its snapshot is found by any one file."""
    from huggingface_hub import try_to_load_from_cache

    known = ("config.json", "model.safetensors", "model.safetensors.index.json", "params.json")
    try:
        found = [try_to_load_from_cache(name, file, downloads, revision) for file in known]
    except ValueError:
        return None
    return next((Path(file).parent for file in found if isinstance(file, str)), None)


def _files_in(folder: Path, depth: int) -> Iterator[Path]:
    """It follows links, and leaves out what vLLM could not have read either."""
    for path in folder.iterdir():
        if not os.access(path, os.R_OK):
            continue
        if not path.is_dir():
            yield path
        elif depth and not path.name.startswith(_SKIPPED_FOLDERS):
            yield from _files_in(path, depth - 1)


def _matters(name: str) -> bool:
    # The model's own config.json counts as vLLM has read it, and an encoder's as a file.
    return Path(name).suffix in _WEIGHT_SUFFIXES or name.endswith((*_DESCRIPTIONS, "/config.json"))
