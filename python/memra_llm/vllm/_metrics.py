"""The cache's figures, on their way from the scheduler to vLLM's log and its `/metrics`."""

from __future__ import annotations

import time
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.metrics import (
    KVConnectorPromMetrics,
    KVConnectorStats,
)

from .._native import Scheduler
from ..errors import MemraError

_POLL_SECONDS = 1.0
_TIERS = ("host", "disk", "remote")

# Figures are named `NAME` or `NAME/TIER`.
_COUNTERS = {
    "lookups": "Prompts looked up.",
    "prompt_tokens": "Tokens in the prompts that were looked up.",
    "checksum_failures": "Entries that failed their check and were dropped.",
    "refused_stores": "Stores that were refused, wholly or in part.",
    "failed_loads": "Loads of this engine's that failed or fell short.",
}
_TIER_COUNTERS = {
    "hit_tokens": "Tokens restored from the tier, and verified.",
    "evictions": "Entries evicted to make room.",
    "errors": "Reads and writes that failed or ran out of time.",
    "written_bytes": "Bytes written to the disk or the remote tier.",
}
_GAUGES = {"connected": "Whether the cache is answering."}
_TIER_GAUGES = {
    "capacity_bytes": "The tier's size.",
    "used_bytes": "How much of the tier is taken.",
    "plain_bytes": "The size of the tier's entries before packing.",
}


class Figures(KVConnectorStats):
    """Totals since the cache started, so a later set replaces an earlier one."""

    data: dict[str, int]

    def reset(self) -> None:
        self.data = {}

    def aggregate(self, other: Figures) -> Figures:
        self.data = self.data | other.data
        return self

    def reduce(self) -> dict[str, int]:
        logged = ("hit_tokens", "used_bytes", "failed_loads")
        return {key: value for key, value in self.data.items() if value and key.startswith(logged)}

    def is_empty(self) -> bool:
        return not self.data


class Meter:
    """Reads the figures, in the scheduler's process."""

    def __init__(self, client: Scheduler) -> None:
        self.failed_loads = 0
        self._client, self._due = client, 0.0

    def read(self, is_idle: bool) -> Figures | None:
        """The figures, if they are due. An engine that `is_idle` may not ask again for long."""
        if not is_idle and time.monotonic() < self._due:
            return None
        self._due = time.monotonic() + _POLL_SECONDS
        data = {"failed_loads": self.failed_loads, "connected": 0}
        try:
            stats = self._client.stats()
        except MemraError:
            return Figures(data)
        data |= {name: stats[name] for name in _COUNTERS if name in stats}
        data |= {"refused_stores": sum(stats["refusals"].values()), "connected": 1}
        for name in _TIER_COUNTERS | _TIER_GAUGES:
            data |= {f"{name}/{tier}": stats[tier][name] for tier in _TIERS}
        return Figures(data)


class Exporter(KVConnectorPromMetrics):
    """Keeps the Prometheus metrics, in the API server's process."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._metrics: dict[str, Any] = {}
        self._totals: dict[tuple[int, str], int] = {}
        for name, meaning in (_COUNTERS | _TIER_COUNTERS | _GAUGES | _TIER_GAUGES).items():
            labels = self._labelnames + ["tier"] * (name in _TIER_COUNTERS | _TIER_GAUGES)
            options = {"name": f"vllm:memra_{name}", "documentation": meaning, "labelnames": labels}
            if name in _GAUGES | _TIER_GAUGES:
                self._metrics[name] = self._gauge_cls(multiprocess_mode="mostrecent", **options)
            else:
                self._metrics[name] = self._counter_cls(**options)

    def observe(self, transfer_stats_data: dict[str, int], engine_idx: int = 0) -> None:
        for key, value in transfer_stats_data.items():
            name, *tier = key.split("/")
            metric = self._metrics[name].labels(*self.per_engine_labelvalues[engine_idx], *tier)
            if name in _GAUGES or name in _TIER_GAUGES:
                metric.set(value)
                continue
            # A total falls when its server has restarted.
            before = self._totals.get((engine_idx, key), 0)
            metric.inc(value - before if value >= before else value)
            self._totals[engine_idx, key] = value
