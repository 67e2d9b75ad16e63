"""Keeping an index up to date, and reading several as one list."""

from __future__ import annotations

import asyncio
import json
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Sequence
from typing import ClassVar, NamedTuple

from steadycrew.core.errors import EncryptionError, UsageError
from steadycrew.store.connection import Connection
from steadycrew.store.index import scripts
from steadycrew.store.index.entries import Span, Wanted, pattern_of, position_at, time_and_id
from steadycrew.store.parsing import hash_fields
from steadycrew.store.sealing.arguments import Clear, clear

# How many items are read and filed at once. Each batch holds Redis up for some milliseconds.
_BATCH = 200
_DAMAGED_SECONDS = 600


class Reading(NamedTuple):
    """What an item was found to be."""

    # From `row_of`, or empty if the item isn't to be listed.
    row: str = ""
    # If it will change without notice, the seconds after which to read it again.
    again_in: float | None = None
    # The id, in the index of sessions, of a session that may have changed with it.
    session: str = ""


class Index(ABC):
    """One list of one crew."""

    name: ClassVar[scripts.ListName]
    # The fields that can be filtered and have few values.
    facets: ClassVar[tuple[str, ...]] = ()
    # Lua that defines `index` and `find_changes`, for `scripts.TAKE`.
    _finding: ClassVar[str]

    def __init__(self, connection: Connection, crew: str) -> None:
        self.crew = crew
        self._redis = connection
        self._keys = scripts.index_keys(crew, self.name)
        # Held while a backlog is filed. Otherwise each request that waits for it would do all of the work.
        self._backlog_lock = asyncio.Lock()

    @abstractmethod
    async def _read(self, ids: Sequence[str]) -> list[Reading]:
        """Each of the items as it is now."""

    def _finding_keys(self) -> list[str]:
        return self._keys

    async def catch_up(self) -> None:
        """File every change that was made before this call. With none, this is one request and no write.

        If it is cancelled, the next call goes on from the last batch that was filed.
        """
        began, has_more, due = await self._take("")
        if not has_more:
            await self._settle(due)
            return
        async with self._backlog_lock:
            while has_more:
                _, has_more, due = await self._take(began)
                await self._settle(due, is_backlog=has_more)

    async def _take(self, began: str) -> tuple[str, bool, dict[str, str]]:
        script = scripts.INDEX + self._finding + scripts.TAKE
        began, has_more, due = await self._redis.lua(script, self._finding_keys(), _BATCH, Clear(began))
        return began, bool(has_more), hash_fields(due)

    async def _settle(self, scores: dict[str, str], *, is_backlog: bool = False) -> None:
        if scores:
            readings = await self._read_around_damage(list(scores))
            items = [[*taken, *reading] for taken, reading in zip(scores.items(), readings, strict=True)]
            names = [*scripts.index_keys(self.crew, "sessions"), *self._keys]
            encoded = json.dumps(items, ensure_ascii=False)
            await self._redis.lua(scripts.SETTLE, names, Clear(encoded), int(is_backlog))

    async def _read_around_damage(self, ids: Sequence[str]) -> list[Reading]:
        """An item that can't be decrypted holds up no other. It keeps its entries, and is read later."""
        try:
            return await self._read(ids)
        except EncryptionError:
            if len(ids) == 1:
                return [Reading(row, _DAMAGED_SECONDS) for row in await self._rows(ids)]
        return [reading for one in ids for reading in await self._read_around_damage([one])]

    async def note_changed(self, *ids: str) -> None:
        """Call this after the change, never before it."""
        if ids:
            await self._redis.lua(scripts.CHANGED, self._keys, *clear(*ids))

    async def refile(self, ids: Sequence[str]) -> None:
        """Bring the entries of these items up to date now, whatever else is due."""
        for start in range(0, len(ids), _BATCH):
            batch = ids[start : start + _BATCH]
            await self.note_changed(*batch)
            scores = await self._redis.do("ZMSCORE", self._keys[2], *batch)
            await self._settle({one: str(score) for one, score in zip(batch, scores, strict=True) if score})

    async def _rows(self, ids: Sequence[str]) -> list[str]:
        return [row or "" for row in await self._redis.do("HMGET", self._keys[1], *ids)]

    async def positions(self, wanted: Wanted, span: Span, count: int, *, newest_first: bool) -> list[str]:
        """The first `count` positions in `span` whose entries match."""
        pattern = json.dumps(pattern_of(wanted, self.facets))
        arguments = clear(pattern, *span, int(newest_first), count)
        found = await self._redis.lua(scripts.QUERY, self._keys[:1], *arguments)
        return sorted(found, reverse=newest_first)[:count]


class Search(NamedTuple):
    of: Index
    wanted: Wanted
    span: Span = Span()


class Hit(NamedTuple):
    position: str
    crew: str

    @property
    def time(self) -> float:
        return time_and_id(self.position)[0]

    @property
    def id(self) -> str:
        return time_and_id(self.position)[1]

    @property
    def cursor(self) -> str:
        return f"{self.time!r}:{self.id}"


async def merged(
    searches: Sequence[Search], position: str | None, batch_size: int, *, newest_first: bool
) -> AsyncIterator[list[Hit]]:
    """Yield what the searches find past `position`, in order and in batches."""

    async def hits_of(search: Search) -> list[Hit]:
        span = search.span.past(position, newest_first=newest_first)
        found = await search.of.positions(search.wanted, span, batch_size, newest_first=newest_first)
        return [Hit(one, search.of.crew) for one in found]

    while True:
        found = [hit for hits in await asyncio.gather(*map(hits_of, searches)) for hit in hits]
        if batch := sorted(found, reverse=newest_first)[:batch_size]:
            position = batch[-1].position
            yield batch
        if len(batch) < batch_size:
            return


def no_cursor(cursor: str) -> UsageError:
    return UsageError(f"{cursor!r:.80} is no cursor. Pass the `next_cursor` of the page before.")


def position_of_cursor(cursor: str | None) -> str | None:
    """The inverse of `Hit.cursor`."""
    if cursor is None:
        return None
    time, _, item_id = cursor.partition(":")
    if not (item_id and item_id.isprintable() and time.replace(".", "", 1).isdecimal()):
        raise no_cursor(cursor)
    return position_at(float(time), item_id)
