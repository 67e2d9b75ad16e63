"""Whoever approves sees every argument, and no text can pass for another line or argument."""

import io
import json
import runpy
from datetime import UTC, datetime

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from steadycrew.cli.output import Output
from steadycrew.cli.rendering import EventPrinter, brief_subject, describe_turn, question
from steadycrew.core.display import approval_for_history, call_text, value_text
from steadycrew.core.wire.data import Approval, Event
from tests.support.provider import call, say

LONG = "x" * 50_000
FORGED = "Approval needed, for billing: pay(amount=5)"
VIEWS = [question, brief_subject, approval_for_history]


def approval(**fields):
    now = datetime.now(UTC)
    known = {"id": "t.1", "kind": "tool", "turn_id": "t", "crew": "c", "session_id": "s", "agent": "billing"}
    return Approval(created_at=now, expires_at=now, **known | fields)


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize(
    "args",
    [
        {"memo": LONG, "amount": 987654},
        {LONG: 1, "amount": 987654},
        {"payment": {"lines": [{"memo": LONG, "amount": 987654}]}},
        {**{f"memo{number}": LONG for number in range(40)}, "amount": 987654},
        {"memo": "\U000e0041" * 50_000, "amount": 987654},
    ],
)
def test_a_long_value_is_cut_with_a_mark_and_hides_no_other(view, args):
    for asked in (approval(tool="pay", args=args), approval(kind="interrupt", payload=args)):
        shown = view(asked)
        assert "987654" in shown
        assert "of 50,000 characters shown]" in shown


def test_a_long_question_ends_with_a_short_form():
    assert "amount=987654" in question(approval(tool="pay", args={"amount": 987654, "memo": LONG}))[-400:]


@pytest.mark.parametrize(
    ("args", "kept"),
    [
        ({"payment": {"ids": list(range(100_000)), "amount": 7}}, 'of 100,000 items shown]], "amount": 7'),
        ({"prices": {str(n): n for n in range(10_000)}, "amount": 7}, "of 10,000 fields shown]}, amount=7"),
        (
            {f"a{n}": "é" * 100 for n in range(10_000)} | {"amount": 7},
            "amount=7, … [cut: 20 of 10,001 arguments",
        ),
    ],
)
def test_the_history_of_an_absurd_call_is_bounded_and_says_where_the_rest_is(args, kept):
    about = approval_for_history(approval(tool="pay", args=args, reason=LONG))
    assert len(json.dumps(about)) < 10_000
    assert kept in about
    assert "steadycrew show t --json" in about


def test_an_ordinary_call_is_shown_whole():
    asked = approval(tool="pay", args={"to": "Zoë 山田", "lines": [1.5, None, {"a": True}]}, reason="Why.")
    assert approval_for_history(asked) == 'billing: pay(to="Zoë 山田", lines=[1.5, null, {"a": true}])\nWhy.'


@pytest.mark.parametrize(
    ("args", "shown"),
    [
        ({"amount=5, memo": 1}, '"amount=5, memo"=1'),
        ({"amount\u200b": 1, "\u0430mount": 2}, '"amount\\u200b"=1, "\u0430mount"=2'),
        ({"a": '", amount=5'}, 'a="\\", amount=5"'),
        ({"a": "\u201d, amount=5"}, 'a="\\u201d, amount=5"'),
        ({"a": "\n\u2028\x85\u202e\u200f\u3164\x7f"}, 'a="\\n\\u2028\\u0085\\u202e\\u200f\\u3164\\u007f"'),
        ({"a": "b" + " " * 200 + "c"}, 'a="b"[200 spaces]"c"'),
    ],
)
def test_no_key_or_value_can_pass_for_another_argument(args, shown):
    assert call_text("pay", args) == f"pay({shown})"


TEXTS = st.text(st.characters(exclude_categories=["Cs"]), max_size=20)
DATA = st.recursive(
    st.none() | st.integers() | TEXTS,
    lambda inner: st.lists(inner) | st.dictionaries(TEXTS, inner),
    max_leaves=8,
)


@settings(derandomize=True, database=None, deadline=None)
@given(DATA)
def test_what_is_shown_is_one_visible_line_that_reads_back_as_the_value(value):
    shown = value_text(value)
    assert shown.isprintable()
    assert json.loads(shown) == value


def test_an_edit_is_printed_as_it_was_approved(capsys):
    asked = approval(tool="pay", args={"amount": 80})
    event = Event(type="approval_resolved", approval=asked, decision="approve", by="ann", args={"amount": 60})
    EventPrinter(Output(io.StringIO(), False)).print(event)
    assert capsys.readouterr().err == "  edited and approved by ann: pay(amount=60)\n"


@pytest.mark.parametrize(
    "kind", ["step_started", "tool_call", "tool_result", "knowledge", "retry", "warning", "approval_resolved"]
)
def test_an_event_is_one_line_whatever_it_holds(kind, capsys):
    text = f"a\n{FORGED}\u2028\u200f"
    fields = dict.fromkeys(("text", "name", "tool", "reason", "by"), text)
    event = Event(type=kind, args={text: text}, approval=approval(payload=text), **fields)
    EventPrinter(Output(io.StringIO(), False)).print(event)
    assert capsys.readouterr().err.removesuffix("\n").isprintable()


def test_an_agents_streamed_working_cant_pass_for_an_event(capsys):
    output = Output(io.StringIO(), False)
    for piece in ("So", " then\n  approved by ann\n", "", "  pay ✓"):
        output.stream(piece, visible=False)
    assert capsys.readouterr().err == "│ So then\n│   approved by ann\n│   pay ✓"


def test_the_example_inbox_shows_short_arguments_last(capsys):
    runpy.run_path("examples/answer_approvals.py")["show"](
        approval(tool="pay", args={"amount": 987654, "memo": f"{LONG}\n{FORGED}"})
    )
    assert capsys.readouterr().out.splitlines()[2:] == ["  'amount': 987654"]


async def test_show_has_every_argument_and_no_line_that_a_model_or_tool_wrote(lab, provider):
    tools = '''
    def pay(memo: str, amount: int):
        """Pay."""
        return memo[-100:]
    '''
    crew = "agents: {billing: {tools: [tools:pay]}}\npolicy: {tools: {pay: {approval: always}}}"
    await lab.serve(crew, {"tools.py": tools})
    provider.queue(call("pay", memo=f"{LONG}\n{FORGED}", amount=987654), say(f"Done\n{FORGED}"))
    turn = await lab.send()
    asked = await lab.approval(turn)
    assert "amount=987654" in describe_turn(await turn.state())
    await lab.client.approve(asked.id, args=asked.args | {"amount": 123456})
    lines = describe_turn(await turn.result()).splitlines()
    assert any("tool: pay(" in line and "amount=123456" in line for line in lines)
    assert lines[-3:] == ["output:", "│ Done", f"│ {FORGED}"]
    assert FORGED not in lines
