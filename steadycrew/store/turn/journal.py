"""A turn's journal: each step's outcome, recorded once, with the slots that it wrote."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

from steadycrew.core.errors import StateLostError
from steadycrew.core.wire.records import Marks, Record, SlotWrite
from steadycrew.store import keys
from steadycrew.store.connection import Connection
from steadycrew.store.parsing import parse_shared
from steadycrew.store.turn.events import Emission

_BATCH = 1000
CALL, FACT = "call:", "fact:"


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


@dataclass
class Entry:
    """A record, and all that is written in the same instant.

    The outcome of an effect that `has_happened` is kept even if its attempt has lost the step.
    """

    record: Record
    whole: str = ""
    beside: Mapping[str, Record] = field(default_factory=dict)
    slots: Sequence[SlotWrite] = ()
    used: Mapping[str, float] = field(default_factory=dict)
    events: Sequence[Emission] = ()
    has_happened: bool = False


class Journal:
    """Reading only. Steps write through `StepJournal`."""

    def __init__(self, connection: Connection, turn_id: str) -> None:
        self._redis = connection
        self._turn = turn_id
        self._prefix = keys.turn(turn_id)

    def _keys(self, *parts: str) -> list[str]:
        return [self._prefix + part for part in parts]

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
                name.removeprefix(CALL): Marks.model_validate_json(stored)
                for name, stored in marks.items()
                if name.startswith(CALL)
            },
        )

    async def whole(self, steps: Sequence[str]) -> dict[str, str]:
        """The full text of records that were cut."""
        texts = await self._redis.do("HMGET", self._prefix + "whole", *steps) if steps else []
        return {step: text for step, text in zip(steps, texts, strict=True) if text is not None}

    async def look_up(self, call: str) -> tuple[Record | None, Marks]:
        commands = [("HGET", self._prefix + "marks", CALL + call), ("HGET", self._prefix + "journal", call)]
        marks, record = await self._redis.many(commands)
        return (
            Record.model_validate_json(record) if record else None,
            Marks.model_validate_json(marks) if marks else Marks(),
        )

    async def recall(self, *names: str) -> list[str | None]:
        return list(await self._redis.do("HMGET", self._prefix + "marks", *(FACT + name for name in names)))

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
