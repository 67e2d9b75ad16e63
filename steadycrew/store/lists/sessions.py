"""A crew's sessions, by when each was last sent a turn. A session is due whenever a turn of it is filed."""

from __future__ import annotations

import asyncio
import time
from collections.abc import AsyncIterator, Sequence

from steadycrew.core.wire.stored import Owner, Ticket
from steadycrew.store import keys
from steadycrew.store.index import scripts
from steadycrew.store.index.entries import position_at, position_in, row_of, session_of, time_and_id
from steadycrew.store.index.index import Index, Reading
from steadycrew.store.session.turn_index import TTL_SECONDS, turn_index_key

# KEYS: a session's meta, queue and turns. Returns nothing if the session is gone, and otherwise its user's
# id or '', its time to live in milliseconds, and its latest turn's id or ''.
_DESCRIBE = """
local meta, queue, turns = unpack(KEYS)
local user, last = unpack(redis.call('HMGET', meta, 'user', 'last'))
if not user then return {} end
local latest = redis.call('LINDEX', queue, -1) or last or redis.call('SRANDMEMBER', turns)
return {user, redis.call('PTTL', meta), latest or ''}
"""


class SessionList(Index):
    name = "sessions"
    _finding = "local index = index_at(1, 0)\nlocal function find_changes() return 0 end\n"

    async def catch_up(self) -> None:
        """Call this after catching up with the crew's turns."""
        progress = scripts.progress_key(self.crew)
        if not await self._redis.do("HGET", progress, "sessions_searched"):
            async for ids in self._search_keys():
                await self.note_changed(*ids)
            await self._redis.do("HSET", progress, "sessions_searched", 1)
        await super().catch_up()

    async def _search_keys(self) -> AsyncIterator[list[str]]:
        """All of the crew's sessions. Of one whose turns have expired, earlier releases kept no list."""
        start, end = keys.sessions_of(self.crew), "}:meta"
        # A cluster sends each SCAN to all of its nodes, and answers with a cursor for each. Those are
        # followed one node at a time. The node None stands for a single server, or for the first request.
        cursors: dict[str | None, int] = {None: 0}
        while cursors:
            node, cursor = cursors.popitem()
            following, names = await self._redis.do("SCAN", cursor, "MATCH", f"{start}*{end}", "COUNT", 2000)
            following = following if isinstance(following, dict) else {None: following}
            cursors |= {one: at for one, at in following.items() if at and node in (None, one)}
            yield [name.removeprefix(start).removesuffix(end) for name in names]

    async def _read(self, ids: Sequence[str]) -> list[Reading]:
        return await asyncio.gather(*map(self._reading, ids, await self._rows(ids)))

    async def _reading(self, item_id: str, old_row: str) -> Reading:
        owner = session_of(self.crew, item_id)
        names = [keys.session(owner) + part for part in ("meta", "queue", "turns")]
        if not (found := await self._redis.lua(_DESCRIBE, names)):
            return Reading()
        user_id, ttl_ms, latest = found
        filed_at = time_and_id(position_in(old_row))[0] if old_row else 0.0
        active_at = max(filed_at, await self._sent_at(owner, latest)) or await self._estimate_last_turn(owner)
        fields = {"user_id": user_id or None, "tenant_id": owner.tenant_id}
        row = row_of(fields, self.facets, position_at(active_at, item_id))
        return Reading(row, ttl_ms / 1000 + 0.001 if ttl_ms >= 0 else None)

    async def _sent_at(self, session: Owner, turn_id: str) -> float:
        """It is 0 if the turn has expired. Its id may then have been used again, in another session."""
        stored = await self._redis.do("HGET", keys.turn(turn_id) + "head", "ticket")
        ticket = Ticket.model_validate_json(stored) if stored else None
        return ticket.created_at if ticket and keys.session(ticket) == keys.session(session) else 0.0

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
