"""How a turn differs from what its case expects. Each difference is a text that starts with its key."""

from __future__ import annotations

import difflib
import json
import re
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

from steadycrew.cases.format import Case, Expectations, ExpectedText
from steadycrew.cases.from_turn import agents_of
from steadycrew.core.base import Json
from steadycrew.core.display import call_text, value_text
from steadycrew.core.wire.data import Turn
from steadycrew.core.wire.forks import Recording
from steadycrew.core.wire.money import format_usd

_VALUE_CHARS = 500
_DIFF_LINES = 60


class _Act(NamedTuple):
    """A call or an approval, as it happened or as it is expected."""

    tool: str | None
    args: Json
    payload: Any = None

    def fits(self, actual: _Act) -> bool:
        has_args = all(
            key in actual.args and _same(value, actual.args[key]) for key, value in self.args.items()
        )
        return (
            self.tool == actual.tool
            and has_args
            and (self.payload is None or _same(self.payload, actual.payload))
        )

    def __str__(self) -> str:
        if self.tool:
            return call_text(self.tool, self.args, _VALUE_CHARS)
        return "an interrupt" if self.payload is None else f"the interrupt {_shown(self.payload)}"


def differences(case: Case, turn: Turn, happened: Recording, priced: Collection[str]) -> list[str]:
    """`happened` has the calls that the turn made, and the approvals that it would have asked for.

    `priced` names the crew's models whose price is known, even if it is zero.
    """
    expect = case.expect
    found = [*_ending(expect, turn), *_calls(case, turn, happened), *_approvals(expect, happened)]
    if expect.agents is not None and set(expect.agents) != set(agents_of(turn)):
        found.append(f"agents: expected {_listed(expect.agents)}, and got {_listed(agents_of(turn))}")
    if expect.max_cost_usd is not None:
        found += _cost(float(expect.max_cost_usd), turn, priced)
    # A turn that ended in another way has no answer, and to say so again would bury the cause.
    if turn.status == _status(expect):
        found += [*(_text(expect.text, turn.output) if expect.text else ()), *_data(expect, turn.data)]
    return found


def _status(expect: Expectations) -> str:
    return expect.status or ("failed" if expect.error else "completed")


def _ending(expect: Expectations, turn: Turn) -> Iterator[str]:
    error = turn.error
    actual = f"{turn.status} with {error.type}: {error.message}" if error else turn.status
    if expect.error and (error is None or error.type != expect.error):
        yield f"error: expected {expect.error}, and the turn {actual}"
    elif turn.status != _status(expect):
        yield f"status: expected {_status(expect)}, and the turn {actual}"


def _cost(limit: float, turn: Turn, priced: Collection[str]) -> Iterator[str]:
    """A model whose price isn't known is counted as free, so it would pass any limit."""
    if turn.usage.cost_usd > limit:
        yield f"max_cost_usd: it cost {format_usd(turn.usage.cost_usd)}, which is over {format_usd(limit)}"
    for model in dict.fromkeys(step.model for step in turn.steps if not step.usage.cost_usd):
        if model and model not in priced:
            yield f"max_cost_usd: the price of {_shown(model)} isn't known. Give the model a `price`."


def _calls(case: Case, turn: Turn, happened: Recording) -> Iterator[str]:
    expect = case.expect
    made = [_Act(one.tool, one.args or {}) for one in happened.calls]
    withheld = [_Act(one.name, one.args) for one in turn.withheld]
    missing, unexpected = _unmatched([_Act(one.tool, one.args) for one in expect.withheld or ()], withheld)
    for call in unexpected:
        given = [_Act(one.tool, one.args or {}) for one in case.tools if one.tool == call.tool]
        has = f"has results only for {_listed(given)}, each used once" if given else "has no result for it"
        yield f"withheld: {call} was not made, since `tools` {has}"
    for call in missing:
        yield f"withheld: expected {call}, and got {_listed(withheld)}"
    if expect.calls is not None:
        yield from _lacking("calls", [_Act(one.tool, one.args) for one in expect.calls], made)
    for call in [*made, *withheld]:
        if call.tool in expect.not_called:
            yield f"not_called: the turn called {call}"


def _approvals(expect: Expectations, happened: Recording) -> Iterator[str]:
    asked = [
        (_Act(one.tool, one.args or {}, one.payload), one) for one in happened.decisions if one.was_asked
    ]
    expected = [_Act(one.tool, one.args, one.payload) for one in expect.approvals or ()]
    if expect.approvals is not None:
        yield from _lacking("approvals", expected, [act for act, _ in asked])
    if expect.approvals != []:
        for act in _unmatched(expected, [act for act, one in asked if one.decision is None])[1]:
            yield f"approvals: a person would be asked about {act}, and `decisions` has no answer to that"


