"""What vLLM carries between the connector's halves."""

from __future__ import annotations

from dataclasses import dataclass

from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorHandshakeMetadata,
    KVConnectorMetadata,
)

from ._planes import Layer

# A block table for each group.
Tables = list[list[int]]


@dataclass
class Handshake(KVConnectorHandshakeMetadata):
    """From the workers, once they have connected."""

    socket: str
    ranks: list[list[Layer]]


@dataclass
class Load:
    request_id: str
    # `None` if the hit was lost. vLLM waits for the workers to say so.
    job: bytes | None
    tables: Tables
    start: int
    end: int


@dataclass
class Store:
    job: bytes
    tables: Tables


@dataclass
class Step(KVConnectorMetadata):
    """From the scheduler. Its stores read only what earlier steps computed."""

    loads: list[Load]
    stores: list[Store]
    # Whether the step has a forward pass.
    computes: bool
