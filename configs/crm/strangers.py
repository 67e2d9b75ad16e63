"""Find people in a report who are not in the data.

No rule tells a name from other words, so this looks only where a report puts people: in a column or a list
with real contacts, next to one, before a count of days, or after a greeting or a verb such as "call".
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from .reading import Reader, Table, blocks, plain, strings

# Private-use characters stand in for what the reader has recognised.
_CONTACT, _KNOWN, _TIME = "\ue000", "\ue001", "\ue002"

_WORD = r"[A-ZÀ-Þ][a-zß-ÿ]+(?:['-]?[A-Z][a-z]+)?"
_LATIN = rf"(?<![A-Za-z]){_WORD}(?: {_WORD}){{0,3}}(?![A-Za-z])"
_FULL = rf"(?<![A-Za-z]){_WORD}(?: {_WORD}){{1,3}}(?![A-Za-z])"
_SURNAMES = "王李张刘陈杨黄赵吴徐孙马朱胡郭何林罗郑梁谢宋唐许韩冯邓曹彭"
_SURNAMES += "肖田董袁潘蒋蔡杜叶苏魏吕丁沈姚卢姜崔钟谭陆汪范廖贾夏韦孟秦"
_HAN = rf"(?:[{_SURNAMES}][\u4e00-\u9fff]{{1,2}}?|[小老][{_SURNAMES}周高])"
_CLAUSE_START = r"(?:(?<![\u4e00-\u9fff])|(?<=[和与及给跟]))"
_VERBS = r"(?i:hi|hello|hey|dear|call|message|ping|text|contact|out to|up with|in with|write to|draft for)"
_IN_PROSE = [
    re.compile(pattern)
    for pattern in (
        rf"({_FULL})[^.;{_CONTACT}{_KNOWN}]{{0,60}}{_TIME}",
        rf"\b{_VERBS} ({_LATIN})",
        rf"{_CONTACT}(?: ?\([^)]*\))?(?:,? and|,? or|,|、|和) ?({_FULL})",
        rf"({_FULL})(?:,| and| or) {_CONTACT}",
        rf"{_CLAUSE_START}({_HAN})(?:[ :(,-]|已经?|有|也){{0,4}}(?:{_TIME}|你好|您好)",
        rf"(?:联系|问候|跟进|{_CONTACT}[、和与])(?:一下)? ?({_HAN})(?![\u4e00-\u9fff])",
        rf"{_CLAUSE_START}({_HAN})[、和与]{_CONTACT}",
    )
]
_PERSON_COLUMN = re.compile(r"contact(?: name)?|person|who|recipient|联系人|姓名|收件人", re.IGNORECASE)
_ITEM = re.compile(r"( *(?:#+|[-+]|\d+[.)、]))\s*(?:\d+[.)、] ?)?(.*)")
_ORDINARY = """
    a about action actions additional advice after again all also and are as ask at average before both by
    call chat check closing cold conclusion consider contact contacts context cooling count crm current data
    date day days dear details draft drafts due everyone finally first follow follow-up follow-ups for
    frequency from gap generated group groups hello hey hi highlights history however i in information
    interaction interactions is it key last list longest meanwhile message messages metrics most n/a name
    next no none note notes of on only or other others overall overdue overview period ping plan please
    priority quiet reach recent recommendation recommendations relationship relationships reminder report
    review send sent silence silent since source stale stalest start status steps suggested suggestion
    suggestions summary target text the them then there these this tip tips to today top total until up
    upcoming ups us wechat week weekly with you your
    monday tuesday wednesday thursday friday saturday sunday
    january february march april may june july august september october november december
    无 暂无 合计 总计 共计 其他 备注 建议 总结 平均 最长 说明 许多 许久 马上 谢谢 何时 陆续 日期 截至 今天
