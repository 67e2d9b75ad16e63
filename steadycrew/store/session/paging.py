"""Reading a session's messages a page at a time."""

from __future__ import annotations

import re

from steadycrew.core.errors import UsageError
from steadycrew.core.wire.data import Message, Page
from steadycrew.store.session.sessions import SessionData

_EXCHANGES_PER_READ = 20

# The position of an exchange in its session, and the index of a message in that exchange.
_Place = tuple[int, int]


def check_limit(limit: int) -> None:
    if limit < 1:
        raise UsageError(f"The limit must be at least 1; got {limit}.")


async def message_page(
    session: SessionData, limit: int, cursor: str | None, length: int | None = None
) -> Page[Message]:
    """The last `limit` messages before `cursor`, oldest first. With no cursor, the session's last.

    `length` is the number of the session's exchanges, if the caller has read that already.
    """
    check_limit(limit)
    before = None if cursor is None else _parse_cursor(cursor)
    if length is None:
        length = meta.length if (meta := await session.meta()) else 0
    before = before or (length, 0)
    found: list[tuple[_Place, Message]] = []
    stop = min(before[0] + 1, length)
    # Read backwards until there is a message more than the page needs, which shows that a page follows.
    while stop > 0 and len(found) <= limit:
        start = max(0, stop - _EXCHANGES_PER_READ)
        exchanges = [
            await session.with_full_texts(exchange) for exchange in await session.exchanges(start, stop)
        ]
        earlier = [
            ((position, index), message.model_copy(update={"native": None}))
            for position, exchange in enumerate(exchanges, start)
            for index, message in enumerate(exchange.messages)
            if (position, index) < before
        ]
        found = earlier + found
        stop = start
    page = found[-limit:]
    next_cursor = None
    if len(found) > limit:
        (position, index), _ = page[0]
        next_cursor = f"{position}:{index}"
    return Page(items=[message for _, message in page], next_cursor=next_cursor)


def _parse_cursor(cursor: str) -> _Place:
    match = re.fullmatch(r"(\d{1,12}):(\d{1,12})", cursor)
    if match is None:
        raise UsageError(f"{cursor!r:.80} is no cursor. Pass the `next_cursor` of the page before.")
    return int(match[1]), int(match[2])
