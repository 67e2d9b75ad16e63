"""Parsing what is read again and again. Each step reads much the same window as the step before it."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache
from typing import Any, TypeVar, cast

T = TypeVar("T")

_LONGEST_CACHED = 16_000


@lru_cache(maxsize=2048)
def _cached(parse: Callable[[str], Any], text: str) -> Any:
    return parse(text)


def parse_shared(parse: Callable[[str], T], text: str) -> T:
    """Cached by its text, so it is never stale. The result is shared, so nothing in it may be changed."""
    return cast(T, _cached(parse, text)) if len(text) <= _LONGEST_CACHED else parse(text)
