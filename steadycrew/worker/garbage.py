"""Python's garbage collector, set for a process that makes many short-lived objects."""

from __future__ import annotations

import gc
import operator
from collections.abc import Iterator
from contextlib import contextmanager

# Python's default is 700, or 2,000 from 3.13 on. Collecting then takes a tenth of a busy worker's time.
_HIGHEST_DEFAULTS = (2000, 10, 10)
# The older generations count collections of the younger. With their defaults, millions of dead objects, such
# as those of turns that have waited, would now pile up before a full collection was even considered.
_THRESHOLDS = (50_000, 3, 1)


def collect_less_often() -> None:
    """It leaves alone a program that has raised a threshold itself, or turned collecting off."""
    thresholds = gc.get_threshold()
    if thresholds[0] and all(map(operator.le, thresholds, _HIGHEST_DEFAULTS)):
        gc.set_threshold(*_THRESHOLDS)


@contextmanager
def loading_for_good() -> Iterator[None]:
    """For a command's slow imports. What they make lasts, so it is never searched for garbage."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
