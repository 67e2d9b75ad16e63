"""How an item is filed, and which entries a filter reads.

An index is one sorted set whose scores are all 0, so that its entries sort as text. An entry is a *prefix*
and then the item's *position* in its list. A prefix names a scope, such as a user, and then has a code for
each field that can be filtered within that scope:

    u <user> . <tenant> . <status> . <error> . <position>

An item has one entry for each scope that it is in. All entries with one prefix therefore match the same
filters, and are in the list's order. A query finds the prefixes that match, and merges their entries.

A code is a short hash, so two values can share one. Readers check every item against the real filter.
"""

from __future__ import annotations

import base64
import hashlib
import struct
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple
from urllib.parse import quote, unquote

from steadycrew.core.wire.stored import Owner

# The value of each of an item's fields.
Fields = Mapping[str, str | None]
# For each field that is filtered, the values that match.
Wanted = Mapping[str, Sequence[str | None]]

# Each scope's letter and fields, narrowest first. An item is in a scope if it has the first of those fields.
_SCOPES = {
    "r": ("turn_id", "tenant_id", "user_id", "session_id"),
    "s": ("session_id", "tenant_id", "user_id"),
    "u": ("user_id", "tenant_id"),
    "t": ("tenant_id",),
    "c": ("has_tenant",),
}
_ID_CHARS, _FACET_CHARS = 6, 3
# A position starts with this many hex digits, which sort as its time does.
TIME_DIGITS = 16


class Span(NamedTuple):
    """The positions between two others, of which neither is included."""

    after: str = ""
    before: str = "~"

    def past(self, position: str | None, *, newest_first: bool) -> Span:
        """What is left of the span for a reader who has got as far as `position`."""
        if position is None:
            return self
        if newest_first:
            return Span(self.after, min(self.before, position))
        return Span(max(self.after, position), self.before)


def position_at(time: float, item_id: str = "") -> str:
    """Positions sort by time and then by id, since the bits of positive floats sort as their values do."""
    return struct.pack(">d", max(0.0, time)).hex() + item_id


def time_and_id(position: str) -> tuple[float, str]:
    return struct.unpack(">d", bytes.fromhex(position[:TIME_DIGITS]))[0], position[TIME_DIGITS:]


def session_item(owner: Owner) -> str:
    """A session's id in its index. It is the same text as ends the hash tag of the session's keys."""
    return f"{quote(owner.tenant_id or '', safe='')}:{quote(owner.session_id, safe='')}"


def session_of(crew: str, item_id: str) -> Owner:
    """The inverse of `session_item`. It doesn't say who the user is."""
    tenant_id, _, session_id = item_id.partition(":")
    return Owner(crew=crew, tenant_id=unquote(tenant_id) or None, session_id=unquote(session_id))


@lru_cache(maxsize=4096)
def _code(value: str | None, length: int) -> str:
    if value is None:
        return "."
    hashed = hashlib.sha256(value.encode(errors="replace")).digest()
    return base64.urlsafe_b64encode(hashed[:6]).decode()[:length] + "."


def _columns(letter: str, facets: Sequence[str]) -> list[tuple[str, int]]:
    ids = [(name, 1 if name == "has_tenant" else _ID_CHARS) for name in _SCOPES[letter]]
    return [*ids, *((name, _FACET_CHARS) for name in facets)]


def row_of(fields: Fields, facets: Sequence[str], position: str) -> str:
    """All of an item's entries, as `PREFIX PREFIX|POSITION`. `facets` are its fields that have few values."""
    fields = {**fields, "has_tenant": "yes" if fields["tenant_id"] else None}
    prefixes = [
        letter + "".join(_code(fields[name], length) for name, length in _columns(letter, facets))
        for letter, names in _SCOPES.items()
        if letter == "c" or fields.get(names[0])
    ]
    return f"{' '.join(prefixes)}|{position}"


def position_in(row: str) -> str:
    return row.partition("|")[2]


def pattern_of(wanted: Wanted, facets: Sequence[str]) -> list[list[str]]:
    """For each part of a prefix in the narrowest scope that fits, the texts that match. Empty means any."""
    if list(wanted.get("tenant_id", ())) == [None]:
        wanted = {**wanted, "has_tenant": [None]}
    given = {name for name, values in wanted.items() if any(one is not None for one in values)}
    letter = next((letter for letter, names in _SCOPES.items() if names[0] in given), "c")
    columns = _columns(letter, facets)
    return [[letter], *(sorted({_code(one, size) for one in wanted.get(name, ())}) for name, size in columns)]
