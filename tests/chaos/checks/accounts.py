"""The audit log, each turn's usage and the budget count everything once.

A turn that failed or met a rollback may lack audit events and charges, but may not have too many.
"""

from collections import Counter

from tests.chaos.script import call_of, turn_of
from tests.chaos.versions import TOOL_PRICE

_AUDITED_AS = {
    "approve": "approve",
    "again": "approve",
    "supply": "approve",
    "answer": "approve",
    "edit": "edit",
}
_ROUNDING = 1e-6


def miscounted(run):
    expected = _expected_audit(run)
    asked_of = {answer.approval: answer.call for answer in run.answers}
    voted_on = {vote.approval for vote in run.ledger.votes}  # `rules.misaudited` counts their events.
    audited = Counter(
        (asked_of.get(event.approval_id) or call_of(event.args), event.decision)
        for event in run.records.audit
        if event.approval_id not in voted_on
    )
    for entry in (expected - audited) + (audited - expected):
        call, decision = entry
        if turn_of(call) in run.intact or audited[entry] > max(expected[entry], 1):
            yield f"{call}: {audited[entry]} {decision} events in the audit log, not {expected[entry]}"
    for name, seen in run.intact.items():
        if (count := seen.result.usage.model_calls) != len(run.script.turns[name].model_calls):
            yield f"{name}: counts {count} model calls"
    allowed = sum(decision == "allow" and turn_of(call) in run.intact for call, decision in expected)
    yield from _budget_problems(run, allowed)


def _expected_audit(run):
    expected = Counter()
    for name, call in run.script.calls.items():
        decisions = run.decisions[name]
        if not call.is_ruled:
            expected.update((name, _AUDITED_AS.get(answer.choice, "deny")) for answer in decisions)
        was_made = run.attempts[name] or call.tool == "ask_user"
        if was_made or any(answer.choice in ("approve", "edit") for answer in decisions):
            expected[name, "allow"] = 1
        elif not decisions:  # In a completed turn, only a ban leaves a call neither run nor decided.
            expected[name, "deny"] = 1
    return expected


def _budget_problems(run, allowed_calls):
    costs = [seen.result.usage.cost_usd for seen in run.intact.values()]
    others = [run.script.turns[name] for name in run.seen if name not in run.intact]
    other_tools = TOOL_PRICE * sum(len(turn.calls) for turn in others)
    # All the model calls of one turn cost less than one tool call.
    other_models = TOOL_PRICE * len(others)
    sums = {
        "tools": (sum(run.records.budget.by_tool.values()), allowed_calls * TOOL_PRICE, other_tools),
        "all": (run.records.budget.spent_usd, sum(costs), other_tools + other_models),
    }
    for what, (charged, due, leeway) in sums.items():
        if not due - _ROUNDING <= charged <= due + leeway + _ROUNDING:
            yield f"the budget has ${charged:.6f} spent on {what}, and not ${due:.6f} to ${due + leeway:.6f}"
