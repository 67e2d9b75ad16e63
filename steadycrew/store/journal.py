"""A turn's journal: each step's outcome, recorded once, with the slots that it wrote."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

from steadycrew.core.errors import StateLostError
from steadycrew.core.protocol import step_order
from steadycrew.core.records import Marks, Record, SlotWrite
from steadycrew.store import keys
from steadycrew.store.connection import NOW, Connection
from steadycrew.store.events import APPEND, Emission, encoded
from steadycrew.store.parsing import parse_shared

_BATCH = 1000
_CALL, _LEASE = "call:", "lease:"

_LEASE_STEP = (
    NOW
    + """
local head = redis.call('HGETALL', KEYS[1])
local record = redis.call('HGET', KEYS[2], ARGV[1])
if #head == 0 or record then return {head, record or '', 1} end
local field = 'lease:' .. ARGV[1]
local holder, expiry = string.match(redis.call('HGET', KEYS[3], field) or '', '(.*) (.*)')
if holder and holder ~= ARGV[2] and tonumber(expiry) > now then return {head, '', 0} end
local status = redis.call('HGET', KEYS[1], 'status')
if status == 'running' and ARGV[3] ~= '0' then
  redis.call('HSET', KEYS[3], field, ARGV[2] .. ' ' .. (now + ARGV[3]))
end
return {head, '', 1}
"""
)

_RELEASE = """
if string.match(redis.call('HGET', KEYS[1], ARGV[1]) or '', '(.*) ') == ARGV[2] then
  redis.call('HDEL', KEYS[1], ARGV[1])
end
"""

_MARK = """
local status = redis.call('HGET', KEYS[1], 'status')
if status == 'running' then redis.call('HSET', KEYS[2], ARGV[1], ARGV[2]) end
return status
"""

_START = (
    APPEND
    + """
local status, stopping = unpack(redis.call('HMGET', KEYS[1], 'status', 'stopping'))
if not status then return false end
if status ~= 'running' or stopping then return 0 end
redis.call('HSET', KEYS[4], ARGV[1], ARGV[2])
append(cjson.decode(ARGV[3]))
return 1
"""
)

# A late result, from a thread that outlived its turn, is kept too. It expires with the rest.
_RECORD = (
    APPEND
    + """
local head, journal, whole, slots, marks = KEYS[1], KEYS[4], KEYS[5], KEYS[6], KEYS[7]
if redis.call('EXISTS', head) == 0 then return 0 end
local earlier = redis.call('HGET', journal, ARGV[1])
if earlier then return earlier end
local extra = cjson.decode(ARGV[4])
redis.call('HSET', journal, ARGV[1], ARGV[2])
if ARGV[3] ~= '' then redis.call('HSET', whole, ARGV[1], ARGV[3]) end
for i = 5, #ARGV, 2 do redis.call('HSETNX', journal, ARGV[i], ARGV[i + 1]) end
for name, count in pairs(extra.spend) do redis.call('HINCRBY', head, 'spend:' .. name, count) end
for name, write in pairs(extra.slots) do
  if string.match(redis.call('HGET', slots, name) or '|', '(.-)|') <= extra.stamp then
    redis.call('HSET', slots, name, extra.stamp .. '|' .. write)
  end
