"""Work out which name each number or date in a report belongs to, whatever the layout.

A claim is *firm* when name and value share a clause, or a table's row or column. A wrong firm claim fails
the report even if the right value is elsewhere. A loose claim ("Count: 3" under a heading) can only
satisfy a name, since the number may be about something else.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import NamedTuple

from .reading import Name, Reader, Table, Token, blocks

_SENTENCE_END = re.compile(r"[.!?](?:\s|$)|[。;]")
_CLAUSE_END = re.compile(rf"{_SENTENCE_END.pattern}|[,、]|\b(?:and|but|while)\b|和|以及")
_ASIDE_COLUMN = re.compile(r"#|no\.?|rank|id|priority|samples?|序号|排名|编号|优先级|样例", re.IGNORECASE)
_TEXT_COLUMN = re.compile(r"group|notes?|分组|备注", re.IGNORECASE)
_VALUE_COLUMN = re.compile(r"count|value|number|total|数|值", re.IGNORECASE)


class Claim(NamedTuple):
    name: Name
    value: str
    firm: bool
    excerpt: str


class Claims:
    """What a report says about each name: its numbers, or with `dates`, its dates."""

    def __init__(self, text: str, reader: Reader, dates: bool = False) -> None:
        self._by_name: dict[Name, list[Claim]] = defaultdict(list)
        for claim in _Binder(reader, dates, spelled=False).read(text):
            self._by_name[claim.name].append(claim)
        if not dates:
            # "One" and "no" are too often just words to be held against a report.
            in_digits = set(self._by_name)
            for claim in _Binder(reader, dates, spelled=True).read(text):
                if claim.name not in in_digits:
                    self._by_name[claim.name].append(claim._replace(firm=False))

    def of(self, name: Name) -> list[Claim]:
        return self._by_name[name]

    def problem(
        self, name: Name, what: str, right: Collection[str], also: Collection[str] = (), required: bool = True
    ) -> str | None:
        """What is wrong, if anything. `right` holds the true value's forms; `also`, other true values."""
        claims = self.of(name)
        stated = any(claim.value in right for claim in claims)
        wrong = [claim for claim in claims if claim.value not in right and claim.value not in also]
        truth = f"{what} is {max(right, key=len)}" if right else f"{what} is not in the data"
        if blamed := [claim for claim in wrong if claim.firm] or (wrong if required and not stated else []):
            return f'{truth}, but the report gives {blamed[0].value} in "{blamed[0].excerpt[:160]}".'
        if required and not stated:
            return f'{truth}, and the report must say so: write the value beside "{name.key}".'
        return None


