"""Read the questions out of a report: headings, a numbered list or a table, in English or Chinese."""

from __future__ import annotations

import re
import unicodedata
from dataclasses import dataclass

LEVELS = {
    "easy": "easy|basic|beginner|简单|初级|基础",
    "medium": "medium|intermediate|中等|中级",
    "hard": "hard|advanced|difficult|困难|高级|较难",
}
_LABELS = {
    "topic": "topic|主题|知识点|考点",
    "level": "difficulty|level|难度",
    "kind": "type|kind|类型|题型",
    "question": "question|q|题目|问题",
    "answer": "(?:model |reference |sample )?answer|a|solution|(?:参考)?答案|解答",
}
_FIELD = re.compile(
    r"(?:^|(?<=[\s(\[|,;。?]))(?:"
    + "|".join(f"(?P<{name}>{labels})" for name, labels in _LABELS.items())
    + r") ?(?::|$(?<=answer)|$(?<=答案))",
    re.IGNORECASE,
)
_NAMED_START = re.compile(
    r"[#\s>-]*(?:(?:question|q|问题|题目?) ?\d+|第 ?[\d一二三四五六七八九十]+ ?题)", re.IGNORECASE
)
_NUMBERED_START = re.compile(r"(?:#+ *)?\d+[.)、]")
_EDGE = r"[\[\]()【】|,:;·/、–—]| - "
_CODE = "\ue000"


@dataclass(frozen=True)
class Question:
    lines: range
    topic: str
    level: str | None
    text: str
    answer: str
    is_coding: bool
    has_code: bool


def read_questions(report: str, topics: list[str]) -> list[Question]:
    lines = _without_code(report)
    return _from_tables(lines) or _from_blocks(lines, topics)


def plain(text: str) -> str:
    return re.sub(r"[*`]", "", unicodedata.normalize("NFKC", text))


def _without_code(report: str) -> list[str]:
    """Code becomes a placeholder, line for line, so that a comment in it can't pass for a heading."""
    lines = []
    inside = False
    for line in report.splitlines():
        if line.lstrip().startswith(("```", "~~~")) and line.count("```") < 2:
            inside = not inside
            lines.append("")
        elif inside:
            lines.append(_CODE if line.strip() else "")
        else:
            lines.append(plain(re.sub(r"```.+?```|<code>.+?</code>", _CODE, line)).rstrip())
    return lines


def _from_tables(lines: list[str]) -> list[Question]:
    questions = []
    columns: list[str | None] = []
    for number, line in enumerate(lines):
        cells = [cell.strip() for cell in re.split(r"(?<!\\)\|", line.strip().strip("|"))]
        names = [label.lastgroup if (label := _FIELD.fullmatch(f"{cell}:")) else None for cell in cells]
        if "|" not in line:
            columns = []
        elif "question" in names and "answer" in names:
            columns = names
        elif columns and line.strip("|-: "):
            fields = {name: cell for name, cell in zip(columns, cells, strict=False) if name}
            questions.append(_question(range(number, number + 1), fields, lines))
    return questions


def _from_blocks(lines: list[str], topics: list[str]) -> list[Question]:
    starts = _starts(lines)
    questions = []
    for start, limit in zip(starts, [*starts[1:], len(lines)], strict=False):
        depth = _depth(lines[start]) or 6
        closing = (n for n in range(start + 1, limit) if 0 < _depth(lines[n]) <= depth)
        end = next((n for n in closing if not _FIELD.search(lines[n])), limit)
        mark = _NAMED_START.match(lines[start]) or _NUMBERED_START.match(lines[start])
        title = lines[start][mark.end() if mark else 0 :].lstrip(".: ")
        fields = _fields([title, *lines[start + 1 : end]])
        tags = {"level": "|".join(LEVELS.values()), "kind": "coding|concept|编程题?|概念题?"}
        tags["topic"] = "|".join(re.escape(plain(topic)) for topic in sorted(topics, key=len, reverse=True))
        for name, pattern in tags.items():
            if tag := re.search(rf"(?:^|{_EDGE}) ?({pattern}) ?(?=$|{_EDGE})", title, re.IGNORECASE):
                fields.setdefault(name, tag[1])
                fields["question"] = fields["question"].replace(tag[1], "", 1)
        questions.append(_question(range(start, end), fields, lines))
    return questions


def _starts(lines: list[str]) -> list[int]:
    if named := [n for n, line in enumerate(lines) if _NAMED_START.match(line)]:
        return named
    numbered = [n for n, line in enumerate(lines) if _NUMBERED_START.match(line)]
    # A numbered step inside an answer has no answer of its own.
    spans = zip(numbered, [*numbered[1:], len(lines)], strict=False)
    if answered := [start for start, end in spans if _fields(lines[start:end]).keys() & {"answer", "topic"}]:
        return answered
    labels = [(n, label.lastgroup) for n, line in enumerate(lines) if (label := _FIELD.search(line))]
    return [n for n, name in labels if name == labels[0][1]]


def _fields(lines: list[str]) -> dict[str, str]:
    """A question or an answer runs on over lines. Other fields end with their line or sentence."""
    fields = {"question": ""}
    running = "question"
    for line in lines:
        labels = (
            [] if running == "answer" and not _FIELD.match(line.lstrip("-+ ")) else [*_FIELD.finditer(line)]
        )
        labels = [m for m in labels if m.lastgroup == "question" or m.lastgroup not in fields]
        labels = [m for m in labels if m[0].lower() != "a:" or m[0] == "A:"]
        fields[running] += "\n" + line[: labels[0].start() if labels else None]
        for label, end in zip(labels, [*(m.start() for m in labels[1:]), len(line)], strict=False):
            name, value = str(label.lastgroup), line[label.end() : end]
            if name in ("question", "answer"):
                running = name
                fields[name] = fields.get(name, "") + value
            else:
                fields[name], *rest = re.split(r"\. |[。|;\]]|\)(?=[:.]| \w)", value, maxsplit=1)
                fields[running] += "".join(rest)
    return fields


def _question(span: range, fields: dict[str, str], lines: list[str]) -> Question:
    heading = next((line for line in reversed(lines[: span.start]) if _is_level_heading(line)), "")
    text = fields.get("question", "")
    asks_for_code = re.search(
        r"\b(?:write|implement) an? (?:\w+ )?(?:function|class|query)\b|编写|手写", text, re.I
    )
    kind = fields.get("kind")
    return Question(
        lines=span,
        topic=fields.get("topic", "").strip(),
        level=_level(fields.get("level", heading)),
        text=text,
        answer=fields.get("answer", ""),
        is_coding=bool(re.search("cod(?:e|ing)|编程|代码", kind, re.IGNORECASE) if kind else asks_for_code),
        has_code=any(_CODE in lines[number] for number in span),
    )


def _depth(line: str) -> int:
    return len(line) - len(line.lstrip("#"))


def _level(text: str) -> str | None:
    found = (
        level
        for level, words in LEVELS.items()
        if re.search(rf"(?<![a-z])(?:{words})(?![a-z])", text.lower())
    )
    return next(found, None)


def _is_level_heading(line: str) -> bool:
    is_title = _depth(line) > 0 or len(line.split()) <= 2 and len(line) < 24
    is_question = _NAMED_START.match(line) or _FIELD.search(line)
    return is_title and not is_question and _level(line) is not None
