"""Python's garbage collector, set for a process that makes many short-lived objects and connections."""

from __future__ import annotations

import gc
import operator
from asyncio import selector_events
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

# Python's default is 700, or 2,000 from 3.13 on. Collecting then takes a tenth of a busy worker's time.
_HIGHEST_DEFAULTS = (2000, 10, 10)
# The older generations count collections of the younger. With their defaults, millions of dead objects, such
# as those of turns that have waited, would now pile up before a full collection was even considered.
_THRESHOLDS = (50_000, 3, 1)
# No socket has this number. The loop would refuse -1.
_NO_DESCRIPTOR = 2**31 - 1


def collect_less_often() -> None:
    """It leaves alone a program that has raised a threshold itself, or turned collecting off."""
    thresholds = gc.get_threshold()
    if thresholds[0] and all(map(operator.le, thresholds, _HIGHEST_DEFAULTS)):
        gc.set_threshold(*_THRESHOLDS)


@cache
def close_dropped_connections_once() -> None:
    """Keep a model client that nobody closed from silencing another connection.

    When such a client is collected, asyncio closes its socket but still counts the transport as open. The
    SDKs of OpenAI, Anthropic and Google then close it again, in a task. By then a new socket may have the
    same file descriptor, and the loop would stop reading from that one, with no error.
    """
    kind = selector_events._SelectorTransport  # type: ignore[attr-defined]
    finalize = kind.__del__

    def forget_descriptor(transport: Any) -> None:
        transport._sock_fd = _NO_DESCRIPTOR  # First, since asyncio's warning may be set to raise.
        finalize(transport)

    kind.__del__ = forget_descriptor


@contextmanager
def loading_for_good() -> Iterator[None]:
    """For a command's slow imports. What they make lasts, so it is never searched for garbage.

    Collecting is on afterwards, even if the imported code turned it off.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
