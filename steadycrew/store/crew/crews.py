"""What is known of each crew: its plans, its live workers, its turns and its inbox."""

from __future__ import annotations

import secrets
from collections.abc import Sequence

from steadycrew.core.errors import StateLostError
from steadycrew.core.wire.data import Approval
from steadycrew.core.wire.plan import Plan
from steadycrew.core.wire.protocol import turn_of
from steadycrew.core.wire.stored import CrewInfo, Ticket
from steadycrew.store import keys
from steadycrew.store.connection import NOW, Connection
from steadycrew.store.index.entries import session_item
from steadycrew.store.index.scripts import INDEX, SWEEP, index_keys
from steadycrew.store.sealing.arguments import Clear, clear

# Counts a crew's live workers. KEYS: its workers, scored by when their presence runs out.
_WORKERS = NOW + "return redis.call('ZCOUNT', KEYS[1], now, '+inf')"

# The start of each script that changes a crew's turns or its inbox. They return nothing.
# KEYS: the `index_keys` of the turns, the inbox and the sessions, the crew's tenants, those that are
# watched, the turn's idempotency keys. ARGV: the turn's id, and then those that the script names.
_LISTS = (
    INDEX
    + """
local turn_index, inbox_index, session_index = index_at(1, 2), index_at(8, 1), index_at(13, 0)
local tenants, watched_tenants, once = unpack(KEYS, 16)
-- The turns by when they were sent, the ended ones by when they expire, and the open approvals.
local turns, expiring, inbox = KEYS[4], KEYS[6], KEYS[11]
local turn = ARGV[1]
"""
)

_ADD_TURN = (
    _LISTS
    + """
local session, created_at, tenant, reopened = unpack(ARGV, 2)
redis.call('ZADD', turns, created_at, turn)
if tenant ~= '' then
  redis.call('SADD', tenants, tenant)
  redis.call('SREM', watched_tenants, tenant)
end
if reopened == '1' then
  redis.call('ZREM', expiring, turn)
  redis.call('PERSIST', once)
end
changed(session_index, session)
changed(turn_index, turn)
"""
)

# Notes when an ended turn's data will expire, and takes its open approvals out of the inbox. It also removes
# a few turns whose data has expired.
# ARGV: the session's id in its index, the retention in seconds, then the id of each open approval.
_END_TURN = (
    _LISTS
    + SWEEP
    + """
local session, retention = unpack(ARGV, 2, 3)
if redis.call('ZSCORE', turns, turn) then changed(session_index, session) end
redis.call('ZADD', expiring, now + retention, turn)
redis.call('EXPIRE', once, math.ceil(retention))
changed(turn_index, turn)
for i = 4, #ARGV do
  redis.call('ZREM', inbox, ARGV[i])
  changed(inbox_index, ARGV[i])
end
sweep(turn_index, 20)
"""
)

_FORGET_TURN = (
    _LISTS
    + """
redis.call('ZREM', turns, turn)
redis.call('ZREM', expiring, turn)
redis.call('DEL', once)
changed(turn_index, turn)
"""
)

# ARGV: the approval's id, and when it was asked for, or '' to take it out of the inbox.
_SET_IN_INBOX = (
    _LISTS
    + """
local approval, asked_at = unpack(ARGV, 2)
if asked_at == '' then
  redis.call('ZREM', inbox, approval)
else
  redis.call('ZADD', inbox, asked_at, approval)
end
changed(inbox_index, approval)
changed(turn_index, turn)
"""
)

# Two sets: the crew's tenants, and those that have sent no turn since a watch began, with that watch's token.
_TENANTS = ("tenants", "tenants:watched")

# Begins a watch, and ends any other. KEYS: _TENANTS. ARGV: the token.
# The DEL comes first, so that a full Redis doesn't refuse the script.
_WATCH_TENANTS = """
redis.call('DEL', KEYS[2])
if redis.call('SUNIONSTORE', KEYS[2], KEYS[1]) > 0 then redis.call('SADD', KEYS[2], ARGV[1]) end
"""

