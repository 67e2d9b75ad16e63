"""A crew's open approvals, by when they were asked for."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Sequence

from steadycrew.core.wire.protocol import turn_of
from steadycrew.store import keys
from steadycrew.store.crew.crews import Crews
from steadycrew.store.index import scripts
from steadycrew.store.index.entries import position_at, row_of
from steadycrew.store.index.index import Index, Reading
from steadycrew.store.turn.approvals import Approvals
from steadycrew.store.turn.head import TurnData

# An approval is put in the inbox a moment before it is stored with its turn. So one that is missing counts
# as a leftover, and is removed, only once it is this old and its turn is over. An outage can hold a worker
# up between the two writes for any length of time.
_LEFTOVER_SECONDS = 120


class InboxList(Index):
    name = "inbox"
    facets = ("kind", "tool")
    _finding = (
        scripts.FOLLOW
        + "local index = index_at(1, 1)\nlocal function find_changes(count) return follow(index, count) end\n"
    )

    async def _read(self, ids: Sequence[str]) -> list[Reading]:
        times = await self._redis.do("ZMSCORE", keys.crew(self.crew) + "inbox", *ids)
        return await asyncio.gather(*map(self._reading, ids, times))

    async def _reading(self, approval_id: str, asked_at: float | None) -> Reading:
        if asked_at is None:
            return Reading()
        pending, _ = await Approvals(self._redis, turn_of(approval_id)).find(approval_id)
        if pending is None:
            if await self._is_leftover(approval_id, float(asked_at)):
                await Crews(self._redis).remove_from_inbox(self.crew, approval_id)
            return Reading(again_in=0)
        names = {"turn_id", "session_id", "user_id", "tenant_id", *self.facets}
        fields = pending.approval.model_dump(include=names)
        return Reading(row_of(fields, self.facets, position_at(float(asked_at), approval_id)))

    async def _is_leftover(self, approval_id: str, asked_at: float) -> bool:
        if time.time() - asked_at <= _LEFTOVER_SECONDS:
            return False
        head = await TurnData(self._redis, turn_of(approval_id)).find()
        return head is None or head.ended
