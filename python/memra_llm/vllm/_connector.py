"""vLLM's connector interface, handed to the scheduler's half or a worker's."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.distributed.kv_events import KVCacheEvent
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorRole,
    KVConnectorTransferResults,
    SupportsHMA,
)
from vllm.v1.core.kv_cache_manager import KVCacheBlocks, KVCacheManager
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.metrics.cache_hit_source import CacheHitSource
from vllm.v1.outputs import KVConnectorOutput
from vllm.v1.request import Request

from ._groups import groups_of
from ._messages import Handshake, Step
from ._metrics import Exporter, Figures
from ._scheduler import SchedulerHalf
from ._settings import Settings
from ._worker import WorkerHalf


class MemraConnector(KVConnectorBase_V1, SupportsHMA):
    """Keeps the blocks that vLLM computes in host memory, on a disk and in Redis.

    Loads are asynchronous and checked, and one that fails is recomputed. vLLM makes one connector
    for its scheduler and one for each worker. docs/vllm.md has the settings.
    """

    _scheduler: SchedulerHalf
    _worker: WorkerHalf

    def __init__(
        self, vllm_config: VllmConfig, role: KVConnectorRole, kv_cache_config: KVCacheConfig
    ) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        self._settings = Settings.parse(self._kv_transfer_config.kv_connector_extra_config)
        self._groups = groups_of(vllm_config, kv_cache_config)
        self._half: SchedulerHalf | WorkerHalf | None = None
        # By default vLLM fails the request. Its scheduler reads this after making the connector.
        self._kv_transfer_config.kv_load_failure_policy = "recompute"

    @classmethod
    def get_required_kvcache_layout(cls, vllm_config: VllmConfig) -> None:
        """It has no preference. vLLM asks before it allocates, so a mistake is refused early."""
        transfer = vllm_config.kv_transfer_config
        if transfer.kv_connector == cls.__name__:
            Settings.parse(transfer.kv_connector_extra_config)

    @property
    def requires_kv_delivery(self) -> bool:
        return False

    @property
    def supports_transfer_polling(self) -> bool:
        return True

    def shutdown(self) -> None:
        if self._half is not None:
            self._half.close()

    # The scheduler's side.

    def bind_kv_cache_manager(self, kv_cache_manager: KVCacheManager) -> None:
        super().bind_kv_cache_manager(kv_cache_manager)
        reset, free = kv_cache_manager.reset_prefix_cache, kv_cache_manager.free

        # A reset fails while any block is held, and it is how trainers say that the weights have
        # changed. By default vLLM tells no connector of it.
        def settle_and_reset() -> bool:
            if self._settings.fixed_weights:
                self._scheduler.stores.settle()
            else:
                self._scheduler.reset()
            return reset()

        # vLLM tells a connector of a preemption only after it has given the blocks away.
        def save_and_free(request: Request) -> None:
            self._scheduler.save(request)
            free(request)

        kv_cache_manager.reset_prefix_cache = settle_and_reset
        kv_cache_manager.free = save_and_free

    def set_xfer_handshake_metadata_pp_aware(
        self, metadata: dict[tuple[int, int], Handshake]
    ) -> None:
        # It comes again after each sleep.
        if self._half is None:
            self._half = self._scheduler = SchedulerHalf(
                self._vllm_config,
                self._kv_cache_config,
                self._settings,
                self._groups,
                self._kv_cache_manager,
                metadata[0, 0],
            )

    def may_load_async(self, request: Request) -> bool:
        # Only a lookup can tell, and a wrong yes holds back other requests' loads.
        return False

    def get_num_new_matched_tokens(
        self, request: Request, num_computed_tokens: int
    ) -> tuple[int | None, bool]:
        tokens = self._scheduler.match(request, num_computed_tokens)
        return tokens, bool(tokens)

    def update_state_after_alloc(
        self, request: Request, blocks: KVCacheBlocks, num_external_tokens: int
    ) -> None:
        self._scheduler.admit(request, blocks, num_external_tokens)

    def get_external_cache_hit_sources(
        self, request: Request, num_external_tokens: int
    ) -> dict[CacheHitSource, int]:
        return self._scheduler.sources(request, num_external_tokens)

    def build_connector_meta(self, scheduler_output: SchedulerOutput) -> Step:
        return self._scheduler.step(scheduler_output)

    def update_connector_output(self, connector_output: KVConnectorOutput) -> None:
        self._scheduler.note_failed_loads(connector_output.failed_recving)

    def request_finished_all_groups(
        self, request: Request, block_ids: tuple[list[int], ...]
    ) -> tuple[bool, None]:
        self._scheduler.finish(request)
        return False, None

    def has_pending_push_work(self) -> bool:
        return bool(self._scheduler.stores)

    def has_pending_block_frees(self) -> bool:
        return self._scheduler.stores.will_free_blocks()

    def reset_cache(self) -> bool:
        self._scheduler.reset()
        return True

    def take_events(self) -> Iterable[KVCacheEvent]:
        events = self._scheduler.events
        return () if events is None else events.take(self._scheduler.is_idle)

    # A worker's side.

    def register_kv_caches(self, kv_caches: dict[str, torch.Tensor]) -> None:
        self.shutdown()
        self._half = self._worker = WorkerHalf(
            self._vllm_config, self._kv_cache_config, self._settings, self._groups, kv_caches
        )

    def get_handshake_metadata(self) -> Handshake:
        return self._worker.handshake

    def handle_preemptions(self, kv_connector_metadata: Step) -> None:
        self._worker.begin(kv_connector_metadata)

    def start_load_kv(self, forward_context: object, **kwargs: Any) -> None:
        """They have started already: `handle_preemptions` is the first call of a step."""

    def get_transfer_results(self, finished_req_ids: set[str]) -> KVConnectorTransferResults:
        return self._worker.take_results()

    def wait_for_layer_load(self, layer_name: str) -> None:
        """A request runs only once all its layers have been loaded and checked."""

    def save_kv_layer(self, *arguments: Any, **kwargs: Any) -> None:
        """A store takes all layers at once."""

    def wait_for_save(self) -> None:
        """The scheduler holds a store's blocks until it has ended."""

    # Metrics.

    def get_kv_connector_stats(self) -> Figures | None:
        if self.role != KVConnectorRole.SCHEDULER:
            return None
        return self._scheduler.meter.read(self._scheduler.is_idle)

    @classmethod
    def build_kv_connector_stats(cls, data: dict[str, Any] | None = None) -> Figures:
        return Figures(data or {})

    @classmethod
    def build_prom_metrics(
        cls,
        vllm_config: VllmConfig,
        metric_types: dict[type, type],
        labelnames: list[str],
        per_engine_labelvalues: dict[int, list[object]],
    ) -> Exporter:
        return Exporter(vllm_config, metric_types, labelnames, per_engine_labelvalues)
