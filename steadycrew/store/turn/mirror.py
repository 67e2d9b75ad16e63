"""What one attempt knows of an `OrderedHash`, so that it needn't ask Redis for what it has just written."""

from __future__ import annotations

import threading
from bisect import bisect_left
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager

from steadycrew.store.turn.ordered import LAST_CHARACTER, OrderedHash

# Once the values in memory add up to this, they make way for the next that are written.
_MAX_CHARS = 1_000_000


class Mirror:
    """An `OrderedHash` that, after `load`, has some fields' names and their newest values in memory.

    This is sound because of the hash's fence: once another attempt can write, this one can't. Every write
    still goes to Redis before it returns. Values are text, so no reader can change them for the next.
    In any doubt about what Redis holds, the mirror is dropped, and all reads go to Redis.

    `source` gives the hash for the loop that is running, which may be the side loop in its own thread.
    """

    def __init__(self, source: Callable[[], OrderedHash]) -> None:
        self._source = source
        self._connection = source().connection
        self._lock = threading.Lock()
        self._interruptions = 0
        self._prefixes: tuple[str, ...] = ()
        # In order, every name that has one of the prefixes.
        self._names: list[str] = []
        self._values: dict[str, str] = {}
        self._being_changed: set[str] = set()

    async def load(self, prefixes: Sequence[str], newest: str, *, claim: bool = False) -> None:
        """Read what `OrderedHash.survey` gives. No write may begin until this returns."""
        self._drop()
        self._interruptions, is_idle = self._connection.interruptions, not self._being_changed
        self._names, self._values = await self._source().survey(prefixes, newest, claim=claim)
        if is_idle:
            self._prefixes = tuple(prefixes)

    async def fields(self, prefix: str) -> list[str]:
        if not self._covers(prefix):
            return await self._source().fields(prefix)
        with self._lock:
            return self._names[self._place(prefix) : self._place(prefix + LAST_CHARACTER)]

    async def last(self, prefix: str) -> str | None:
        if not self._covers(prefix):
            return await self._source().last(prefix)
        return max(await self.fields(prefix), default=None)

    async def get(self, fields: Sequence[str]) -> list[str | None]:
        known = [self._values.get(field) if self._covers(field) else None for field in fields]
        return await self._source().get(fields) if None in known else known

    async def put(self, values: Mapping[str, str], unless_set: Mapping[str, str] | None = None) -> None:
        written = {**(unless_set or {}), **values}
        with self._changing(written):
            if not await self._source().put(values, unless_set):
                self._drop()
            with self._lock:
                if sum(map(len, self._values.values())) > _MAX_CHARS:
                    self._values = {}
                for field in filter(self._covers, written):
                    is_new = not self._has(field)
                    if is_new:
                        self._names.insert(self._place(field), field)
                    if is_new or field in values:
                        self._values[field] = written[field]

    async def delete(self, fields: Sequence[str]) -> None:
        with self._changing(fields):
            if not await self._source().delete(fields):
                self._drop()
            with self._lock:
                for field in filter(self._has, fields):
                    del self._names[self._place(field)]
                    self._values.pop(field, None)

    @contextmanager
    def _changing(self, fields: Collection[str]) -> Iterator[None]:
        with self._lock:
            if not self._being_changed.isdisjoint(fields):  # Redis may take the two writes in either order.
                self._drop()
            self._being_changed.update(fields)
        try:
            yield
        except BaseException:  # Redis may or may not have made the change.
            self._drop()
            raise
        finally:
            with self._lock:
                self._being_changed.difference_update(fields)

    def _covers(self, name: str) -> bool:
        return name.startswith(self._prefixes) and self._connection.interruptions == self._interruptions

    def _drop(self) -> None:
        self._prefixes = ()

    def _place(self, name: str) -> int:
        return bisect_left(self._names, name)

    def _has(self, name: str) -> bool:
        place = self._place(name)
        return self._names[place : place + 1] == [name]
