"""The values that were delivered to a crew, and the turns that wait for one.

A turn joins a key's waiters and reads its value in one script, and a delivery stores the value and reads the
waiters in another. So whichever comes second finds the first.
"""

from __future__ import annotations

import json
import secrets
from typing import Any, NamedTuple

from steadycrew.core.base import Frozen, digest
from steadycrew.store import keys
from steadycrew.store.connection import NOW, Connection
from steadycrew.store.sealing.arguments import Clear

# KEYS: the value, its waiters. ARGV: the turn's id, the time until which it may want the value.
# Returns the value if there is one, and otherwise lists the turn.
_JOIN = (
    NOW
    + """
local value = redis.call('GET', KEYS[1])
if value then return value end
redis.call('ZREMRANGEBYSCORE', KEYS[2], '-inf', now)
redis.call('ZADD', KEYS[2], 'GT', ARGV[2], ARGV[1])
redis.call('EXPIREAT', KEYS[2], math.ceil(redis.call('ZRANGE', KEYS[2], -1, -1, 'WITHSCORES')[2]))
"""
)

# Stores a key's first value. If turns wait for it, the key is noted as one that has yet to be passed on.
# KEYS: the value, its waiters, the keys to pass on. ARGV: the value, its lifetime in milliseconds, the key.
# Returns the value that stands.
_DELIVER = (
    NOW
    + """
if redis.call('SET', KEYS[1], ARGV[1], 'NX', 'PX', ARGV[2]) and redis.call('EXISTS', KEYS[2]) == 1 then
  redis.call('ZADD', KEYS[3], now, ARGV[3])
end
return redis.call('GET', KEYS[1])
"""
)

# KEYS: the keys to pass on. ARGV: an age in seconds. Returns some of those that are older.
_OVERDUE = NOW + "return redis.call('ZRANGEBYSCORE', KEYS[1], '-inf', now - ARGV[1], 'LIMIT', 0, 100)"


class EventKey(NamedTuple):
    """Names one event within a crew."""

    tenant_id: str | None
    key: str


class Kept(Frozen):
    value: Any = None
    # By this a sender tells its own delivery from an earlier one of the same value.
    request_id: str


class Deliveries:
    def __init__(self, connection: Connection, crew: str) -> None:
        self._redis = connection
        self._prefix = keys.crew(crew)
        self._to_pass_on = self._prefix + "deliveries:unsent"

    def _value(self, event: EventKey) -> str:
        return f"{self._prefix}delivery:{digest(*event, length=32)}"

    def _waiters(self, event: EventKey) -> str:
        return f"{self._value(event)}:waiters"

    async def join(self, event: EventKey, turn_id: str, until: float) -> Kept | None:
        """Return the event's delivery. If there is none yet, have a later one passed on to the turn."""
        kept = await self._redis.lua(_JOIN, [self._value(event), self._waiters(event)], Clear(turn_id), until)
        return Kept.model_validate_json(kept) if kept else None

    async def leave(self, event: EventKey, turn_id: str) -> None:
        await self._redis.do("ZREM", self._waiters(event), turn_id)

    async def waiters(self, event: EventKey) -> list[str]:
        return list(await self._redis.do("ZRANGE", self._waiters(event), 0, -1))

    async def add(self, event: EventKey, value: Any, retention: float) -> tuple[Kept, bool]:
        """Returns the delivery that stands, and whether it is this one."""
        ours = Kept(value=value, request_id=secrets.token_hex(8))
        names = [self._value(event), self._waiters(event), self._to_pass_on]
        lifetime = max(1, int(retention * 1000))
        kept = Kept.model_validate_json(
            await self._redis.lua(_DELIVER, names, ours, lifetime, Clear(json.dumps(event)))
        )
        return kept, kept.request_id == ours.request_id

    async def find(self, event: EventKey) -> Kept | None:
        kept = await self._redis.do("GET", self._value(event))
        return Kept.model_validate_json(kept) if kept else None

    async def overdue(self, seconds: float) -> list[EventKey]:
        """Events that were delivered over `seconds` ago, and that some waiter may not have been told of."""
        return [
            EventKey(*json.loads(one)) for one in await self._redis.lua(_OVERDUE, [self._to_pass_on], seconds)
        ]

    async def mark_passed_on(self, event: EventKey) -> None:
        await self._redis.do("ZREM", self._to_pass_on, json.dumps(event))
