"""Memra's host and disk tiers, as the KV events that vLLM publishes for routers."""

from __future__ import annotations

import time
from array import array
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass, field

from vllm.distributed.kv_events import (
    MEDIUM_CPU,
    MEDIUM_STORAGE,
    BlockRemoved,
    BlockStored,
    KVCacheEvent,
)
from vllm.v1.core.kv_cache_utils import (
    generate_block_hash_extra_keys,
    maybe_convert_block_hash,
    to_event_extra_keys,
)
from vllm.v1.request import Request

from .._native import CacheEvent, Scheduler
from ..errors import MemraError
from ._groups import Group
from ._keys import Keys
from ._log import warn

_MEDIA = {"host": MEDIUM_CPU, "disk": MEDIUM_STORAGE}
_POLL_SECONDS = 0.05
# How many pages' contents may wait for their events. A store that is refused gives none.
_MOST_WAITING = 1 << 16


@dataclass(frozen=True, slots=True)
class _Content:
    """What a router hashes. The cache has only digests, so this is empty for others' pages."""

    tokens: array[int] = field(default_factory=lambda: array("I"))
    extra_keys: list[tuple[object, ...] | None] | None = None
    adapter_id: int | None = None
    adapter_name: str | None = None


@dataclass(slots=True)
class _Page:
    hash: bytes | int
    parent_hash: bytes | int | None
    content: _Content
    tiers: set[str]


class Events:
    def __init__(self, client: Scheduler, keys: Keys, groups: list[Group]) -> None:
        self._client, self._keys = client, keys
        # Pages hold the blocks of the groups that have no window.
        self._groups = [number for number, group in enumerate(groups) if group.window is None]
        self._fingerprint = b""
        self._pages: dict[int, _Page] = {}
        self._waiting: OrderedDict[bytes, _Content] = OrderedDict()
        self._unsent: list[KVCacheEvent] = []
        self._due = 0.0

    def follow(self, fingerprint: str) -> None:
        """Reports only this model's pages from now on, and withdraws all others."""
        self._fingerprint = fingerprint.encode()
        self._unsent += self._withdraw_all()

    def describe(self, request: Request, start: int, end: int) -> None:
        """Remembers the contents of pages that are about to be stored."""
        size, digests, adapter = (
            self._keys.layout.page_tokens,
            self._keys.digests(request),
            request.lora_request,
        )
        media = 0
        for first in range(start, end, size):
            extra, media = generate_block_hash_extra_keys(request, first, first + size, media)
            self._waiting[digests[first // size]] = _Content(
                array("I", request.all_token_ids[first : first + size]),
                to_event_extra_keys([extra]),
                adapter and adapter.adapter_id,
                adapter and adapter.name,
            )
        while len(self._waiting) > _MOST_WAITING:
            self._waiting.popitem(last=False)

    def take(self, is_idle: bool) -> list[KVCacheEvent]:
        """The events since the last call. An engine that `is_idle` may not call again for long."""
        if not is_idle and time.monotonic() < self._due:
            return []
        self._due = time.monotonic() + _POLL_SECONDS
        try:
            changes = self._client.take_events()
        except MemraError as error:
            warn("its events are late", error)
            return []
        taken, self._unsent = self._unsent, []
        contents = {}
        if changes.is_snapshot:
            contents = {page.hash: page.content for page in self._pages.values()}
            taken += self._withdraw_all()
        for event in changes.events:
            taken += self._arrive(event, contents) if event.stored else self._leave(event)
        return taken

    def _arrive(
        self, event: CacheEvent, contents: dict[bytes | int, _Content]
    ) -> Iterator[BlockStored]:
        page, parent = self._pages.get(event.id), self._pages.get(event.parent or -1)
        if page is None:
            if event.digest is None or not (parent or event.fingerprint == self._fingerprint):
                return
            name = maybe_convert_block_hash(event.digest)
            content = self._waiting.pop(event.digest, None) or contents.get(name) or _Content()
            page = _Page(name, parent.hash if parent else None, content, set())
            self._pages[event.id] = page
        page.tiers.add(event.tier)
        for group in self._groups:
            yield BlockStored(
                block_hashes=[page.hash],
                parent_block_hash=page.parent_hash,
                token_ids=page.content.tokens.tolist(),
                block_size=self._keys.layout.page_tokens,
                lora_id=page.content.adapter_id,
                medium=_MEDIA[event.tier],
                lora_name=page.content.adapter_name,
                extra_keys=page.content.extra_keys,
                group_idx=group,
            )

    def _leave(self, event: CacheEvent) -> list[BlockRemoved]:
        page = self._pages.get(event.id)
        if page is None or event.tier not in page.tiers:
            return []
        page.tiers.remove(event.tier)
        if not page.tiers:
            del self._pages[event.id]
        return self._removals([page.hash], event.tier)

    def _withdraw_all(self) -> Iterator[BlockRemoved]:
        pages, self._pages = self._pages, {}
        for tier in _MEDIA:
            if hashes := [page.hash for page in reversed(pages.values()) if tier in page.tiers]:
                yield from self._removals(hashes, tier)

    def _removals(self, hashes: list[bytes | int], tier: str) -> list[BlockRemoved]:
        return [BlockRemoved(hashes, _MEDIA[tier], group_idx=group) for group in self._groups]
