import os
from collections.abc import Sequence
from types import GenericAlias
from typing import Any, Generic, Literal, Protocol, TypeAlias, TypedDict, TypeVar, final

from typing_extensions import Self, Unpack

__all__ = [
    "BlockTable",
    "Cache",
    "CacheEvent",
    "CacheEvents",
    "DeviceTensor",
    "DigestPrompt",
    "Draw",
    "Layout",
    "Lease",
    "Owner",
    "Plane",
    "Probe",
    "Rank",
    "Restored",
    "Sampler",
    "Scheduler",
    "Scope",
    "SharedLease",
    "State",
    "Stored",
    "Ticket",
    "size_in_bytes",
]

_Result = TypeVar("_Result", covariant=True)

class _Tensor(Protocol):
    def __dlpack__(self, /) -> Any: ...

class _Array(Protocol):
    def tolist(self, /) -> Any: ...

_Ids: TypeAlias = Sequence[int] | _Array
_Prompt: TypeAlias = _Ids | DigestPrompt
# One block table, or one for each group of planes.
_Blocks: TypeAlias = _Ids | Sequence[_Ids]
_Path: TypeAlias = str | os.PathLike[str]
_Eviction: TypeAlias = Literal["adaptive", "lru", "segmented"]
_LoadStatus: TypeAlias = Literal["loading", "resident", "gave_up"]
_Size: TypeAlias = int | str
_Digest: TypeAlias = str | bytes
_Arrangement: TypeAlias = Literal["rows", "ring", "blocks"]
# A name such as "cuda:0" or "bfloat16", or a framework's object for it.
_Device: TypeAlias = object
_DType: TypeAlias = object
# A framework's stream or a CUstream, or a list with one for each of the layout's devices.
_Stream: TypeAlias = object

class _Settings(TypedDict, total=False):
    seed: int
    temperature: float
    top_n_sigma: float
    top_k: int
    typical_p: float
    top_p: float
    min_p: float
    xtc_probability: float
    xtc_threshold: float
    repetition_penalty: float
    frequency_penalty: float
    presence_penalty: float
    penalty_window: int | None
    dry_multiplier: float
    dry_base: float
    dry_allowed_length: int
    dry_window: int | None
    min_tokens: int
    logprobs: dict[Literal["raw", "processed"], int] | None

@final
class Plane:
    @staticmethod
    def rows(
        name: str,
        device: _Device,
        dtype: _DType,
        elements: int,
        *,
        layer: int = 0,
        window: int | None = None,
        pooled: int | None = None,
        lookahead: int | None = None,
        group: int = 0,
    ) -> Plane: ...
    @staticmethod
    def state(
        name: str, device: _Device, dtype: _DType, *, layer: int = 0, optional: bool = False
    ) -> Plane: ...
    @staticmethod
    def logits(name: str, device: _Device, dtype: _DType) -> Plane: ...
    def on_ranks(self, first: int, *, count: int = 1) -> Plane: ...
    @property
    def name(self) -> str: ...

@final
class Layout:
    def __new__(
        cls,
        page_tokens: int,
        planes: Sequence[Plane],
        *,
        alignment: int | None = None,
        digest_keys: bool = False,
    ) -> Self: ...
    def digest_prompt(self, digests: Sequence[bytes], token_count: int) -> DigestPrompt: ...
    @staticmethod
    def dense(
        device: _Device,
        dtype: _DType,
        *,
        layers: int,
        kv_heads: int,
        head_dim: int,
        page_tokens: int = 16,
    ) -> Layout: ...
    @property
    def page_tokens(self) -> int: ...
    @property
    def page_bytes(self) -> int: ...
    @property
    def needs_checkpoint(self) -> bool: ...
    @property
    def planes(self) -> list[Plane]: ...

@final
class DigestPrompt:
    def __len__(self) -> int: ...

@final
class Scope:
    def tenant(self, name: str) -> Scope: ...
    def namespace(self, name: str) -> Scope: ...
    def adapter(self, digest: _Digest, *, start: int = 0) -> Scope: ...
    def media(self, digest: _Digest, *, start: int, end: int | None = None) -> Scope: ...

@final
class State:
    def __new__(
        cls,
        layout: Layout,
        tensors: Sequence[_Tensor] | None = None,
        *,
        arrangement: _Arrangement = "rows",
    ) -> Self: ...
    def bind(
        self,
        plane: int | str,
        tensor: _Tensor,
        *,
        arrangement: _Arrangement = "rows",
        first_row: int = 0,
    ) -> None: ...

