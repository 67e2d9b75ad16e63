"""A crew's audit log.

The events are in a stream, which only `trim` shortens. Their personal fields are kept apart, in a hash for
each turn, so that deleting a session or a user can remove those and leave the events.
"""

from __future__ import annotations

import json
from collections.abc import Sequence

from steadycrew.core.wire.data import AuditEvent
from steadycrew.core.wire.stored import Ticket
from steadycrew.store import keys
from steadycrew.store.connection import NOW, Connection
from steadycrew.store.index.scripts import INDEX, index_keys
from steadycrew.store.sealing.arguments import Clear, clear
from steadycrew.store.session.turn_index import turn_index_key

_PERSONAL = {"session_id", "user_id", "args", "reason"}

# Defines the Lua function `audit()`, which appends an event unless its idempotency key was used before.
# The script's KEYS must start with `audit_keys`, and its ARGV with `audit_arguments`.
#
# A delete finds the personal fields through the session's turn index. They have no time to live, so from
# now on the index must have none either.
AUDIT = """
local function audit()
  local once, log, personal_fields, turn_index = unpack(KEYS, 1, 4)
  local key, event, personal = unpack(ARGV, 1, 3)
  if key ~= '' and redis.call('HSETNX', once, 'audit:' .. key, 1) == 1 then
    redis.call('HSET', personal_fields, redis.call('XADD', log, '*', 'event', event), personal)
    redis.call('PERSIST', turn_index)
  end
end
"""

# KEYS: the log. ARGV: the ids of events. Returns the lasting fields of each, or '' if it is gone.
_READ = """
local events = {}
for i, id in ipairs(ARGV) do
  local entry = redis.call('XRANGE', KEYS[1], id, id)[1]
  events[i] = entry and entry[2][2] or ''
end
return events
"""

# KEYS: a turn's personal fields, then the log's `index_keys`. Returns the ids of the events that had some.
_STRIP = (
    INDEX
    + """
local ids = redis.call('HKEYS', KEYS[1])
redis.call('DEL', KEYS[1])
for _, id in ipairs(ids) do changed(index_at(2, 0), id) end
return ids
"""
)

# KEYS: the log. ARGV: an age in seconds. Returns the oldest events that are older, as XRANGE does.
_OLDER = (
    NOW
    + "return redis.call('XRANGE', KEYS[1], '-', string.format('%.0f', (now - ARGV[1]) * 1000), 'COUNT', 200)"
)

# Removes events, with their personal fields and their entries in the index.
# KEYS: the log's `index_keys`, the log, then the personal fields of each event's turn. ARGV: the events' ids.
_REMOVE = (
    INDEX
    + """
local index = index_at(1, 0)
for i, id in ipairs(ARGV) do
  redis.call('HDEL', KEYS[4 + i], id)
  redis.call('XDEL', KEYS[4], id)
  redis.call('ZREM', index.due, id)
  file(index, id, '')
end
"""
)


def audit_keys(turn: Ticket | AuditEvent) -> list[str]:
    prefix = keys.crew(turn.crew)
    return [
        f"{prefix}once:{turn.turn_id}",  # The idempotency keys of the turn's audit events and payments.
        f"{prefix}audit",
        f"{prefix}audit:{turn.turn_id}",
        turn_index_key(turn.crew, turn.tenant_id, turn.session_id),
    ]


def audit_arguments(key: str, event: AuditEvent | None) -> tuple[Clear, Clear, str]:
    """The idempotency key, the lasting fields and the personal ones. With no event, nothing is logged."""
    if event is None:
        return Clear(), Clear(), ""
    # If users decide their own approvals, the approver's name is their personal data too.
    personal = _PERSONAL | ({"by"} if event.by and event.by == event.user_id else set())
    return (
        Clear(key),
        Clear(event.model_dump_json(exclude=personal, exclude_defaults=True)),
        event.model_dump_json(include=personal, exclude_defaults=True),
    )


class AuditLog:
    def __init__(self, connection: Connection, crew: str) -> None:
        self._redis = connection
        self._crew = crew
        self._prefix = keys.crew(crew)

    async def add(self, key: str, event: AuditEvent) -> None:
        """`key` is an idempotency key: within a turn, only the first event with that key is kept."""
        await self._redis.lua(AUDIT + "audit()", audit_keys(event), *audit_arguments(key, event))

    async def read(self, ids: Sequence[str]) -> list[AuditEvent | None]:
        stored = await self._redis.lua(_READ, [self._prefix + "audit"], *clear(*ids))
        events = {one: json.loads(text) for one, text in zip(ids, stored, strict=True) if text}
        lookups = [("HGET", f"{self._prefix}audit:{event['turn_id']}", one) for one, event in events.items()]
        for (one, event), personal in zip(events.items(), await self._redis.many(lookups), strict=True):
            event.update(json.loads(personal or "{}"), id=one)
        return [AuditEvent.model_validate(events[one]) if one in events else None for one in ids]

    async def strip(self, turn_id: str) -> list[str]:
        """Remove the personal fields of a turn's events, and return the ids of those that had some."""
        names = [f"{self._prefix}audit:{turn_id}", *index_keys(self._crew, "audit")]
        return list(await self._redis.lua(_STRIP, names))

    async def trim(self, seconds: float) -> None:
        """Remove all of each event that is older than this."""
        log = self._prefix + "audit"
        while old := await self._redis.lua(_OLDER, [log], seconds):
            personal = [f"{log}:{json.loads(event)['turn_id']}" for _, (_, event) in old]
            names = [*index_keys(self._crew, "audit"), log, *personal]
            await self._redis.lua(_REMOVE, names, *(Clear(event_id) for event_id, _ in old))
