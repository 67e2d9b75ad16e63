"""A turn's waits for outside events and its sleeps, and how each ended."""

from __future__ import annotations

from steadycrew.core.wire.data import Event
from steadycrew.core.wire.waits import PostedWait, WaitEnd
from steadycrew.store import keys
from steadycrew.store.connection import Connection
from steadycrew.store.sealing.arguments import Clear
from steadycrew.store.turn.approvals import HOLD, set_once
from steadycrew.store.turn.leases import Lease

# The prefixes of their fields in the turn's hash of approvals. Each is followed by a wait's id.
_POSTED, _ENDED = "waiting:", "waited:"
# Followed by an `event_id`. The value was delivered, and no worker has given it to its waits yet.
_HELD = "delivered:"


class PostedWaits:
    def __init__(self, connection: Connection, turn_id: str) -> None:
        self._redis = connection
        self._hash = keys.turn(turn_id) + "approvals"

    async def post(self, lease: Lease, posted: PostedWait) -> None:
        event = Event(type="wait", agent=posted.agent, step=posted.step, wait=posted.wait)
        await set_once(self._redis, lease, _POSTED + posted.id, posted, event)

    async def end(self, lease: Lease, posted: PostedWait, end: WaitEnd) -> WaitEnd:
        """Store how the wait ended, and publish that. If it had ended already, return that earlier end."""
        event = Event(
            type="wait_ended", agent=posted.agent, step=posted.step, wait=posted.wait, decision=end.how
        )
        return WaitEnd.model_validate_json(await set_once(self._redis, lease, _ENDED + posted.id, end, event))

    async def hold(self, event: str, end: WaitEnd) -> None:
        """Keep a delivery for as long as the turn, however long it takes until a worker is there."""
        await self._redis.lua(HOLD, [self._hash], Clear(_HELD + event), end)

    async def held(self, event: str) -> WaitEnd | None:
        stored = await self._redis.do("HGET", self._hash, _HELD + event)
        return WaitEnd.model_validate_json(stored) if stored else None

    async def drop_held(self, event: str) -> None:
        await self._redis.do("HDEL", self._hash, _HELD + event)

    async def find(self, wait_id: str) -> tuple[PostedWait | None, WaitEnd | None]:
        posted, end = await self._redis.do("HMGET", self._hash, _POSTED + wait_id, _ENDED + wait_id)
        return (
            PostedWait.model_validate_json(posted) if posted else None,
            WaitEnd.model_validate_json(end) if end else None,
        )

    async def on_key(self, key: str) -> list[WaitEnd | None]:
        """How each wait for the event has ended, or None for one that hasn't."""
        return [
            WaitEnd.model_validate_json(end) if end else None
            for posted, end in await self._with_ends()
            if posted.wait.key == key
        ]

    async def all(self, *, only_open: bool = False) -> list[PostedWait]:
        return [posted for posted, end in await self._with_ends() if not (only_open and end)]

    async def _with_ends(self) -> list[tuple[PostedWait, str | None]]:
        """Each wait, with its end as it is stored. Those that expire first come first."""
        stored = await self._redis.do("HGETALL", self._hash)
        found = [
            PostedWait.model_validate_json(text) for name, text in stored.items() if name.startswith(_POSTED)
        ]
        found.sort(key=lambda posted: posted.wait.expires_at)
        return [(posted, stored.get(_ENDED + posted.id)) for posted in found]
