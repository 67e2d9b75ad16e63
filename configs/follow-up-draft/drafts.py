"""Check that each candidate has a draft, made of their own facts."""

from __future__ import annotations

import re
from collections import defaultdict
from typing import Any

from crm.reading import Reader, blocks, date_forms, person, plain, strings
from crm.report import EMPTY
from crm.strangers import invented_contacts

_FIELD_LABELS = re.compile(
    r"\b(?:follow.?up|notes?|due|overdue|date|draft|message|last|interaction|none)\b|备注|跟进|日期|草稿|逾期|上次互动",
    re.IGNORECASE,
)
_MIN_DRAFT_BYTES = 15


def verify_fn(state: dict[str, Any]) -> tuple[list[str], list[str]]:
    data, text = state["task_data"], state["artifact"]
    if not text.strip():
        return [EMPTY], []
    candidates = data["candidates"]
    quoted = [data["source"], *(part for candidate in candidates for part in _own_words(candidate))]
    reader = Reader([person(candidate["name"]) for candidate in candidates], quoted)
    sections = _sections(text, reader)
    bad, ok = [], []
    for candidate in candidates:
        problems = _problems(candidate, sections[candidate["name"]], reader, data["today"])
        bad += problems
        if not problems:
            ok.append(f"{candidate['name']} has a draft")
    return bad + invented_contacts(text, reader, data), ok


def _own_words(candidate: dict[str, Any]) -> list[str]:
    return [candidate["note"], *(message["content"] for message in candidate["messages"])]


def _sections(text: str, reader: Reader) -> dict[str, list[str]]:
    """Text belongs to the last candidate named, except that names inside a quoted draft don't count."""
    sections: dict[str, list[str]] = defaultdict(list)
    owner = ""
    level = 0
    for block in blocks(text):
        if not isinstance(block, str):
            is_sideways = any(token.name for cell in block[0] for token in reader.tokens(cell))
            for row in zip(*block, strict=False) if is_sideways else block[1:]:
                names = [token.name.key for cell in row for token in reader.tokens(cell) if token.name]
                sections[names[0] if names else owner].append(" ; ".join(row))
            continue
        quotes = [match.span() for match in re.finditer(r'"[^"]*"|“[^”]*”|「[^」]*」|^\s*>.*', block)]
        mentions = [(token.start, token.name.key) for token in reader.tokens(block) if token.name]
        mentions = [(at, name) for at, name in mentions if not any(a <= at < b for a, b in quotes)]
        if depth := len(block) - len(block.lstrip("#")):
            if mentions or depth <= level:
                owner, level = "", depth if mentions else 0
        elif level:
            # Under a contact's own heading, another name is only a mention.
            mentions = []
        start = 0
        for at, name in mentions:
            if at != mentions[0][0]:
                sections[owner].append(block[start:at])
                start = at
            owner = name
        sections[owner].append(block[start:])
    return sections


def _problems(candidate: dict[str, Any], lines: list[str], reader: Reader, today: str) -> list[str]:
    name, note = candidate["name"], candidate["note"]
    if not lines:
        return [f"{name} has no draft. Add one under that exact name."]
    problems = []
    if _letters(note) not in _letters(" ".join(lines)):
        problems.append(f'The part for {name} must quote their note word for word: "{note}".')
    own_text = " ".join(_unrecognised(line, reader) for line in lines)
    # In bytes, as a Chinese character says about as much as three letters.
    if len(_letters(_FIELD_LABELS.sub("", own_text)).encode()) < _MIN_DRAFT_BYTES:
        problems.append(f"{name} is listed, but has no message to send. Write one.")
    known = {token.value for part in strings(candidate) for token in Reader([]).tokens(plain(part))}
    known |= date_forms(today, *(value for value in known if len(value) == len(today)))
    known |= {str(value) for value in candidate.values() if isinstance(value, int)}
    for line in lines:
        problems += [
            f'"{line[token.start : token.end]}" is not among {name}\'s dates or day counts. '
            f"Their follow-up date is {candidate['follow_up_date']}."
            for token in reader.tokens(line)
            if token.kind in ("date", "days") and token.value not in known
        ]
    return problems


def _unrecognised(line: str, reader: Reader) -> str:
    for token in reversed(reader.tokens(line)):
        line = f"{line[: token.start]} {line[token.end :]}"
    return line


def _letters(text: str) -> str:
    return "".join(filter(str.isalnum, plain(text).casefold()))
