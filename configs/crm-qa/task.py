"""crm-qa: a report on the quality of a CRM's data."""

from __future__ import annotations

import json
import re
from datetime import datetime
from typing import Any

from crm.binding import Claims
from crm.database import COLUMNS, open_crm
from crm.inputs import read_inputs
from crm.reading import Reader, figure, plain, strings
from crm.report import EMPTY, document, normalize, say, table
from crm.strangers import invented_contacts

from steadycrew.errors import UsageError

from .checks import CHECKS
from .remote import fetch
from .scan import scan

__all__ = ["load_data", "normalize", "render", "verify_fn"]

_IDENTIFIER = re.compile(r"\bwxid_\w+|(?<=contact )#\d+|\b[a-z]+(?:_[a-z\d]+)+(?=[ :|=(]+\d)", re.ASCII)


def load_data(task_input: dict[str, Any]) -> dict[str, Any]:
    inputs = read_inputs(task_input, "url")
    header = inputs.header()
    if "url" not in task_input:
        with open_crm(inputs) as connection:
            summary, findings = scan(connection, inputs)
    elif inputs.db:
        raise UsageError("Both db= and url= are given. Leave one out.")
    else:
        source, summary, findings = fetch(str(task_input["url"]))
        header |= {"source": source, "sample": False, "today": datetime.now(inputs.zone).date().isoformat()}
    ok = not any(finding["count"] and finding["severity"] in ("high", "medium") for finding in findings)
    return header | {"summary": summary, "findings": findings, "ok": ok}


def verify_fn(state: dict[str, Any]) -> tuple[list[str], list[str]]:
    """Every check that found something has its own count, and no check or sample is made up."""
    data, text = state["task_data"], state["artifact"]
    if not text.strip():
        return [EMPTY], []
    findings = data["findings"]
    names = [
        figure(f["check"], *(CHECKS[f["check"]].labels if f["check"] in CHECKS else ())) for f in findings
    ]
    quoted = [part for f in findings for part in [f["description"], *map(_sample, f["samples"])]]
    reader = Reader(names, quoted)
    claims = Claims(text, reader)
    bad, ok = [], []
    for name, finding in zip(names, findings, strict=True):
        count = finding["count"]
        if problem := claims.problem(name, name.key, {str(count)}, required=count > 0):
            bad.append(problem)
        elif count:
            ok.append(f"{name.key} is {count}")
    source = " ".join(strings([data, COLUMNS]))
    bad += [
        f'"{identifier}" is not in the data. Remove it.'
        for identifier in dict.fromkeys(_IDENTIFIER.findall(plain(text)))
        if not re.search(rf"{re.escape(identifier)}\b", source, re.ASCII)
    ]
    return bad + invented_contacts(text, reader, data), ok


def render(state: dict[str, Any]) -> str:
    data = state["task_data"]
    verdict = (
        say(data, "Nothing of high or medium severity was found.", "未发现高、中级别的问题。")
        if data["ok"]
        else say(data, "The data needs attention.", "数据需要处理。")
    )
    summary = data["summary"]
    rows = [
        (f["check"], f["severity"], f["count"], f["description"], "; ".join(map(_sample, f["samples"])))
        for f in data["findings"]
    ]
    return document(
        data,
        say(data, "CRM data quality", "CRM 数据质量报告"),
        verdict,
        *(
            [table(say(data, "Scanned | Count", "扫描范围 | 数量"), summary.items())]
            if isinstance(summary, dict)
            else []
        ),
        table(
            say(data, "Check | Severity | Count | Meaning | Samples", "检查项 | 级别 | 数量 | 含义 | 样例"),
            rows,
        ),
    )


def _sample(sample: Any) -> str:
    return sample if isinstance(sample, str) else json.dumps(sample, ensure_ascii=False)
