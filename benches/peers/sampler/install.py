"""Fetches the peers' samplers from PyPI and builds them for an H100 or H200. Needs no GPU."""

import argparse
import itertools
import re
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path
from typing import Any, Final
from unittest.mock import MagicMock

import grid
import loading

PEERS: Final = ("flashinfer-python==0.7.8", "vllm==0.35.0", "apache-tvm-ffi==0.1.16")
TOOLKIT: Final = (
    "nvidia-cuda-nvcc==13.0.88",
    "nvidia-nvvm==13.0.88",
    "nvidia-cuda-crt==13.0.88",
    "nvidia-cuda-runtime==13.0.*",
    "nvidia-cuda-cccl==13.0.*",
    "nvidia-curand==10.4.0.*",
)
# What the builds read, and what a run reads.
BUILD_INPUTS: Final = tuple(f"flashinfer/data/{part}/" for part in ("cccl", "csrc", "include"))
RUN_INPUTS: Final = (
    loading.CAKE_PLANNER,
    loading.CAKE_BUILDER,
    loading.CAKE_MANIFEST,
    loading.GUMBEL,
    "tvm_ffi/",
    "apache_tvm_ffi-",
)
MULTIPROCESSORS: Final = 132
SHARED_BYTES: Final = 232_448


def pip(*arguments: str | Path) -> None:
    subprocess.run([sys.executable, "-m", "pip", "--quiet", *arguments], check=True)


def unpack(wheels: Path, prefixes: tuple[str, ...], into: Path) -> None:
    for wheel in wheels.glob("*.whl"):
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(into, [n for n in archive.namelist() if n.startswith(prefixes)])


def is_planned(planner: Any, plan: Any, kernel: dict[str, Any]) -> bool:
    """Whether a plan launches this entry of the manifest."""
    if "items" in kernel:
        shape = (kernel["threads"], kernel["items"], kernel["variant_flags"])
        return shape == (plan.threads, plan.items, plan.stage23_flags)
    # Every other boolean of an entry selects a build, and has a launch flag of the same name.
    builds = (key for key, on in kernel.items() if isinstance(on, bool))
    return all(kernel[key] == getattr(plan, key) for key in ("cluster", "ept", "stream")) and all(
        kernel[key] == bool(plan.launch_flags & flag_of(planner, key))
        for key in builds
        if key not in ("stream", "fused_tail")
    )


def flag_of(planner: Any, build: str) -> int:
    return int(getattr(planner, "_FLAG_" + build.upper().replace("FUSED", "FUSE")))


def write_cake_source(sources: Path, to: Path) -> None:
    """Writes the fused sampler with only the kernels that the grid reaches: all are 53 MB."""
    cuda = sys.modules.setdefault("torch", MagicMock()).cuda
    cuda.current_device.return_value = 0
    cuda.get_device_capability.return_value = loading.HOPPER
    cuda.get_device_properties.return_value = MagicMock(
        multi_processor_count=MULTIPROCESSORS, shared_memory_per_block_optin=SHARED_BYTES
    )
    planner, builder = loading.load_cake(sources, lambda: None)
    cells = itertools.product(grid.BATCHES, grid.VOCABULARIES)
    plans = [planner._launch_plan(0, rows, vocabulary, grid.TOP_K) for rows, vocabulary in cells]
    manifest, symbols = dict(builder.load_manifest()), set[str]()
    for stage in ("stage1", "stage23"):
        manifest[stage] = [
            kernel
            for kernel in manifest[stage]
            if any(is_planned(planner, plan, kernel) for plan in plans)
        ]
        symbols.update(kernel["symbol"] for kernel in manifest[stage])

    generated = (sources / loading.CAKE_MANIFEST).parent
    text = "".join((generated / part).read_text() for part in manifest["source_files"][1:])
    body = to.with_suffix(".cuh")
    with body.open("w") as file:
        for piece in re.split(r'(?ms)^(extern "C" \{$.*?^\} // extern "C"$)', text):
            kernel = re.search(r"(?m)^(kernel_cake_\w+)\(", piece)
            if kernel is None or kernel[1] in symbols:
                file.write(piece)
    to.write_text(builder._binding_source(manifest).replace(builder._SOURCE_FILE, str(body)))


def build(work: Path, source: Path, library: Path, *flags: str) -> None:
    """Compiles one source with the flags of FlashInfer's own builds."""
    toolkit, data = work / "toolkit/nvidia/cu13", work / "sources/flashinfer/data"
    includes = ["cccl/cub", "cccl/libcudacxx/include", "cccl/thrust", "include", "csrc"]
    subprocess.run(
        [
            toolkit / "bin/nvcc",
            *("-std=c++17", "-O3", "-DNDEBUG", "-w", "--expt-relaxed-constexpr"),
            *("-gencode=arch=compute_90a,code=sm_90a", "-static-global-template-stub=false"),
            *("--shared", "-Xcompiler=-fPIC", f"-L{toolkit / 'lib'}"),
            *(f"-I{data / folder}" for folder in includes),
            *(str(source), "-o", str(library), *flags),
        ],
        check=True,
    )


def install(site: Path, work: Path, python: str) -> None:
    wheels, sources = work / "wheels", work / "sources"

    platforms = (f"--platform=manylinux_2_{minor}_x86_64" for minor in (27, 28))
    only_wheels = ("--no-deps", "--only-binary=:all:", f"--python-version={python}")
    pip("download", *only_wheels, *platforms, "--dest", wheels, *PEERS)
    pip("install", "--upgrade", "--target", work / "toolkit", *TOOLKIT)
    unpack(wheels, BUILD_INPUTS + RUN_INPUTS, sources)
    unpack(wheels, RUN_INPUTS, site)

    build(work, Path(__file__).with_name("flashinfer.cu"), site / "flashinfer.so", "-use_fast_math")
    write_cake_source(sources, work / "cake.cu")
    ffi = site / "tvm_ffi"
    against_ffi = (f"-I{ffi / 'include'}", f"-L{ffi / 'lib'}", "-ltvm_ffi")
    binding = f"-I{sources / loading.CAKE_SOURCES}"
    build(work, work / "cake.cu", site / "cake.so", binding, *against_ffi)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("site", type=Path, help="the folder to install into")
    parser.add_argument(
        "--python",
        default=f"{sys.version_info.major}.{sys.version_info.minor}",
        help="the version of Python on the GPU host (default: this one's)",
    )
    options = parser.parse_args()
    site: Path = options.site.resolve()
    site.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=site) as work:
        install(site, Path(work), options.python)


if __name__ == "__main__":
    main()
