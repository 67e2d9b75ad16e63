"""Read Markdown, in English or Chinese, as lines and tables of names, numbers and dates."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

Table = list[list[str]]
Kind = Literal["name", "skip", "date", "days", "number"]

_MONTHS = ["jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec"]
_MONTH = (
    r"(?P<m>Jan(?:uary)?|Feb(?:ruary)?|Mar(?:ch)?|Apr(?:il)?|May|June?|July?|Aug(?:ust)?"
    r"|Sep(?:t|tember)?|Oct(?:ober)?|Nov(?:ember)?|Dec(?:ember)?)\b"
)
_DAY = r"(?P<d>\d\d?)(?:st|nd|rd|th)?\b"
_DATES = [
    re.compile(pattern, re.ASCII)
    for pattern in (
        r"(?<!\d)(?P<y>\d{4})[-/.](?P<m>\d\d?)[-/.](?P<d>\d\d?)(?!\d)",
        r"(?<!\d)(?:(?P<y>\d{4}) ?年 ?)?(?P<m>\d\d?) ?月 ?(?P<d>\d\d?) ?[日号]",
        rf"\b{_MONTH}\.? {_DAY}(?:,? (?P<y>\d{{4}}))?",
        rf"\b{_DAY} {_MONTH}(?:,? (?P<y>\d{{4}}))?",
    )
]
_DAYS = r"(?P<days>[ -]?(?:days?\b|d\b|天))"
_NUMBER = re.compile(
    rf"(?<![A-Za-z\d#])(?<![A-Za-z\d]_)(?P<n>\d+(?:,\d{{3}}(?!\d))*(?:\.\d+)?+)(?:{_DAYS}|(?![A-Za-z\d]))",
    re.ASCII | re.IGNORECASE,
)
_ENGLISH = "zero one two three four five six seven eight nine ten eleven twelve"
_WORDS = {word: n for words in (_ENGLISH.split(), "零一二三四五六七八九十") for n, word in enumerate(words)}
_WORDS |= {"no": 0, "none": 0, "无": 0, "没有": 0, "两": 2}
_SPELLED = re.compile(
    rf"(?P<n>(?<!-)\b(?:{_ENGLISH.replace(' ', '|')}|none|no)\b|无|没有"
    rf"|(?<![二三四五六七八九十百])[零一二两三四五六七八九十](?=[个位条次人名组天])){_DAYS}?",
    re.ASCII | re.IGNORECASE,
)
# Numbers that count nothing: time windows, ranks, ids, shares, the 48 of "12 of 48", clock times.
_INCIDENTAL = re.compile(
    r"(?:\b(?:last|past|next|within|over|than|in)|近|过去|未来|超过) ?(?:7|30) ?(?:days|天)"
    r"|(?<!\d)(?:7|30) ?(?:天以?[内上]|\+ ?(?:days|天))|(?:\btop|前) ?\d+|\b\d+ (?:stalest|longest)"
    r"|(?<=\d)(?: (?:out )?of (?:the |your )?| ?/ ?)\d+\b(?![-/])"
    r"|\b\d\d?:\d\d(?::\d\d)?|\bbefore 2000|早于 ?2000"
    r"|\b[\d.]+ ?(?:%|(?:minute|hour|week|month|year)s?\b(?![ _](?:contacts|interactions))"
    r"|分钟|小时|个月|年)|\b(?:contact|contact_id|id)(?: ?= ?| )\d+",
    re.ASCII | re.IGNORECASE,
)


@dataclass(frozen=True)
class Name:
    """Something that a report gives numbers for. A person has several; the others have one."""

    key: str
    pattern: re.Pattern[str]
    unit: Literal["count", "days", "person"] = "count"


class Token(NamedTuple):
    start: int
    end: int
    kind: Kind
    value: str = ""
    name: Name | None = None


def plain(text: str) -> str:
    """The text without emphasis, and with full-width digits and punctuation as ASCII."""
    # The space keeps "3，120" from becoming one number.
    text = unicodedata.normalize("NFKC", text.replace("，", ", "))
    text = re.sub(r"\\(?=[_*#.\[\]()-])|[*`]", "", re.sub(r"(?m)^( *)\* ", r"\1- ", text))
    return re.sub(r"(?<=\S)[ \t]+", " ", text)


def literal(text: str) -> str:
    """A pattern for `text` as whole words, as it reads after `plain`."""
    body = r"\s*".join(map(re.escape, plain(text).split())).replace(r"\|", r"\\?\|")
    return rf"(?<![A-Za-z\d]){body}(?![A-Za-z\d])" if text.isascii() and body else body or "(?!)"


def figure(key: str, *labels: str, unit: Literal["count", "days"] = "count") -> Name:
    """A metric or a check, known by its key, with or without underscores, or by a label's pattern."""
    spelled = "[ _-]?".join(map(re.escape, plain(key).split("_")))
    choices = "|".join([spelled, *(label.replace(" ", "[ _-]?") for label in labels)])
    return Name(key, re.compile(rf"(?<![A-Za-z])(?:{choices})(?![A-Za-z])", re.IGNORECASE), unit)