class _Binder:
    def __init__(self, reader: Reader, dates: bool, spelled: bool) -> None:
        self.reader = reader
        self.kinds = ("date",) if dates else ("number", "days")
        self.spelled = spelled
        self.waiting: Name | None = None

    def read(self, text: str) -> Iterator[Claim]:
        for block in blocks(text):
            if isinstance(block, str):
                if block.startswith("#"):
                    self.waiting = None
                yield from self._line(block)
            else:
                yield from self._table(block)
                self.waiting = None

    def _line(self, line: str) -> Iterator[Claim]:
        is_about_a_person = False
        for clause in self._clauses(line):
            names = [token for token in clause if token.name]
            owners = _pair(names, [token for token in clause if not token.name])
            for token in clause:
                if token.name:
                    if token.name.unit == "person":
                        self.waiting, is_about_a_person = token.name, True
                    elif token in owners.values():
                        self.waiting, is_about_a_person = None, False
                    # In "Ada, friends, 45 days" the days are still Ada's.
                    elif not is_about_a_person:
                        self.waiting = token.name
                elif token in owners and (name := owners[token].name):
                    # Beside a person, a bare number may count anything.
                    firm = name.unit != "person" or token.kind != "number"
                    yield Claim(name, token.value, firm, line.strip())
                elif self.waiting and _suits(self.waiting, token):
                    yield Claim(self.waiting, token.value, False, line.strip())
                    if self.waiting.unit != "person":
                        self.waiting = None

    def _clauses(self, line: str) -> Iterator[list[Token]]:
        boundary = _SENTENCE_END if re.search("respectively|分别", line) else _CLAUSE_END
        clause: list[Token] = []
        position = 0
        for token in self.reader.tokens(line, self.spelled):
            if boundary.search(line[position : token.start]):
                yield clause
                clause = []
            position = token.end
            if token.name and clause and clause[-1].name:
                # A second name that repeats or glosses the first is no rival for the number.
                gap = line[clause[-1].end : token.start]
                if token.name == clause[-1].name or gap.count("(") > gap.count(")"):
                    clause[-1] = clause[-1]._replace(end=token.end)
                    continue
            if token.name or token.kind in self.kinds:
                clause.append(token)
        yield clause

    def _table(self, table: Table) -> Iterator[Claim]:
        header, *rows = table
        across = [self._name_in(cell) for cell in header]
        under_heading = self.waiting
        for row in rows:
            cells = [(t, c) for t, c in zip(header, row, strict=False) if not _ASIDE_COLUMN.fullmatch(t)]
            excerpt = " | ".join(row)
            values = {i: value for i, (_, cell) in enumerate(cells) if (value := self._value_in(cell))}
            values = {i: value for i, value in values.items() if not _TEXT_COLUMN.fullmatch(cells[i][0])}
            names = {i: name for i, (_, cell) in enumerate(cells) if (name := self._name_in(cell))}
            if not values:
                self.waiting = None
                yield from self._line("; ".join(cell for _, cell in cells))
            elif names:
                titles = [title for title, _ in cells]
                yield from (Claim(n, v.value, True, excerpt) for n, v in _along_row(names, values, titles))
            else:
                for column, cell in zip(across, row, strict=False):
                    name, value = column or under_heading, self._value_in(cell)
                    if name and value and _suits(name, value):
                        yield Claim(name, value.value, column is not None, excerpt)

    def _name_in(self, cell: str) -> Name | None:
        return next((token.name for token in self.reader.tokens(cell) if token.name), None)

    def _value_in(self, cell: str) -> Token | None:
        """The value that a cell begins with, if it does."""
        first = next(iter(self.reader.tokens(cell, self.spelled)), None)
        leads = first and first.kind in self.kinds and not any(map(str.isalnum, cell[: first.start]))
        return first if leads else None


def _along_row(
    names: dict[int, Name], values: dict[int, Token], titles: list[str]
) -> Iterator[tuple[Name, Token]]:
    """A row belongs to its first name. Another takes over only where the columns repeat."""
    first = min(names)
    starts = [index for index in names if titles[index] == titles[first]]
    for start, end in zip(starts, [*starts[1:], len(titles)], strict=True):
        name = names[start]
        own = [
            i for i in range(0 if start == first else start, end) if i in values and _suits(name, values[i])
        ]
        if name.unit != "person":
            own = ([i for i in own if _VALUE_COLUMN.search(titles[i])] or own)[:1]
        yield from ((name, values[index]) for index in own)


def _suits(name: Name, value: Token) -> bool:
    return name.unit == "person" or value.kind == "number" or (name.unit, value.kind) == ("days", "days")


def _pair(names: list[Token], values: list[Token]) -> dict[Token, Token]:
    """Give each value in a clause its name: in order if they come out even, or else the nearest."""
    fits = [(name, value) for name in names for value in values if name.name and _suits(name.name, value)]
    in_order = list(zip(names, values, strict=False))
    if len(names) == len(values) and all(pair in fits for pair in in_order):
        return {value: name for name, value in in_order}
    owners: dict[Token, Token] = {}
    for name, value in sorted(fits, key=lambda p: max(p[1].start - p[0].end, p[0].start - p[1].end + 1)):
        if value not in owners and name not in owners.values():
            owners[value] = name
    return owners
