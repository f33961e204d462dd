"""The four benchmarks. Each checks what it timed, and its ratio is above 1 where Memra is ahead."""

from __future__ import annotations

from collections import defaultdict
from statistics import mean, median, quantiles
from typing import Any

import workloads
from engine import Reply
from fleet import BATCH, Contender, Fleet
from workloads import PREFIX_TOKENS, Request

Figures = dict[str, Any]
AGENT_CLIENTS = 8


def first_token(fleet: Fleet, peer: str, trials: int) -> Figures:
    """The time to the first token after a prefix that only the host has."""
    host, gpu = defaultdict(list), defaultdict(list)
    for trial in range(1 + trials):
        request = workloads.long_prompt(f"first token {peer} {trial}")
        for name in _in_turn(["memra", peer], trial):
            fleet[name].call("ask", request)
            on_gpu = fleet[name].call("ask", request)
            from_host = _host_hit(fleet[name], request)
            _check(from_host.tokens == on_gpu.tokens, f"{name}'s hit gave other tokens")
            host[name].append(from_host.first_token * 1e3)
            gpu[name].append(on_gpu.first_token * 1e3)
    figures = _summary(host, "ms") | {"GPU hit": _summary(gpu, "ms")}
    return figures | {"ratio": figures[peer]["ms"] / figures["memra"]["ms"]}


def cold(fleet: Fleet, trials: int) -> Figures:
    """The time to the first token of a miss, which Memra stores."""
    times = defaultdict(list)
    for trial in range(1 + trials):
        request = workloads.long_prompt(f"cold {trial}")
        for name in _in_turn(["memra", "none"], trial):
            reply = fleet[name].call("ask", request)
            _check(reply.cached == 0, f"{name} hit a new prompt")
            times[name].append(reply.first_token * 1e3)
            fleet[name].call("forget")
    _host_hit(fleet["memra"], request)
    figures = _summary(times, "ms")
    return figures | {"ratio": figures["none"]["ms"] / figures["memra"]["ms"]}


def decode(fleet: Fleet, trials: int) -> Figures:
    """New tokens a second with a full batch, whose prompts and replies Memra stores."""
    rates = defaultdict(list)
    for trial in range(1 + trials):
        requests = workloads.chats(f"decode {trial}", 2 * BATCH if trial else BATCH + 8)
        for name in _in_turn(["memra", "none"], trial):
            rates[name].append(fleet[name].call("tokens_per_second", requests, BATCH))
            fleet[name].call("forget")
    # The host tier is full by now, so its policy may have evicted some of these already.
    again = [Request([*request.prompt, 1], 1) for request in requests]
    kept = mean(reply.cached > 0 for reply in fleet["memra"].call("play", again, BATCH))
    _check(kept > 0.5, "Memra did not store while it decoded")
    figures = _summary(rates, "tokens/s") | {"last trial's prompts that hit": kept}
    return figures | {"ratio": figures["memra"]["tokens/s"] / figures["none"]["tokens/s"]}


def agents(fleet: Fleet, requests: list[Request]) -> Figures:
    """Requests a second on the agent trace, from empty caches."""
    figures: Figures = {}
    for name in ("memra", "offloader"):
        contender = fleet[f"agents-{name}"]
        contender.call("play", workloads.chats("warm-up", AGENT_CLIENTS), AGENT_CLIENTS)
        replies: list[Reply] = contender.call("play", requests, AGENT_CLIENTS)
        seconds = max(reply.ended for reply in replies) - replies[0].sent
        hits = sum(reply.cached for reply in replies)
        waits = quantiles([reply.first_token * 1e3 for reply in replies], n=100)
        figures[name] = {
            "requests/s": len(requests) / seconds,
            "hit ratio": hits / sum(len(request.prompt) for request in requests),
            "first token percentiles, ms": [round(wait, 1) for wait in waits],
        }
    return figures | {"ratio": figures["memra"]["requests/s"] / figures["offloader"]["requests/s"]}


def _host_hit(contender: Contender, request: Request) -> Reply:
    contender.call("forget")
    reply = contender.call("ask", request)
    _check(reply.cached == PREFIX_TOKENS, f"a hit had {reply.cached} tokens")
    return reply


def _in_turn(names: list[str], trial: int) -> list[str]:
    """Neither always runs on a card that the other has just warmed."""
    return names[::-1] if trial % 2 else names


def _summary(samples: dict[str, list[float]], unit: str) -> Figures:
    """The median and the range, without the trial that warms up."""
    return {
        name: {unit: median(values), "range": [min(values), max(values)]}
        for name, (_, *values) in samples.items()
    }


def _check(is_right: bool, complaint: str) -> None:
    if not is_right:
        raise RuntimeError(complaint)
