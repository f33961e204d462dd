"""The half of the connector that decides what is loaded and stored. It is in vLLM's scheduler."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field

from vllm import envs
from vllm.config import VllmConfig
from vllm.v1.core.kv_cache_manager import KVCacheBlocks, KVCacheManager
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.metrics.cache_hit_source import CacheHitSource
from vllm.v1.request import Request, RequestStatus

from .._native import Scheduler, Scope, SharedLease
from ..errors import MemraError
from . import _fingerprint
from ._events import Events
from ._groups import Group
from ._keys import Keys
from ._log import logger, warn
from ._messages import Handshake, Load, Step
from ._metrics import Meter
from ._planes import layout_of
from ._settings import Settings
from ._stores import Stores
from ._worker import CONNECT_SECONDS

# A failed load drops what was damaged, so a second gets the part before that.
_MOST_LOADS = 2


@dataclass
class _Tracked:
    """A request, from its lookup to its end."""

    request: Request
    # `None` when it must be looked up again.
    lease: SharedLease | None = None
    # Where each tier's part of the hit ended, when it was looked up.
    sources: dict[CacheHitSource, int] = field(default_factory=dict)
    # How many tokens vLLM has in its own blocks.
    local_tokens: int = 0
    failed_loads: int = 0
    # Until it runs, its count of computed tokens may include a load that never lands.
    is_running: bool = False
    # The positions still to be stored as its prefill passes them, and how far the cache has it.
    planned: list[int] = field(default_factory=list)
    stored: int = 0


class SchedulerHalf:
    def __init__(
        self,
        config: VllmConfig,
        cache: KVCacheConfig,
        settings: Settings,
        groups: list[Group],
        manager: KVCacheManager,
        handshake: Handshake,
    ) -> None:
        layout = layout_of(handshake.ranks, groups, "cpu")
        self._settings, self._keys = settings, Keys(layout, cache.hash_block_size)
        self._is_recurrent = any(group.is_recurrent for group in groups)
        # vLLM hits a running request's pages on the GPU, so storing them before its end would only
        # take room on the host. That is not so for other engines, or with its prefix cache off. And
        # an engine in its caller's process may never step again once the last request has ended.
        self._stores_prompts_early = (
            settings.may_have_remote
            or not config.cache_config.enable_prefix_caching
            or (settings.outlives_engine and not envs.VLLM_ENABLE_V1_MULTIPROCESSING)
        )
        self._client = Scheduler(handshake.socket, layout, wait=CONNECT_SECONDS)
        self._adapters = _fingerprint.Adapters(settings.outlives_engine)
        self._requests: dict[str, _Tracked] = {}
        self._prefilling: dict[str, _Tracked] = {}
        self._loads: list[Load] = []
        self.stores = Stores(self._client, manager, groups, self._keys)
        self.meter = Meter(self._client)
        wants_events = config.kv_events_config and config.kv_events_config.enable_kv_cache_events
        self.events = Events(self._client, self._keys, groups) if wants_events else None
        self._use(_fingerprint.fingerprint(config, settings, handshake.ranks))
        logger.info(
            "Memra is ready, with pages of %d tokens and %d bytes",
            layout.page_tokens,
            layout.page_bytes,
        )

    @property
    def is_idle(self) -> bool:
        return not self._requests and not self.stores

    def match(self, request: Request, local_tokens: int) -> int | None:
        """How many tokens beyond vLLM's own can be loaded, or `None` if that is not known yet."""
        tracked = self._requests.get(request.request_id)
        if tracked is None:
            tracked = self._requests[request.request_id] = _Tracked(request)
        if tracked.is_running:
            self._forget_lease(tracked)
        tracked.local_tokens = local_tokens
        longest = self._keys.last_boundary(request, request.num_tokens - 1)
        may_load = tracked.failed_loads < _MOST_LOADS and not request.skip_reading_external_kv
        wants_more = may_load and longest > local_tokens
        # Even a request that needs nothing is looked up, so that the policy sees every prompt.
        if tracked.lease is None:
            scope = self._scope_of(request)
            # A preempted request would miss what it is still storing.
            if scope is None or (request.num_preemptions and self.stores.has_any_of(request)):
                return None
            tracked.lease = self._look_up(tracked, scope, wants_more)
        if not wants_more:
            return 0
        if tracked.lease.poll() == "loading":
            return None
        return max(0, tracked.lease.tokens - local_tokens)

    def admit(self, request: Request, blocks: KVCacheBlocks, load_tokens: int) -> None:
        """Starts the request's load, or if it has none, notes that it is about to run."""
        tracked = self._requests.get(request.request_id)
        if tracked is None or tracked.lease is None:
            return
        if not load_tokens:
            if tracked.lease.poll() != "loading":
                tracked.stored = self._keys.last_boundary(request, tracked.lease.tokens)
            tracked.planned = self._plan(tracked, tracked.lease)
            self._prefilling[request.request_id] = tracked
            return
        start, job = tracked.local_tokens, None
        end = start + load_tokens
        try:
            if tracked.lease.tokens == end or tracked.lease.truncate(end) == end:
                job, _ = tracked.lease.restore(after=start)
        except MemraError as error:
            warn("a load failed, and will be recomputed", error)
        self._loads.append(Load(request.request_id, job, list(blocks.get_block_ids()), start, end))

    def sources(self, request: Request, load_tokens: int) -> dict[CacheHitSource, int]:
        """Which tiers the tokens of the request's load come from."""
        tracked, counts = self._requests[request.request_id], {}
        position, end = tracked.local_tokens, tracked.local_tokens + load_tokens
        for source, until in [*tracked.sources.items(), (CacheHitSource.EXTERNAL_UNSPECIFIED, end)]:
            if min(until, end) > position:
                counts[source], position = min(until, end) - position, min(until, end)
        return counts

    def step(self, output: SchedulerOutput) -> Step:
        # Stores move on before this step's are drafted, so that none delays its own token.
        step = Step(self._loads, self.stores.advance(), output.total_num_scheduled_tokens > 0)
        self._loads = []
        for request_id in output.preempted_req_ids or ():
            tracked = self._requests.get(request_id)
            # After a reset, a request can be preempted and admitted again before one step.
            if tracked is not None and tracked.request.status == RequestStatus.PREEMPTED:
                self._forget_lease(tracked)
        for request_id, tracked in list(self._prefilling.items()):
            if request_id not in output.num_scheduled_tokens:
                continue
            tracked.is_running = True
            computed = tracked.request.num_computed_tokens + output.num_scheduled_tokens[request_id]
            while tracked.planned and tracked.planned[0] <= computed:
                self._store(tracked, tracked.planned.pop(0))
            if not tracked.planned:
                del self._prefilling[request_id]
        if self._is_recurrent:
            self._store_states(output.kv_connector_block_state.boundary_state_offloads)
        return step

    def note_failed_loads(self, request_ids: set[str]) -> None:
        self.meter.failed_loads += len(request_ids)
        for tracked in filter(None, map(self._requests.get, request_ids)):
            tracked.failed_loads += 1
            self._forget_lease(tracked)

    def finish(self, request: Request) -> None:
        self.save(request)
        self._prefilling.pop(request.request_id, None)
        self._requests.pop(request.request_id, None)

    def save(self, request: Request) -> None:
        """Stores what a request has computed, when it is about to lose its blocks."""
        tracked = self._requests.get(request.request_id)
        if (
            tracked is None
            or not tracked.is_running
            or request.status == RequestStatus.FINISHED_ERROR
        ):
            return
        # Neither a step in flight nor a draft beyond the last token has been accepted.
        accepted = request.num_computed_tokens - request.num_in_flight_tokens
        position = self._keys.last_boundary(request, min(accepted, request.num_tokens - 1))
        if position > tracked.stored:
            self._store(tracked, position)

    def reset(self) -> None:
        """Makes everything stored so far miss, for this engine.

        vLLM asks for this when its weights may have changed in memory. Their files then say nothing
        of them, so from now on the engine shares nothing with any other process.
        """
        self.stores.settle()
        for tracked in self._requests.values():
            self._forget_lease(tracked)
        self._use(_fingerprint.unique())
        if self._settings.server is None:
            self._client.clear()

    def close(self) -> None:
        self._requests.clear()
        self._prefilling.clear()
        self._client.close()

    def _use(self, fingerprint: str) -> None:
        self._scope = self._client.scope("vllm", fingerprint)
        if self.events is not None:
            self.events.follow(fingerprint)

    def _scope_of(self, request: Request) -> Scope | None:
        if request.lora_request is None:
            return self._scope
        digest = self._adapters.digest(request.lora_request)
        return None if digest is None else self._scope.adapter(digest)

    def _look_up(self, tracked: _Tracked, scope: Scope, wants_more: bool) -> SharedLease:
        prompt = self._keys.prompt(tracked.request, tracked.request.num_tokens)
        tracked.sources = {CacheHitSource.HOST: len(prompt)}
        if wants_more and self._settings.outlives_engine:
            found = self._client.probe(scope, prompt).tokens_from
            tracked.sources = {
                CacheHitSource.HOST: found["host"],
                CacheHitSource.DISK: found["host"] + found["disk"],
            }
        asks_remote = wants_more and self._settings.may_have_remote
        timeout = self._settings.remote_timeout if asks_remote else None
        return self._client.lookup(scope, prompt, remote_timeout=timeout)

    def _forget_lease(self, tracked: _Tracked) -> None:
        tracked.lease, tracked.is_running, tracked.stored = None, False, 0
        self._prefilling.pop(tracked.request.request_id, None)

    def _plan(self, tracked: _Tracked, lease: SharedLease) -> list[int]:
        if self._is_recurrent:
            return []
        if self._keys.layout.needs_checkpoint:
            # One token short of the end, so that the same prompt hits.
            return lease.plan_checkpoints(dropped_suffix=1)
        end = self._keys.last_boundary(tracked.request, tracked.request.num_tokens)
        return [end] if self._stores_prompts_early and end > tracked.stored else []

    def _store_states(self, offers: dict[str, list[tuple[int, int, int]]]) -> None:
        """Recurrent state is true at one position, so it is stored where vLLM has kept it."""
        for request_id, offered in offers.items():
            tracked = self._requests.get(request_id)
            if tracked is None or not tracked.is_running:
                continue
            states: dict[int, dict[int, int]] = defaultdict(dict)
            for group, block, position in offered:
                states[position][group] = block
            for position in sorted(states):
                if position == self._keys.last_boundary(tracked.request, position):
                    self._store(tracked, position, states[position])

    def _store(
        self, tracked: _Tracked, position: int, states: dict[int, int] | None = None
    ) -> None:
        if tracked.lease is None or not self.stores.add(
            tracked.request, tracked.lease, position, states
        ):
            return
        if self.events is not None:
            self.events.describe(tracked.request, tracked.stored, position)
        tracked.stored = position
