"""Readies vLLM for the CPU. Engines are forked from a process that has imported this."""

import gc
import importlib
import os

os.environ.update(
    VLLM_TARGET_DEVICE="cpu",
    TRITON_INTERPRET="1",
    CUDA_VISIBLE_DEVICES="",
    OMP_NUM_THREADS="1",
    VLLM_CPU_OMP_THREADS_BIND="nobind",
)

import torch
from vllm import ModelRegistry, _cpu_ops

from . import kernels

# Some of vLLM's modules take these by name as they are imported.
for name, kernel in vars(kernels).items():
    if "cpu" in name:
        setattr(_cpu_ops, name, kernel)
torch.ops._C.init_cpu_memory_env = lambda nodes: None

from vllm.model_executor.layers.mamba import mamba_mixer2  # noqa: E402
from vllm.model_executor.models import deepseek_v2, gemma3, granitemoehybrid, llama  # noqa: E402
from vllm.platforms.cpu import CpuPlatform  # noqa: E402

mamba_mixer2.mamba_chunk_scan_combined_varlen = kernels.scan_prompts

# What an engine imports as it starts, so that each need not.
for name in (
    "vllm.entrypoints.cli.serve",
    "vllm.model_executor.layers.quantization.online.base",
    "vllm.v1.engine.core",
    "vllm.v1.executor.multiproc_executor",
    "vllm.v1.worker.cpu_worker",
):
    importlib.import_module(name)

# vLLM would otherwise start a new interpreter to inspect each of these.
for model in (
    granitemoehybrid.GraniteMoeHybridForCausalLM,
    deepseek_v2.DeepseekV2ForCausalLM,
    gemma3.Gemma3ForCausalLM,
    llama.LlamaForCausalLM,
):
    ModelRegistry.register_model(model.__name__, model)


_configure = CpuPlatform.check_and_update_config


def _configure_to_fork(config: object) -> None:
    """vLLM spawns its CPU workers for OpenMP's sake, and each would import it all again."""
    _configure(config)
    os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "fork"


CpuPlatform.check_and_update_config = staticmethod(_configure_to_fork)

# vLLM collects garbage seven times as it starts, which would walk all of these modules.
gc.freeze()
