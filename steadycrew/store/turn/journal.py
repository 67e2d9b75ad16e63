"""A turn's journal: each step's outcome, recorded once, with the slots that it wrote."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby
from typing import Any, Generic, NamedTuple, TypeVar

from steadycrew.core.base import Json
from steadycrew.core.errors import StateLostError
from steadycrew.core.wire.facts import FINAL_SLOTS, Fact, Flag, V
from steadycrew.core.wire.records import ModelRecord, Record, parse_record
from steadycrew.core.wire.step_ids import StepId
from steadycrew.core.wire.stored import Marks, SlotWrite
from steadycrew.store import keys
from steadycrew.store.connection import Connection
from steadycrew.store.parsing import parse_shared
from steadycrew.store.turn.events import Emission
from steadycrew.store.turn.read_ahead import Field

R = TypeVar("R", bound=Record, covariant=True)
W = TypeVar("W")

_BATCH = 1000
# One hash holds both the marks of calls and the facts, under these prefixes.
CALL, FACT = "call:", "fact:"


def record_field(step: StepId) -> Field:
    return Field("journal", step)


def fact_field(fact: Fact[Any]) -> Field:
    return Field("marks", FACT + fact.key)


def call_fields(call: StepId) -> tuple[Field, Field]:
    """The call's marks and its record, in the order in which to read them.

    Recording a call deletes its marks. So in the other order, a call that was recorded in between would look
    as if it had never been started.
    """
    return Field("marks", CALL + call), record_field(call)


def lost(turn_id: str, what: str) -> StateLostError:
    return StateLostError(
        f'Redis no longer holds {what} for turn "{turn_id}", so the turn can\'t go on safely. It may have'
        " made calls already: check the steps in its Temporal history before you send the message anew."
        " Restore Redis from a backup if you have one. `steadycrew doctor` checks persistence and eviction."
    )


def rolled_back(turn_id: str) -> StateLostError:
    return StateLostError(
        f'Redis has lost its latest writes for turn "{turn_id}", as it can in a failover or a restore. The'
        " turn may have made calls that it no longer shows, so it can't go on or be retried. Its history in"
        " Temporal lists its steps: check them before you send the message anew. `steadycrew doctor` checks"
        " persistence.",
        rolled_back=True,
    )


class Contents(NamedTuple):
    records: dict[StepId, Record]
    # Of the calls that have no record.
    marks: dict[StepId, Marks]
    # Empty until the turn has been committed.
    final_slots: Json


@dataclass
class Entry(Generic[R]):
    """A record, and all that is written to Redis in the same atomic step."""

    record: R
    # The record's whole text, if the record holds only its start.
    full_text: str = ""
    # Records that the step makes for others to read, such as the items of a map.
    extra_records: Mapping[StepId, Record] = field(default_factory=dict)
    # Fields of the turn's `Kept`: those to set, and those to add to the end of.
    kept: Mapping[str, str] = field(default_factory=dict)
    appended: Mapping[str, str] = field(default_factory=dict)
    flags: Sequence[Flag] = ()
    slots: Sequence[SlotWrite] = ()
    # When each slot that the step read was last used, for eviction.
    slots_used_at: Mapping[str, float] = field(default_factory=dict)
    events: Sequence[Emission] = ()
    # It is the outcome of a side effect, so it is written even if its attempt has lost the lease.
    has_happened: bool = False
    # A call that waits has two records, which arrive in either order if the first is late. Each names the
    # other. The first isn't written once its `successor` exists, and the second adds no spend if its
    # `predecessor` does.
    successor: StepId | None = None
    predecessor: StepId | None = None


class Journal:
    """Reads the journal. Steps write to it through `StepJournal`, under their lease."""

    def __init__(self, connection: Connection, turn_id: str) -> None:
        self._redis = connection
        self._turn = turn_id
        self._prefix = keys.turn(turn_id)

    def _keys(self, *parts: str) -> list[str]:
        return [self._prefix + part for part in parts]

    async def _values(self, fields: Sequence[Field]) -> list[str | None]:
        """In one request, and read in the order given."""
        commands = []
        for part, run in groupby(fields, lambda field: field.part):
            names = [field.name for field in run]
            commands += [
                ("HMGET", self._prefix + part, *names[start : start + _BATCH])
                for start in range(0, len(names), _BATCH)
            ]
        return [value for answer in await self._redis.many(commands) for value in answer]

    async def _slot_fields(self) -> dict[str, str]:
        return dict(await self._redis.do("HGETALL", self._prefix + "slots"))

    async def find(self, steps: Sequence[StepId], *, shared: bool = False) -> dict[StepId, Record]:
        """Those of the records that exist. `shared` uses a cache, so users' code must not be given them."""
        parse = partial(parse_shared, parse_record) if shared else parse_record
        found = zip(steps, await self._values([*map(record_field, steps)]), strict=True)
        return {step: parse(stored) for step, stored in found if stored}

    async def read(self, steps: Sequence[StepId], *, shared: bool = False) -> dict[StepId, Record]:
        """Like `find`, but a missing record means that Redis has lost it, and raises `StateLostError`."""
        records = await self.find(list(dict.fromkeys(steps)), shared=shared)
        if missing := [step for step in steps if step not in records]:
            raise lost(self._turn, f'the record of step "{missing[0]}"')
        return records

    async def get(self, step: StepId) -> Record:
        return (await self.read([step]))[step]

    async def model_reply(self, step: StepId) -> ModelRecord:
        return (await self.get(step)).of_type(ModelRecord)

    async def everything(self) -> Contents:
        records, marks = await self._redis.many([("HGETALL", key) for key in self._keys("journal", "marks")])
        final_slots = marks.get(FACT + FINAL_SLOTS.key)
        return Contents(
            {StepId(step): parse_record(stored) for step, stored in records.items()},
            {
                StepId(name.removeprefix(CALL)): Marks.model_validate_json(stored)
                for name, stored in marks.items()
                if name.startswith(CALL)
            },
            FINAL_SLOTS.decode(final_slots) if final_slots else {},
        )

    async def full_texts(self, steps: Sequence[StepId]) -> dict[StepId, str]:
        """The whole text of records that were cut."""
        texts = await self._redis.do("HMGET", self._prefix + "whole", *steps) if steps else []
        return {step: text for step, text in zip(steps, texts, strict=True) if text is not None}

    async def kept(self, name: str) -> str | None:
        """A field of the turn's `Kept`."""
        return (await self._values([Field("whole", name)]))[0]

    async def look_up(self, call: StepId) -> tuple[Record | None, Marks]:
        marks, record = await self._values(call_fields(call))
        found = parse_record(record) if record else None
        return found, Marks.model_validate_json(marks) if marks else Marks()

    async def recall(self, fact: Fact[V]) -> V | None:
        (text,) = await self._values([fact_field(fact)])
        return fact.decode(text) if text else None

    async def is_set(self, flag: Flag) -> bool:
        return await self.recall(flag) is not None

    async def recall_both(self, first: Fact[V], second: Fact[W]) -> tuple[V | None, W | None]:
        one, other = await self._values([fact_field(first), fact_field(second)])
        return first.decode(one) if one else None, second.decode(other) if other else None

    async def slots(self) -> list[SlotWrite]:
        """Every slot that the turn inherited, wrote or deleted, before any budget is applied."""
        stored = await self._slot_fields()
        writes = []
        # A slot's field holds "stamp|JSON". The field "@" + its name holds when it was last read.
        for name, value in stored.items():
            if not name.startswith("@"):
                stamp, _, text = value.partition("|")
                write = SlotWrite.model_validate_json(text)
                used_at = max(write.slot.used_at, float(stored.get(f"@{name}", 0)))
                slot = write.slot.model_copy(update={"used_at": used_at})
                writes.append(write.model_copy(update={"slot": slot, "stamp": stamp}))
        return writes
