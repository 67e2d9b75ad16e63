"""An index of the turns that were sent to a session, from which a delete finds them.

A session can expire while its turns' histories in Temporal, and their audit events, remain. The index is
therefore kept with the crew's keys, where it outlasts the session. `worker.trimming` removes a turn once
nothing else is left of it.
"""

from __future__ import annotations

from steadycrew.core.base import digest
from steadycrew.core.wire.stored import Owner, Ticket
from steadycrew.store import keys
from steadycrew.store.connection import Connection
from steadycrew.store.sealing.arguments import clear

# This is longer than Temporal Cloud can keep a history.
TTL_SECONDS = 400 * 86400
# After the key of an index, this names the sessions that were forked from its session.
FORKS = ":forks"

# Adds a turn, and renews the index's time to live.
# KEYS: the index. ARGV: the turn's id, its user's id or '', the time to live in seconds. Returns nothing.
# Audit events may be kept for ever, so writing one removes the index's time to live for good.
_ADD = """
local is_permanent = redis.call('TTL', KEYS[1]) == -1
redis.call('HSET', KEYS[1], ARGV[1], ARGV[2])
if not is_permanent then redis.call('EXPIRE', KEYS[1], ARGV[3]) end
"""


def turn_indexes_of(crew: str) -> str:
    """How the key of each of the crew's turn indexes starts."""
    return keys.crew(crew) + "trail:"


def turn_index_key(crew: str, tenant_id: str | None, session_id: str | None) -> str:
    return turn_indexes_of(crew) + digest(tenant_id, session_id)


class TurnIndex:
    def __init__(self, connection: Connection, owner: Owner) -> None:
        self._redis = connection
        self._key = turn_index_key(owner.crew, owner.tenant_id, owner.session_id)
        self._forks = self._key + FORKS

    async def add(self, ticket: Ticket) -> None:
        await self._redis.lua(_ADD, [self._key], *clear(ticket.turn_id, ticket.user_id or ""), TTL_SECONDS)

    async def add_fork(self, fork: Owner) -> None:
        """List a session that began as a copy of this one, so that it is deleted with it."""
        await self._redis.lua(_ADD, [self._forks], *clear(fork.session_id, fork.user_id or ""), TTL_SECONDS)

    async def forks(self, user_id: str | None) -> list[str]:
        stored = await self._redis.do("HGETALL", self._forks)
        return [session_id for session_id, user in stored.items() if (user or None) == user_id]

    async def remove_fork(self, session_id: str) -> None:
        await self._redis.do("HDEL", self._forks, session_id)

    async def senders(self) -> dict[str, str | None]:
        """The user who sent each turn, by turn id.

        There can be several users, because anyone may reuse the id of a session that has expired.
        """
        stored = await self._redis.do("HGETALL", self._key)
        return {turn_id: user_id or None for turn_id, user_id in stored.items()}

    async def remove(self, turn_id: str) -> None:
        await self._redis.do("HDEL", self._key, turn_id)
