"""What each expectation lets pass, and what it says otherwise."""

from datetime import UTC, datetime

import pytest

from steadycrew.cases.format import Case
from steadycrew.core.wire.data import ErrorInfo, ToolCall, TraceStep, Turn, Usage
from steadycrew.core.wire.forks import RecordedCall, RecordedDecision, Recording
from steadycrew.evals.differences import differences

TURN = Turn(
    turn_id="t",
    crew="shop",
    session_id="s",
    status="completed",
    output="Refunded 80.\nGoodbye.",
    data={"paid": True, "order": {"id": 7, "items": 2}},
    steps=[TraceStep(index=0, id="1-clerk/1", kind="model", agent="clerk", model="free")],
    usage=Usage(cost_usd=0.02),
    started_at=datetime.now(UTC),
)
HAPPENED = Recording(
    calls=[RecordedCall(tool="refund", args={"order": order, "amount": 80.0}) for order in (7, 8)],
    decisions=[RecordedDecision(tool="refund", args={"order": 7}, decision="approve")],
)
SEVEN = {"tool": "refund", "args": {"order": 7}}


def found(expect, happened=HAPPENED, **changes):
    case = Case(name="one", message="Hi", expect=expect)
    return "\n".join(differences(case, TURN.model_copy(update=changes), happened, {"free"}))


@pytest.mark.parametrize(
    "expect",
    [
        {"status": "completed", "agents": ["clerk"], "max_cost_usd": 0.02, "not_called": ["lookup"]},
        {"calls": ["refund", SEVEN], "approvals": [SEVEN], "withheld": []},
        {"calls": [{"tool": "refund", "args": {"amount": 80}}]},
        {"text": "Refunded 80.\nGoodbye.\n"},
        {
            "text": {
                "contains": "GOODBYE",
                "not_contains": ["sorry"],
                "regex": r"^refunded \d+",
                "ignore_case": True,
            }
        },
        {"data": TURN.data, "data_contains": {"order": {"id": 7}}},
    ],
)
def test_what_holds_passes(expect):
    assert found(expect) == ""


@pytest.mark.parametrize(
    ("expect", "message"),
    [
        ({"error": "ModelError"}, "error: expected ModelError, and the turn completed"),
        ({"agents": ["boss", "clerk"]}, "agents: expected boss, clerk, and got clerk"),
        ({"calls": [SEVEN, SEVEN]}, "calls: expected refund(order=7), and got refund(order=8, amount=80.0)"),
        ({"calls": ["refund"] * 3}, "calls: expected refund(), and got it less often"),
        ({"calls": []}, "calls: expected none, and got refund(order=7"),
        ({"not_called": ["refund"]}, "not_called: the turn called refund(order=7"),
        ({"withheld": ["refund"]}, "withheld: expected refund(), and got none"),
        ({"approvals": []}, "approvals: expected none, and got refund(order=7)"),
        ({"approvals": [{"payload": "Sure?"}]}, 'expected the interrupt "Sure?", and got none like it'),
        ({"text": "Refunded 80. \nGoodbye."}, 'expected: "Refunded 80. "\n  got:      "Refunded 80."'),
        ({"text": {"contains": "goodbye"}}, '"goodbye" is not in the reply'),
        ({"text": {"not_contains": "80"}}, '"80" must not be in the reply'),
        ({"text": {"regex": "^Good"}}, "/^Good/ is not found"),
        ({"data": None}, "expected: null"),
        ({"data_contains": {"paid": 1}}, 'expected:   "paid": 1\n  got:        "paid": true'),
        ({"max_cost_usd": 0.01}, "it cost $0.02, which is over $0.01"),
    ],
)
def test_what_does_not_hold_is_explained(expect, message):
    assert message in found(expect)


def test_a_limit_on_cost_does_not_hold_for_a_model_with_no_price():
    steps = [TURN.steps[0].model_copy(update={"model": "mystery"})]
    assert 'the price of "mystery" isn\'t known' in found({"max_cost_usd": 1}, steps=steps)


def test_a_failure_a_withheld_call_and_an_open_question_fail_a_case_unless_it_expects_them():
    failed = {"status": "failed", "error": ErrorInfo(type="ModelError", message="No.")}
    assert (
        found({"text": "a"}, **failed)
        == "status: expected completed, and the turn failed with ModelError: No."
    )
    assert found({"error": "ModelError"}, **failed) == found({"status": "failed"}, **failed) == ""

    withheld = [ToolCall(id="1", name="pay", args={"amount": 5})]
    assert "pay(amount=5) was not made" in found({"status": "completed"}, withheld=withheld)
    assert found({"withheld": ["pay"]}, withheld=withheld) == ""

    asked = Recording(decisions=[RecordedDecision(kind="interrupt", payload="Sure?")])
    assert "`decisions` has no answer" in found({"status": "completed"}, asked)
    assert found({"approvals": [{"payload": "Sure?"}]}, asked) == ""
