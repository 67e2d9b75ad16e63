"""Keeping what has no plain form in a case, as one line of text.

Such a line stands beside plain values that say the same, and takes their place when the case runs. So it
holds their digest, and is refused once they have been edited.
"""

from __future__ import annotations

import base64
import json
import zlib
from typing import Any, NamedTuple

import ormsgpack

from steadycrew.core import limits
from steadycrew.core.base import Json, digest
from steadycrew.core.errors import CrewError

_MSGPACK = "msgpack:"
_MESSAGES = "langchain_core.messages."


def seal(value: Any, beside: Any) -> str:
    return base64.b64encode(zlib.compress(json.dumps([digest(beside), value]).encode(), 9)).decode()


def unseal(text: str, beside: Any, if_edited: str) -> Any:
    try:
        data = zlib.decompressobj().decompress(base64.b64decode(text), limits.CASES_FILE_BYTES)
        expected, value = json.loads(data)
    except (ValueError, TypeError, zlib.error):
        raise CrewError("this isn't as `record` wrote it. Record the turn again, or remove it.") from None
    if expected != digest(beside):
        raise CrewError(if_edited)
    return value


class StoredMessage(NamedTuple):
    """A LangChain message inside a serialised value."""

    kind: str
    fields: Json


def peek(serialised: str) -> Any:
    """What LangGraph's serialiser wrote, read without importing or running any class that it names.

    Messages come back as `StoredMessage`, and any other object as `NotImplemented`.
    """
    if serialised == "null:":
        return None
    if not serialised.startswith(_MSGPACK):
        return NotImplemented
    return _unpacked(base64.b64decode(serialised.removeprefix(_MSGPACK)))


def _unpacked(data: bytes) -> Any:
    try:
        return ormsgpack.unpackb(data, ext_hook=_object, option=ormsgpack.OPT_NON_STR_KEYS)
    except ValueError:
        return NotImplemented


def _object(code: int, data: bytes) -> Any:
    match _unpacked(data):
        case [str(module), str(kind), dict(fields), *_] if module.startswith(_MESSAGES):
            return StoredMessage(kind, fields)
    return NotImplemented


def serialise(value: Any) -> str:
    """Plain data as LangGraph's serialiser writes it. Raises TypeError for an integer of over 64 bits."""
    return _MSGPACK + base64.b64encode(ormsgpack.packb(value)).decode()
