"""Imports single files of the peers, unchanged, without the engines around them."""

import importlib.util
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any, Final

HOPPER: Final = (9, 0)

CAKE_PLANNER: Final = "flashinfer/cake_sampling.py"
CAKE_BUILDER: Final = "flashinfer/jit/cake_sampling.py"
CAKE_SOURCES: Final = "flashinfer/data/csrc/cake_sampling"
CAKE_MANIFEST: Final = f"{CAKE_SOURCES}/generated/manifest.json"
GUMBEL: Final = "vllm/v1/worker/gpu/sample/gumbel.py"


def load(root: Path, file: str, stand_ins: Mapping[str, Mapping[str, object]]) -> Any:
    """Imports `file`, with a module of the given attributes for each name in `stand_ins`."""
    for name, attributes in stand_ins.items():
        sys.modules[name] = ModuleType(name)
        vars(sys.modules[name]).update(attributes)
    name = file.removesuffix(".py").replace("/", ".")
    spec = importlib.util.spec_from_file_location(name, root / file)
    if spec is None or spec.loader is None:
        raise ImportError(f"cannot import {root / file}")
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def load_cake(root: Path, library: Callable[[], object]) -> tuple[Any, Any]:
    """The planner and the builder of FlashInfer's fused top-k sampler, on a prebuilt library."""
    environment = ModuleType("flashinfer.jit.env")
    vars(environment)["FLASHINFER_CSRC_DIR"] = (root / CAKE_SOURCES).parent
    builder = load(
        root,
        CAKE_BUILDER,
        {
            "flashinfer": {},
            "flashinfer.compilation_context": {"CompilationContext": None},
            "flashinfer.jit": {"env": environment},
            "flashinfer.jit.core": dict.fromkeys(["JitSpec", "gen_jit_spec", "logger"]),
            "flashinfer.jit.utils": {"write_if_different": None},
        },
    )
    builder.target_capabilities = lambda: (HOPPER,)
    builder.load_cake_sampling_module = library
    planner = load(
        root,
        CAKE_PLANNER,
        {
            "flashinfer.api_logging": {"flashinfer_api": lambda function: function},
            "flashinfer.sampling": {"get_seed_and_offset": None},
        },
    )
    return planner, builder
