"""What is known of each crew: its plans, its live workers, its turns and its inbox."""

from __future__ import annotations

from collections.abc import Sequence

from steadycrew.core.errors import StateLostError
from steadycrew.core.wire.data import Approval
from steadycrew.core.wire.plan import Plan
from steadycrew.core.wire.stored import CrewInfo, Ticket
from steadycrew.store import keys
from steadycrew.store.connection import NOW, Connection

# Counts a crew's live workers. KEYS: its workers, scored by when their presence runs out.
_WORKERS = NOW + "return redis.call('ZCOUNT', KEYS[1], now, '+inf')"

# Notes when an ended turn's data will expire, and takes its open approvals out of the inbox.
# KEYS: the crew's list of turns, its ended turns scored by expiry, its inbox, the turn's idempotency keys.
# ARGV: the turn's id, its retention in seconds, then the id of each open approval. Returns nothing.
#
# Members of a sorted set can't expire by themselves. So each call also removes a few turns whose data has
# expired, which keeps the list from growing for ever.
_TURN_ENDED = (
    NOW
    + """
local turns, expiring, inbox, once = unpack(KEYS)
local ended_turn, retention = ARGV[1], ARGV[2]
redis.call('ZADD', expiring, now + retention, ended_turn)
redis.call('EXPIRE', once, math.ceil(retention))
for i = 3, #ARGV do redis.call('ZREM', inbox, ARGV[i]) end
for _, turn in ipairs(redis.call('ZRANGEBYSCORE', expiring, '-inf', now, 'LIMIT', 0, 20)) do
  redis.call('ZREM', turns, turn)
  redis.call('ZREM', expiring, turn)
end
"""
)


class Crews:
    def __init__(self, connection: Connection) -> None:
        self._redis = connection
        # By crew and version. A version is the hash of its plan, so an entry can't be stale.
        self._plans: dict[tuple[str, str], Plan] = {}

    async def announce(self, info: CrewInfo) -> None:
        """Publish the crew for clients to find.

        A trial, such as `steadycrew run --scripted`, never replaces what a real worker has published.
        """
        existing = await self.find(info.name) if info.trial else None
        if existing is None or existing.trial:
            await self._redis.do("HSET", keys.REGISTRY, info.name, info.dumps())

    def cache_plan(self, plan: Plan) -> None:
        """Make `self.plan` return this very object for its version, without asking Redis."""
        self._plans[plan.name, plan.version] = plan

    async def all(self) -> dict[str, CrewInfo]:
        stored = await self._redis.do("HGETALL", keys.REGISTRY)
        return {name: CrewInfo.model_validate_json(info) for name, info in sorted(stored.items())}

    async def find(self, name: str) -> CrewInfo | None:
        stored = await self._redis.do("HGET", keys.REGISTRY, name)
        return CrewInfo.model_validate_json(stored) if stored else None

    async def plan(self, crew: str, version: str) -> Plan:
        if (crew, version) not in self._plans:
            stored = await self._redis.do("GET", f"{keys.crew(crew)}plan:{version}")
            if stored is None:
                raise StateLostError(
                    f'Redis no longer holds version {version} of crew "{crew}", which the turn began with.'
                    " Start a worker with that version of the crew's files, then retry the turn."
                )
            self._plans[crew, version] = Plan.model_validate_json(stored)
        return self._plans[crew, version]

    async def workers(self, crew: str) -> int:
        return int(await self._redis.lua(_WORKERS, [keys.crew(crew) + "workers"]))

    async def queue_deletion(self, crew: str, key: str) -> None:
        """Ask for a delete in the crew's own `session.store`. Only a worker has the code to reach that.

        `key` is JSON that names the session or the user.
        """
        await self._redis.do("SADD", keys.crew(crew) + "forget", key)

    async def pending_deletions(self, crew: str) -> list[str]:
        """The keys given to `queue_deletion` that no worker has dealt with yet."""
        return list(await self._redis.do("SMEMBERS", keys.crew(crew) + "forget"))

    async def finish_deletion(self, crew: str, key: str) -> None:
        await self._redis.do("SREM", keys.crew(crew) + "forget", key)

    async def tenants(self, crew: str) -> list[str]:
        return sorted(await self._redis.do("SMEMBERS", keys.crew(crew) + "tenants"))

    async def add_turn(self, ticket: Ticket, *, reopened: bool = False) -> None:
        """List the turn and its tenant. For a turn that was `reopened` by a retry, undo `end_turn` too."""
        prefix, turn = keys.crew(ticket.crew), ticket.turn_id
        commands: list[tuple[object, ...]] = [("ZADD", prefix + "turns", ticket.created_at, turn)]
        if ticket.tenant_id:
            commands.append(("SADD", prefix + "tenants", ticket.tenant_id))
        if reopened:
            commands += [("ZREM", prefix + "expiring", turn), ("PERSIST", f"{prefix}once:{turn}")]
        await self._redis.many(commands)

    async def end_turn(self, ticket: Ticket, retention: float, approvals: Sequence[str]) -> None:
        """Keep the turn listed for `retention` more seconds, and take its `approvals` out of the inbox."""
        parts = ("turns", "expiring", "inbox", f"once:{ticket.turn_id}")
        names = [keys.crew(ticket.crew) + part for part in parts]
        await self._redis.lua(_TURN_ENDED, names, ticket.turn_id, retention, *approvals)

    async def forget_turn(self, crew: str, turn_id: str) -> None:
        prefix = keys.crew(crew)
        removals = [("ZREM", prefix + index, turn_id) for index in ("turns", "expiring")]
        await self._redis.many([*removals, ("DEL", f"{prefix}once:{turn_id}")])

    async def add_to_inbox(self, approval: Approval) -> None:
        await self._redis.do(
            "ZADD", keys.crew(approval.crew) + "inbox", approval.created_at.timestamp(), approval.id
        )

    async def last_asked_at(self, crew: str) -> float:
        """When the newest approval in the inbox was asked for, or 0 if the inbox is empty."""
        newest = await self._redis.do("ZREVRANGE", keys.crew(crew) + "inbox", 0, 0, "WITHSCORES")
        return float(newest[1]) if newest else 0.0

    async def remove_from_inbox(self, crew: str, approval_id: str) -> None:
        await self._redis.do("ZREM", keys.crew(crew) + "inbox", approval_id)
