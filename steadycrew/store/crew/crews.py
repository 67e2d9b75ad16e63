"""What is known of each crew: its plans, its live workers, its turns and its inbox."""

from __future__ import annotations

import time
from collections.abc import AsyncIterator, Sequence
from typing import Literal

from steadycrew.core.errors import StateLostError, UsageError
from steadycrew.core.wire.data import Approval
from steadycrew.core.wire.plan import Plan
from steadycrew.core.wire.records import CrewInfo, Ticket
from steadycrew.store import keys
from steadycrew.store.connection import NOW, Connection

_WORKERS = NOW + "return redis.call('ZCOUNT', KEYS[1], now, '+inf')"

# Each ending also clears a few turns whose data has expired, so the index stays as small as the data.
_TURN_ENDED = (
    NOW
    + """
redis.call('ZADD', KEYS[2], now + ARGV[2], ARGV[1])
redis.call('EXPIRE', KEYS[4], math.ceil(ARGV[2]))
for i = 3, #ARGV do redis.call('ZREM', KEYS[3], ARGV[i]) end
for _, turn in ipairs(redis.call('ZRANGEBYSCORE', KEYS[2], '-inf', now, 'LIMIT', 0, 20)) do
  redis.call('ZREM', KEYS[1], turn)
  redis.call('ZREM', KEYS[2], turn)
end
"""
)

Index = Literal["turns", "inbox"]
_SCAN = 200


class Crews:
    def __init__(self, connection: Connection) -> None:
        self._redis = connection
        self._plans: dict[tuple[str, str], Plan] = {}

    async def announce(self, info: CrewInfo) -> None:
        """Tell clients of the crew. A trial never takes the place of what a real worker announced."""
        standing = await self.find(info.name) if info.trial else None
        if standing is None or standing.trial:
            await self._redis.do("HSET", keys.REGISTRY, info.name, info.dumps())

    def keep_at_hand(self, plan: Plan) -> None:
        """Have `plan` answer with this very object, and with no request."""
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

    async def order_forgetting(self, crew: str, key: str) -> None:
        """Leave word for a worker, which has the code to reach a user's own store."""
        await self._redis.do("SADD", keys.crew(crew) + "forget", key)

    async def to_forget(self, crew: str) -> list[str]:
        return list(await self._redis.do("SMEMBERS", keys.crew(crew) + "forget"))

    async def forgotten(self, crew: str, key: str) -> None:
        await self._redis.do("SREM", keys.crew(crew) + "forget", key)

    async def tenants(self, crew: str) -> list[str]:
        return sorted(await self._redis.do("SMEMBERS", keys.crew(crew) + "tenants"))

    async def add_turn(self, ticket: Ticket, *, reopened: bool = False) -> None:
        prefix, turn = keys.crew(ticket.crew), ticket.turn_id
        commands: list[tuple[object, ...]] = [("ZADD", prefix + "turns", ticket.created_at, turn)]
        if ticket.tenant_id:
            commands.append(("SADD", prefix + "tenants", ticket.tenant_id))
        if reopened:
            commands += [("ZREM", prefix + "expiring", turn), ("PERSIST", f"{prefix}once:{turn}")]
        await self._redis.many(commands)

    async def end_turn(self, ticket: Ticket, retention: float, approvals: Sequence[str]) -> None:
        parts = ("turns", "expiring", "inbox", f"once:{ticket.turn_id}")
        names = [keys.crew(ticket.crew) + part for part in parts]
        await self._redis.lua(_TURN_ENDED, names, ticket.turn_id, retention, *approvals)

    async def forget_turn(self, crew: str, turn_id: str) -> None:
        prefix = keys.crew(crew)
        removals = [("ZREM", prefix + index, turn_id) for index in ("turns", "expiring")]
        await self._redis.many([*removals, ("DEL", f"{prefix}once:{turn_id}")])

    async def post(self, approval: Approval) -> None:
        await self._redis.do(
            "ZADD", keys.crew(approval.crew) + "inbox", approval.created_at.timestamp(), approval.id
        )

    async def last_posted_at(self, crew: str) -> float:
        """When the newest approval in the inbox was asked for, or 0 if the inbox is empty."""
        newest = await self._redis.do("ZREVRANGE", keys.crew(crew) + "inbox", 0, 0, "WITHSCORES")
        return float(newest[1]) if newest else 0.0

    async def unpost(self, crew: str, approval_id: str) -> None:
        await self._redis.do("ZREM", keys.crew(crew) + "inbox", approval_id)

    async def scan(
        self,
        index: Index,
        crews: Sequence[str],
        cursor: str | None,
        *,
        batch: int = _SCAN,
        since: float = 0.0,
        until: float | None = None,
    ) -> AsyncIterator[list[tuple[str, str, str]]]:
        """Batches of (cursor, crew, id) across `crews`: turns newest first, approvals oldest first."""
        sign = -1 if index == "turns" else 1
        position = _parse_cursor(cursor)
        command = "ZREVRANGEBYSCORE" if sign < 0 else "ZRANGEBYSCORE"
        start, stop = (until or time.time() + 86400, since) if sign < 0 else (since, until or "+inf")
        size = batch
        while True:
            bounds = (position[0] if position else start, stop, "WITHSCORES", "LIMIT", 0, size + 1)
            answers = await self._redis.many([(command, keys.crew(crew) + index, *bounds) for crew in crews])
            found = [
                (float(score), member, crew)
                for crew, answer in zip(crews, answers, strict=True)
                for member, score in zip(answer[::2], answer[1::2], strict=True)
            ]
            found.sort(reverse=sign < 0)
            more = len(found) > size
            fresh = [
                entry
                for entry in found[: size + 1]
                if position is None or (entry[:2] < position if sign < 0 else entry[:2] > position)
            ]
            if fresh:
                position = fresh[-1][:2]
                yield [(f"{score!r}:{member}", crew, member) for score, member, crew in fresh]
            if not more:
                return
            size = batch if fresh else 2 * size  # A whole batch had the same time.


def _parse_cursor(cursor: str | None) -> tuple[float, str] | None:
    if cursor is None:
        return None
    score, _, member = cursor.partition(":")
    if not member or not score.replace(".", "", 1).isdecimal():
        raise UsageError(f"{cursor!r:.80} is no cursor. Pass the `next_cursor` of the page before.")
    return float(score), member
