"""Python's garbage collector, set for a process that makes many short-lived objects."""

from __future__ import annotations

import gc
from collections.abc import Iterator
from contextlib import contextmanager

# Python's default is 700, or 2,000 from 3.13 on. Collecting then takes a tenth of a busy worker's time.
_HIGHEST_DEFAULT = 2000
# The older generations count collections of the younger. With their defaults, millions of dead objects, such
# as those of turns that have waited, would now pile up before a full collection was even considered.
_THRESHOLDS = (50_000, 3, 1)
_NEVER = 10**9


def collect_less_often() -> None:
    """It leaves alone a program that has raised the threshold itself, or turned collecting off."""
    if 0 < gc.get_threshold()[0] <= _HIGHEST_DEFAULT:
        gc.set_threshold(*_THRESHOLDS)


@contextmanager
def loading_for_good() -> Iterator[None]:
    """For a command's slow imports. What they make lasts, so it is never searched for garbage."""
    gc.set_threshold(_NEVER)
    try:
        yield
    finally:
        gc.freeze()
        if gc.get_threshold()[0] == _NEVER:  # A crew's code may have set its own.
            gc.set_threshold(*_THRESHOLDS)
