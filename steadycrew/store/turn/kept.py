"""What a turn keeps only so that people can look back at it, and fork it.

It shares the hash `whole` with the full texts of records. Every release expires and deletes that hash with
its turn, and none reads more of it than it asks for. The fields are:

    request:CALL         what a model call was sent, as a `KeptRequest`
    pieces:FRAME         which call holds each piece of that frame's requests
    summary              the session's summary, as the turn's agents saw it
    memories             in a fork, the user's memories as the original's prompts showed them
    graph:AGENT:FRAME    the state that a run of a graph began with
    slot:NAME:STEP       the value of the slot that lost when that step wrote it
    slot:=DIGEST         many such values, which the turn's commit has compressed together
"""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence

from steadycrew.core.base import Stored, digest
from steadycrew.core.packing import pack, unpack
from steadycrew.core.wire.records import Record
from steadycrew.core.wire.step_ids import StepId
from steadycrew.core.wire.stored import KeptRequest, SlotWrite, Summary
from steadycrew.store import keys
from steadycrew.store.connection import Connection
from steadycrew.store.sealing.arguments import Clear, Stamped, pairs

REQUEST, PIECES, GRAPH, SLOT = "request:", "pieces:", "graph:", "slot:"
SUMMARY, MEMORIES = "summary", "memories"
_PACKED = "="

# Stores fields, unless the turn has ended or is gone.
# KEYS: head, whole. ARGV: HSET or HSETNX, then the name and the value of each field. Returns nothing.
_KEEP = """
local status = redis.call('HGET', KEYS[1], 'status')
if status ~= 'queued' and status ~= 'running' then return end
for i = 2, #ARGV, 2 do redis.call(ARGV[1], KEYS[2], ARGV[i], ARGV[i + 1]) end
"""


# Puts one field in the place of others, unless those are gone.
# KEYS: whole. ARGV: the new field's name and value, then the names of the others. Returns nothing.
_REPLACE = """
if redis.call('HEXISTS', KEYS[1], ARGV[3]) == 0 then return end
redis.call('HSET', KEYS[1], ARGV[1], ARGV[2])
for i = 3, #ARGV do redis.call('HDEL', KEYS[1], ARGV[i]) end
"""


class Kept:
    def __init__(self, connection: Connection, turn_id: str) -> None:
        self._redis = connection
        self._head, self._hash = (keys.turn(turn_id) + part for part in ("head", "whole"))

    async def put(self, fields: Mapping[str, str | Stored | Stamped], *, replace: bool = True) -> None:
        command = Clear("HSET" if replace else "HSETNX")
        await self._redis.lua(_KEEP, [self._head, self._hash], command, *pairs(fields))

    async def get(self, field: str) -> str | None:
        text: str | None = await self._redis.do("HGET", self._hash, field)
        return text

    async def names(self, prefix: str) -> list[str]:
        """The rest of the name of each field that starts with `prefix`."""
        fields = await self._redis.do("HKEYS", self._hash)
        return [field.removeprefix(prefix) for field in fields if field.startswith(prefix)]

    async def read(self, prefix: str, names: Sequence[str]) -> dict[str, str]:
        texts = await self._redis.do("HMGET", self._hash, *(prefix + name for name in names)) if names else []
        return {name: text for name, text in zip(names, texts, strict=True) if text is not None}

    async def requests(self, calls: Sequence[StepId]) -> dict[StepId, KeptRequest]:
        stored = await self.read(REQUEST, calls)
        return {StepId(call): KeptRequest.model_validate_json(text) for call, text in stored.items()}

    async def keep_summary(self, summary: Summary) -> None:
        await self.put({SUMMARY: summary})

    async def summary(self) -> Summary | None:
        text = await self.get(SUMMARY)
        return Summary.model_validate_json(text) if text else None

    async def memories(self) -> str:
        return await self.get(MEMORIES) or ""

    async def keep_graph(self, agent: str, frame: StepId, state: str) -> None:
        await self.put({f"{GRAPH}{agent}:{frame}": state}, replace=False)

    async def graph_runs(self) -> list[tuple[str, StepId]]:
        """The agent and the frame of each run whose first state is kept, in the turn's order."""
        runs = (name.split(":", 1) for name in await self.names(GRAPH))
        return sorted(((agent, StepId(frame)) for agent, frame in runs), key=lambda run: run[1].sort_key)

    async def graph(self, agent: str, frame: StepId) -> str | None:
        return await self.get(f"{GRAPH}{agent}:{frame}")

    async def of_records(self, records: Mapping[StepId, Record]) -> dict[str, str]:
        """What a copy of these records needs: their whole texts, and their graphs' first states."""
        frames = {step.visit.body for step in records}
        graphs = [f"{GRAPH}{agent}:{frame}" for agent, frame in await self.graph_runs() if frame in frames]
        return await self.read("", [*(step for step, record in records.items() if record.cut), *graphs])

    async def replaced_slots(self) -> list[SlotWrite]:
        """With `Journal.slots`, this is every value that a slot has had in the turn."""
        stored = await self.read(SLOT, await self.names(SLOT))
        values = [
            value
            for name, text in stored.items()
            for value in (json.loads(unpack(text, b"")) if name.startswith(_PACKED) else [text])
        ]
        split = (value.split("|", 1) for value in values)
        return [SlotWrite.model_validate_json(text).model_copy(update={"stamp": at}) for at, text in split]

    async def pack_replaced_slots(self) -> None:
        """A slot's values mostly repeat one another."""
        names = [name for name in await self.names(SLOT) if not name.startswith(_PACKED)]
        if len(names) > 1 and (stored := await self.read(SLOT, names)):
            packed = await pack(json.dumps([*stored.values()]).encode(), b"")
            fields = [Clear(SLOT + _PACKED + digest(names)), packed, *(Clear(SLOT + name) for name in stored)]
            await self._redis.lua(_REPLACE, [self._hash], *fields)
