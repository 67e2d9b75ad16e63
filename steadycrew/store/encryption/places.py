"""Where Redis holds content. A rotation needs this only to find what was stored in clear."""

from __future__ import annotations

import re
from typing import NamedTuple

from steadycrew.core.base import Stored
from steadycrew.core.wire.data import Memory, Slot
from steadycrew.core.wire.stored import Exchange, Marks
from steadycrew.store.keys import FORMAT


class Place(NamedTuple):
    # Patterns for the first word of the key's hash tag, for the rest of its name, and for a hash's field.
    group: str
    key: str
    field: str = ".*"
    # The value is `STAMP|CONTENT`.
    is_stamped: bool = False
    # What it holds, if Lua reads a part of that.
    model: type[Stored] | None = None


# The first that fits applies.
_PLACES = (
    Place("turn", "head", "ticket|pin|error"),
    Place("turn", "marks", "call:.*", model=Marks),
    Place("turn", "marks", "fact:.*|snapshot"),
    Place("turn", "whole", "slot:[^=].*", is_stamped=True),
    Place("turn", "slots", "[^@].*", is_stamped=True),
    Place("turn", "approvals", "ballot:.*", is_stamped=True),
    Place("turn", "approvals", "(?!counted:).*"),
    Place("turn", "journal|whole|events|graph"),
    Place("session", "meta", "summary"),
    Place("session", "exchanges", model=Exchange),
    Place("session", "slots|whole|graph"),
    Place("user", "slots", is_stamped=True, model=Slot),
    Place("session|user", "memories", model=Memory),
    Place("session|user", "memories:vectors|items"),
    Place("crew", "plan:.*|audit:.*|delivery:[0-9a-f]+"),
)
_PATTERNS = [
    (re.compile(rf"{FORMAT}:\{{({one.group})(:[^}}]*)?\}}:({one.key})", re.DOTALL), one) for one in _PLACES
]


def places_in(key: str) -> list[Place]:
    return [place for pattern, place in _PATTERNS if pattern.fullmatch(key)]


def place_of(field: str, among: list[Place]) -> Place | None:
    return next((place for place in among if re.fullmatch(place.field, field, re.DOTALL)), None)
