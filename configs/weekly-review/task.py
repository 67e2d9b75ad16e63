"""weekly-review: who you have been in touch with, and who is slipping away."""

from __future__ import annotations

import re
from typing import Any

from crm.binding import Claims
from crm.database import RECORD_DATES, open_crm, unreadable_dates
from crm.inputs import read_inputs
from crm.reading import Name, Reader, date_forms, figure, literal, person
from crm.report import EMPTY, document, normalize, say, table
from crm.strangers import invented_contacts

from .metrics import METRICS
from .review import review

__all__ = ["load_data", "normalize", "render", "verify_fn"]

_DAY_COUNTS = ("days_since", "days_overdue", "due_in_days", "target_frequency_days")


def load_data(task_input: dict[str, Any]) -> dict[str, Any]:
    inputs = read_inputs(task_input)
    with open_crm(inputs) as connection:
        return inputs.header() | unreadable_dates(connection, *RECORD_DATES) | review(connection, inputs)


def verify_fn(state: dict[str, Any]) -> tuple[list[str], list[str]]:
    """Every metric, stale contact and follow-up has its own value, and nobody is made up."""
    data, text = state["task_data"], state["artifact"]
    if not text.strip():
        return [EMPTY], []
    facts: dict[str, dict[str, Any]] = {}
    for row in data["stalest"] + data["follow_ups"]:
        facts.setdefault(row["name"], {}).update(row)
    people = {name: person(name) for name in facts}
    metrics = [
        figure(key, m.english, m.chinese, *m.labels, unit="days" if key == "streak" else "count")
        for key, m in METRICS.items()
    ]
    groups = [
        Name(group, re.compile(literal(group), re.IGNORECASE))
        for group in data["groups"]
        if any(map(str.isalpha, group))
    ]
    quoted = [data["source"], *(row["note"] for row in data["follow_ups"])]
    reader = Reader([*people.values(), *groups, *metrics], quoted)
    numbers, dates = Claims(text, reader), Claims(text, reader, dates=True)

    results: list[tuple[str, str | None]] = []
    for name in metrics:
        results.append((name.key, numbers.problem(name, name.key, {str(data["metrics"][name.key])})))
    for name in people.values():
        results.append((name.key, _person_problem(name, facts[name.key], numbers, dates, data)))
    for name in groups:
        # A group's name is often an everyday word ("call 2 friends"), so one right count is enough.
        size, claims = str(data["groups"][name.key]), numbers.of(name)
        if any(claim.firm for claim in claims):
            is_right = any(claim.value == size for claim in claims)
            what = f"The size of {name.key}"
            results.append((name.key, None if is_right else numbers.problem(name, what, {size})))
    bad = [problem for _, problem in results if problem] + invented_contacts(text, reader, data)
    return bad, [f"{key} matches the data" for key, problem in results if not problem]


def _person_problem(
    name: Name, facts: dict[str, Any], numbers: Claims, dates: Claims, data: dict[str, Any]
) -> str | None:
    is_stale = any(row["name"] == name.key for row in data["stalest"])
    silence = set() if facts["days_since"] is None else {str(facts["days_since"])}
    others = {str(facts[key]) for key in _DAY_COUNTS if key in facts}
    due, last = facts.get("follow_up_date"), facts["last_interaction"]
    return numbers.problem(
        name, f"The number of days since {name.key}'s last interaction", silence, others, required=is_stale
    ) or dates.problem(
        name,
        f"{name.key}'s {'follow-up date' if due else 'last interaction'}",
        date_forms(due or last),
        date_forms(last, data["today"]),
        required=bool(due),
    )


def render(state: dict[str, Any]) -> str:
    data = state["task_data"]
    return document(
        data,
        say(data, "Weekly relationship review", "每周关系回顾"),
        table(
            say(data, "Metric | Value", "指标 | 数值"),
            [
                (f"{say(data, m.english, m.chinese)} (`{key}`)", data["metrics"][key])
                for key, m in METRICS.items()
            ],
        ),
        say(data, "## Longest silences", "## 最久未联系"),
        table(
            say(
                data, "Contact | Group | Days since | Last interaction", "联系人 | 分组 | 间隔天数 | 上次互动"
            ),
            [
                (row["name"], row["group"], row["days_since"], row["last_interaction"])
                for row in data["stalest"]
            ],
        ),
        say(data, "## Follow-ups", "## 待跟进"),
        table(
            say(data, "Contact | Due | Note", "联系人 | 跟进日期 | 备注"),
            [
                (row["name"], row["follow_up_date"], row["note"] and f"“{row['note']}”")
                for row in data["follow_ups"]
            ],
        ),
        say(data, "## Groups", "## 分组"),
        table(say(data, "Group | Count", "分组 | 人数"), data["groups"].items()),
    )
