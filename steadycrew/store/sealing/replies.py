"""Opening every sealed value in a reply."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import lru_cache
from typing import Any

from steadycrew.core.errors import EncryptionError
from steadycrew.core.keyring import Keyring
from steadycrew.store.parsing import MAX_CACHED_CHARS
from steadycrew.store.sealing.sealed import has_marks, unseal

# Each step reads much the same messages as the one before. The key is the stored text, so none is stale.
_unseal_cached = lru_cache(maxsize=2048)(unseal)
passes_over_damage: ContextVar[bool] = ContextVar("steadycrew_passes_over_damage", default=False)


@contextmanager
def passing_over_damage() -> Iterator[None]:
    """In this block, a damaged value reads as if it were absent. It is for work that has to go on."""
    token = passes_over_damage.set(True)
    try:
        yield
    finally:
        passes_over_damage.reset(token)


def gives_names(command: str) -> bool:
    """Names are never sealed. One that a model has chosen could look as if it were."""
    return command in ("HKEYS", "SCAN", "SMEMBERS", "SRANDMEMBER", "SSCAN") or command.startswith("Z")


def opened(keyring: Keyring, reply: Any, *, skip_damaged: bool = False) -> Any:
    def walk(part: Any) -> Any:
        kind = type(part)
        if kind is list or kind is tuple:
            return kind([walk(item) for item in part])
        if kind is dict:
            return {name: text for name, item in part.items() if (text := walk(item)) is not None or not item}
        if kind is not str or not has_marks(part):
            return part
        try:
            return (_unseal_cached if len(part) <= MAX_CACHED_CHARS else unseal)(keyring, part)
        except EncryptionError:
            if skip_damaged:
                return None
            raise

    return walk(reply)