def person(name: str) -> Name:
    return Name(name, re.compile(literal(name)), "person")


def strings(data: Any) -> Iterator[str]:
    """Every key and string in JSON data."""
    if isinstance(data, str):
        yield data
    elif isinstance(data, dict | list):
        for item in [*data, *data.values()] if isinstance(data, dict) else data:
            yield from strings(item)


def blocks(text: str) -> Iterator[str | Table]:
    """Each line of a report, with the lines of a table gathered into one table."""
    lines = plain(text).splitlines()
    table: Table = []
    for line, following in zip(lines, [*lines[1:], ""], strict=False):
        if "|" in line and (table or _is_rule(following)):
            if not _is_rule(line):
                cells = re.split(r"(?<!\\)\|", re.sub(r"^\||(?<!\\)\|$", "", line.strip()))
                table.append([cell.strip() for cell in cells])
            continue
        if table:
            yield table
            table = []
        yield line
    if table:
        yield table


def _is_rule(line: str) -> bool:
    return "|" in line and "-" in line and not line.strip("|-: ")


class Reader:
    """Finds the names and values in a line. `quoted` is text from the data, whose numbers claim nothing."""

    def __init__(self, names: Sequence[Name], quoted: Iterable[str] = ()) -> None:
        self.names = names
        texts = {text.rstrip(".。") for text in quoted if len(text) > 3 and any(map(str.isalpha, text))}
        self._skipped = [_INCIDENTAL, *(re.compile(literal(text), re.IGNORECASE) for text in texts)]

    def tokens(self, line: str, spelled: bool = False) -> list[Token]:
        """With `spelled`, small numbers written as words are read too."""
        found = [Token(*m.span(), "name", name=n) for n in self.names for m in n.pattern.finditer(line)]
        found += [
            Token(m.start(), m.end(), "date", _date(m)) for pattern in _DATES for m in pattern.finditer(line)
        ]
        found += [Token(*m.span(), "skip") for pattern in self._skipped for m in pattern.finditer(line)]
        if ordinal := re.match(r"[\s#>]*\(?\d+(?:[.)] |[.)](?=\D)|、)", line):
            found.append(Token(*ordinal.span(), "skip"))
        for match in [*_NUMBER.finditer(line), *(_SPELLED.finditer(line) if spelled else ())]:
            value = str(_WORDS.get(match["n"].lower(), match["n"])).replace(",", "")
            found.append(Token(match.start(), match.end(), "days" if match["days"] else "number", value))
        # The longest wins, so "new contacts this week" isn't read as "contacts this week".
        tokens: list[Token] = []
        taken: set[int] = set()
        for token in sorted(found, key=lambda token: token.start - token.end):
            if taken.isdisjoint(range(token.start, token.end)):
                taken.update(range(token.start, token.end))
                tokens.append(token)
        return sorted(tokens, key=lambda token: token.start)


def date_forms(*days: str | None) -> frozenset[str]:
    """The values that ISO dates can have as tokens: with the year, and without."""
    return frozenset(form for day in days if day for form in (day[:10], day[5:10]))


def _date(match: re.Match[str]) -> str:
    month = int(match["m"]) if match["m"].isdigit() else _MONTHS.index(match["m"][:3].lower()) + 1
    return (f"{match['y']}-" if match["y"] else "") + f"{month:02}-{int(match['d']):02}"
