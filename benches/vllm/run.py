"""Measures Memra in vLLM, beside vLLM's own offloader, LMCache and no connector."""

from __future__ import annotations

import argparse
import json
import sys
import traceback
from collections.abc import Callable
from pathlib import Path

import chart
import measures
import workloads
from fleet import Fleet

TARGETS = {"vllm-first-token": 1.2, "vllm-cold": 0.98, "vllm-decode": 0.98, "vllm-agents": 1.3}

# A benchmark's name, its two contenders, and how to measure it.
Heat = tuple[str, list[str], Callable[[], measures.Figures]]


def main() -> int:
    options = _parse()
    fleet = Fleet(options.lmcache_module, options.llm)
    results: dict[str, list[measures.Figures]] = {name: [] for name in options.benchmarks}
    failures = 0
    options.out.mkdir(parents=True, exist_ok=True)
    try:
        for wave in _waves(fleet, options):
            heats = [heat for heat in wave if heat[0] in results]
            fleet.only(sorted({name for _, names, _ in heats for name in names}))
            for name, _, measure in heats:
                try:
                    results[name].append(measure())
                    print(f"{name} has been measured", file=sys.stderr)
                except Exception:
                    traceback.print_exc()
                    failures += 1
                (options.out / "vllm.json").write_text(json.dumps(results))
    finally:
        fleet.only([])
    for name, figures in results.items():
        if figures:
            # With two peers, the baseline is the better one.
            ratio = min(each["ratio"] for each in figures)
            print(f"{name}: {ratio:.3f}, for a target of {TARGETS[name]}")
    for agents in results.get("vllm-agents", []):
        (options.out / "vllm-agents.svg").write_text(chart.draw(agents))
    return 1 if failures else 0


def _waves(fleet: Fleet, options: argparse.Namespace) -> list[list[Heat]]:
    """The contenders of each wave fit on a card of 80 GB together."""
    trials = options.trials

    def against(peer: str) -> Heat:
        return (
            "vllm-first-token",
            ["memra", peer],
            lambda: measures.first_token(fleet, peer, trials),
        )

    def agents() -> measures.Figures:
        return measures.agents(
            fleet, workloads.agents(options.trace, options.skip, options.requests)
        )

    return [
        [against("offloader"), against("lmcache")],
        [
            ("vllm-cold", ["memra", "none"], lambda: measures.cold(fleet, trials)),
            ("vllm-decode", ["memra", "none"], lambda: measures.decode(fleet, trials)),
            ("vllm-agents", ["agents-memra", "agents-offloader"], agents),
        ],
    ]


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "benchmarks", nargs="*", help=f"any of {', '.join(TARGETS)}; all by default"
    )
    parser.add_argument(
        "--out", type=Path, default=Path("target/vllm"), help="a folder for results"
    )
    parser.add_argument("--trials", type=int, default=9, help="of each but vllm-agents")
    parser.add_argument("--trace", type=Path, help="the agent trace, in Mooncake's format")
    parser.add_argument("--skip", type=int, default=7000, help="requests before the part played")
    parser.add_argument("--requests", type=int, default=2000, help="requests of the trace to play")
    parser.add_argument("--lmcache-module", help="a module with another LMCacheConnectorV1")
    parser.add_argument("--llm", type=json.loads, default={}, help="more arguments of LLM, in JSON")
    options = parser.parse_args()
    options.benchmarks = options.benchmarks or list(TARGETS)
    if unknown := set(options.benchmarks) - TARGETS.keys():
        parser.error(f"there is no benchmark {unknown.pop()}")
    if "vllm-agents" in options.benchmarks and not (options.trace and options.trace.is_file()):
        parser.error("vllm-agents needs the file of a --trace")
    if options.trials < 1 or options.requests < 2 or options.skip < 0:
        parser.error("it takes at least one trial and two requests, and --skip is not negative")
    return options


if __name__ == "__main__":
    sys.exit(main())
