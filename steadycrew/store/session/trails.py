"""Which turns a session has had. It outlasts a session that expires, so that a delete still finds them."""

from __future__ import annotations

from steadycrew.core.base import digest
from steadycrew.core.wire.records import Owner, Ticket
from steadycrew.store import keys
from steadycrew.store.connection import Connection

# Longer than Temporal Cloud can keep a history. An audit event, which never expires, lifts it.
_SECONDS = 400 * 86400

_ADD = """
local lasting = redis.call('TTL', KEYS[1]) == -1
redis.call('HSET', KEYS[1], ARGV[1], ARGV[2])
if not lasting then redis.call('EXPIRE', KEYS[1], ARGV[3]) end
"""


def trail_key(crew: str, tenant_id: str | None, session_id: str | None) -> str:
    return f"{keys.crew(crew)}trail:{digest(tenant_id, session_id)}"


class Trail:
    def __init__(self, connection: Connection, owner: Owner) -> None:
        self._redis = connection
        self._key = trail_key(owner.crew, owner.tenant_id, owner.session_id)

    async def add(self, ticket: Ticket) -> None:
        await self._redis.lua(_ADD, [self._key], ticket.turn_id, ticket.user_id or "", _SECONDS)

    async def senders(self) -> dict[str, str | None]:
        """Each turn's user. They can differ, as the id of a session that has expired is free for anyone."""
        return {turn: user or None for turn, user in (await self._redis.do("HGETALL", self._key)).items()}

    async def remove(self, turn_id: str) -> None:
        await self._redis.do("HDEL", self._key, turn_id)