end
for name, at in pairs(extra.used) do redis.call('HSET', slots, '@' .. name, at) end
redis.call('HDEL', marks, 'call:' .. ARGV[1], 'lease:' .. ARGV[1])
append(extra.events)
local left = redis.call('PTTL', head)
if left > 0 then redis.call('PEXPIRE', whole, left); redis.call('PEXPIRE', slots, left) end
return 1
"""
)


def lost(turn_id: str, what: str) -> StateLostError:
    return StateLostError(
        f'Redis no longer holds {what} for turn "{turn_id}", so the turn can\'t go on safely. Restore Redis'
        " from a backup, or send the message anew. `steadycrew doctor` checks persistence and eviction."
    )


@dataclass
class Entry:
    """A record, and all that is written in the same instant."""

    record: Record
    whole: str = ""
    beside: Mapping[str, Record] = field(default_factory=dict)
    slots: Sequence[SlotWrite] = ()
    used: Mapping[str, float] = field(default_factory=dict)
    events: Sequence[Emission] = ()


class Journal:
    def __init__(self, connection: Connection, turn_id: str) -> None:
        self._redis = connection
        self._turn = turn_id
        self._prefix = keys.turn(turn_id)

    def _keys(self, *parts: str) -> list[str]:
        return [self._prefix + part for part in parts]

    async def lease(
        self, step: str, holder: str, seconds: float
    ) -> tuple[dict[str, str], Record | None, bool]:
        """Take or renew the right to work on `step`. Returns the turn's head, its record, and success."""
        names = self._keys("head", "journal", "marks")
        head, record, held = await self._redis.lua(_LEASE_STEP, names, step, holder, seconds)
        if not head:
            raise lost(self._turn, "its state")
        fields = dict(zip(head[::2], head[1::2], strict=True))
        return fields, Record.model_validate_json(record) if record else None, bool(held)

    async def release(self, step: str, holder: str) -> None:
        await self._redis.lua(_RELEASE, self._keys("marks"), _LEASE + step, holder)

    async def record(self, step: str, entry: Entry) -> Record:
        """Returns the record that stands, which is the first one."""
        extra = {
            "spend": {name: str(count) for name, count in entry.record.spend if count},
            # As hex, a stamp compares the same in every locale that Lua may run under.
            "stamp": step_order(entry.record.order or step).encode().hex(),
            "slots": {write.slot.name: write.dumps() for write in entry.slots},
            "used": {name: repr(at) for name, at in entry.used.items()},
            "events": encoded(entry.events),
        }
        beside = [part for name, record in entry.beside.items() for part in (name, record.dumps())]
        names = self._keys("head", "events", "seen", "journal", "whole", "slots", "marks")
        arguments = (step, entry.record.dumps(), entry.whole, json.dumps(extra), *beside)
        answer = await self._redis.lua(_RECORD, names, *arguments)
        if answer == 0:
            raise lost(self._turn, "its state")
        return entry.record if answer == 1 else Record.model_validate_json(answer)

    async def find(self, steps: Sequence[str], *, shared: bool = False) -> dict[str, Record]:
        """`shared` is quicker, for records that no user code will be given."""
        parse = partial(parse_shared, Record) if shared else Record.model_validate_json
        batches = [steps[start : start + _BATCH] for start in range(0, len(steps), _BATCH)]
        answers = await self._redis.many([("HMGET", self._prefix + "journal", *batch) for batch in batches])
        found = zip(steps, (stored for answer in answers for stored in answer), strict=True)
        return {step: parse(stored) for step, stored in found if stored}

    async def read(self, steps: Sequence[str], *, shared: bool = False) -> dict[str, Record]:
        records = await self.find(steps, shared=shared)
        if missing := [step for step in steps if step not in records]:
            raise lost(self._turn, f'the record of step "{missing[0]}"')
        return records

    async def get(self, step: str) -> Record:
        return (await self.read([step]))[step]

    async def everything(self) -> tuple[dict[str, Record], dict[str, Marks]]:
        records, marks = await self._redis.many([("HGETALL", key) for key in self._keys("journal", "marks")])
        return (
            {step: Record.model_validate_json(stored) for step, stored in records.items()},
            {
                name.removeprefix(_CALL): Marks.model_validate_json(stored)
                for name, stored in marks.items()
                if name.startswith(_CALL)
            },
        )

    async def whole(self, steps: Sequence[str]) -> dict[str, str]:
        """The full text of records that were cut."""
        texts = await self._redis.do("HMGET", self._prefix + "whole", *steps) if steps else []
        return {step: text for step, text in zip(steps, texts, strict=True) if text is not None}

    async def look_up(self, call: str) -> tuple[Record | None, Marks]:
        commands = [("HGET", self._prefix + "marks", _CALL + call), ("HGET", self._prefix + "journal", call)]
        marks, record = await self._redis.many(commands)
        return (
            Record.model_validate_json(record) if record else None,
            Marks.model_validate_json(marks) if marks else Marks(),
        )

    async def mark(self, call: str, marks: Marks) -> None:
        if await self._redis.lua(_MARK, self._keys("head", "marks"), _CALL + call, marks.dumps()) is None:
            raise lost(self._turn, "its state")

    async def start(self, call: str, marks: Marks, events: Sequence[Emission]) -> bool:
        """Mark a tool call as started. False if the turn has ended, or has been asked to stop."""
        names = self._keys("head", "events", "seen", "marks")
        started = await self._redis.lua(
            _START, names, _CALL + call, marks.dumps(), json.dumps(encoded(events))
        )
        if started is None:
            raise lost(self._turn, "its state")
        return bool(started)

    async def remember(self, name: str, value: str) -> None:
        """Keep a small fact about a step, beside the marks."""
        await self._redis.lua(_MARK, self._keys("head", "marks"), f"fact:{name}", value)

    async def recall(self, *names: str) -> list[str | None]:
        return list(
            await self._redis.do("HMGET", self._prefix + "marks", *(f"fact:{name}" for name in names))
        )

    async def slots(self) -> list[SlotWrite]:
        """Every slot that the turn inherited, wrote or deleted, before any budget is applied."""
        stored = await self._redis.do("HGETALL", self._prefix + "slots")
        writes = []
        for name, value in stored.items():
            if not name.startswith("@"):
                stamp, _, text = value.partition("|")
                write = SlotWrite.model_validate_json(text)
                used_at = max(write.slot.used_at, float(stored.get(f"@{name}", 0)))
                slot = write.slot.model_copy(update={"used_at": used_at})
                writes.append(write.model_copy(update={"slot": slot, "stamp": stamp}))
        return writes
