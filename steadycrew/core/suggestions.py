"""Suggesting what a mistyped name may have meant."""

from __future__ import annotations

import unicodedata
from collections.abc import Iterable
from difflib import get_close_matches


def nearest(name: str, valid: Iterable[str]) -> str:
    """A sentence that offers the closest valid name, or failing that lists them."""
    names = sorted(set(valid))
    plain = unicodedata.normalize("NFKC", name[:200]).casefold()
    in_other_case = [one for one in names if one.casefold() == plain and one != name]
    if close := in_other_case or get_close_matches(name[:200], names, n=1, cutoff=0.6):
        return f' Did you mean "{close[0]}"?'
    return f" Choose from: {', '.join(names[:30])}." if names else ""
