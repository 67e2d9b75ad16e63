"""Reading a session's messages a page at a time, and finding memories by their words."""

from __future__ import annotations

import re
from collections.abc import Sequence

from steadycrew.core.base import as_text
from steadycrew.core.errors import UsageError
from steadycrew.core.wire.data import Memory, Message, Page
from steadycrew.store.session.sessions import SessionData

_BATCH = 20


def check_limit(limit: int) -> None:
    if limit < 1:
        raise UsageError(f"The limit must be at least 1; got {limit}.")


async def message_page(session: SessionData, limit: int, cursor: str | None) -> Page[Message]:
    """The `limit` messages before `cursor`, which names an exchange and a message in it."""
    check_limit(limit)
    if cursor is not None and not re.fullmatch(r"\d{1,12}:\d{1,12}", cursor):
        raise UsageError(f"{cursor!r:.80} is no cursor. Pass the `next_cursor` of the page before.")
    meta = await session.meta()
    length = meta.length if meta else 0
    before = tuple(map(int, cursor.split(":"))) if cursor else (length, 0)
    found: list[tuple[tuple[int, int], Message]] = []
    stop = min(before[0] + 1, length)
    while stop > 0 and len(found) <= limit:
        start = max(0, stop - _BATCH)
        exchanges = [await session.uncut(exchange) for exchange in await session.exchanges(start, stop)]
        found[:0] = [
            ((position, index), message.model_copy(update={"native": None}))
            for position, exchange in enumerate(exchanges, start)
            for index, message in enumerate(exchange.messages)
            if (position, index) < before
        ]
        stop = start
    page = found[-limit:]
    following = "{}:{}".format(*page[0][0]) if len(found) > limit else None
    return Page(items=[message for _, message in page], next_cursor=following)


def search_by_words(memories: Sequence[Memory], query: str) -> list[Memory]:
    """Those that hold any word of `query`. The more words, the earlier; ties keep their order."""
    words = set(re.findall(r"\w+", query.casefold()))

    def score(memory: Memory) -> int:
        text = f"{memory.key} {as_text(memory.value)} {' '.join(memory.categories)}".casefold()
        tokens = set(re.findall(r"[^\W_]+", text))
        return sum(
            word in tokens or (word in text and (len(word) > 3 or not word.isascii())) for word in words
        )

    return sorted((memory for memory in memories if score(memory)), key=score, reverse=True)