# Ends a watch, and removes those of the tenants that have sent no turn during it.
# KEYS: _TENANTS. ARGV: the token, then the tenants.
_FORGET_TENANTS = """
if redis.call('SISMEMBER', KEYS[2], ARGV[1]) == 0 then return end
for i = 2, #ARGV do
  if redis.call('SISMEMBER', KEYS[2], ARGV[i]) == 1 then redis.call('SREM', KEYS[1], ARGV[i]) end
end
redis.call('DEL', KEYS[2])
"""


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
            await self._redis.do("HSET", keys.REGISTRY, info.name, Clear(info.dumps()))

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

    async def has_plan(self, crew: str, version: str) -> bool:
        """This asks Redis, since the cache still has a version that has been trimmed."""
        return bool(await self._redis.do("EXISTS", f"{keys.crew(crew)}plan:{version}"))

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

    async def add_tenants(self, crew: str, tenants: Sequence[str]) -> None:
        if tenants:
            await self._redis.do("SADD", keys.crew(crew) + "tenants", *tenants)

    async def watch_tenants(self, crew: str) -> str:
        """Call this before finding out which tenants have nothing left. The token is no valid id."""
        token = f"\n{secrets.token_hex(8)}"
        await self._redis.lua(_WATCH_TENANTS, [keys.crew(crew) + part for part in _TENANTS], Clear(token))
        return token

    async def forget_tenants(self, crew: str, token: str, tenants: Sequence[str]) -> None:
        """Any that has sent a turn since `watch_tenants` gave the token stays."""
        names = [keys.crew(crew) + part for part in _TENANTS]
        await self._redis.lua(_FORGET_TENANTS, names, *clear(token, *tenants))

    async def add_turn(self, ticket: Ticket, *, reopened: bool = False) -> None:
        """List the turn and its tenant. For a turn that was `reopened` by a retry, undo `end_turn` too."""
        arguments = (session_item(ticket), ticket.created_at, ticket.tenant_id or "", int(reopened))
        await self._change_lists(_ADD_TURN, ticket.crew, ticket.turn_id, *arguments)

    async def end_turn(self, ticket: Ticket, retention: float, approvals: Sequence[str]) -> None:
        """Keep the turn listed for `retention` more seconds, and take its `approvals` out of the inbox."""
        arguments = (session_item(ticket), retention, *approvals)
        await self._change_lists(_END_TURN, ticket.crew, ticket.turn_id, *arguments)

    async def forget_turn(self, crew: str, turn_id: str) -> None:
        await self._change_lists(_FORGET_TURN, crew, turn_id)

    async def add_to_inbox(self, approval: Approval) -> None:
        asked_at = approval.created_at.timestamp()
        await self._change_lists(_SET_IN_INBOX, approval.crew, approval.turn_id, approval.id, asked_at)

    async def last_asked_at(self, crew: str) -> float:
        """When the newest approval in the inbox was asked for, or 0 if the inbox is empty."""
        newest = await self._redis.do("ZREVRANGE", keys.crew(crew) + "inbox", 0, 0, "WITHSCORES")
        return float(newest[1]) if newest else 0.0

    async def remove_from_inbox(self, crew: str, approval_id: str) -> None:
        await self._change_lists(_SET_IN_INBOX, crew, turn_of(approval_id), approval_id, "")

    async def _change_lists(self, script: str, crew: str, turn_id: str, *arguments: object) -> None:
        others = [keys.crew(crew) + part for part in (*_TENANTS, f"once:{turn_id}")]
        names = [
            *index_keys(crew, "turns"),
            *index_keys(crew, "inbox"),
            *index_keys(crew, "sessions"),
            *others,
        ]
        await self._redis.lua(script, names, *clear(turn_id, *arguments))
