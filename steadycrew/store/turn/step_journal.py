"""A turn's journal as one attempt at a step writes to it, under that attempt's lease."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import cast

from steadycrew.core.base import changed
from steadycrew.core.errors import TurnCancelledError
from steadycrew.core.wire.facts import Fact, Flag, V
from steadycrew.core.wire.records import ToolRecord, parse_record
from steadycrew.core.wire.step_ids import StepId
from steadycrew.core.wire.stored import Marks
from steadycrew.store.connection import Connection
from steadycrew.store.sealing.arguments import Clear, pairs
from steadycrew.store.sealing.sealed import READABLE
from steadycrew.store.turn.events import Emission, encoded
from steadycrew.store.turn.journal import CALL, FACT, Entry, Journal, R
from steadycrew.store.turn.leases import Lease
from steadycrew.store.turn.read_ahead import Field

# `Lease.write` runs each script below after its own check of the lease. It provides `args`, the turn's
# `status`, the keys `head` and `marks`, and the functions `append` (events) and `extend` (the lease).

_ATTEMPTS = (
    READABLE
    + """
local function attempts(stored) return stored and readable(stored).attempts or 0 end
"""
)

# A request can arrive after one that was sent later, on another connection. So marks never go back to an
# earlier attempt, and an attempt that has ended is never marked as started again.
_MARK = (
    _ATTEMPTS
    + """
local stored = redis.call('HGET', marks, args[1])
if status ~= 'running' or attempts(stored) > attempts(args[2]) then return end
local has_ended = stored and attempts(stored) == attempts(args[2]) and not readable(stored).started
if has_ended and readable(args[2]).started then return end
redis.call('HSET', marks, args[1], args[2])
"""
)

# Arguments: the call's id, its `made` id, its new marks, and events. The same request twice gives 'started'
# twice.
_START = (
    _ATTEMPTS
    + """
local call, made, started, events = unpack(args)
local record = redis.call('HGET', KEYS[5], call) or redis.call('HGET', KEYS[5], made)
if record then return {'recorded', record} end
if status ~= 'running' or stopping then return {'stopping'} end
local stored = redis.call('HGET', marks, 'call:' .. call)
local before = stored and readable(stored) or {}
local is_repeat = before.holder == holder and before.started and attempts(stored) == attempts(started)
if not is_repeat and attempts(stored) >= attempts(started) then return {'overtaken'} end
redis.call('HSET', marks, 'call:' .. call, started)
extend()
append(cjson.decode(events))
return {'started'}
"""
)

# Arguments: the step's id, its record, its whole text, the JSON of `extra` in `record` below, and then pairs
# of an id and a further record. Returns the earlier record if there is one, and then writes nothing.
# The last line lets what arrives after the turn has ended expire with the rest of the turn.
_RECORD = """
local journal, whole, slots = KEYS[5], KEYS[6], KEYS[7]
local extra = cjson.decode(args[4])
local earlier = redis.call('HGET', journal, args[1]) or redis.call('HGET', journal, extra.successor)
if earlier then return earlier end
redis.call('HSET', journal, args[1], args[2])
if args[3] ~= '' then redis.call('HSET', whole, args[1], args[3]) end
for i = 5, #args, 2 do redis.call('HSETNX', journal, args[i], args[i + 1]) end
if redis.call('HEXISTS', journal, extra.predecessor) == 0 then
  for name, count in pairs(extra.spend) do redis.call('HINCRBY', head, 'spend:' .. name, count) end
end
for name, text in pairs(extra.kept) do redis.call('HSET', whole, name, text) end
for name, text in pairs(extra.appended) do
  redis.call('HSET', whole, name, (redis.call('HGET', whole, name) or '') .. text)
end
if status == 'running' then
  for name, text in pairs(extra.flags) do redis.call('HSET', marks, name, text) end
end
for name, write in pairs(extra.slots) do
  local winner, loser = extra.stamp .. '|' .. write, redis.call('HGET', slots, name)
  if string.match(loser or '|', '(.-)|') > extra.stamp then winner, loser = loser, winner end
  redis.call('HSET', slots, name, winner)
  if loser then redis.call('HSET', whole, 'slot:' .. name .. ':' .. args[1], loser) end
end
for name, at in pairs(extra.used) do redis.call('HSET', slots, '@' .. name, at) end
redis.call('HDEL', marks, 'call:' .. args[1], 'losses:' .. args[1])
append(extra.events)
local left = redis.call('PTTL', head)
if left > 0 then redis.call('PEXPIRE', whole, left); redis.call('PEXPIRE', slots, left) end
"""

_REMEMBER = "if status == 'running' then redis.call('HSET', marks, args[1], args[2]) end"
_APPEND = """
if status == 'running' then
  redis.call('HSET', marks, args[1], (redis.call('HGET', marks, args[1]) or '') .. args[2])
