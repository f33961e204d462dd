"""A vLLM engine in a process of its own, since vLLM keeps globals and a restart must be real."""

from __future__ import annotations

import multiprocessing
import os
import traceback
from collections.abc import Callable
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

from . import ON_GPU

_CONTEXT = multiprocessing.get_context("spawn" if ON_GPU else "forkserver")
_CONTEXT.set_forkserver_preload([f"{__package__}.driver"])
# The fork server does not inherit `sys.path`, and says nothing when its preload fails.
_PATHS = [str(Path(__file__).parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])]
os.environ["PYTHONPATH"] = os.pathsep.join(_PATHS)
_PATIENCE_SECONDS = 600


class Reply(NamedTuple):
    tokens: list[int]
    cached: int


class EngineError(Exception):
    """The traceback of a call that failed in the engine's process."""


class Engine:
    """It has the methods of `driver.Driver`. Calls run in order."""

    def __init__(self) -> None:
        self._pipe, theirs = _CONTEXT.Pipe()
        self._process = _CONTEXT.Process(target=_answer, args=(theirs,))
        self._process.start()
        theirs.close()
        self._unanswered = 0

    def __getattr__(self, method: str) -> Callable[..., Any]:
        return partial(self._call, method)

    def begin(self, method: str, *arguments: object, **keywords: object) -> None:
        """Makes a call without waiting. If it fails, the next call raises its error."""
        self._pipe.send((method, arguments, keywords))
        self._unanswered += 1

    def close(self) -> None:
        """Shuts the engine down as a signal would, and waits for its process."""
        if self._unanswered:
            self._process.terminate()
        elif self._process.is_alive():
            self.begin("stop")
        self._pipe.close()
        self._process.join(60)
        self._process.kill()

    def _call(self, method: str, *arguments: object, **keywords: object) -> Any:
        self.begin(method, *arguments, **keywords)
        while self._unanswered:
            assert self._pipe.poll(_PATIENCE_SECONDS), f"`{method}` did not return"
            self._unanswered -= 1
            if isinstance(result := self._pipe.recv(), EngineError):
                raise result
        return result


def _answer(pipe: Connection) -> None:
    from .driver import Driver

    driver = Driver()
    try:
        while True:
            method, arguments, keywords = pipe.recv()
            try:
                result = getattr(driver, method)(*arguments, **keywords)
            except Exception:
                result = EngineError(traceback.format_exc())
            pipe.send(result)
    except (EOFError, ConnectionError):
        return
