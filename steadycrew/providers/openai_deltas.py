"""Joining the events of a stream in OpenAI's chat format, before its SDK and LangChain make objects of each.

Neighbours are joined only if each adds a piece to the same text, and says nothing else. Every other byte
goes on as it came, so whatever is odd or broken is still the SDK's to judge.
"""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any

from pydantic_core import from_json, to_json

from steadycrew.core.base import Json

_BLANK_LINES = (b"\n\n", b"\r\n\r\n")
_BLANK_LINE = re.compile(b"(%s|%s)" % _BLANK_LINES)
_TEXT_FIELDS = ("content", "reasoning_content", "reasoning")
# These may differ between two pieces of one text. OpenAI pads each event with a random `obfuscation`.
_INCIDENTAL = {"created": None, "obfuscation": None}


@dataclass(slots=True)
class _Run:
    """One or more events that add to the same text, which belongs at `holder[field]` inside `chunk`."""

    chunk: Json
    holder: Json
    field: str
    pieces: list[str]

    def continues(self, earlier: _Run) -> bool:
        return self.field == earlier.field and self.chunk | _INCIDENTAL == earlier.chunk | _INCIDENTAL

    def as_event(self) -> bytes:
        self.holder[self.field] = "".join(self.pieces)
        return b"data: %s\n\n" % to_json(self.chunk)


class DeltaJoiner:
    """Takes a stream's bytes in batches, which may end anywhere. It holds nothing back."""

    def __init__(self) -> None:
        # Whether the last whole event was a piece of text, so that more of the same is likely to follow.
        self.is_in_text = False
        self._is_in_event = False

    def join(self, batch: bytes) -> bytes:
        *parts, unfinished = _BLANK_LINE.split(batch)
        joined: list[bytes | _Run] = []
        for event, blank_line in zip(parts[::2], parts[1::2], strict=True):
            run = None if self._is_in_event else _as_run(event)
            self.is_in_text, self._is_in_event = run is not None, False
            if run and joined and isinstance(last := joined[-1], _Run) and run.continues(last):
                last.pieces += run.pieces
            else:
                joined.append(run or event + blank_line)
        self._is_in_event |= bool(unfinished)
        return b"".join(one.as_event() if isinstance(one, _Run) else one for one in joined) + unfinished


def _as_run(event: bytes) -> _Run | None:
    if not event.startswith(b"data:") or b"\n" in event or b"\r" in event:
        return None
    try:
        # This parser refuses half of a surrogate pair, which joining would turn into another character.
        chunk = from_json(event.removeprefix(b"data:"), allow_inf_nan=False)
    except ValueError:
        return None
    match chunk:
        case {"choices": [{"delta": dict(delta)} as choice]} if not (
            chunk.get("usage") or chunk.get("error") or choice.get("finish_reason") or choice.get("logprobs")
        ):
            if place := _place_of_text(delta):
                holder, field = place
                return _Run(chunk, holder, field, [holder.pop(field)])
    return None


def _place_of_text(delta: Json) -> tuple[Json, str] | None:
    """Where the delta has its piece of an answer, of reasoning or of a call's arguments, if that is all."""
    match _said(delta, besides="role"):
        case [(field, str())] if field in _TEXT_FIELDS:
            return delta, field
        case [("tool_calls", [{"index": int(), "function": dict(function)} as call])]:
            match _said(call, besides="index"), _said(function):
                case [_], [("arguments", str())]:
                    return function, "arguments"
    return None


def _said(fields: Json, besides: str = "") -> list[tuple[str, Any]]:
    return [(name, value) for name, value in fields.items() if name != besides and value not in (None, "")]
