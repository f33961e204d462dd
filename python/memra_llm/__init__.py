"""A tiered prefix cache and a reproducible sampler, on PyTorch's or any other DLPack tensors.

This module imports no framework. The adapters, such as `memra_llm.transformers`, import their own.
"""

from ._native import (
    BlockTable,
    Cache,
    Draw,
    Layout,
    Lease,
    Plane,
    Probe,
    Restored,
    Sampler,
    Scope,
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
    "Draw",
    "InvalidError",
    "Layout",
    "Lease",
    "MemraError",
    "Plane",
    "Probe",
    "Restored",
    "Sampler",
    "Scope",
    "SharedTensor",
    "State",
    "Stored",
    "Ticket",
    "TryLaterError",
    "UnavailableError",
]
