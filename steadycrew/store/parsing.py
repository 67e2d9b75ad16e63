"""Parsing what is read again and again. Each step reads much the same window as the step before it."""

from __future__ import annotations

from functools import lru_cache
from typing import TypeVar, cast

from steadycrew.core.base import Frozen

T = TypeVar("T", bound=Frozen)

_LONGEST = 16_000


@lru_cache(maxsize=2048)
def _kept(kind: type[Frozen], text: str) -> Frozen:
    return kind.model_validate_json(text)


def parse_shared(kind: type[T], text: str) -> T:
    """Kept by its text, so it is never stale. The result is shared, so nothing in it may be changed."""
    return cast(T, _kept(kind, text)) if len(text) <= _LONGEST else kind.model_validate_json(text)
