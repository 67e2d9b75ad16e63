"""A crew's audit log.

The events are in a stream that never expires. Their personal fields are kept apart, in a hash for each turn,
so that deleting a session or a user can remove those and leave the events.
"""

from __future__ import annotations

import json
import re
from collections.abc import AsyncIterator

from steadycrew.core.errors import UsageError
from steadycrew.core.wire.data import AuditEvent
from steadycrew.core.wire.stored import Ticket
from steadycrew.store import keys
from steadycrew.store.connection import Connection
from steadycrew.store.session.turn_index import turn_index_key

_PERSONAL = {"session_id", "user_id", "args", "reason"}
_BATCH = 500
# An entry's id has the time by Redis's clock, and its event the time by a worker's. They may differ.
_CLOCK_SKEW_MS = 60_000

# Defines the Lua function `audit()`, which appends an event unless its idempotency key was used before.
# The script's KEYS must start with `audit_keys`, and its ARGV with `audit_arguments`.
#
# A delete finds the personal fields through the session's turn index. They never expire, so from now on
# the index must not expire either.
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


def audit_keys(turn: Ticket | AuditEvent) -> list[str]:
    prefix = keys.crew(turn.crew)
    return [
        f"{prefix}once:{turn.turn_id}",  # The idempotency keys of the turn's audit events and payments.
        f"{prefix}audit",
        f"{prefix}audit:{turn.turn_id}",
        turn_index_key(turn.crew, turn.tenant_id, turn.session_id),
    ]


def audit_arguments(key: str, event: AuditEvent | None) -> tuple[str, str, str]:
    """The idempotency key, the lasting fields and the personal ones. With no event, nothing is logged."""
    if event is None:
        return "", "", ""
    # If users decide their own approvals, the approver's name is their personal data too.
    personal = _PERSONAL | ({"by"} if event.by and event.by == event.user_id else set())
    return (
        key,
        event.model_dump_json(exclude=personal, exclude_defaults=True),
        event.model_dump_json(include=personal, exclude_defaults=True),
    )


class AuditLog:
    def __init__(self, connection: Connection, crew: str) -> None:
        self._redis = connection
        self._prefix = keys.crew(crew)

    async def add(self, key: str, event: AuditEvent) -> None:
        """`key` is an idempotency key: within a turn, only the first event with that key is kept."""
        await self._redis.lua(AUDIT + "audit()", audit_keys(event), *audit_arguments(key, event))

    async def scan(
        self, cursor: str | None, since: float = 0.0, *, newest_first: bool = False
    ) -> AsyncIterator[AuditEvent]:
        """The events after `cursor`. Some may be a little older than `since`."""
        if cursor is not None and not re.fullmatch(r"\d{1,19}-\d{1,19}", cursor):
            raise UsageError(f"{cursor!r:.80} is no cursor. Pass the `next_cursor` of the page before.")
        oldest = str(max(0, int(since * 1000) - _CLOCK_SKEW_MS))
        command, start, stop = ("XREVRANGE", "+", oldest) if newest_first else ("XRANGE", oldest, "+")
        start = f"({cursor}" if cursor else start
        while entries := await self._redis.do(command, self._prefix + "audit", start, stop, "COUNT", _BATCH):
            events = [{**json.loads(fields["event"]), "id": entry} for entry, fields in entries]
            lookups = [("HGET", f"{self._prefix}audit:{event['turn_id']}", event["id"]) for event in events]
            for event, personal in zip(events, await self._redis.many(lookups), strict=True):
                yield AuditEvent.model_validate(event | json.loads(personal or "{}"))
            start = f"({entries[-1][0]}"

    async def strip(self, turn_id: str) -> int:
        """Remove the personal fields of a turn's events, and return how many events had some."""
        key = f"{self._prefix}audit:{turn_id}"
        count, _ = await self._redis.many([("HLEN", key), ("DEL", key)])
        return int(count)
