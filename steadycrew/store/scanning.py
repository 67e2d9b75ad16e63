"""Finding keys by their names, for data that no index lists."""

from __future__ import annotations

from collections.abc import AsyncIterator, Iterator, Sequence
from typing import TypeVar

from steadycrew.store.connection import Connection

T = TypeVar("T")
_BATCH = 200


def in_batches(items: Sequence[T]) -> Iterator[Sequence[T]]:
    """Each is small enough not to hold up Redis, or the event loop that reads the answers."""
    return (items[start : start + _BATCH] for start in range(0, len(items), _BATCH))


async def scan(connection: Connection, start: str, end: str = "") -> AsyncIterator[list[str]]:
    """Yield, in batches, the middle of each key's name that has this start and this end. Some may repeat."""
    # A cluster sends each SCAN to all of its nodes, and answers with a cursor for each. Those are followed
    # one node at a time. The node None stands for a single server, or for the first request.
    cursors: dict[str | None, int] = {None: 0}
    while cursors:
        node, cursor = cursors.popitem()
        following, names = await connection.do("SCAN", cursor, "MATCH", f"{start}*{end}", "COUNT", 2000)
        following = following if isinstance(following, dict) else {None: following}
        cursors |= {one: at for one, at in following.items() if at and node in (None, one)}
        for batch in in_batches(names):
            yield [name.removeprefix(start).removesuffix(end) for name in batch]
