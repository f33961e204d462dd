"""What `kv_connector_extra_config` may say."""

from __future__ import annotations

import difflib
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from .._native import size_in_bytes
from ..errors import InvalidError

_SIZE, _NUMBER = (str, int), (int, float)

# These describe the tiers, and go to the `Owner` as they are.
_TIER_TYPES: dict[str, tuple[type, ...]] = {
    "host": _SIZE,
    "disk": (str,),
    "disk_size": _SIZE,
    "remote": (str,),
    "eviction": (str,),
    "packing": (bool,),
    "io_timeout": _NUMBER,
}
_TYPES = _TIER_TYPES | {
    "server": (str,),
    "fingerprint": (str,),
    "fixed_weights": (bool,),
    "remote_timeout": _NUMBER,
}


@dataclass(frozen=True)
class Settings:
    tiers: dict[str, Any] = field(default_factory=dict)
    server: str | None = None
    fingerprint: str | None = None
    fixed_weights: bool = False
    remote_timeout: float = 1.0

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> Settings:
        for key, value in given.items():
            _check(key, value)
        # No shell expands a `~` inside JSON.
        paths = {key: os.path.expanduser(given[key]) for key in ("disk", "server") if key in given}
        given = {**given, **paths}
        tiers = {key: value for key, value in given.items() if key in _TIER_TYPES}
        if "server" in given and tiers:
            raise InvalidError(
                f"`{next(iter(tiers))}` cannot go with `server`: give it to `memra-cache serve`"
            )
        if "server" not in given and "host" not in given:
            raise InvalidError(
                'MemraConnector needs `host`, such as "64GiB", or the socket of a `server`'
            )
        if ("disk" in given) != ("disk_size" in given):
            raise InvalidError("`disk` and `disk_size` go together")
        return cls(tiers, **{key: value for key, value in given.items() if key not in tiers})

    @property
    def outlives_engine(self) -> bool:
        """Whether another process can ever read what this engine stores."""
        return self.may_have_remote or "disk" in self.tiers

    @property
    def may_have_remote(self) -> bool:
        return self.server is not None or "remote" in self.tiers


def _check(key: str, value: object) -> None:
    if key not in _TYPES:
        near = difflib.get_close_matches(key, _TYPES, n=1)
        advice = f"did you mean `{near[0]}`?" if near else f"it has {', '.join(_TYPES)}"
        raise InvalidError(f"MemraConnector has no setting `{key}`: {advice}")
    if type(value) not in _TYPES[key]:
        kinds = " or ".join(kind.__name__ for kind in _TYPES[key])
        raise InvalidError(f"`{key}` takes {kinds}, not {type(value).__name__}")
    if value == "":
        raise InvalidError(f"`{key}` is empty")
    if isinstance(value, int | float) and not value >= 0:
        raise InvalidError(f"`{key}` cannot be {value}")
    if _TYPES[key] is _SIZE:
        _check_size(key, str(value))
    if key == "remote_timeout" and isinstance(value, int | float) and value > 3600:
        raise InvalidError("`remote_timeout` is in seconds, and at most 3600")


def _check_size(key: str, text: str) -> None:
    try:
        size = size_in_bytes(text)
    except InvalidError as error:
        raise InvalidError(f"`{key}`: {error}") from None
    if size < 1 << 20:
        raise InvalidError(f'`{key}` is only {size} bytes: give it a unit, as in "64GiB"')
