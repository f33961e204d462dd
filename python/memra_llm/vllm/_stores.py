"""Stores, from the step that computes their blocks until every rank has copied them."""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass

from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.core.kv_cache_utils import KVCacheBlock, get_block_hash
from vllm.v1.request import Request

from .._native import DigestPrompt, Scheduler, SharedLease, Stored, Ticket
from ._groups import Group
from ._keys import Keys
from ._log import result_of
from ._messages import Store, Tables

_FAILED = "a store failed"
# A job, unless there is nothing to copy, and the ticket for its end.
_Started = tuple[bytes | None, Ticket[Stored]]


@dataclass
class _Draft:
    request_id: str
    lease: SharedLease
    prompt: DigestPrompt
    reply_tokens: int
    tables: Tables
    held: list[KVCacheBlock]


class Stores:
    """A store is drafted in one step, offered to the cache in the next, and then sent to the ranks.

    All that time it holds a reference to each block that it reads. So vLLM reuses none of them,
    whether their request ends, is preempted or moves its window on.
    """

    def __init__(
        self, client: Scheduler, manager: KVCacheManager, groups: list[Group], keys: Keys
    ) -> None:
        self._client, self._manager, self._groups, self._keys = client, manager, groups, keys
        self._drafted: list[_Draft] = []
        self._offered: deque[tuple[Ticket[_Started], _Draft]] = deque()
        self._sent: deque[tuple[Ticket[Stored], _Draft]] = deque()

    def __bool__(self) -> bool:
        return bool(self._drafted or self._offered or self._sent)

    def add(
        self,
        request: Request,
        lease: SharedLease,
        position: int,
        states: dict[int, int] | None = None,
    ) -> bool:
        """Drafts a store of the first `position` tokens, unless a block that it needs has gone.

        `states` has the block of each recurrent group's state there.
        """
        pool, tables, held = self._manager.block_pool, [], []
        owned = self._manager.get_blocks(request.request_id).blocks
        for number, group in enumerate(self._groups):
            part = group.needed(position)
            if not group.is_recurrent:
                blocks = owned[number][part]
            else:
                blocks = [pool.blocks[states[number]]] if states and number in states else []
                # vLLM may have given the block to another request since it offered the state.
                digest = self._keys.digests(request)[position // self._keys.layout.page_tokens - 1]
                blocks = [block for block in blocks if _has_digest(block, digest)]
            if len(blocks) < part.stop - part.start or any(block.is_null for block in blocks):
                return False
            tables.append([0] * part.start + [block.block_id for block in blocks])
            held += blocks
        pool.touch(held)
        prompt = self._keys.prompt(request, position)
        self._drafted.append(
            _Draft(request.request_id, lease, prompt, request.num_output_tokens, tables, held)
        )
        return True

    def advance(self) -> list[Store]:
        """Moves each store on if it can, and returns those that the ranks are to copy now."""
        while self._sent and self._sent[0][0].done():
            self._end(*self._sent.popleft())
        stores = []
        while self._offered and self._offered[0][0].done():
            ticket, draft = self._offered.popleft()
            if (started := result_of(ticket, _FAILED)) and started[0] is not None:
                stores.append(Store(started[0], draft.tables))
                self._sent.append((started[1], draft))
            else:
                self._release(draft)
        checkpoint: dict[str, int] | None = {} if self._keys.layout.needs_checkpoint else None
        for draft in self._drafted:
            offer = draft.lease.store_later(
                draft.prompt, checkpoint=checkpoint, reply_tokens=draft.reply_tokens
            )
            self._offered.append((offer, draft))
        self._drafted.clear()
        return stores

    def settle(self) -> None:
        """Gives back every block. It waits for what the ranks were sent, and drops the rest."""
        while self._drafted:
            self._release(self._drafted.pop())
        while self._offered:
            ticket, draft = self._offered.popleft()
            if (started := result_of(ticket, _FAILED)) and started[0] is not None:
                self._client.cancel(started[0])
            self._release(draft)
        while self._sent:
            self._end(*self._sent.popleft())

    def will_free_blocks(self) -> bool:
        return any(block.ref_cnt == 1 for draft in self._all() for block in draft.held)

    def has_any_of(self, request: Request) -> bool:
        return any(draft.request_id == request.request_id for draft in self._all())

    def _all(self) -> list[_Draft]:
        return [*self._drafted, *(draft for _, draft in [*self._offered, *self._sent])]

    def _end(self, ticket: Ticket[Stored], draft: _Draft) -> None:
        result_of(ticket, _FAILED)
        self._release(draft)

    def _release(self, draft: _Draft) -> None:
        # vLLM evicts in this order, and a prompt's end is of no use without its start.
        self._manager.block_pool.free_blocks(reversed(draft.held))


def _has_digest(block: KVCacheBlock, digest: bytes) -> bool:
    return block.block_hash is not None and bool(get_block_hash(block.block_hash) == digest)
