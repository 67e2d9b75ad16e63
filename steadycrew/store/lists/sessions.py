"""A crew's sessions, by when each was last sent a turn. A session is due whenever a turn of it is filed."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from steadycrew.core.wire.stored import Owner, Ticket
from steadycrew.store import keys
from steadycrew.store.index import scripts
from steadycrew.store.index.entries import (
    position_at,
    position_in,
    row_of,
    session_item,
    session_of,
    time_and_id,
)
from steadycrew.store.index.index import Index, Reading
from steadycrew.store.scanning import scan
from steadycrew.store.session.turn_index import TTL_SECONDS, turn_index_key


class _Live(NamedTuple):
    """A session that has neither expired nor been deleted."""

    owner: Owner
    latest_turn: str
    # Negative if it doesn't expire.
    ttl_ms: int


class SessionList(Index):
    name = "sessions"
    _finding = "local index = index_at(1, 0)\nlocal function find_changes() return 0 end\n"

    async def catch_up(self) -> None:
        """Call this after catching up with the crew's turns."""
        progress = scripts.progress_key(self.crew)
        was_searched = partial(self._redis.do, "HGET", progress, "sessions_searched")
        if not await was_searched():
            async with self._backlog_lock:
                if not await was_searched():
                    # Of a session whose turns have expired, earlier releases kept no list.
                    async for ids in scan(self._redis, keys.sessions_of(self.crew), "}:meta"):
                        await self.note_changed(*ids)
                    await self._redis.do("HSET", progress, "sessions_searched", 1)
        await super().catch_up()

    async def _read(self, ids: Sequence[str]) -> list[Reading]:
        live = await self._find_live(ids)
        if not live:
            return [Reading()] * len(ids)
        lookups = [("HGET", keys.turn(one.latest_turn) + "head", "ticket") for one in live.values()]
        tickets, rows = await asyncio.gather(self._redis.many(lookups), self._rows(list(live)))
        readings = await asyncio.gather(*map(self._reading, live.values(), tickets, rows))
        by_id = dict(zip(live, readings, strict=True))
        return [by_id.get(one, Reading()) for one in ids]

    async def _find_live(self, ids: Sequence[str]) -> dict[str, _Live]:
        sessions = [session_of(self.crew, one) for one in ids]
        commands: list[tuple[object, ...]] = []
        for prefix in map(keys.session, sessions):
            commands += [
                ("LINDEX", prefix + "queue", -1),
                ("SRANDMEMBER", prefix + "turns"),
                ("PTTL", prefix + "meta"),
                ("HMGET", prefix + "meta", "user", "last"),
            ]
        answers, live = await self._redis.many(commands), {}
        for number, session in enumerate(sessions):
            queued, any_turn, ttl_ms, (user_id, last) = answers[4 * number : 4 * number + 4]
            if user_id is not None:
                owner = session.model_copy(update={"user_id": user_id or None})
                live[ids[number]] = _Live(owner, queued or last or any_turn or "", ttl_ms)
        return live

    async def _reading(self, live: _Live, stored_ticket: str | None, old_row: str) -> Reading:
        owner = live.owner
        # The latest turn may have expired, and its id may since have been used in another session.
        ticket = Ticket.model_validate_json(stored_ticket) if stored_ticket else None
        sent_at = ticket.created_at if ticket and keys.session(ticket) == keys.session(owner) else 0.0
        filed_at = time_and_id(position_in(old_row))[0] if old_row else 0.0
        active_at = max(filed_at, sent_at) or await self._estimate_last_turn(owner)
        fields = {"user_id": owner.user_id, "tenant_id": owner.tenant_id}
        row = row_of(fields, self.facets, position_at(active_at, session_item(owner)))
        return Reading(row, live.ttl_ms / 1000 + 0.001 if live.ttl_ms >= 0 else None)

    async def _estimate_last_turn(self, session: Owner) -> float:
        """For a session whose turns had all expired before it was first filed.

        Each turn renewed the time to live of the session's turn index. If audit events have made that
        permanent, all we know is that the session is older than the turns that are left.
        """
        ttl, oldest = await self._redis.many(
            [
                ("TTL", turn_index_key(self.crew, session.tenant_id, session.session_id)),
                ("ZRANGE", keys.crew(self.crew) + "turns", 0, 0, "WITHSCORES"),
            ]
        )
        if ttl > 0:
            return float(time.time() - (TTL_SECONDS - ttl))
        return float(oldest[1]) - 1 if oldest else time.time()
