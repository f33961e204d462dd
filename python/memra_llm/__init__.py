"""A tiered prefix cache and a reproducible sampler, on PyTorch's or any other DLPack tensors.

This module imports no framework. The adapters, such as `memra_llm.transformers`, import their own.
"""

from ._native import (
    BlockTable,
    Cache,
    DigestPrompt,
    Draw,
    Event,
    Layout,
    Lease,
    Owner,
    Plane,
    Probe,
    Rank,
    Restored,
    Sampler,
    Scheduler,
    Scope,
    SharedLease,
    SharedTensor,
    State,
    Stored,
    Ticket,
)
from .errors import (
    CorruptError,
    DeviceLostError,
    InvalidError,
    MemraError,
    TryLaterError,
    UnavailableError,
)

__all__ = [
    "BlockTable",
    "Cache",
    "CorruptError",
    "DeviceLostError",
    "DigestPrompt",
    "Draw",
    "Event",
    "InvalidError",
    "Layout",
    "Lease",
    "MemraError",
    "Owner",
    "Plane",
    "Probe",
    "Rank",
    "Restored",
    "Sampler",
    "Scheduler",
    "Scope",
    "SharedLease",
    "SharedTensor",
    "State",
    "Stored",
    "Ticket",
    "TryLaterError",
    "UnavailableError",
]
