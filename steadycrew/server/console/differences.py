"""Laying two lists of items side by side, with the words that differ marked."""

from __future__ import annotations

import re
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher
from itertools import groupby, takewhile, zip_longest
from typing import Generic, NamedTuple, TypeVar

T = TypeVar("T")

# Chinese and Japanese have no spaces, so each of their characters is a word. "129.50" and "don't" are one.
_WORD = re.compile(r"[\u3040-\u9fff]|\w+(?:[.,']\w+)*|\s+|.")
# difflib's time grows with the product of the two lengths. Past the first of these it takes its shortcut of
# skipping common items. Past the second, all between the first difference and the last counts as changed.
_EXACT_PAIRS = 40_000
_MOST_PAIRS = 4_000_000


class Run(NamedTuple):
    text: str
    is_changed: bool = False


class Text(NamedTuple):
    heading: str
    text: str
    # It is shown only when its reader opens it, or it differs.
    is_folded: bool = False


@dataclass(frozen=True)
class Item:
    """A step of a turn, or a part of a request. It can only stand beside an item of the same `kind`."""

    kind: Hashable
    title: str
    texts: tuple[Text, ...]


Compared = TypeVar("Compared", bound=Item)


@dataclass(frozen=True)
class Side(Generic[Compared]):
    item: Compared
    texts: list[tuple[Text, list[Run]]]


@dataclass(frozen=True)
class Row(Generic[Compared]):
    old: Side[Compared] | None
    new: Side[Compared] | None
    is_same: bool


def side_by_side(old: Sequence[Compared], new: Sequence[Compared]) -> list[Row[Compared]]:
    return [_row(*pair) for pair in paired(old, new)]


def paired(old: Sequence[Compared], new: Sequence[Compared]) -> list[tuple[Compared | None, Compared | None]]:
    return list(_aligned(old, new, [_whole, lambda item: (item.kind, item.title), lambda item: item.kind]))


def unmarked(item: Compared) -> Side[Compared]:
    return Side(item, [(one, [Run(one.text)]) for one in item.texts])


def _whole(item: Item) -> Hashable:
    return item.kind, item.title, item.texts


def _row(old: Compared | None, new: Compared | None) -> Row[Compared]:
    if old is None or new is None:
        return Row(unmarked(old) if old else None, unmarked(new) if new else None, is_same=False)
    left, right = Side(old, []), Side(new, [])
    for was, now in _aligned(old.texts, new.texts, [lambda text: text, lambda text: text.heading]):
        removed, added = marked(was.text if was else "", now.text if now else "")
        if was:
            left.texts.append((was, removed))
        if now:
            right.texts.append((now, added))
    return Row(left, right, _whole(old) == _whole(new))


def _aligned(
    old: Sequence[T], new: Sequence[T], keys: Sequence[Callable[[T], Hashable]]
) -> Iterator[tuple[T | None, T | None]]:
    """Pair the items that agree in the first key, then between those the ones that agree in the next."""
    if not (keys and old and new):
        yield from zip_longest(old, ())
        yield from zip_longest((), new)
        return
    for is_equal, was, now in _blocks([*map(keys[0], old)], [*map(keys[0], new)]):
        yield from (
            zip(old[was], new[now], strict=True) if is_equal else _aligned(old[was], new[now], keys[1:])
        )


def marked(old: str, new: str) -> tuple[list[Run], list[Run]]:
    """Each text in runs, which join up to it. Lines are compared first, so that a long prompt is quick."""
    pieces: list[tuple[bool, str, str]] = []
    for is_equal, was, now in _split(old.splitlines(keepends=True), new.splitlines(keepends=True)):
        pieces += [(True, was, now)] if is_equal else _by_word(was, now)
    left, right = [], []
    for is_equal, group in groupby(pieces, key=lambda piece: piece[0]):
        _, olds, news = zip(*group, strict=True)
        left.append(Run("".join(olds), not is_equal))
        right.append(Run("".join(news), not is_equal))
    return [run for run in left if run.text], [run for run in right if run.text]


def _by_word(old: str, new: str) -> list[tuple[bool, str, str]]:
    """A space between two changes joins them, since a phrase is easier to read than its words."""
    pieces = _split(_WORD.findall(old), _WORD.findall(new))
    return [
        (is_equal and not (was == " " and 0 < place < len(pieces) - 1), was, now)
        for place, (is_equal, was, now) in enumerate(pieces)
    ]


def _split(old: list[str], new: list[str]) -> list[tuple[bool, str, str]]:
    return [(is_equal, "".join(old[was]), "".join(new[now])) for is_equal, was, now in _blocks(old, new)]


def _blocks(old: Sequence[Hashable], new: Sequence[Hashable]) -> Iterator[tuple[bool, slice, slice]]:
    """The stretches of both lists, in order, each with whether it is equal in the two."""
    start = _shared_start(old, new)
    tail = _shared_start(old[start:][::-1], new[start:][::-1])
    old_end, new_end = len(old) - tail, len(new) - tail
    pairs = (old_end - start) * (new_end - start)
    if start:
        yield True, slice(start), slice(start)
    if pairs > _MOST_PAIRS:
        yield False, slice(start, old_end), slice(start, new_end)
    else:
        matcher = SequenceMatcher(None, old[start:old_end], new[start:new_end], autojunk=pairs > _EXACT_PAIRS)
        for tag, *places in matcher.get_opcodes():
            ends = [start + place for place in places]
            yield tag == "equal", slice(*ends[:2]), slice(*ends[2:])
    if tail:
        yield True, slice(old_end, None), slice(new_end, None)


def _shared_start(old: Sequence[Hashable], new: Sequence[Hashable]) -> int:
    return sum(takewhile(bool, (was == now for was, now in zip(old, new, strict=False))))