end
"""
_KEEP = "if status == 'running' then redis.call('HSET', KEYS[5], unpack(args)) end"
_PUBLISH = "append(cjson.decode(args[1]))"


class StepJournal(Journal):
    """Each write raises `LeaseLost`, and changes nothing, once the attempt has lost its step."""

    def __init__(self, connection: Connection, turn_id: str, lease: Lease) -> None:
        super().__init__(connection, turn_id)
        self._lease = lease

    async def _values(self, fields: Sequence[Field]) -> list[str | None]:
        values = self._lease.read_ahead.take(fields)
        if missing := [field for field in fields if field not in values]:
            values |= zip(missing, await super()._values(missing), strict=True)
            self._lease.read_ahead.keep_records(values)
        return [values[field] for field in fields]

    async def _slot_fields(self) -> dict[str, str]:
        brought = self._lease.read_ahead.take_slots()
        return await super()._slot_fields() if brought is None else brought

    async def confirm_lease(self) -> None:
        await self._lease.confirm(self._redis)

    async def start(self, call: StepId, marks: Marks, events: Sequence[Emission]) -> ToolRecord | None:
        """Mark a tool call as started, and return None only if this attempt may now make it.

        The lease, the absence of a record and the count of attempts are checked in the same atomic write.
        If the call has a record after all, that is returned.
        """
        started = marks.model_copy(update={"holder": self._lease.holder})
        outcome, *record = await self._lease.write(
            self._redis, _START, ["journal"], call, call.made, started, encoded(events)
        )
        if outcome == "recorded":
            return parse_record(record[0]).of_type(ToolRecord)
        if outcome == "stopping":
            raise TurnCancelledError("The turn was cancelled.")
        if outcome == "overtaken":
            raise self._lease.give_up()
        self._lease.untold_tool_calls += 1
        await self.confirm_lease()  # The reply may have been held up for longer than the lease lasts.
        return None

    async def record(self, step: StepId, entry: Entry[R]) -> R:
        """Write the entry, unless the step has a record already. The first record wins, and is returned."""
        extra = {
            "spend": {name: Clear(count) for name, count in entry.record.spend if count},
            # No record has this id.
            "successor": entry.successor or Clear("#"),
            "predecessor": entry.predecessor or Clear("#"),
            # Of two parallel writes to a slot, the one with the later stamp wins.
            "stamp": Clear((entry.record.within_step or step).stamp),
            "slots": {write.slot.name: changed(write, by=step) for write in entry.slots},
            "flags": {FACT + flag.key: flag.encode(1) for flag in entry.flags},
            "kept": entry.kept,
            "appended": entry.appended,
            "used": {name: Clear(repr(at)) for name, at in entry.slots_used_at.items()},
            "events": encoded(entry.events),
        }
        arguments = (Clear(step), entry.record, entry.full_text, extra, *pairs(entry.extra_records))
        earlier = await self._lease.write(
            self._redis,
            _RECORD,
            ["journal", "whole", "slots"],
            *arguments,
            mode="late" if entry.has_happened else "write",
        )
        return cast(R, parse_record(earlier)) if earlier else entry.record

    async def mark(self, call: StepId, marks: Marks) -> None:
        await self._lease.write(self._redis, _MARK, (), Clear(CALL + call), marks)

    async def remember(self, fact: Fact[V], value: V) -> None:
        await self._lease.write(self._redis, _REMEMBER, (), Clear(FACT + fact.key), fact.encode(value))

    async def append(self, fact: Fact[V], value: V) -> None:
        """Add to the end of a fact's text, even if the lease is lost. A repeated request adds it twice."""
        await self._lease.write(
            self._redis, _APPEND, (), Clear(FACT + fact.key), fact.encode(value), mode="late"
        )

    async def keep(self, fields: Mapping[str, str]) -> None:
        """Set fields of the turn's `Kept`."""
        await self._lease.write(self._redis, _KEEP, ["whole"], *pairs(fields), mode="check")

    async def set_flag(self, flag: Flag) -> None:
        await self.remember(flag, 1)

    async def publish(self, emissions: Sequence[Emission]) -> None:
        if emissions:
            await self._lease.write(self._redis, _PUBLISH, (), encoded(emissions))
