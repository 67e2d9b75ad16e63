"""A crew's turns, by when they were sent."""

from __future__ import annotations

import asyncio
import json
import math
from collections.abc import AsyncIterator, Sequence

from steadycrew.core.wire.data import ENDED
from steadycrew.core.wire.stored import Ticket
from steadycrew.store import keys
from steadycrew.store.index import scripts
from steadycrew.store.index.entries import Span, Wanted, position_at, row_of, session_item
from steadycrew.store.index.index import Index, Reading, Search, merged
from steadycrew.store.turn.approvals import Approvals
from steadycrew.store.turn.waits import PostedWaits

OPEN = ("queued", "running", "waiting")


def sent_between(since: float | None, until: float | None) -> Span:
    return Span(position_at(since or 0), position_at(math.nextafter(until or math.inf, math.inf)))


class TurnList(Index):
    name = "turns"
    facets = ("status", "error")
    _finding = (
        scripts.SWEEP
        + scripts.FOLLOW
        + """
local index = index_at(1, 2)
local function find_changes(count) return sweep(index, count) + follow(index, count) end
"""
    )

    async def _read(self, ids: Sequence[str]) -> list[Reading]:
        prefix = keys.crew(self.crew)
        sent, expiring, *heads = await self._redis.many(
            [
                ("ZMSCORE", prefix + "turns", *ids),
                ("ZMSCORE", prefix + "expiring", *ids),
                *(("HMGET", keys.turn(turn_id) + "head", "ticket", "status", "error") for turn_id in ids),
            ]
        )
        return await asyncio.gather(*map(self._reading, sent, expiring, heads))

    async def _reading(self, sent: float | None, expires: float | None, head: list[str]) -> Reading:
        stored_ticket, status, error = head
        ticket = Ticket.model_validate_json(stored_ticket) if stored_ticket else None
        # The turn may have expired, and its id may since have been used in another crew.
        if sent is None or ticket is None or ticket.crew != self.crew:
            return Reading()
        if status not in ENDED and await self._is_waiting(ticket.turn_id):
            status = "waiting"
        fields = ticket.model_dump(include={"session_id", "user_id", "tenant_id"})
        fields |= {"status": status, "error": json.loads(error)["type"] if error else None}
        # A commit notes the change just before it ends the turn, which is its last write.
        is_ending = expires is not None and status not in ENDED
        row = row_of(fields, self.facets, position_at(float(sent), ticket.turn_id))
        return Reading(row, 0 if is_ending else None, session_item(ticket))

    async def _is_waiting(self, turn_id: str) -> bool:
        approvals, waits = Approvals(self._redis, turn_id), PostedWaits(self._redis, turn_id)
        return bool(await approvals.undecided() or await waits.all(only_open=True))

    async def open_turns(self, owners: Wanted, span: Span, batch_size: int) -> AsyncIterator[list[str]]:
        """The ids of the turns that are filed as not having ended, newest first."""
        search = Search(self, {**owners, "status": OPEN}, span)
        async for batch in merged([search], None, batch_size, newest_first=True):
            yield [hit.id for hit in batch]

    async def verify(self, ids: Sequence[str]) -> None:
        """Refile those of the turns that have changed without notice. If none has, nothing is written."""
        rows, readings = await asyncio.gather(self._rows(ids), self._read(ids))
        await self.refile([one for one, row, now in zip(ids, rows, readings, strict=True) if row != now.row])

    async def forced_endings_seen_until(self) -> float:
        """The workflows that Temporal closed by force before this time have had their turns committed."""
        return float(await self._redis.do("HGET", scripts.progress_key(self.crew), "forced_endings") or 0)

    async def note_forced_endings_seen(self, until: float) -> None:
        await self._redis.do("HSET", scripts.progress_key(self.crew), "forced_endings", until)
