"""The requests that the benchmarks send. Every engine gets the same ones."""

from __future__ import annotations

import json
import lzma
import random
from functools import cache
from itertools import islice
from pathlib import Path
from typing import NamedTuple

VOCABULARY = 32000
PREFIX_TOKENS = 8192
# The agent trace's blocks of 512 tokens become blocks of 16, and its replies shrink alike.
TRACE_BLOCK_TOKENS, AGENT_BLOCK_TOKENS = 512, 16


class Request(NamedTuple):
    prompt: list[int]
    new_tokens: int


def long_prompt(seed: str) -> Request:
    """A prefix and one more token, so that any cache may serve the whole prefix."""
    return Request(_tokens(seed, PREFIX_TOKENS + 1), 8)


def chats(seed: str, count: int) -> list[Request]:
    """New prompts whose replies end at different times, so that there is always one to store."""
    lengths = random.Random(seed)
    return [Request(_tokens(f"{seed} {n}", 256), lengths.randint(64, 256)) for n in range(count)]


def agents(trace: Path, first: int, count: int) -> list[Request]:
    """Part of a trace in Mooncake's format, scaled down. Prompts share what they shared there."""
    block = cache(lambda name: _tokens(f"block {name}", AGENT_BLOCK_TOKENS))
    requests = []
    with lzma.open(trace) if trace.suffix == ".xz" else trace.open("rb") as lines:
        for row in map(json.loads, islice(lines, first, first + count)):
            names = row["hash_ids"][: row["input_length"] // TRACE_BLOCK_TOKENS]
            prompt = [token for name in names for token in block(name)] + [1]
            reply = row["output_length"] * AGENT_BLOCK_TOKENS // TRACE_BLOCK_TOKENS
            requests.append(Request(prompt, max(1, reply)))
    if len(requests) < count:
        raise ValueError(f"{trace} has fewer than {first + count} requests")
    return requests


def _tokens(seed: str, count: int) -> list[int]:
    return random.Random(seed).choices(range(100, VOCABULARY), k=count)
