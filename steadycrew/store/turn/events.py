"""A turn's events, in a Redis stream."""

from __future__ import annotations

import json
import re
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from steadycrew.core.errors import UsageError
from steadycrew.core.wire.data import Event
from steadycrew.store import keys
from steadycrew.store.connection import Connection
from steadycrew.store.sealing.arguments import Clear
from steadycrew.store.streams.readers import PAGE, page_after

# Defines the Lua function `append(events)`, which publishes a list in the form that `encoded` makes.
# The script's first three KEYS must be the turn's head, events and seen.
# It skips an event that was published before, so a retried step shows nothing twice. It publishes nothing
# once the turn has ended, so that `done` is always the last event.
# The PUBLISH is the notice that wakes readers. They also poll, so it does no harm if a host refuses it.
APPEND = """
local function append(events)
  local status = redis.call('HGET', KEYS[1], 'status')
  if status ~= 'running' and status ~= 'queued' then return end
  local has_grown = false
  for _, event in ipairs(events) do
    if tonumber(redis.call('HGET', KEYS[3], event[1]) or 0) < event[2] then
      redis.call('HSET', KEYS[3], event[1], event[2])
      redis.call('XADD', KEYS[2], '*', 'event', event[3])
      has_grown = true
    end
  end
  if has_grown then redis.pcall('PUBLISH', KEYS[2], '') end
end
"""
_APPEND_ONLY = APPEND + "append(cjson.decode(ARGV[1]))"


class Emission(NamedTuple):
    """An event to publish. It is published only once, however often it is sent."""

    # The idempotency key, which has to be unique within the event's step.
    key: str
    event: Event
    # A series of events can share a key. Each is published only if its number is the highest so far.
    number: int = 1


def encoded(emissions: Sequence[Emission]) -> list[tuple[Clear, int, Event]]:
    return [(Clear(f"{event.step}#{key}"), number, event) for key, event, number in emissions]


def _checked(event_id: str) -> str:
    if not re.fullmatch(r"[0-9]{1,19}(-[0-9]{1,19})?", event_id):
        raise UsageError(f"{event_id!r:.80} is no event id. Pass the `id` of the last event that you saw.")
    return event_id


class EventStream:
    def __init__(self, connection: Connection, turn_id: str) -> None:
        self._redis = connection
        self._turn = turn_id
        prefix = keys.turn(turn_id)
        self._stream = prefix + "events"
        self._append_keys = [prefix + "head", self._stream, prefix + "seen"]

    async def publish(self, emissions: Sequence[Emission]) -> None:
        if emissions:
            await self._redis.lua(_APPEND_ONLY, self._append_keys, encoded(emissions))

    @contextmanager
    def follow(self, after: str) -> Iterator[Callable[[float], Awaitable[list[Event]]]]:
        """Gives a function `read(seconds)` for the next events past `after`. See `StreamReaders.read`."""
        with self._redis.streams.follow(self._stream, _checked(after)) as cursor:

            async def read(seconds: float) -> list[Event]:
                return self._parsed(await self._redis.streams.read(cursor, seconds))

            yield read

    async def stored(self, after: str) -> AsyncIterator[Event]:
        """The events past `after` that are there now, fetched a page at a time."""
        position = _checked(after)
        while True:
            page = await self._redis.do(*page_after(self._stream, position))
            for event in self._parsed(page):
                yield event
            if len(page) < PAGE:
                return
            position = page[-1][0]

    async def everything(self) -> list[Event]:
        return self._parsed(await self._redis.do("XRANGE", self._stream, "-", "+"))

    def _parsed(self, entries: Sequence[tuple[str, dict[str, str]]]) -> list[Event]:
        return [
            Event.model_validate({**json.loads(fields["event"]), "id": entry, "turn_id": self._turn})
            for entry, fields in entries
        ]
