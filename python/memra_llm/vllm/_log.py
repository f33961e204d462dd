"""Warnings in vLLM's log. A cache that is down would otherwise give one for each request."""

import time
from typing import TypeVar

from vllm.logger import init_logger

from .._native import Ticket
from ..errors import DeviceLostError, MemraError

# Only names under `vllm` get vLLM's handler and level.
logger = init_logger("vllm.memra")

_Value = TypeVar("_Value")
_QUIET_SECONDS = 10
_quiet_until: dict[str, float] = {}


def warn(what: str, cause: object) -> None:
    now = time.monotonic()
    if now >= _quiet_until.get(what, now):
        _quiet_until[what] = now + _QUIET_SECONDS
        logger.warning("Memra: %s: %s", what, cause)


def result_of(ticket: Ticket[_Value], failure: str) -> _Value | None:
    """A cache's failure costs only time, so the engine goes on unless its GPU is lost."""
    try:
        return ticket.wait()
    except DeviceLostError:
        raise
    except MemraError as error:
        warn(failure, error)
        return None
