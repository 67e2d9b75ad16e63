"""Asking a person. A step posts an approval and is postponed. When it runs again, it finds the decision."""

from __future__ import annotations

import contextlib
import json
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from typing import Any, Literal

from langchain_core.tools import BaseTool

from steadycrew.activities.context import StepContext
from steadycrew.activities.postponing import RetryLater, WaitForAny
from steadycrew.activities.waiting.recorded import decide_from_recording
from steadycrew.core.base import Json
from steadycrew.core.display import approval_for_history
from steadycrew.core.errors import CrewError
from steadycrew.core.settings.notify import EventType
from steadycrew.core.wire.ballots import Ballot
from steadycrew.core.wire.data import Approval, Need
from steadycrew.core.wire.forks import RecordedDecision
from steadycrew.core.wire.protocol import Decision, approval_id
from steadycrew.core.wire.results import Awaited
from steadycrew.core.wire.step_ids import StepId
from steadycrew.core.wire.steps import Step
from steadycrew.core.wire.stored import Pending
from steadycrew.crew.code.tools import spec_of
from steadycrew.turns.features import RULES, check_workers_know
from steadycrew.turns.notifications import notifying_plan, of_approval
from steadycrew.turns.versions import newest_plan, with_current_approvers

Kind = Literal["tool", "unknown_outcome", "interrupt", "budget", "question"]
# Whatever tells apart the questions of one kind that one step or call asks. It must be the same on every run.
Occasion = tuple[str | int, ...]
# Among a question's allowed answers: a list or an object, which goes to the graph as it is.
RAW_VALUE = "raw"


@dataclass(frozen=True)
class Question:
    kind: Kind
    reason: str
    # The answers that make sense, out of approve, edit (the arguments), value and reject.
    allowed: list[str]
    # The JSON Schema that edited arguments or a value must fit.
    schema: Json | None = None
    # These are shown on the `Approval`.
    tool: str | None = None
    args: Json | None = None
    defaults: Json = field(default_factory=dict)
    payload: Any = None
    approvers: list[str] = field(default_factory=list)
    # What the approval rules that match the call need.
    rules: list[Need] = field(default_factory=list)
    guards_answer: bool = False


def id_of_approval(context: StepContext[Step], kind: Kind, call: StepId, occasion: Occasion) -> str:
    return approval_id(context.ticket.turn_id, context.ticket.created_at, kind, call, *occasion)


async def ask(
    context: StepContext[Step], call: StepId, occasion: Occasion, question: Question
) -> tuple[Approval, Decision]:
    """Return the decision on a question. If there is none yet, post it and raise `WaitForAny`."""
    identity = id_of_approval(context, question.kind, call, occasion)
    if not context.ticket.is_live:
        shown = {name: getattr(question, name) for name in ("kind", "tool", "args", "payload")}
        asked = RecordedDecision(step=call, agent=context.agent, **shown)
        return _approval(context, identity, question), await decide_from_recording(context, identity, asked)
    pending, decision = await context.turn.approvals.find(identity)
    if pending and decision:
        return pending.approval, decision
    newest = await newest_plan(context.store, context.ticket.crew)
    if question.rules:
        await check_workers_know(context.store, context.ticket.crew, RULES, "retry the turn")
    pending = pending or await _post(context, identity, call, question)
    await context.note_status()
    if not pending.ballot.revision:  # After an edit, `question` is about other arguments.
        pending = await tighten(context, pending, question.rules)
    await notify(context, "approval", pending.approval)
    raise WaitForAny([_awaited(with_current_approvers(pending.approval, newest))])


async def tighten(context: StepContext[Step], pending: Pending, rules: list[Need]) -> Pending:
    """Add the rules that a newer version of the crew has brought since the approval was posted."""
    ballot = pending.ballot.with_rules(rules)
    return pending if ballot == pending.ballot else await amend(context, pending, ballot)


