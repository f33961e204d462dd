"""The peers' samplers, each from f32 logits to tokens on the current stream."""

import ctypes
import functools
import importlib
import sys
import time
from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import grid
import loading
import torch
import triton


@dataclass(frozen=True)
class Installed:
    """What install.py left in a folder."""

    flashinfer: ctypes.CDLL
    cake: Any
    gumbel: Any

    @staticmethod
    def at(site: Path) -> "Installed":
        sys.path.insert(0, str(site))
        ffi = importlib.import_module("tvm_ffi")
        library = ffi.load_module(str(site / "cake.so"))
        stand_ins: dict[str, dict[str, object]] = {
            "vllm.triton_utils": {"triton": triton, "tl": triton.language},
            # Only a draft model's draws reach this function.
            "vllm.v1.worker.gpu.spec_decode.draft_logits": {
                "draft_logits_row": triton.language.max
            },
        }
        return Installed(
            ctypes.CDLL(str(site / "flashinfer.so")),
            loading.load_cake(site, lambda: library)[0],
            loading.load(site, loading.GUMBEL, stand_ins),
        )


class Contender(ABC):
    """A peer, set up for one batch."""

    name: ClassVar[str]
    modes: ClassVar[tuple[str, ...]]

    def __init__(self, installed: Installed, logits: torch.Tensor, mode: str) -> None:
        self.installed, self.logits, self.mode = installed, logits, mode

    @abstractmethod
    def draw(self, step: int) -> torch.Tensor:
        """Queues a draw with the random numbers of `step`, and returns its tokens."""

    def time_to_host(self, step: int, pinned: torch.Tensor) -> float:
        """The microseconds from the call until its tokens are in `pinned`."""
        stream, start = torch.cuda.current_stream(), time.perf_counter()
        pinned.copy_(self.draw(step), non_blocking=True)
        stream.synchronize()
        return (time.perf_counter() - start) * 1e6


class Call(ctypes.Structure):
    """The argument of the functions in flashinfer.cu."""

    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("logits", "probabilities", "tokens", "valid")),
        ("workspace", ctypes.c_void_p),
        ("workspace_bytes", ctypes.c_size_t),
        ("stream", ctypes.c_void_p),
        ("offset", ctypes.c_uint64),
        ("rows", ctypes.c_uint32),
        ("vocabulary", ctypes.c_uint32),
        ("temperature", ctypes.c_float),
        ("top_p", ctypes.c_float),
    )


class FlashInferKernels(Contender):
    """What FlashInfer's samplers share: buffers, and its softmax."""

    def __init__(self, installed: Installed, logits: torch.Tensor, mode: str) -> None:
        super().__init__(installed, logits, mode)
        self.probabilities = torch.empty_like(logits)
        self.tokens = logits.new_empty(len(logits), dtype=torch.int32)
        self.valid = logits.new_empty(len(logits), dtype=torch.bool)
        self.workspace = logits.new_empty(2**20, dtype=torch.uint8)
        buffers = (logits, self.probabilities, self.tokens, self.valid, self.workspace)
        self.call = Call(
            *(buffer.data_ptr() for buffer in buffers),
            workspace_bytes=len(self.workspace),
            rows=logits.shape[0],
            vocabulary=logits.shape[1],
            temperature=grid.TEMPERATURE,
            top_p=1.0 if mode == "temperature" else grid.TOP_P,
        )

    def run(self, function: str, step: int, *arguments: object) -> None:
        self.call.stream, self.call.offset = torch.cuda.current_stream().cuda_stream, step << 28
        status = getattr(self.installed.flashinfer, function)(ctypes.byref(self.call), *arguments)
        if status != 0:
            raise RuntimeError(f"FlashInfer's {function} failed with CUDA error {status}")


class FlashInfer(FlashInferKernels):
    """Its rejection sampler, from C++."""

    name = "flashinfer"
    modes = ("top-p", "temperature")

    def draw(self, step: int) -> torch.Tensor:
        self.run("sample", step)
        return self.tokens

    def time_to_host(self, step: int, pinned: torch.Tensor) -> float:
        elapsed = ctypes.c_double()
        self.run("time_to_host", step, ctypes.c_void_p(pinned.data_ptr()), ctypes.byref(elapsed))
        return elapsed.value


class Cake(FlashInferKernels):
    """FlashInfer's fused top-k and top-p kernel."""

    name = "flashinfer-cake"
    modes = ("top-k-top-p",)

    def draw(self, step: int) -> torch.Tensor:
        self.run("softmax", step)
        self.installed.cake.top_k_top_p_sampling_from_probs(
            self.probabilities,
            grid.TOP_K,
            grid.TOP_P,
            philox_seed=42,
            philox_offset=step << 28,
            out=self.tokens,
        )
        return self.tokens


class Vllm(Contender):
    """vLLM's Gumbel kernel. Its noise is the same at every step, which does not change its time."""

    name = "vllm"
    modes = ("temperature",)

    def __init__(self, installed: Installed, logits: torch.Tensor, mode: str) -> None:
        super().__init__(installed, logits, mode)
        rows = torch.arange(len(logits), device=logits.device)
        self.sample = functools.partial(
            installed.gumbel.gumbel_sample,
            logits,
            expanded_idx_mapping=rows.int(),
            temperature=logits.new_full(rows.shape, grid.TEMPERATURE),
            seed=rows + 42,
            pos=torch.zeros_like(rows),
            apply_temperature=True,
            is_drafting=False,
        )

    def draw(self, step: int) -> torch.Tensor:
        return self.sample()


ALL: tuple[type[Contender], ...] = (FlashInfer, Cake, Vllm)
