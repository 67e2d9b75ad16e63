"""A turn's events, in a Redis stream."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from typing import NamedTuple

from steadycrew.core.errors import UsageError
from steadycrew.core.wire.data import Event
from steadycrew.store import keys
from steadycrew.store.connection import Connection

# Expects the head, the stream and the hash of what was seen as the first three keys.
APPEND = """
local function append(events)
  local status = redis.call('HGET', KEYS[1], 'status')
  if status ~= 'running' and status ~= 'queued' then return end
  for _, event in ipairs(events) do
    if tonumber(redis.call('HGET', KEYS[3], event[1]) or 0) < event[2] then
      redis.call('HSET', KEYS[3], event[1], event[2])
      redis.call('XADD', KEYS[2], '*', 'event', event[3])
    end
  end
end
"""
_APPEND_ONLY = APPEND + "append(cjson.decode(ARGV[1]))"


class Emission(NamedTuple):
    """An event that is published once, however often it is sent. Under one `key`, `number` must rise."""

    key: str
    event: Event
    number: int = 1


def encoded(emissions: Sequence[Emission]) -> list[tuple[str, int, str]]:
    return [(f"{event.step}#{key}", number, event.dumps()) for key, event, number in emissions]


class EventStream:
    def __init__(self, connection: Connection, turn_id: str) -> None:
        self._redis = connection
        self._turn = turn_id
        self._keys = [keys.turn(turn_id) + part for part in ("head", "events", "seen")]

    async def publish(self, emissions: Sequence[Emission]) -> None:
        if emissions:
            await self._redis.lua(_APPEND_ONLY, self._keys, json.dumps(encoded(emissions)))

    async def read(self, after: str, seconds: float) -> list[Event]:
        """The events past `after`, waiting up to `seconds` for one. Hold `Connection.reading` meanwhile."""
        if not re.fullmatch(r"\d{1,19}(-\d{1,19})?", after):
            raise UsageError(f"{after!r:.80} is no event id. Pass the `id` of the last event that you saw.")
        return [
            Event.model_validate({**json.loads(fields["event"]), "id": entry, "turn_id": self._turn})
            for entry, fields in await self._redis.wait_for_entries(self._keys[1], after, seconds)
        ]