@final
class Cache:
    def __new__(
        cls,
        layout: Layout,
        *,
        device_size: _Size | None = None,
        host: _Size | None = None,
        disk: _Path | None = None,
        disk_size: _Size | None = None,
        remote: str | None = None,
        pool: Sequence[_Tensor] | None = None,
        eviction: _Eviction = "adaptive",
        packing: bool | None = None,
        staging: _Size | None = None,
        tenant_share: float | None = None,
        io_timeout: float | None = None,
    ) -> Self: ...
    @property
    def layout(self) -> Layout: ...
    @property
    def free_blocks(self) -> int: ...
    def load_model(
        self,
        name: str,
        fingerprint: _Digest | None = None,
        *,
        layout_version: int = 0,
        rank: int = 0,
    ) -> Scope: ...
    def lookup(
        self, scope: Scope, tokens: _Prompt, *, remote_timeout: float | None = None
    ) -> Lease: ...
    def probe(self, scope: Scope, tokens: _Prompt) -> Probe: ...
    def prefetch(self, scope: Scope, tokens: _Prompt, *, timeout: float) -> None: ...
    def store(
        self,
        scope: Scope,
        tokens: _Prompt,
        state: State,
        *,
        blocks: _Blocks | None = None,
        reply_tokens: int = 0,
        stream: _Stream = None,
    ) -> Ticket[Stored]: ...
    def share(self, scope: Scope, tokens: _Prompt) -> Ticket[int]: ...
    def flush(self) -> None: ...
    def purge(self, tenant: str) -> None: ...
    def clear(self, *, all_tiers: bool = False) -> None: ...
    def stats(self) -> dict[str, Any]: ...
    def prometheus(self, labels: dict[str, str] | None = None) -> str: ...
    def close(self) -> None: ...
    def __enter__(self) -> Self: ...
    def __exit__(self, *_exception: object) -> None: ...

@final
class Lease:
    @property
    def tokens(self) -> int: ...
    def poll(self) -> _LoadStatus: ...
    def wait(self) -> int: ...
    def truncate(self, tokens: int) -> int: ...
    def plan_checkpoints(self, *, dropped_suffix: int = 0) -> list[int]: ...
    def restore(
        self, state: State, *, blocks: _Blocks | None = None, after: int = 0, stream: _Stream = None
    ) -> Ticket[Restored]: ...
    def restore_paged(
        self, state: State | None = None, *, stream: _Stream = None
    ) -> tuple[BlockTable, Ticket[Restored]]: ...
    def store(
        self,
        tokens: _Prompt,
        state: State,
        *,
        blocks: _Blocks | None = None,
        reply_tokens: int = 0,
        stream: _Stream = None,
    ) -> Ticket[Stored]: ...
    def close(self) -> None: ...
    def __enter__(self) -> Self: ...
    def __exit__(self, *_exception: object) -> None: ...

@final
class BlockTable:
    @property
    def blocks(self) -> list[int]: ...
    @property
    def tokens(self) -> int: ...
    def grow(self, tokens: int, *, stream: _Stream = None) -> None: ...
    def truncate(self, tokens: int, *, stream: _Stream = None) -> None: ...
    def fork(self, tokens: int, *, stream: _Stream = None) -> BlockTable: ...
    def merge(self, *, stream: _Stream = None) -> int: ...
    def publish(
        self,
        tokens: _Prompt,
        state: State | None = None,
        *,
        reply_tokens: int = 0,
        stream: _Stream = None,
    ) -> Ticket[Stored]: ...
    def close(self) -> None: ...
    def __enter__(self) -> Self: ...
    def __exit__(self, *_exception: object) -> None: ...

@final
class Owner:
    def __new__(
        cls,
        socket: _Path,
        *,
        host: _Size,
        disk: _Path | None = None,
        disk_size: _Size | None = None,
        remote: str | None = None,
        eviction: _Eviction = "adaptive",
        packing: bool | None = None,
        tenant_share: float | None = None,
        io_timeout: float | None = None,
        job_timeout: float | None = None,
    ) -> Self: ...
    @property
    def running(self) -> bool: ...
    def close(self) -> None: ...
    def __enter__(self) -> Self: ...
    def __exit__(self, *_exception: object) -> None: ...

@final
class Scheduler:
    def __new__(cls, socket: _Path, layout: Layout, *, wait: float | None = None) -> Self: ...
    @property
    def connected(self) -> bool: ...
    def scope(self, name: str, fingerprint: _Digest, *, layout_version: int = 0) -> Scope: ...
    def lookup(
        self, scope: Scope, tokens: _Prompt, *, remote_timeout: float | None = None
    ) -> SharedLease: ...
    def probe(self, scope: Scope, tokens: _Prompt) -> Probe: ...
    def share(self, scope: Scope, tokens: _Prompt) -> Ticket[int]: ...
    def cancel(self, job: bytes) -> None: ...
    def stats(self) -> dict[str, Any]: ...
    def take_events(self) -> CacheEvents: ...
    def flush(self) -> None: ...
    def purge(self, tenant: str) -> None: ...
    def clear(self, *, all_tiers: bool = False) -> None: ...
    def close(self) -> None: ...
    def __enter__(self) -> Self: ...
    def __exit__(self, *_exception: object) -> None: ...

