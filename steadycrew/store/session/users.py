"""What outlasts a session: a user's long-term slots, and the index of their sessions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from steadycrew.core.wire.data import Slot
from steadycrew.store import keys
from steadycrew.store.connection import Connection
from steadycrew.store.sealing.arguments import Clear, Stamped, pairs
from steadycrew.store.sealing.sealed import READABLE

# The ends of a user's key names.
_KEY_PARTS = (
    "sessions",  # set: the ids of the user's sessions
    "slots",  # hash: each long-term slot, as `updated_at|JSON`
    "slots:versions",  # hash: `current` counts changes to the slots, and `exported` is the last one exported
    "memories",  # with the next two, see `Memories`
    "memories:rank",
    "memories:vectors",
    "items",  # with the next, an `OrderedHash` with the contents of LangGraph's store
    "items:index",
)

# Applies a turn's changes to the user's slots. Each slot is merged on its own and the newer write wins, so
# that sessions which run at the same time don't undo each other's changes.
# KEYS: slots, slots:versions. ARGV: a JSON list of `_Change`. Returns nothing.
_MERGE = (
    READABLE
    + """
local function version(stored)
  local updated_at, slot = string.match(stored, '(.-)|(.*)')
  return updated_at .. string.format(' %.6f', readable(slot).used_at or 0)
end

local changed = false
for _, change in ipairs(cjson.decode(ARGV[1])) do
  local name, updated_at, slot, may_create = unpack(change)
  local stored, wanted = redis.call('HGET', KEYS[1], name), updated_at .. '|' .. slot
  if not stored or tonumber(string.match(stored, '(.-)|')) <= tonumber(updated_at) then
    if slot == '' then
      changed = redis.call('HDEL', KEYS[1], name) == 1 or changed
    elseif stored and version(stored) ~= version(wanted) or not stored and may_create then
      redis.call('HSET', KEYS[1], name, wanted)
      changed = true
    end
  end
end
if changed then redis.call('HINCRBY', KEYS[2], 'current', 1) end
"""
)

# Loads the user's slots into Redis, unless it has any or has ever changed any.
# KEYS: slots, slots:versions. ARGV: the name and the value of each slot. Returns nothing.
_FILL = """
if redis.call('EXISTS', KEYS[1], KEYS[2]) > 0 then return end
for i = 1, #ARGV, 2 do redis.call('HSET', KEYS[1], ARGV[i], ARGV[i + 1]) end
"""

# Notes which version of the slots the crew's own `session.store` holds, unless the user was deleted.
# The number may go down. If two exports race and the older one arrives last, that is what the store holds.
# KEYS: slots:versions. ARGV: the version. Returns nothing.
_EXPORTED = "if redis.call('EXISTS', KEYS[1]) == 1 then redis.call('HSET', KEYS[1], 'exported', ARGV[1]) end"


class _Change(NamedTuple):
    name: Clear
    updated_at: Clear
    # An empty string deletes it.
    slot: Slot | str
    may_create: bool

    @classmethod
    def of(cls, slot: Slot, *, may_create: bool = False, delete: bool = False) -> _Change:
        return cls(Clear(slot.name), Clear(repr(slot.updated_at)), "" if delete else slot, may_create)


class UserData:
    def __init__(self, connection: Connection, crew: str, tenant_id: str | None, user_id: str) -> None:
        self._redis = connection
        prefix = keys.user(crew, tenant_id, user_id)
        self._keys = [prefix + part for part in _KEY_PARTS]
        self._sessions = prefix + "sessions"
        self._slots = prefix + "slots"
        self._versions = prefix + "slots:versions"

    async def add_session(self, session_id: str) -> None:
        await self._redis.do("SADD", self._sessions, session_id)

    async def remove_session(self, *session_ids: str) -> None:
        await self._redis.do("SREM", self._sessions, *session_ids)

    async def sessions(self) -> list[str]:
        return sorted(await self._redis.do("SMEMBERS", self._sessions))

    async def slots(self) -> list[Slot]:
        stored = await self._redis.do("HVALS", self._slots)
        return [Slot.model_validate_json(value.partition("|")[2]) for value in stored if value]

    async def merge_slots(
        self, written: Sequence[Slot], touched: Sequence[Slot] = (), removed: Sequence[Slot] = ()
    ) -> None:
        """Apply a turn's changes. Where another session has changed a slot more recently, that stands.

        `touched` are the slots that the turn inherited and at most read. They are updated but never created,
        so one that another session has deleted meanwhile stays deleted.
        """
        changes = [
            *(_Change.of(slot, may_create=True) for slot in written),
            *(_Change.of(slot) for slot in touched),
            *(_Change.of(slot, delete=True) for slot in removed),
        ]
        if changes:
            await self._redis.lua(_MERGE, [self._slots, self._versions], changes)

    async def knows_slots(self) -> bool:
        """Whether Redis has the user's slots, even if the last of them has been deleted."""
        return bool(await self._redis.do("EXISTS", self._slots, self._versions))

    async def fill_slots(self, slots: Sequence[Slot]) -> None:
        """Take the slots from the crew's own `session.store`, unless Redis knows them by now."""
        if stamped := {slot.name: Stamped(repr(slot.updated_at), slot) for slot in slots}:
            await self._redis.lua(_FILL, [self._slots, self._versions], *pairs(stamped))

    async def unexported_version(self) -> str | None:
        """The slots' current version, or None if the crew's own `session.store` has it already."""
        current, exported = await self._redis.do("HMGET", self._versions, "current", "exported")
        return None if current == exported else str(current)

    async def mark_exported(self, version: str) -> None:
        await self._redis.lua(_EXPORTED, [self._versions], Clear(version))

    async def exists(self) -> bool:
        return bool(await self._redis.do("EXISTS", *self._keys))

    async def delete(self) -> None:
        await self._redis.do("DEL", *self._keys)
