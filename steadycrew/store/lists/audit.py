"""A crew's audit events, in the order of the log. The index follows the log, so its writers do nothing."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence

from steadycrew.core.wire.data import AuditEvent
from steadycrew.store import keys
from steadycrew.store.crew.audit import AuditLog
from steadycrew.store.index import scripts
from steadycrew.store.index.entries import Span, Wanted, row_of
from steadycrew.store.index.index import Index, Reading, Search, no_cursor

# The log is in the order of Redis's clock, but `since` and `until` apply to the time that a worker gave the
# event. So each event is filed under the first of these, in seconds, that the two times are within. A search
# widens its span by that much, and one event that an outage held up makes no other search read more.
_LAGS = (0.1, 2.0, 60.0, math.inf)
# A position is the two numbers of a stream's id, in 11 and 5 hex digits.
_MAX_MILLISECONDS, _MAX_SEQUENCE = 16**11 - 1, 16**5 - 1


def _position(milliseconds: float, sequence: int) -> str:
    return f"{int(min(max(milliseconds, 0), _MAX_MILLISECONDS)):011x}{min(sequence, _MAX_SEQUENCE):05x}"


def position_of_event(event_id: str) -> str:
    """An event's id is also its cursor."""
    match = re.fullmatch(r"(\d{1,19})-(\d{1,19})", event_id)
    if match is None:
        raise no_cursor(event_id)
    return _position(int(match[1]), int(match[2]))


def event_id_at(position: str) -> str:
    return f"{int(position[:11], 16)}-{int(position[11:], 16)}"


class AuditList(Index):
    name = "audit"
    facets = ("lag", "decision", "agent", "tool")
    _finding = """
local index, log, progress = index_at(1, 0), KEYS[4], KEYS[5]
local function find_changes(count)
  local last = redis.call('HGET', progress, 'audit')
  local added = redis.call('XRANGE', log, last and '(' .. last or '-', '+', 'COUNT', count)
  if #added > 0 and #added < count then go_on_if_full(index) end
  for _, entry in ipairs(added) do changed(index, entry[1]) end
  if #added > 0 then redis.call('HSET', progress, 'audit', added[#added][1]) end
  return #added
end
"""

    def _finding_keys(self) -> list[str]:
        return [*self._keys, keys.crew(self.crew) + "audit", scripts.progress_key(self.crew)]

    async def _read(self, ids: Sequence[str]) -> list[Reading]:
        events = await AuditLog(self._redis, self.crew).read(ids)
        return [Reading(self._row(event)) if event else Reading() for event in events]

    def _row(self, event: AuditEvent) -> str:
        lag = abs(int(event.id.partition("-")[0]) / 1000 - event.time.timestamp())
        fields = event.model_dump(include={"turn_id", "session_id", "user_id", "tenant_id", *self.facets})
        fields["lag"] = str(next(most for most in _LAGS if lag <= most))
        return row_of(fields, self.facets, position_of_event(event.id))

    def searches(self, wanted: Wanted, since: float | None, until: float | None) -> list[Search]:
        """They find every event of that time, and a few from just outside it."""
        if since is None and until is None:
            return [Search(self, wanted)]
        return [
            Search(
                self,
                {**wanted, "lag": [str(lag)]},
                Span(
                    "" if since is None else _position((since - lag) * 1000 - 2, 0),
                    "~" if until is None else _position((until + lag) * 1000 + 2, 0),
                ),
            )
            for lag in _LAGS
        ]

    async def strip(self, turn_id: str) -> int:
        """Remove the personal fields of a turn's events, and their entries. Returns how many had some."""
        stripped = await AuditLog(self._redis, self.crew).strip(turn_id)
        await self.refile(stripped)
        return len(stripped)
