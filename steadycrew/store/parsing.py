"""Parsing what Redis returns."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, TypeVar, cast

T = TypeVar("T")

MAX_CACHED_CHARS = 16_000


def hash_fields(reply: Sequence[str]) -> dict[str, str]:
    """A hash that a Lua script has returned. There, HGETALL gives a flat list of names and values."""
    return dict(zip(reply[::2], reply[1::2], strict=True))


@lru_cache(maxsize=2048)
def _parse_cached(parse: Callable[[str], Any], text: str) -> Any:
    return parse(text)


def parse_shared(parse: Callable[[str], T], text: str) -> T:
    """Parse JSON through a cache. The result is shared with other callers, so never change anything in it.

    Each step reads much the same messages as the step before it, which makes the cache worthwhile. Its key
    is the JSON text itself, so an entry can't be stale.
    """
    if len(text) > MAX_CACHED_CHARS:
        return parse(text)
    return cast(T, _parse_cached(parse, text))
