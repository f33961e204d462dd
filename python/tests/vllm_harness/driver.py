"""What a test does to an engine. This runs in the engine's process."""

from __future__ import annotations

import json
import os
import sys
import time
from copy import copy
from itertools import count
from pathlib import Path
from typing import Any

from . import ON_GPU

if not ON_GPU:
    from . import cpu  # noqa: F401

import numpy
from vllm import LLM, SamplingParams
from vllm.lora.request import LoRARequest

from memra_llm.vllm import MemraConnector

from . import models
from .engine import Reply
from .parts import Parts

_ARGUMENTS = dict(
    worker_extension_cls=f"{__name__}.Blocks",
    dtype="float32",
    enforce_eager=True,
    block_size=32,
    kv_cache_memory_bytes=8 << 20,
    max_model_len=384,
    max_num_seqs=4,
    enable_prefix_caching=True,
    compilation_config={"custom_ops": ["none"]},
    kernel_config={"enable_jit_warmup": False},
    skip_tokenizer_init=True,
)
if ON_GPU:
    # Few of vLLM's attention kernels take float32, in which a hit and a cold run round alike.
    _ARGUMENTS |= dict(attention_backend="TRITON_ATTN", gpu_memory_utilization=0.05)


class Blocks:
    """vLLM adds this method to its workers."""

    def zero_blocks(self) -> None:
        for layer in self.model_runner.kv_caches:
            layer.zero_()
        self.synchronize_device()


