"""Times the peers' samplers on the GPU, then runs Memra's benchmarks against the fastest."""

import argparse
import csv
import itertools
import statistics
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Final, NamedTuple

import contenders
import grid
import rows
import torch

# As in benches/suite/src/sampler.
CALLS: Final = 16
TIMINGS: Final = 7
WALL_WARM_UPS: Final = 5
WALL_TIMINGS: Final = 201

BENCHMARKS: Final = ("sample-top", "sample-temperature", "sample-wall")


class Cell(NamedTuple):
    """A line of the file that `--peers` reads. Each time is the least of any peer."""

    mode: str
    rows: str
    vocab: int
    batch: int
    peer: str
    device_us: float
    wall_us: float


def device_time(contender: contenders.Contender) -> float:
    """Microseconds a draw, in a graph of draws with different random numbers."""
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin()
    drawn = [contender.draw(step) for step in range(CALLS)]
    graph.capture_end()
    times = []
    for _ in range(TIMINGS):
        # The first replay hides the launch of the second.
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        for event in (start, end):
            graph.replay()
            event.record()
        end.synchronize()
        times.append(start.elapsed_time(end) * 1e3 / CALLS)
    if not rows.are_kept(contender.logits, drawn[-1], contender.mode):
        raise RuntimeError(f"{contender.name} drew a token that {contender.mode} does not keep")
    return float(statistics.median(times))


def wall_time(contender: contenders.Contender) -> float:
    pinned = contender.draw(0).cpu().pin_memory()
    times = [contender.time_to_host(step, pinned) for step in range(WALL_WARM_UPS + WALL_TIMINGS)]
    return statistics.median(times[WALL_WARM_UPS:])


def measure(installed: contenders.Installed) -> Iterator[Cell]:
    for kind, vocabulary in itertools.product(grid.KINDS, grid.VOCABULARIES):
        logits = rows.generate(kind, max(grid.BATCHES), vocabulary)
        for mode, batch in itertools.product(grid.MODES, grid.BATCHES):
            peers = [p(installed, logits[:batch], mode) for p in contenders.ALL if mode in p.modes]
            # This also compiles Triton's kernels, which a capture cannot do.
            wall = min(wall_time(peer) for peer in peers)
            device, name = min((device_time(peer), peer.name) for peer in peers)
            yield Cell(mode, kind, vocabulary, batch, name, round(device, 2), round(wall, 2))
        torch.cuda.empty_cache()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("site", type=Path, help="the folder that install.py filled")
    parser.add_argument(
        "command",
        nargs=argparse.REMAINDER,
        help="what runs Memra's benchmarks, such as a bundle's `run` (default: cargo xtask bench)",
    )
    options = parser.parse_args()
    site: Path = options.site.resolve()
    if not (site / "cake.so").exists():
        parser.error(f"{site} has no peers: run install.py first")
    if not torch.cuda.is_available():
        parser.error("PyTorch finds no GPU")

    with torch.cuda.stream(torch.cuda.Stream()):
        cells = list(measure(contenders.Installed.at(site)))
    times = site / "peers.csv"
    with times.open("w", newline="") as file:
        csv.writer(file, lineterminator="\n").writerows([Cell._fields, *cells])
    command = options.command or ["cargo", "xtask", "bench"]
    return subprocess.run([*command, "--peers", times, *BENCHMARKS], check=False).returncode


if __name__ == "__main__":
    sys.exit(main())
