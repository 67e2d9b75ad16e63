"""`ask_user`: a question is an approval whose decision carries the user's answer."""

from __future__ import annotations

import asyncio
import json
from typing import Any

from steadycrew.activities.context import StepContext
from steadycrew.activities.guardrails.checks import WHOLE_TEXT_RULES, apply_guardrails, guardrails_between
from steadycrew.activities.waiting.approvals import Question, ask
from steadycrew.activities.waiting.events import WaitResult
from steadycrew.core.base import as_text, changed, map_text
from steadycrew.core.errors import DecisionError, GuardrailError, SteadycrewError
from steadycrew.core.settings.guardrail import Guardrail
from steadycrew.core.wire.protocol import Decision
from steadycrew.core.wire.step_ids import StepId
from steadycrew.core.wire.steps import Step
from steadycrew.core.wire.stored import Pending
from steadycrew.core.wire.waits import StoredWait
from steadycrew.turns.features import WAITS, check_workers_know


async def wait_for_answer(context: StepContext[Step], call: StepId, wait: StoredWait) -> WaitResult:
    """Return the user's answer. If there is none yet, post the question and raise `WaitForAny`."""
    node = context.assignment.node
    # The user reads the question, so it is checked as a reply is. It is only a piece of one, though.
    checks = [
        rule for rule in guardrails_between(context.plan, node, "output") if rule.type not in WHOLE_TEXT_RULES
    ]
    try:
        asked = await _guarded(
            context, checks, {"question": wait.question, "choices": wait.choices}, "the question"
        )
    except GuardrailError as error:
        return WaitResult(f"The question was not asked. {error.message}", is_error=True)
    await check_workers_know(context.store, context.ticket.crew, WAITS, "retry the turn")
    guards_answer = bool(guardrails_between(context.plan, node, "input"))
    question = Question(
        "question", asked["question"], ["value", "reject"], payload=asked, guards_answer=guards_answer
    )
    _, decision = await ask(context, call, (), question)
    if decision.decision == "approve":
        return WaitResult(as_text(decision.value), decision.value)
    if decision.decision == "reject":
        said = f": {decision.reason}" if decision.reason else "."
        return WaitResult(f"The user declined to answer{said}", is_error=True)
    return WaitResult("The user didn't answer in time.", is_error=True, timed_out=True)


async def checked_answer(context: StepContext[Step], pending: Pending, decision: Decision) -> Decision:
    """The decision as the input guardrails leave it. Raises `DecisionError` if it is no valid answer."""
    held = (
        await context.turn.approvals.held_answer(decision.request_id)
        if pending.guards_answer and decision.request_id
        else None
    )
    said = json.loads(held) if held else {"value": decision.value, "reason": decision.reason}
    value, choices = said["value"], pending.approval.payload["choices"]
    if decision.decision == "approve":
        if value is None:
            raise DecisionError("this is a question, so it takes an answer. Send one with `answer`.")
        if not as_text(value).strip():
            raise DecisionError("the answer is empty. To decline the question, use `reject`.")
        value = _chosen(as_text(value), choices) if choices else value
    checks = guardrails_between(context.plan, pending.node, "input")
    remedy = "Change the text."  # The user reads this, and can't change a guardrail.
    try:
        value = await _guarded(context, checks, value, "the answer", remedy=remedy)
        reason = await _guarded(context, checks, said["reason"], "the reason", remedy=remedy)
    except SteadycrewError as error:
        raise DecisionError(error.message) from None
    return changed(decision, args=None, value=value, reason=reason)


def _chosen(answer: str, choices: list[str]) -> str:
    alike = [choice for choice in choices if choice.casefold() == answer.strip().casefold()]
    if not alike:
        raise DecisionError(f"the answer must be one of: {', '.join(choices)}.")
    return answer if answer in alike else alike[0]


async def _guarded(
    context: StepContext[Step], checks: list[Guardrail], value: Any, where: str, **wording: str
) -> Any:
    def guard(text: str) -> str:
        return apply_guardrails(checks, text, where, context.crew.code.resolve, **wording)[0]

    return await asyncio.to_thread(map_text, value, guard) if checks else value