def _lacking(key: str, expected: list[_Act], actual: list[_Act]) -> Iterator[str]:
    missing, others = _unmatched(expected, actual)
    if actual and not expected:
        yield f"{key}: expected none, and got {_listed(actual)}"
    for act in missing:
        alike = [one for one in others if one.tool == act.tool]
        fewer = "it less often" if any(map(act.fits, actual)) else "none like it"
        yield f"{key}: expected {act}, and got {_listed(alike) if alike else fewer}"


def _unmatched(expected: list[_Act], actual: list[_Act]) -> tuple[list[_Act], list[_Act]]:
    """What is left of each, once as many as can be are paired. A loose expectation gives way to a strict."""
    partner: dict[int, int] = {}

    def pair(wanted: int, tried: set[int]) -> bool:
        fitting = [at for at, one in enumerate(actual) if at not in tried and expected[wanted].fits(one)]
        tried.update(fitting)
        for at in sorted(fitting, key=lambda at: at in partner):
            if at not in partner or pair(partner[at], tried):
                partner[at] = wanted
                return True
        return False

    missing = [one for wanted, one in enumerate(expected) if not pair(wanted, set())]
    return missing, [one for at, one in enumerate(actual) if at not in partner]


def _text(expect: ExpectedText, output: str) -> Iterator[str]:
    def folded(text: str) -> str:
        return text.casefold() if expect.ignore_case else text

    # A block in YAML ends with a line break, which its author seldom means.
    if expect.equals is not None and folded(expect.equals).rstrip("\n") != folded(output).rstrip("\n"):
        yield f"text: the reply differs\n{_diff(expect.equals, output)}"
    for part in expect.contains:
        if folded(part) not in folded(output):
            yield f"text: {_shown(part)} is not in the reply {_shown(output)}"
    for part in expect.not_contains:
        if folded(part) in folded(output):
            yield f"text: {_shown(part)} must not be in the reply {_shown(output)}"
    if expect.regex and not re.search(expect.regex, output, re.IGNORECASE if expect.ignore_case else 0):
        yield f"text: /{expect.regex}/ is not found in the reply {_shown(output)}"


def _data(expect: Expectations, data: Any) -> Iterator[str]:
    if expect.has("data") and not _same(expect.data, data):
        yield f"data: it differs\n{_diff(_as_lines(expect.data), _as_lines(data))}"
    if expect.data_contains and not _same(expect.data_contains, part := _only(expect.data_contains, data)):
        yield f"data_contains: it differs\n{_diff(_as_lines(expect.data_contains), _as_lines(part))}"


def _only(wanted: Any, data: Any) -> Any:
    """`data` with just the keys that `wanted` has, in mappings at any depth."""
    if isinstance(wanted, dict) and isinstance(data, dict):
        return {key: _only(value, data[key]) for key, value in wanted.items() if key in data}
    return data


def _same(first: Any, second: Any) -> bool:
    """As JSON has it: 1 is 1.0, and is not true."""
    if isinstance(first, dict) and isinstance(second, dict):
        return first.keys() == second.keys() and all(_same(first[key], second[key]) for key in first)
    if isinstance(first, list) and isinstance(second, list):
        return len(first) == len(second) and all(map(_same, first, second))
    return bool(first == second) and isinstance(first, bool) == isinstance(second, bool)


def _diff(expected: str, actual: str) -> str:
    """Lines that differ only in their spaces are quoted, so that the difference shows."""
    texts = [text.rstrip("\n").split("\n") for text in (expected, actual)]
    if expected.split() == actual.split():
        texts = [[json.dumps(line, ensure_ascii=False) for line in lines] for lines in texts]
    _, _, _, *changes = difflib.unified_diff(texts[0], texts[1], lineterm="", n=2)
    labels = {"-": "expected: ", "+": "got:      ", " ": " " * 10}
    lines = ["…" if line[0] == "@" else labels[line[0]] + line[1:] for line in changes]
    more = [f"…and {len(lines) - _DIFF_LINES} more lines"] if len(lines) > _DIFF_LINES else []
    return "\n".join(f"  {line}" for line in [*lines[:_DIFF_LINES], *more])


def _as_lines(data: Any) -> str:
    return json.dumps(data, ensure_ascii=False, indent=2, sort_keys=True)


def _shown(value: Any) -> str:
    return value_text(value, _VALUE_CHARS)


def _listed(items: Sequence[object]) -> str:
    return ", ".join(map(str, items)) or "none"
