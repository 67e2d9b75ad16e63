"""Reading several crews' lists of turns, or their inboxes, as one list in order of time.

Each list is a sorted set of ids, scored by time. A cursor is the time and the id of the last entry read.
"""

from __future__ import annotations

import time
from collections.abc import AsyncIterator, Sequence
from typing import Literal, NamedTuple

from steadycrew.core.errors import UsageError
from steadycrew.store import keys
from steadycrew.store.connection import Connection

Index = Literal["turns", "inbox"]
Position = tuple[float, str]


class IndexEntry(NamedTuple):
    """A turn or an approval. Entries sort as Redis sorts them: by time, and then by id."""

    time: float
    id: str
    crew: str

    @property
    def position(self) -> Position:
        return self.time, self.id

    @property
    def cursor(self) -> str:
        return f"{self.time!r}:{self.id}"


async def scan_index(
    redis: Connection,
    index: Index,
    crews: Sequence[str],
    cursor: str | None,
    *,
    batch_size: int,
    since: float = 0.0,
    until: float | None = None,
) -> AsyncIterator[list[IndexEntry]]:
    """Yield the entries after `cursor` in batches: turns newest first, and approvals oldest first."""
    newest_first = index == "turns"
    position = _parse_cursor(cursor)
    stop: float | str
    if newest_first:
        command, start, stop = "ZREVRANGEBYSCORE", until or time.time() + 86400, since
    else:
        command, start, stop = "ZRANGEBYSCORE", since, until or "+inf"

    def is_unread(entry: IndexEntry) -> bool:
        if position is None:
            return True
        return entry.position < position if newest_first else entry.position > position

    size = batch_size
    while True:
        # Several entries can have the same time. So the range includes the time of the last entry read,
        # and those that were read already are dropped afterwards.
        bounds = (position[0] if position else start, stop, "WITHSCORES", "LIMIT", 0, size + 1)
        answers = await redis.many([(command, keys.crew(crew) + index, *bounds) for crew in crews])
        found = [
            IndexEntry(float(score), member, crew)
            for crew, answer in zip(crews, answers, strict=True)
            for member, score in zip(answer[::2], answer[1::2], strict=True)
        ]
        found.sort(reverse=newest_first)
        unread = [entry for entry in found[: size + 1] if is_unread(entry)]
        if unread:
            position = unread[-1].position
            yield unread
        if len(found) <= size:
            return
        # If nothing was new, the whole batch had the same time, and it takes a larger one to get past it.
        size = batch_size if unread else 2 * size


def _parse_cursor(cursor: str | None) -> Position | None:
    if cursor is None:
        return None
    score, _, member = cursor.partition(":")
    if not member or not score.replace(".", "", 1).isdecimal():
        raise UsageError(f"{cursor!r:.80} is no cursor. Pass the `next_cursor` of the page before.")
    return float(score), member
