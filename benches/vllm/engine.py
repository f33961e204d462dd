"""One vLLM engine and its client, which takes the times. Each is in a process of its own."""

from __future__ import annotations

import json
import os
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import Any

from workloads import Request

LLAMA_3_8B = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "dtype": "bfloat16",
    "num_hidden_layers": 32,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 32768,
    "rope_theta": 500000.0,
}


@dataclass
class Reply:
    """Times are in seconds."""

    sent: float
    first_token: float = 0.0
    ended: float = 0.0
    cached: int = 0
    tokens: list[int] = field(default_factory=list)


class Weights:
    """vLLM adds these methods to its worker."""

    model_runner: Any

    def draw_weights(self) -> None:
        """Dummy weights are so small that the tokens would not depend on the cache."""
        import torch

        torch.manual_seed(0)
        for weight in self.model_runner.get_model().parameters():
            weight.data.normal_(*((0, 0.02) if weight.dim() > 1 else (1, 0)))

    def zero_blocks(self) -> None:
        import torch

        for layer in self.model_runner.kv_caches:
            layer.zero_()
        torch.accelerator.synchronize()


class Engine:
    def __init__(self, name: str, model: dict[str, Any], arguments: dict[str, Any]) -> None:
        # Engines compile at the same time, so each has its own cache of that.
        os.environ["VLLM_CACHE_ROOT"] = str(Path.home() / ".cache/memra-bench" / name)
        from vllm import LLM

        folder = Path(tempfile.gettempdir(), f"memra-bench-{name}")
        folder.mkdir(exist_ok=True)
        (folder / "config.json").write_text(json.dumps(LLAMA_3_8B | model))
        self._llm = LLM(
            str(folder),
            load_format="dummy",
            skip_tokenizer_init=True,
            worker_extension_cls=f"{__name__}.Weights",
            **arguments,
        )
        self._llm.collective_rpc("draw_weights")
        self._ids = map(str, count())

    def ask(self, request: Request) -> Reply:
        return self.play([request], 1)[0]

    def play(self, requests: list[Request], clients: int) -> list[Reply]:
        """Sends the requests in order, with `clients` of them in flight."""
        replies: dict[str, Reply] = {}
        for _ in self._steps(requests, clients, replies):
            pass
        return list(replies.values())

    def tokens_per_second(self, requests: list[Request], batch: int) -> float:
        """The rate of new tokens from the first request's end, for as long as the batch is full."""
        replies: dict[str, Reply] = {}
        marks: list[tuple[float, int]] = []
        for ended in self._steps(requests, len(requests), replies):
            is_last = ended >= len(requests) - batch
            if is_last or (ended and not marks):
                tokens = sum(len(reply.tokens) for reply in replies.values())
                marks.append((time.perf_counter(), tokens))
            if is_last:
                break
        self._llm.llm_engine.abort_request([name for name in replies if not replies[name].ended])
        (start, before), (end, after) = marks
        return (after - before) / (end - start)

    def forget(self) -> None:
        """Lets stores land, then empties vLLM's own prefix cache and zeroes its blocks."""
        for _ in range(100):
            # Some connectors move on only when the engine steps.
            self.ask(Request([1, 2, 3], 2))
            time.sleep(0.05)
            if self._llm.reset_prefix_cache():
                self._llm.collective_rpc("zero_blocks")
                return
        raise RuntimeError("the connector does not give its blocks back")

    def close(self) -> None:
        self._llm.llm_engine.engine_core.shutdown()

    def _steps(
        self, requests: list[Request], clients: int, replies: dict[str, Reply]
    ) -> Iterator[int]:
        """Fills `replies` in, and yields how many have ended after each step."""
        from vllm import SamplingParams

        engine, ended = self._llm.llm_engine, 0
        while ended < len(requests):
            for prompt, new_tokens in requests[len(replies) : ended + clients]:
                sampling = SamplingParams(
                    temperature=0, max_tokens=new_tokens, ignore_eos=True, detokenize=False
                )
                name = next(self._ids)
                replies[name] = Reply(sent=time.perf_counter())
                engine.add_request(name, {"type": "token", "prompt_token_ids": prompt}, sampling)
            for output in engine.step():
                reply, now = replies[output.request_id], time.perf_counter()
                reply.first_token = reply.first_token or now - reply.sent
                reply.cached, reply.tokens = output.num_cached_tokens, output.outputs[0].token_ids
                if output.finished:
                    reply.ended, reply.tokens, ended = now, list(reply.tokens), ended + 1
            yield ended
