"""What outlasts a session: a user's long-term slots, and the index of their sessions."""

from __future__ import annotations

import json
from collections.abc import Sequence

from steadycrew.core.wire.data import Slot
from steadycrew.store import keys
from steadycrew.store.connection import Connection

_PARTS = (
    *("sessions", "slots", "slots:versions"),
    *("memories", "memories:rank", "memories:vectors"),
    *("items", "items:index"),
)

# Slot by slot, and the newer write wins, so that sessions that run at once keep each other's slots.
_MERGE = """
local changed = false
for _, change in ipairs(cjson.decode(ARGV[1])) do
  local name, updated_at, slot = change[1], tonumber(change[2]), change[3]
  local stored, wanted = redis.call('HGET', KEYS[1], name), change[2] .. '|' .. slot
  if not stored or tonumber(string.match(stored, '(.-)|')) <= updated_at then
    if slot == '' then
      changed = redis.call('HDEL', KEYS[1], name) == 1 or changed
    elseif stored ~= wanted and (stored or change[4]) then
      redis.call('HSET', KEYS[1], name, wanted)
      changed = true
    end
  end
end
if changed then redis.call('HINCRBY', KEYS[2], 'current', 1) end
"""

_FILL = """
if redis.call('EXISTS', KEYS[1], KEYS[2]) > 0 then return end
for i = 1, #ARGV, 2 do redis.call('HSET', KEYS[1], ARGV[i], ARGV[i + 1]) end
"""

# It may go down: an older version that arrived last is what the user's store now holds.
_EXPORTED = "if redis.call('EXISTS', KEYS[1]) == 1 then redis.call('HSET', KEYS[1], 'exported', ARGV[1]) end"


class UserData:
    def __init__(self, connection: Connection, crew: str, tenant_id: str | None, user_id: str) -> None:
        self._redis = connection
        self._keys = [keys.user(crew, tenant_id, user_id) + part for part in _PARTS]

    async def add_session(self, session_id: str) -> None:
        await self._redis.do("SADD", self._keys[0], session_id)

    async def remove_session(self, session_id: str) -> None:
        await self._redis.do("SREM", self._keys[0], session_id)

    async def sessions(self) -> list[str]:
        return sorted(await self._redis.do("SMEMBERS", self._keys[0]))

    async def slots(self) -> list[Slot]:
        stored = await self._redis.do("HVALS", self._keys[1])
        return [Slot.model_validate_json(value.partition("|")[2]) for value in stored]

    async def merge_slots(
        self, written: Sequence[Slot], touched: Sequence[Slot] = (), removed: Sequence[Slot] = ()
    ) -> None:
        """`touched` slots were only read, so one that another session has deleted stays deleted."""
        changes = [(slot.name, repr(slot.updated_at), slot.dumps(), True) for slot in written]
        changes += [(slot.name, repr(slot.updated_at), slot.dumps(), False) for slot in touched]
        changes += [(slot.name, repr(slot.updated_at), "", False) for slot in removed]
        if changes:
            await self._redis.lua(_MERGE, self._keys[1:3], json.dumps(changes))

    async def knows_slots(self) -> bool:
        """Whether Redis has the user's slots, even if the last of them has been deleted."""
        return bool(await self._redis.do("EXISTS", *self._keys[1:3]))

    async def fill_slots(self, slots: Sequence[Slot]) -> None:
        """Take the slots from a user's own store, unless Redis knows them by now."""
        pairs = [part for slot in slots for part in (slot.name, f"{slot.updated_at!r}|{slot.dumps()}")]
        if pairs:
            await self._redis.lua(_FILL, self._keys[1:3], *pairs)

    async def unexported_version(self) -> str | None:
        """The version of the slots, if a user's own store has another."""
        current, exported = await self._redis.do("HMGET", self._keys[2], "current", "exported")
        return None if current == exported else str(current)

    async def mark_exported(self, version: str) -> None:
        await self._redis.lua(_EXPORTED, self._keys[2:3], version)

    async def exists(self) -> bool:
        return bool(await self._redis.do("EXISTS", *self._keys))

    async def delete(self) -> None:
        await self._redis.do("DEL", *self._keys)