class Driver(Parts):
    def __init__(self) -> None:
        self._ids = map(str, count())
        self._events: list[Any] = []
        self._preempted = 0
        self._adapter: LoRARequest | None = None

    def save_model(self, kind: str, folder: Path, seed: int) -> Path:
        return models.save(kind, folder, seed)

    def use_adapter(self, folder: Path, number: int) -> None:
        """Writes an adapter, which later requests use. All have one name."""
        self._adapter = LoRARequest("tuned", number, str(models.save_adapter(folder, number)))

    def start(self, model: Path, settings: dict[str, object], **arguments: object) -> None:
        # Tests empty vLLM's own blocks by a reset.
        self._llm = LLM(str(model), **_arguments({"fixed_weights": True} | settings) | arguments)
        self._engine = self._llm.llm_engine
        self._scheduler = self._engine.engine_core.engine_core.scheduler
        self._scheduler.kv_event_publisher.publish = lambda batch: self._events.extend(batch.events)

    def serve(self, model: Path, settings: dict[str, object], socket: Path) -> None:
        """Runs `vllm serve` until it is terminated."""
        from vllm.entrypoints.cli.main import main as vllm_command

        os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "1"
        sys.argv = ["vllm", "serve", str(model), "--uds", str(socket)]
        for name, value in _arguments(settings).items():
            sys.argv.append(f"--{name.replace('_', '-')}")
            if value is not True:
                sys.argv.append(value if isinstance(value, str) else json.dumps(value))
        vllm_command()

    def make_connector(self, settings: dict[str, object]) -> None:
        """Makes another connector for the running engine, with other settings."""
        config = copy(self._engine.vllm_config)
        config.kv_transfer_config = copy(config.kv_transfer_config)
        config.kv_transfer_config.kv_connector_extra_config = settings
        MemraConnector(config, self._scheduler.connector.role, self._scheduler.kv_cache_config)

    def stop(self) -> None:
        if hasattr(self, "_engine"):
            self._engine.engine_core.shutdown()

    def generate(
        self, prompts: list[list[int]], new_tokens: int = 4, salt: str | None = None
    ) -> list[Reply]:
        """Runs greedy requests together, and then steps until their stores have landed."""
        return self._finish([self._add(prompt, new_tokens, salt) for prompt in prompts])

    def generate_on_zeros(self, prompt: list[int]) -> Reply:
        """Zeroes every block between a request's load and its first step."""
        request = self._add(prompt, 4)
        while not self._scheduler.finished_recving_kv_req_ids:
            self._engine.step()
        self._llm.collective_rpc("zero_blocks")
        return self._finish([request])[0]

    def abort_after(self, prompt: list[int], steps: int) -> str:
        """Aborts a request after some steps, and returns the status that it had."""
        request = self._add(prompt, 100)
        for _ in range(steps):
            self._engine.step()
        (status,) = (each.status.name for each in self._scheduler.requests.values())
        self._engine.abort_request([request])
        self._finish([])
        return status

    def stored_while_running(self, prompt: list[int]) -> tuple[int, int]:
        """How many plain bytes the host gains from a request before its end, and in all."""
        meter, held = self._scheduler.connector._scheduler.meter, []
        request = self._add(prompt, 100)
        for _ in range(12):
            held.append(meter.read(is_idle=True).data["plain_bytes/host"])
            self._engine.step()
        self._engine.abort_request([request])
        self._finish([])
        return held[-1] - held[0], self.figures()["plain_bytes/host"] - held[0]

    def reset_under_a_store(self, prompt: list[int]) -> Reply:
        """Resets vLLM's prefix cache, and preempts a request whose blocks a store holds."""
        self._add(prompt, 1)
        request = self._add(prompt, 4)
        self._engine.step()
        self._engine.step()
        assert self._scheduler.connector.has_pending_push_work()
        assert self._llm.reset_prefix_cache(reset_running_requests=True)
        return self._finish([request])[0]

    def forget(self, reset_connector: bool = False) -> None:
        """Leaves nothing in vLLM's own blocks. It fails if any is still held."""
        assert self._llm.reset_prefix_cache(reset_connector=reset_connector)
        self._llm.collective_rpc("zero_blocks")

    def load_weights(self, model: Path) -> None:
        """Replaces the weights in memory, as a trainer does."""
        self._llm.collective_rpc("reload_weights", kwargs={"weights_path": str(model)})
        self._llm.reset_prefix_cache()

    def sleep_and_wake(self, reset_connector: bool) -> None:
        self._llm.sleep(reset_connector=reset_connector)
        self._llm.wake_up()
        self._llm.collective_rpc("zero_blocks")

    def damage_host_memory(self) -> None:
        """Flips a byte in every 4 KiB of the host tier of this engine's own cache."""
        files = [path for path in Path("/proc/self/fd").iterdir() if path.exists()]
        memory = next(path for path in files if "memfd:memra-cache" in os.readlink(path))
        numpy.memmap(memory, mode="r+")[::4096] ^= 0xFF

    def figures(self) -> dict[str, int]:
        return self._scheduler.connector.get_kv_connector_stats().data

    def take_events(self) -> list[dict[str, Any]]:
        events = [*self._events, *self._scheduler.connector.take_events()]
        self._events.clear()
        return [
            {"type": type(event).__name__}
            | {name: getattr(event, name) for name in event.__struct_fields__}
            for event in events
        ]

    def _add(self, prompt: list[int], new_tokens: int, salt: str | None = None) -> str:
        sampling = SamplingParams(
            temperature=0, max_tokens=new_tokens, ignore_eos=True, detokenize=False
        )
        request, given = next(self._ids), {"type": "token", "prompt_token_ids": prompt}
        given |= {"cache_salt": salt} if salt else {}
        self._engine.add_request(request, given, sampling, lora_request=self._adapter)
        return request

    def _finish(self, requests: list[str]) -> list[Reply]:
        replies, preempted, deadline = {}, set(), time.monotonic() + 120
        while self._scheduler.has_requests() or self._engine.has_unfinished_requests():
            assert time.monotonic() < deadline, "the engine is stuck"
            for output in self._engine.step():
                tokens = list(output.outputs[0].token_ids)
                replies[output.request_id] = Reply(tokens, output.num_cached_tokens)
            preempted |= {
                name for name, each in self._scheduler.requests.items() if each.num_preemptions
            }
        self._preempted = len(preempted)
        return [replies[request] for request in requests]

    def count_preempted(self) -> int:
        """How many of the last call's requests were preempted."""
        return self._preempted


def _arguments(settings: dict[str, object]) -> dict[str, object]:
    connector = {"kv_connector": "MemraConnector", "kv_connector_module_path": "memra_llm.vllm"}
    transfer = connector | {"kv_role": "kv_both", "kv_connector_extra_config": settings}
    return _ARGUMENTS | {"kv_transfer_config": transfer}