@final
class SharedLease:
    @property
    def tokens(self) -> int: ...
    def poll(self) -> _LoadStatus: ...
    def wait(self) -> int: ...
    def truncate(self, tokens: int) -> int: ...
    def plan_checkpoints(self, *, dropped_suffix: int = 0) -> list[int]: ...
    def restore(self, *, after: int = 0) -> tuple[bytes, Ticket[Restored]]: ...
    def store(
        self, tokens: _Prompt, *, checkpoint: dict[str, int] | None = None, reply_tokens: int = 0
    ) -> tuple[bytes | None, Ticket[Stored]]: ...
    def store_later(
        self, tokens: _Prompt, *, checkpoint: dict[str, int] | None = None, reply_tokens: int = 0
    ) -> Ticket[tuple[bytes | None, Ticket[Stored]]]: ...
    def close(self) -> None: ...
    def __enter__(self) -> Self: ...
    def __exit__(self, *_exception: object) -> None: ...

@final
class Rank:
    def __new__(
        cls, socket: _Path, layout: Layout, rank: int = 0, *, wait: float | None = None
    ) -> Self: ...
    @property
    def connected(self) -> bool: ...
    def restore(
        self,
        job: bytes,
        state: State,
        *,
        blocks: _Blocks | None = None,
        after: int = 0,
        stream: _Stream = None,
    ) -> Ticket[Restored]: ...
    def restore_later(
        self,
        job: bytes,
        state: State,
        *,
        blocks: _Blocks | None = None,
        after: int = 0,
        stream: _Stream = None,
    ) -> Ticket[Ticket[Restored]]: ...
    def store(
        self, job: bytes, state: State, *, blocks: _Blocks | None = None, stream: _Stream = None
    ) -> Ticket[Stored]: ...
    def store_later(
        self, job: bytes, state: State, *, blocks: _Blocks | None = None, stream: _Stream = None
    ) -> Ticket[Ticket[Stored]]: ...
    def close(self) -> None: ...
    def __enter__(self) -> Self: ...
    def __exit__(self, *_exception: object) -> None: ...

@final
class CacheEvents:
    @property
    def events(self) -> list[CacheEvent]: ...
    @property
    def is_snapshot(self) -> bool: ...

@final
class CacheEvent:
    @property
    def id(self) -> int: ...
    @property
    def tier(self) -> str: ...
    @property
    def stored(self) -> bool: ...
    @property
    def checkpoint(self) -> bool: ...
    @property
    def parent(self) -> int | None: ...
    @property
    def fingerprint(self) -> bytes | None: ...
    @property
    def tokens(self) -> list[int]: ...
    @property
    def digest(self) -> bytes | None: ...

@final
class Ticket(Generic[_Result]):
    def done(self) -> bool: ...
    def wait(self, timeout: float | None = None) -> _Result: ...
    @classmethod
    def __class_getitem__(cls, item: Any, /) -> GenericAlias: ...

@final
class Restored:
    @property
    def tokens(self) -> int: ...
    @property
    def tokens_from(self) -> dict[str, int]: ...
    @property
    def failed(self) -> bool: ...

@final
class Stored:
    @property
    def tokens(self) -> int: ...
    @property
    def has_checkpoint(self) -> bool: ...
    @property
    def new_entries(self) -> int: ...

@final
class Probe:
    @property
    def tokens(self) -> int: ...
    @property
    def tokens_from(self) -> dict[str, int]: ...
    @property
    def upcoming_tokens(self) -> int: ...

@final
class Sampler:
    def __new__(
        cls,
        vocabulary: int,
        device: _Device,
        *,
        slots: int = 1,
        stream: _Stream = None,
        padded_to: int | None = None,
        max_history: int | None = None,
        dry: bool = False,
        max_drafts: int | None = None,
        max_logprobs: int | None = None,
        max_biases: int | None = None,
        max_sequence_tokens: int | None = None,
    ) -> Self: ...
    def load(
        self,
        slot: int,
        *,
        prompt: _Ids | None = None,
        reply: _Ids | None = None,
        bias: dict[int, float] | None = None,
        stop_tokens: _Ids | None = None,
        banned_sequences: Sequence[_Ids] | None = None,
        dry_breakers: Sequence[_Ids] | None = None,
        **settings: Unpack[_Settings],
    ) -> None: ...
    def configure(self, slot: int, **settings: Unpack[_Settings]) -> None: ...
    def push(self, slot: int, tokens: _Prompt) -> None: ...
    def roll_back(self, slot: int, count: int) -> None: ...
    def arrange(self, slots: Sequence[int]) -> None: ...
    def sample(
        self,
        logits: _Tensor,
        *,
        masks: _Tensor | None = None,
        drafts: _Tensor | None = None,
        peek: bool = False,
    ) -> Ticket[list[Draw]]: ...
    def queue(
        self,
        logits: _Tensor,
        *,
        masks: _Tensor | None = None,
        drafts: _Tensor | None = None,
        peek: bool = False,
    ) -> None: ...
    def read(self) -> Ticket[list[Draw]]: ...
    @property
    def tokens(self) -> DeviceTensor: ...

@final
class Draw:
    @property
    def token(self) -> int: ...
    @property
    def accepted(self) -> list[int]: ...
    @property
    def logprob(self) -> float | None: ...
    @property
    def top_logprobs(self) -> list[tuple[int, float]]: ...

@final
class DeviceTensor:
    def __dlpack_device__(self) -> tuple[int, int]: ...
    def __dlpack__(
        self,
        *,
        stream: Any = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any: ...

def size_in_bytes(size: _Size) -> int: ...
