"""The half of the connector that copies. There is one in each of vLLM's workers."""

from __future__ import annotations

import os
import platform
import tempfile
from collections import deque
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from vllm.config import VllmConfig
from vllm.distributed import get_pp_group, get_tp_group
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorTransferResults
from vllm.v1.kv_cache_interface import KVCacheConfig

from .._native import Owner, Rank, Restored, State, Stored, Ticket
from ..errors import MemraError
from ._groups import Group, refusal
from ._log import logger, result_of, warn
from ._messages import Handshake, Load, Step
from ._planes import layers_of, layout_of
from ._settings import Settings

# How long a server may take to start, beside the engine.
CONNECT_SECONDS = 30

_LOAD_FAILED = "a load failed, and will be recomputed"
_Value = TypeVar("_Value")


class WorkerHalf:
    def __init__(
        self,
        config: VllmConfig,
        cache: KVCacheConfig,
        settings: Settings,
        groups: list[Group],
        tensors: dict[str, torch.Tensor],
    ) -> None:
        layers = layers_of(config, cache, tensors)
        device = next(iter(tensors.values())).device
        ranks = _from_every_rank(list(layers))
        if len(set(_from_every_rank(platform.node()))) > 1:
            raise refusal("an engine on several machines, since its ranks share host memory")
        layout = layout_of(ranks, groups, device)
        rank = get_pp_group().rank_in_group * get_tp_group().world_size
        rank += get_tp_group().rank_in_group

        self._state = State(layout)
        for layer, rows in layers.items():
            self._state.bind(layer.plane_name(rank), rows, arrangement="blocks")
        with ExitStack() as opened:
            socket = settings.server
            if socket is None and rank == 0:
                socket = _start_owner(config, settings, opened)
            (socket, *_) = _from_every_rank(socket)
            assert socket is not None
            self._rank = opened.enter_context(Rank(socket, layout, rank, wait=CONNECT_SECONDS))
            self._opened = opened.pop_all()
        self.handshake = Handshake(socket, ranks)

        # A request is waiting for each load, so its kernels go ahead of the model's.
        on_gpu = device.type == "cuda"
        self._load_stream = torch.cuda.Stream(device, priority=-1) if on_gpu else None
        self._store_stream = torch.cuda.Stream(device) if on_gpu else None
        self._loads: list[_Loading] = []
        self._stores: deque[Ticket[Ticket[Stored]]] = deque()

    def begin(self, step: Step) -> None:
        """Starts the step's copies. Call it before the forward pass, so that none waits for that.

        Another thread queues them, since vLLM's own is often what the GPU is waiting for.
        """
        self._loads += [_Loading(load, self._start_load(load, step)) for load in step.loads]
        if step.stores and self._store_stream is not None:
            self._store_stream.wait_stream(torch.cuda.current_stream())
        for store in step.stores:
            self._stores.append(
                self._rank.store_later(
                    store.job, self._state, blocks=store.tables, stream=self._store_stream
                )
            )

    def take_results(self) -> KVConnectorTransferResults:
        while self._stores and self._stores[0].done():
            # The scheduler hears how the copy itself ends.
            result_of(self._stores.popleft(), "a store failed")
        results, running = KVConnectorTransferResults(), []
        for loading in self._loads:
            is_whole = loading.poll()
            if is_whole is None:
                running.append(loading)
                continue
            results.finished_recving.add(loading.load.request_id)
            if not is_whole:
                results.failed_recving.add(loading.load.request_id)
        self._loads = running
        return results

    def close(self) -> None:
        """Waits for the copies. If the cache is this engine's own, it is then flushed."""
        try:
            self._opened.close()
        except MemraError as error:
            logger.warning("Memra could not write everything before it stopped: %s", error)

    def _start_load(self, load: Load, step: Step) -> Ticket[Any] | None:
        if load.job is None:
            return None
        # vLLM gives a load only blocks that no queued step touches, so it waits for nothing.
        restore = self._rank.restore_later if step.computes else self._rank.restore
        try:
            return restore(
                load.job,
                self._state,
                blocks=load.tables,
                after=load.start,
                stream=self._load_stream,
            )
        except MemraError as error:
            warn(_LOAD_FAILED, error)
            return None


@dataclass
class _Loading:
    load: Load
    # For the copy, or until that has been queued, for its ticket. `None` once it has failed.
    ticket: Ticket[Any] | None

    def poll(self) -> bool | None:
        """Whether the load is whole, or `None` while it runs."""
        while self.ticket is not None:
            if not self.ticket.done():
                return None
            result = result_of(self.ticket, _LOAD_FAILED)
            if isinstance(result, Restored):
                if result.tokens < self.load.end:
                    warn(_LOAD_FAILED, f"{result.tokens} of {self.load.end} tokens verified")
                return result.tokens >= self.load.end
            self.ticket = result
        return False


def _start_owner(config: VllmConfig, settings: Settings, opened: ExitStack) -> str:
    """Starts the engine's own cache in this process, and returns its socket."""
    tiers = dict(settings.tiers)
    # A folder serves one cache at a time, and each data-parallel engine has a cache.
    if "disk" in tiers and (engine := config.parallel_config.data_parallel_index):
        tiers["disk"] = f"{os.path.normpath(tiers['disk'])}.{engine}"
    socket = os.path.join(opened.enter_context(tempfile.TemporaryDirectory(prefix="memra-")), "s")
    opened.enter_context(Owner(socket, **tiers))
    return socket


def _from_every_rank(value: _Value) -> list[_Value]:
    """Each rank's `value`, by pipeline stage and then by tensor rank."""
    values = [value]
    for group in (get_tp_group(), get_pp_group()):
        if group.world_size > 1:
            lists: list[list[_Value]] = [[] for _ in range(group.world_size)]
            torch.distributed.all_gather_object(lists, values, group=group.cpu_group)
            values = [each for of_rank in lists for each in of_rank]
    return values
