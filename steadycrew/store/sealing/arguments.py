"""Which arguments of a command are encrypted: all text and all models, unless they are marked as `Clear`.

Code that forgets about encryption therefore stores too little in clear, and never too much.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from steadycrew.core.base import Json, Stored
from steadycrew.core.keyring import CLEAR, Keyring
from steadycrew.core.wire.data import Memory, Slot
from steadycrew.core.wire.step_ids import StepId
from steadycrew.core.wire.stored import Exchange, Marks
from steadycrew.store.sealing.sealed import seal


class Clear(str):
    """An id, a name, a time or an amount, which stays readable. A `StepId` needs no such mark."""

    __slots__ = ()


class Stamped(NamedTuple):
    """Is stored as `STAMP|VALUE`, with the stamp in clear, for Lua to compare."""

    stamp: str
    value: Stored | str


def clear(*arguments: object) -> list[Any]:
    """The arguments, with each text marked as `Clear`."""
    return [Clear(one) if isinstance(one, str) else one for one in arguments]


def pairs(fields: Mapping[Any, Any]) -> list[Any]:
    """Each field's name, in clear, and then its value."""
    return [part for name, value in fields.items() for part in (Clear(name), value)]


# All that Lua can read of a model.
_READABLE: dict[type[Stored], Callable[[Any], Json]] = {
    Marks: lambda marks: {"attempts": marks.attempts, "holder": marks.holder or "", "started": marks.started},
    Exchange: lambda exchange: {"count": len(exchange.messages)},
    Memory: lambda memory: memory.model_dump(mode="json", include={"created_at"}),
    Slot: lambda slot: {"used_at": slot.used_at},
}
# Where the values are in each plain command that stores some. Its other arguments are names, as are all those
# of other commands, such as the members of a set.
_VALUES = {
    **dict.fromkeys(("SET", "SETNX", "GETSET", "APPEND", "PUBLISH"), slice(2, 3)),
    **dict.fromkeys(("SETEX", "PSETEX", "SETRANGE", "LSET"), slice(3, 4)),
    **dict.fromkeys(("HSET", "HSETNX", "HMSET"), slice(3, None, 2)),
    **dict.fromkeys(("RPUSH", "LPUSH", "RPUSHX", "LPUSHX"), slice(2, None)),
    **dict.fromkeys(("MSET", "MSETNX"), slice(2, None, 2)),
    **dict.fromkeys(("XADD", "LINSERT"), slice(4, None, 2)),
}


def readable_part(model: Stored) -> str:
    pick = _READABLE.get(type(model))
    return json.dumps(pick(model), separators=(",", ":")) if pick else ""


class Sealer:
    """Seals the arguments of one request."""

    def __init__(self, keyring: Keyring) -> None:
        self._keyring = keyring
        # Whether any of them is content, even if there is no key to encrypt it with.
        self.has_content = False

    def command(self, command: Sequence[Any]) -> Sequence[Any]:
        if not (values := _VALUES.get(command[0])):
            return command
        sealed = list(command)
        sealed[values] = map(self._value, sealed[values])
        return sealed

    def argument(self, argument: Any) -> Any:
        """A script gets a list or a mapping as JSON, in which each value is sealed by itself."""
        sealed = self._value(argument)
        return json.dumps(sealed) if isinstance(sealed, list | dict) else sealed

    def _value(self, value: Any) -> Any:
        if isinstance(value, Clear | StepId | int | float) or value is None or value == "":
            return value
        if isinstance(value, Stamped):
            return f"{value.stamp}|{self._value(value.value)}"
        if isinstance(value, list | tuple):
            return [self._value(item) for item in value]
        if isinstance(value, Mapping):
            return {name: self._value(item) for name, item in value.items()}
        self.has_content = True
        if isinstance(value, str):
            return seal(self._keyring, value)
        if self._keyring.current == CLEAR:  # JSON spells control characters out, so it has no marks.
            return value.dumps()
        return seal(self._keyring, value.dumps(), readable_part(value))
