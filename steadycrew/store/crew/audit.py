"""A crew's audit log. Personal fields are kept apart, by turn, so that they can be deleted."""

from __future__ import annotations

import json
import re
from collections.abc import AsyncIterator

from steadycrew.core.errors import UsageError
from steadycrew.core.wire.data import AuditEvent
from steadycrew.core.wire.records import Ticket
from steadycrew.store import keys
from steadycrew.store.connection import Connection
from steadycrew.store.session.trails import trail_key

_PERSONAL = {"session_id", "user_id", "args", "reason"}
_BATCH = 500

# Expects the keys of `audit_keys` first, and the arguments of `audit_arguments` first.
AUDIT = """
local function audit()
  if ARGV[1] ~= '' and redis.call('HSETNX', KEYS[1], 'audit:' .. ARGV[1], 1) == 1 then
    redis.call('HSET', KEYS[3], redis.call('XADD', KEYS[2], '*', 'event', ARGV[2]), ARGV[3])
    redis.call('PERSIST', KEYS[4])
  end
end
"""


def audit_keys(turn: Ticket | AuditEvent) -> list[str]:
    """The last is the session's trail, which has to last as long as the personal fields do."""
    parts = (f"once:{turn.turn_id}", "audit", f"audit:{turn.turn_id}")
    trail = trail_key(turn.crew, turn.tenant_id, turn.session_id)
    return [*(keys.crew(turn.crew) + part for part in parts), trail]


def audit_arguments(key: str, event: AuditEvent | None) -> tuple[str, str, str]:
    if event is None:
        return "", "", ""
    # An approver who is also the user is personal data of that user.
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
        """Within a turn, only the first event under `key` is kept."""
        await self._redis.lua(AUDIT + "audit()", audit_keys(event), *audit_arguments(key, event))

    async def scan(self, cursor: str | None, since: float = 0.0) -> AsyncIterator[AuditEvent]:
        """Oldest first."""
        if cursor is not None and not re.fullmatch(r"\d{1,19}-\d{1,19}", cursor):
            raise UsageError(f"{cursor!r:.80} is no cursor. Pass the `next_cursor` of the page before.")
        start = f"({cursor}" if cursor else str(max(0, int(since * 1000) - 60_000))
        while entries := await self._redis.do("XRANGE", self._prefix + "audit", start, "+", "COUNT", _BATCH):
            events = [{**json.loads(fields["event"]), "id": entry} for entry, fields in entries]
            lookups = [("HGET", f"{self._prefix}audit:{event['turn_id']}", event["id"]) for event in events]
            for event, personal in zip(events, await self._redis.many(lookups), strict=True):
                yield AuditEvent.model_validate(event | json.loads(personal or "{}"))
            start = f"({entries[-1][0]}"

    async def strip(self, turn_id: str) -> int:
        """Remove the personal fields of a turn's events, and count the events."""
        key = f"{self._prefix}audit:{turn_id}"
        count, _ = await self._redis.many([("HLEN", key), ("DEL", key)])
        return int(count)