async def amend(
    context: StepContext[Step], pending: Pending, ballot: Ballot, vote: Decision | None = None
) -> Pending:
    amended = await context.turn.approvals.amend(context.lease, pending, ballot, vote)
    if amended is None:
        raise RetryLater("the approval changed while it was being read", 0)
    return amended


async def notify(
    context: StepContext[Step], event_type: EventType, approval: Approval, decision: str = ""
) -> None:
    plan = notifying_plan(context.ticket, context.plan, context.runtime.newest.get(context.plan.name))
    notification = of_approval(event_type, context.head, approval, decision)
    if not await context.runtime.notifier.announce(plan, notification):
        raise RetryLater("Temporal didn't take a notification", 1)


def _approval(context: StepContext[Step], identity: str, question: Question) -> Approval:
    now = datetime.now(UTC)
    return Approval(
        id=identity,
        kind=question.kind,
        agent=context.agent,
        reason=question.reason,
        tool=question.tool,
        args=question.args,
        defaults=question.defaults,
        payload=question.payload,
        approvers=question.approvers,
        created_at=now,
        expires_at=now + timedelta(seconds=context.plan.policy.approval_timeout_seconds),
        forked_from=context.ticket.fork.of if context.ticket.fork else None,
        **context.ticket.model_dump(include={"turn_id", "crew", "session_id", "user_id", "tenant_id"}),
    )


async def _post(context: StepContext[Step], identity: str, call: StepId, question: Question) -> Pending:
    approval = _approval(context, identity, question)
    pending = Pending(
        approval=approval,
        step=call,
        node=context.assignment.node,
        chain=context.chain,
        schema_=question.schema,
        allowed=question.allowed,
        guards_answer=question.guards_answer,
    ).with_ballot(Ballot().with_rules(question.rules))
    # The inbox first, so that whoever sees the approval's event will find it listed.
    await context.store.crews.add_to_inbox(approval)
    return await context.turn.approvals.ask(context.lease, pending)


async def withdraw_unknown_outcome(context: StepContext[Step], call: StepId) -> None:
    """The call's result has come, so withdraw the question of what became of it, and rerun its step."""
    for pending in await context.turn.approvals.undecided():
        if (pending.approval.kind, pending.step) == ("unknown_outcome", call):
            name = pending.approval.id
            # Signal first. In the other order, a crash in between would leave the workflow waiting for an
            # approval that nobody can decide any more.
            if not await context.runtime.workflows.ask_to_recheck(context.step.turn, name):
                continue
            decision = Decision(approval_id=name, decision="withdraw", reason="its result arrived after all")
            await context.turn.approvals.decide(context.lease, pending, decision, "late")
            await context.store.crews.remove_from_inbox(context.ticket.crew, name)
            with contextlib.suppress(RetryLater):
                await notify(context, "approval_resolved", pending.approval, "withdraw")


def _awaited(approval: Approval) -> Awaited:
    signal: Json = {
        "approval_id": approval.id,
        "decision": "approve",
        "by": (approval.approvers or ["your name"])[0],
    }
    if approval.kind == "question":
        signal["value"] = "your answer"
    if approval.needs:
        signal |= {
            "roles": [need.role for need in approval.needs if need.role][:1],
            "revision": approval.revision,
        }
    return Awaited(
        id=approval.id,
        kind="answer" if approval.kind == "question" else "decision",
        expires_at=approval.expires_at.timestamp(),
        about=approval_for_history(approval),
        how_to_end=json.dumps(signal, indent=1),
    )


def schema_of(tool: BaseTool) -> Json | None:
    try:
        return spec_of(tool, "").parameters
    except CrewError:
        return None


def refusal_text(decision: Decision) -> str:
    """What the model is told of a decision that isn't an approval."""
    if decision.decision != "reject":
        return "The approval expired: nobody decided in time."
    return f"It was rejected by {decision.by or 'the approver'}" + (
        f": {decision.reason}" if decision.reason else "."
    )
