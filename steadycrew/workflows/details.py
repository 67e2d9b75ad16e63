"""What the Temporal UI says of a turn that waits."""

from __future__ import annotations

from datetime import UTC, datetime

from steadycrew.core.display import fenced
from steadycrew.core.wire.protocol import DECIDE
from steadycrew.core.wire.results import Awaited

_SHOWN = 10
# For each kind of wait: its heading, and what introduces the way to end it.
_WORDS = {
    "decision": ("Waiting for a decision", f"Send the signal `{DECIDE}` with this input, or with `reject`:"),
    "answer": ("Waiting for an answer", f"Send the signal `{DECIDE}` with the answer as its `value`:"),
    "event": ("Waiting for an event", "This delivers it:"),
    "sleep": ("Sleeping", ""),
}


def details_of(awaited: list[Awaited]) -> str:
    parts = [_described(one) for one in awaited[:_SHOWN]]
    if len(awaited) > _SHOWN:
        parts.append(f"…and {len(awaited) - _SHOWN} more. `steadycrew show` lists them all.")
    return "\n\n".join(parts)


def _described(awaited: Awaited) -> str:
    heading, way_to_end = _WORDS[awaited.kind]
    lines = [
        f"**{heading}** until {datetime.fromtimestamp(awaited.expires_at, UTC):%Y-%m-%d %H:%M} UTC",
        fenced(awaited.about),
    ]
    return "\n".join([*lines, way_to_end, fenced(awaited.how_to_end)] if way_to_end else lines)


def timer_summary(awaited: list[Awaited]) -> str:
    kinds = {one.kind for one in awaited}
    if kinds & {"decision", "answer"}:
        return f"waiting for the signal {DECIDE}: see User Metadata"
    if kinds:
        return f"{'waiting for an event' if 'event' in kinds else 'sleeping'}: see User Metadata"
    return "waiting for a delay or a deadline"
