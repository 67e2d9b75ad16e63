"""Counting one person's decision on an approval that has rules."""

from __future__ import annotations

from datetime import UTC, datetime

from steadycrew.core import limits
from steadycrew.core.base import changed
from steadycrew.core.display import approval_subject
from steadycrew.core.errors import DecisionError
from steadycrew.core.wire.ballots import (
    Ballot,
    fits,
    is_requester,
    needs_text,
    person,
    strictest,
    why_unmeetable,
)
from steadycrew.core.wire.data import Approval, Need, Vote
from steadycrew.core.wire.protocol import Decision
from steadycrew.core.wire.stored import Pending
from steadycrew.crew.code.arguments import defaults_of

_SHOWN_CHARS, _SHOWN_BYTES = 200, 8_000


def without_former_approvers(pending: Pending) -> Pending:
    """A vote no longer counts once a deploy has taken its person off the list."""
    allowed = {person(name) for name in pending.approval.approvers}
    votes = [vote for vote in pending.ballot.votes if not allowed or person(vote.by) in allowed]
    return pending.with_ballot(changed(pending.ballot, votes=votes))


def check_voter(pending: Pending, decision: Decision) -> None:
    """Raise `DecisionError` unless this person has a say in the approval as it stands."""
    approval, rules = pending.approval, pending.ballot.rules
    name = _name_of(decision)
    if not any(rule.role in (None, *decision.roles) for rule in rules):
        wanted = " or ".join(dict.fromkeys(str(rule.role) for rule in rules))
        given = f"came with {', '.join(decision.roles)}" if decision.roles else "came with none"
        is_withdrawal = decision.decision == "reject" and is_requester(name, approval.user_id)
        raise DecisionError(
            f"this takes the role {wanted}, and the decision {given:.200}. Give it in `roles` (--role)."
            + (" To withdraw your own request, cancel its turn." if is_withdrawal else "")
        )
    if decision.decision == "reject":
        return
    if not any(fits(rule, name, decision.roles, approval.user_id) for rule in strictest(rules)):
        raise DecisionError(_no_help(approval, name))
    if decision.revision not in (None, approval.revision):
        now = approval_subject(approval, _SHOWN_CHARS, _SHOWN_BYTES)
        raise DecisionError(
            f"the call has been edited, and is now {now}. To approve that,"
            f" give its revision (--revision {approval.revision})."
        )


def with_vote(pending: Pending, decision: Decision) -> Ballot:
    """The ballot after an approval of the call as it stands."""
    approval, name = pending.approval, _name_of(decision)
    if any(person(vote.by) == person(name) for vote in approval.votes):
        raise DecisionError(f"{name} has approved this already. It still needs {needs_text(approval.needs)}.")
    _check_meetable(pending.ballot.rules, approval)
    if not any(fits(need, name, decision.roles, approval.user_id) for need in approval.needs):
        raise DecisionError(_no_help(approval, name))
    return changed(
        pending.ballot,
        votes=[*approval.votes, _vote(decision, edited=False)],
        args=approval.args,
        defaults=approval.defaults,
    )


def with_edit(pending: Pending, decision: Decision, rules: list[Need]) -> Ballot:
    """The ballot after an edit, which voids the earlier votes. `rules` are those that match the new call."""
    _check_meetable(rules, pending.approval)
    args, defaults = pending.approval.args, pending.approval.defaults
    if decision.args is not None:
        args = decision.args
        defaults = {
            name: value for name, value in defaults_of(pending.schema_ or {}).items() if name not in args
        }
    return Ballot(
        votes=[_vote(decision, edited=True)],
        revision=pending.ballot.revision + 1,
        args=args,
        defaults=defaults,
        has_new_args=decision.args is not None,
        value=decision.value,
    ).with_rules(rules)


def _name_of(decision: Decision) -> str:
    name = (decision.by or "").strip()
    if not name or not name.isprintable() or len(name) > limits.ID_CHARS:
        raise DecisionError("its rules count people, so `by` must give the name of the one who decides.")
    return name


def _vote(decision: Decision, *, edited: bool) -> Vote:
    return Vote(
        by=_name_of(decision),
        roles=decision.roles,
        reason=decision.reason,
        edited=edited,
        time=datetime.now(UTC),
    )


def _check_meetable(rules: list[Need], approval: Approval) -> None:
    if fault := why_unmeetable(rules, approval.user_id, approval.approvers):
        raise DecisionError(f"nobody could approve that call: {fault}")


def _no_help(approval: Approval, name: str) -> str:
    is_own = is_requester(name, approval.user_id) and any(need.not_requester for need in approval.needs)
    cause = f"{name} made this request" if is_own else f"{name} has none of the roles that are still needed"
    return f"{cause}. It needs {needs_text(approval.needs)}."
