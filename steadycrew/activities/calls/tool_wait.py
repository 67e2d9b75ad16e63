"""A tool call that has returned a `Wait`. It is recorded as made, and gets its result when the wait ends."""

from __future__ import annotations

import time

from steadycrew.activities.calls.tool_record import CallInProgress, record_outcome
from steadycrew.activities.calls.tool_request import Outcome
from steadycrew.activities.context import StepContext
from steadycrew.activities.waiting.events import stored_wait, wait_for_event
from steadycrew.activities.waiting.questions import wait_for_answer
from steadycrew.authoring.waits import Wait
from steadycrew.core.wire.records import ToolDetails, ToolRecord
from steadycrew.core.wire.step_ids import StepId
from steadycrew.core.wire.steps import Step
from steadycrew.core.wire.stored import Marks


async def record_and_marks(context: StepContext[Step], call: StepId) -> tuple[ToolRecord | None, Marks]:
    """The call's record, or else the record that it was made and now waits. Only a started call has that."""
    record, marks = await context.look_up(call)
    if record is None and marks.attempts:
        record = (await context.journal.find([call.made])).get(call.made)
    return record.of_type(ToolRecord) if record else None, marks


def outcome_before_wait(context: StepContext[Step], call: CallInProgress, wait: Wait) -> Outcome:
    stored, name = stored_wait(context, wait, call.preface), call.request.tool.name
    if not context.is_nested:
        waits_for = "the user's answer" if stored.question else stored.key or "its sleep to end"
        return Outcome(f"The call was made, and waits for {waits_for}.", details=ToolDetails(wait=stored))
    outcome = (
        "The question was not asked" if stored.question else "The call was made, and its outcome is unknown"
    )
    text = (
        f"{outcome}: {name} was called inside another tool, a hook or an edge, which can't wait. Let the"
        " model call it directly, or call it from a graph or a custom agent."
    )
    return Outcome(text, is_error=True, details=ToolDetails(wait=stored))


async def finish_wait(context: StepContext[Step], call: CallInProgress, made: ToolRecord) -> ToolRecord:
    """Record the call's result. Raises `WaitForAny` if the wait has yet to end."""
    wait = made.details.wait
    assert wait is not None
    result = await (wait_for_answer if wait.question else wait_for_event)(context, call.request.id, wait)
    call.args, call.spend, call.preface = made.args or {}, made.spend, wait.preface
    call.began = time.monotonic() - (time.time() - wait.began_at) - made.latency_ms / 1000
    return await record_outcome(
        context,
        call,
        Outcome(result.text, result.is_error, ToolDetails(supplied=result.value, timed_out=result.timed_out)),
    )
