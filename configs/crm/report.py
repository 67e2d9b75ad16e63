"""Pieces of Markdown that the CRM reports share."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from typing import Any

EMPTY = "The report is empty. Write it from the data."
_NOTICES = {
    "en": "> This report is about generated sample data. Pass `--input db=PATH` to use your own CRM.",
    "zh": "> 本报告使用自动生成的示例数据。要分析自己的 CRM，请加上 `--input db=PATH`。",
}


def say(data: dict[str, Any], english: str, chinese: str) -> str:
    return chinese if data.get("language") == "zh" else english


def table(header: str, rows: Iterable[Sequence[object]]) -> str:
    """`header` is the column names, with " | " between them."""
    body = [" | ".join(" ".join(str(cell).split()).replace("|", r"\|") for cell in row) for row in rows]
    rule = " | ".join("---" for _ in header.split("|"))
    return "\n".join(f"| {line} |" for line in [header, rule, *body]) if body else "-"


def document(data: dict[str, Any], title: str, *parts: str) -> str:
    origin = f"`{data['source']}`, {data['today']} ({data['timezone']})"
    return _with_notice("\n\n".join([f"# {title}", origin, *parts]), data)


def normalize(state: dict[str, Any]) -> str:
    """Take off a code fence around the whole report, and mark a report on the sample as such."""
    text = state["artifact"].strip()
    if fenced := re.fullmatch(r"```(?:markdown|md)?\n(.*)\n```", text, re.DOTALL):
        text = fenced[1].strip()
    return _with_notice(text, state["task_data"]) if text else ""


def _with_notice(text: str, data: dict[str, Any]) -> str:
    notices = [say(data, _NOTICES["en"], _NOTICES["zh"])] if data.get("sample") else []
    if columns := ", ".join(f"`{column}`" for column in data.get("unreadable_dates_in", ())):
        english = f"> Some dates in {columns} can't be read, and were left out. Write them as YYYY-MM-DD."
        notices.append(say(data, english, f"> {columns} 中有些日期无法读取，已被略过。请写成 YYYY-MM-DD。"))
    return "\n\n".join([*(notice for notice in notices if notice not in text), text]) + "\n"
