"""Each run of a gated call has a permission of its own, and no valid decision is refused."""

from collections import Counter

from tests.chaos import versions
from tests.chaos.evidence import error_type
from tests.chaos.people.approvers import APPROVER
from tests.chaos.script import turn_of


def unapproved(run):
    for name, call in run.script.calls.items():
        attempts, decisions = run.attempts[name], run.decisions[name]
        grants = [answer for answer in decisions if answer.choice in ("approve", "edit", "again")]
        edited = any(answer.choice == "edit" for answer in decisions)
        amount = call.edited_amount if edited else call.amount
        # A new gate doesn't reopen a call that had started, so what counts is the time of its first run.
        gated = attempts and versions.needs_approval(call, run.version_surely_live(attempts[0].at))
        gated = gated or any(answer.kind == "tool" for answer in decisions)
        for number, attempt in enumerate(attempts, 1):
            if attempt.amount != amount:
                yield f"{name}: ran with {attempt.amount}, and not {amount}"
            if gated and sum(grant.at < attempt.at for grant in grants) < number:
                yield f"{name}: run {number} of {attempt.tool}({attempt.amount}) had no approval of its own"
            elif gated and not call.is_ruled and attempt.approver != APPROVER:
                yield f"{name}: ran with the approver {attempt.approver}"
    yield from _asked_without_cause(run)


def _asked_without_cause(run):
    asked = [answer for answer in run.answers if answer.kind == "tool"]
    for answer in asked:
        if not versions.needs_approval(run.script.calls[answer.call], run.version_maybe_live(answer.at)):
            yield f"{answer.call}: approval was asked for, and no gate applies"
    for call, count in Counter(answer.call for answer in asked).items():
        if count > 1:
            yield f"{call}: approval was asked for {count} times"


def banned(run):
    for name in run.script.calls:
        for first in run.attempts[name][:1]:
            if versions.is_banned(first.tool, version := run.version_surely_live(first.at)):
                yield f"{name}: {first.worker} ran {first.tool}, which version {version} had banned"


def refused(run):
    for answer in run.answers:
        allowed = set()
        if answer.approval in run.withdrawn:
            allowed.add("DecisionError")
        if turn_of(answer.call) in run.rolled_back:
            allowed |= {"DecisionError", "NotFoundError", "StateLostError"}
        if answer.refusal and error_type(answer.refusal) not in allowed:
            yield f"{answer.call}: its only decision was refused: {answer.refusal!r}"
