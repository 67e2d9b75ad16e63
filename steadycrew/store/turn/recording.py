"""The recording that a fork was given, and which parts of it the fork has used.

The recording is among the turn's `Kept`, and the turn's marks say who has used each entry:

    recorded:LIST:N      entry N of the calls, the decisions or the waits
    subjects:LIST:NAME   what to match against, for each entry about that tool or key
    decided:ID           an approval that the fork would have asked for, with the answer that it took
    used:LIST:N          (a mark) the call or approval that took the entry
"""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Container, Sequence
from typing import Any, NamedTuple

from steadycrew.core.base import changed
from steadycrew.core.wire.forks import E, Recorded, RecordedCall, RecordedDecision, RecordedWait, Recording
from steadycrew.store import keys
from steadycrew.store.connection import Connection
from steadycrew.store.sealing.arguments import clear
from steadycrew.store.turn.kept import Kept
from steadycrew.store.turn.leases import Lease

_LISTS: dict[type[Recorded], str] = {
    RecordedCall: "calls",
    RecordedDecision: "decisions",
    RecordedWait: "waits",
}
_ENTRY, _SUBJECT, _DECIDED, _USED = "recorded:", "subjects:", "decided:", "used:"

# A body for `Lease.write`. args: the taker, and then the marks of the entries that would do, best first.
# Returns the mark of the entry that the taker has already, or else of the first that is free.
_TAKE = """
for i = 2, #args do if redis.call('HGET', marks, args[i]) == args[1] then return args[i] end end
for i = 2, #args do if redis.call('HSETNX', marks, args[i], args[1]) == 1 then return args[i] end end
"""


class Candidate(NamedTuple):
    number: int
    step: str
    # A call's arguments, or what an approval showed. None matches anything.
    about: Any


class StoredRecording:
    def __init__(self, connection: Connection, turn_id: str, kept: Kept) -> None:
        self._redis = connection
        self._marks = keys.turn(turn_id) + "marks"
        self._kept = kept

    async def put(self, recording: Recording) -> None:
        fields: dict[str, str] = {}
        subjects: defaultdict[str, list[Candidate]] = defaultdict(list)
        for name, entries in recording:
            for number, entry in enumerate(entries):
                fields[f"{_ENTRY}{name}:{number}"] = changed(entry, unused=False).dumps()
                subjects[f"{_SUBJECT}{name}:{entry.subject}"].append(
                    Candidate(number, entry.step, entry.about)
                )
        await self._kept.put(fields | {name: json.dumps(found) for name, found in subjects.items()})

    async def candidates(self, kind: type[Recorded], subject: str) -> list[Candidate]:
        stored = await self._kept.get(f"{_SUBJECT}{_LISTS[kind]}:{subject}")
        return [Candidate(*one) for one in json.loads(stored or "[]")]

    async def take(self, lease: Lease, kind: type[E], taker: str, among: Sequence[Candidate]) -> E | None:
        """Each entry is taken once, and the same taker gets the same entry again."""
        marks = [f"{_USED}{_LISTS[kind]}:{one.number}" for one in among]
        taken = await lease.write(self._redis, _TAKE, (), *clear(taker, *marks)) if marks else None
        stored = await self._kept.get(_ENTRY + taken.removeprefix(_USED)) if taken else None
        return kind.model_validate_json(stored) if stored else None

    async def unused(self, calls: Container[str]) -> Recording:
        """`calls` are the fork's own that were replayed or made. What any other call took is unused."""
        marks = await self._redis.do("HGETALL", self._marks)

        def is_used(name: str) -> bool:
            taker = marks.get(_USED + name)
            return taker in calls if name.startswith(_LISTS[RecordedCall]) else taker is not None

        names = [name for name in await self._kept.names(_ENTRY) if not is_used(name)]
        names.sort(key=lambda name: int(name.partition(":")[2]))
        lists: defaultdict[str, list[Any]] = defaultdict(list)
        for name, text in (await self._kept.read(_ENTRY, names)).items():
            lists[name.partition(":")[0]].append(json.loads(text) | {"unused": True})
        return Recording.model_validate(lists)

    async def note_asked(self, name: str, decision: RecordedDecision) -> None:
        await self._kept.put({_DECIDED + name: decision})

    async def asked(self) -> list[RecordedDecision]:
        stored = await self._kept.read(_DECIDED, await self._kept.names(_DECIDED))
        return [RecordedDecision.model_validate_json(text) for text in stored.values()]