"""
_ORDINARY_WORDS = frozenset(_ORDINARY.split())


def invented_contacts(text: str, reader: Reader, data: dict[str, Any]) -> list[str]:
    """One issue for each stranger. The reader's people are the real contacts."""
    listed: list[str] = []
    mentioned: list[str] = []
    lines: list[str] = []
    for block in blocks(text):
        if isinstance(block, str):
            lines.append(_mark(block, reader))
        else:
            table = [[_mark(cell, reader) for cell in row] for row in block]
            listed += _in_table(table)
            mentioned += (name for row in table[1:] for cell in row for name in _in_prose(cell))
    listed += _in_lists(lines)
    mentioned += (name for line in lines for name in _in_prose(line))
    # Someone who comes up in a note or a chat may be mentioned, but not listed as a contact.
    source = plain(" ".join(strings(data))).casefold()
    mentioned = [
        n for n in map(_trim, mentioned) if not re.search(rf"(?<![a-z]){re.escape(n.casefold())}", source)
    ]
    return [
        f'"{name}" is not one of the contacts in the data. Remove it, or use the name as the data has it.'
        for name in dict.fromkeys([*map(_trim, listed), *mentioned])
        if any(map(str.isalpha, name))
    ]


def _mark(line: str, reader: Reader) -> str:
    for token in reversed(reader.tokens(line)):
        if token.kind == "number" or (
            token.kind == "skip" and re.match(r"[\s#>]*\d+[.)、]", line[: token.end])
        ):
            continue
        mark = _TIME if token.kind in ("days", "date") else _KNOWN
        line = (
            line[: token.start]
            + (_CONTACT if token.name and token.name.unit == "person" else mark)
            + line[token.end :]
        )
    return line


def _trim(name: str) -> str:
    return " ".join(word for word in name.split() if word.casefold() not in _ORDINARY_WORDS)


def _lead(text: str) -> str:
    """What a cell or an item starts with, if that is short and not yet recognised."""
    lead = re.split(rf"[:(,{_TIME}]| - |[–—]|\d", text)[0].strip()
    return "" if _CONTACT in lead or _KNOWN in lead or len(lead.split()) > 4 or len(lead) > 40 else lead


def _in_prose(line: str) -> Iterator[str]:
    if line.startswith("# "):
        return
    for name in (match[1] for pattern in _IN_PROSE for match in pattern.finditer(line)):
        # One word left over from a phrase in title case, as in "Week Starting", is no name.
        if " " not in name or " " in _trim(name):
            yield name


def _in_table(table: Table) -> Iterator[str]:
    header, *rows = table
    if _CONTACT in header:
        yield from map(_lead, header[1:])
    for index, title in enumerate(header):
        column = [row[index] for row in rows if index < len(row)]
        if _PERSON_COLUMN.fullmatch(title) or 2 * column.count(_CONTACT) >= len(column):
            yield from map(_lead, column)


def _in_lists(lines: list[str]) -> Iterator[str]:
    """Items, or headings of one level, that stand among items that begin with a real contact."""
    siblings: dict[tuple[int, str], list[str]] = defaultdict(list)
    section = 0
    for line in lines:
        item = _ITEM.match(line)
        is_heading = line.startswith("#")
        if is_heading or (line.strip() and not item and not line.startswith(" ")):
            section += 1
        if item and not item[2].startswith(_KNOWN):
            siblings[0 if is_heading else section, re.sub(r"\d+", "1", item[1])].append(item[2])
    for (_, marker), entries in siblings.items():
        if 2 * sum(entry.startswith(_CONTACT) for entry in entries) >= len(entries):
            # In a list, a single word is more often a label ("Momentum: strong") than a name.
            name = f"{_LATIN if '#' in marker else _FULL}|{_HAN}"
            for entry in entries:
                lead = _lead(entry)
                is_nickname = _TIME in entry and " " not in lead and (lead.isascii() or len(lead) <= 4)
                if _CONTACT not in entry and (is_nickname or re.fullmatch(name, lead)):
                    yield lead
