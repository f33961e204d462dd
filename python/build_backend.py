"""Builds with maturin, and adds the `memra-cache` program to the wheel.

maturin packs either a module or programs, so this builds the program first and leaves it among the
wheel's data. The setting `profile`, as in `pip install -C profile=dev`, chooses cargo's profile.
"""

import json
import os
import shutil
import subprocess
from pathlib import Path

import maturin
from maturin import (
    build_sdist,
    get_requires_for_build_editable,
    get_requires_for_build_sdist,
    get_requires_for_build_wheel,
    prepare_metadata_for_build_editable,
    prepare_metadata_for_build_wheel,
)

__all__ = [
    "build_editable",
    "build_sdist",
    "build_wheel",
    "get_requires_for_build_editable",
    "get_requires_for_build_sdist",
    "get_requires_for_build_wheel",
    "prepare_metadata_for_build_editable",
    "prepare_metadata_for_build_wheel",
]

Settings = dict[str, str] | None

# maturin wants its data folder in every hook.
SCRIPTS = Path("wheel-data/scripts")
SCRIPTS.mkdir(parents=True, exist_ok=True)

# Otherwise cudarc's build asks the `nvcc` on PATH, and fails on a version that it does not know.
os.environ.setdefault("CUDARC_CUDA_VERSION", "12040")
os.environ["MATURIN_NO_MISSING_BUILD_BACKEND_WARNING"] = "1"


def build_wheel(
    wheel_directory: str, config_settings: Settings = None, metadata_directory: str | None = None
) -> str:
    settings = _build_program(config_settings)
    return maturin.build_wheel(wheel_directory, settings, metadata_directory)


def build_editable(
    wheel_directory: str, config_settings: Settings = None, metadata_directory: str | None = None
) -> str:
    settings = _build_program(config_settings)
    return maturin.build_editable(wheel_directory, settings, metadata_directory)


def _build_program(settings: Settings) -> dict[str, str]:
    """Builds the program, and returns the settings with which maturin reuses that build."""
    if shutil.which("cargo") is None:
        raise SystemExit("building memra-llm needs Rust 1.89 or later, and cargo is not on PATH")
    settings = settings or {}
    profile = f"--profile={settings.get('profile', 'release')}"
    command = "cargo build --locked --package memra-cache --bin memra-cache".split()
    output = subprocess.check_output(
        [*command, profile, "--message-format=json-render-diagnostics"]
    )
    (program,) = filter(None, (json.loads(line).get("executable") for line in output.splitlines()))
    shutil.copy(program, SCRIPTS)
    return {"maturin.build-args": f"{profile} {settings.get('maturin.build-args', '')}"}
