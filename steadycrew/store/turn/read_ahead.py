"""What an attempt's lease brings with it, so that the step's first reads cost no request of their own."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

from steadycrew.store.parsing import hash_fields
from steadycrew.store.sealing.arguments import Clear

# Defines the Lua function `read_ahead(hashes, wanted)`. It takes the turn's keys by the ends of their names,
# and the JSON of `Wanted.argument`. It returns the value of each field, and the slots if they are wanted.
# A value of over 64 kB is given as 0, and left to a plain read, which holds Redis up for less long.
READ_AHEAD = """
local function read_ahead(hashes, wanted)
  local fields, has_slots = unpack(cjson.decode(wanted))
  local values = {}
  for i, field in ipairs(fields) do
    local hash, name = hashes[field[1]], field[2]
    values[i] = redis.call('HSTRLEN', hash, name) > 65536 and 0 or redis.call('HGET', hash, name)
  end
  return {values, has_slots and redis.call('HGETALL', hashes.slots)}
end
"""


class Field(NamedTuple):
    """A field in one of a turn's hashes."""

    part: Literal["journal", "marks", "whole"]
    name: str


class Wanted(NamedTuple):
    """A guess at what a step will read. A wrong one only costs time."""

    fields: Sequence[Field] = ()
    slots: bool = False

    @property
    def argument(self) -> list[object]:
        return [[(Clear(part), Clear(name)) for part, name in self.fields], self.slots]


class ReadAhead:
    """A record never changes, and so serves for the whole attempt.

    All else, the absence of a record too, is given out only once, and only until the attempt writes or renews
    its lease. Values are kept as text, so no reader can change what another gets.
    """

    def __init__(self) -> None:
        self._records: dict[Field, str] = {}
        self._passing: dict[Field, str | None] = {}
        self._slots: dict[str, str] | None = None

    def fill(self, wanted: Wanted, values: Sequence[str | int | None], slots: Sequence[str] | None) -> None:
        """With what the Lua function has returned."""
        pairs = zip(wanted.fields, values, strict=True)
        self._passing = {field: value for field, value in pairs if not isinstance(value, int)}
        self._slots = None if slots is None else hash_fields(slots)
        self.keep_records(self._passing)

    def keep_records(self, values: Mapping[Field, str | None]) -> None:
        self._records |= {field: text for field, text in values.items() if text and field.part == "journal"}

    def take(self, fields: Sequence[Field]) -> dict[Field, str | None]:
        """Those of the fields that it knows."""
        passing = {field: self._passing.pop(field) for field in fields if field in self._passing}
        return passing | {field: self._records[field] for field in fields if field in self._records}

    def take_slots(self) -> dict[str, str] | None:
        slots, self._slots = self._slots, None
        return slots

    def expire(self) -> None:
        self._passing, self._slots = {}, None
