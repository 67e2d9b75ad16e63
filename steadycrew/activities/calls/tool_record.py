"""Recording the outcome of a tool call, with its event and the slots that it wrote."""

from __future__ import annotations

import time
from dataclasses import dataclass, field

from steadycrew.activities.calls.tool_request import Outcome, ToolRequest
from steadycrew.activities.context import StepContext
from steadycrew.activities.metrics import count
from steadycrew.authoring.slots import Slots
from steadycrew.core import limits
from steadycrew.core.base import Json, cut, with_attachments
from steadycrew.core.display import preview
from steadycrew.core.wire.data import Message, Origin
from steadycrew.core.wire.money import Spend
from steadycrew.core.wire.records import ToolDetails, ToolRecord
from steadycrew.core.wire.results import ToolResult
from steadycrew.core.wire.steps import Step
from steadycrew.core.wire.stored import Marks
from steadycrew.store.turn.journal import Entry


@dataclass
class CallInProgress:
    """What the stages of a tool call have settled so far."""

    request: ToolRequest
    marks: Marks
    slots: Slots
    # The arguments, as an approver has left them.
    args: Json
    approver: str | None = None
    # Goes before the result, to tell the model of an approver's edit.
    preface: str = ""
    spend: Spend = Spend()
    # In a fork: where its outcome comes from, and the key of the original's call, if that was cut off.
    origin: Origin | None = None
    inherited_key: str | None = None
    began: float = field(default_factory=time.monotonic)


async def record_outcome(
    context: StepContext[Step],
    call: CallInProgress,
    outcome: Outcome,
    *,
    unusable: bool = False,
    has_happened: bool = False,
) -> ToolRecord:
    """Returns the record that stands. `has_happened` means that the outcome is the tool's own."""
    request, name = call.request, call.request.tool.name
    outcome = _within_size_limit(name, outcome)
    begins_wait = outcome.details.wait is not None and not context.is_nested
    text = call.preface + outcome.text or "(no output)"
    shown = cut(text, context.plan.limits.max_tool_result_chars)
    record = ToolRecord(
        **context.record_fields(),
        message=Message(
            role="tool",
            content=with_attachments(shown, outcome.attachments),
            agent=context.agent,
            tool=name,
            tool_call_id=request.call_id,
            is_error=outcome.is_error,
        ),
        args=call.args,
        in_tool=request.in_tool,
        details=outcome.details,
        spend=call.spend,
        result=ToolResult(unusable=unusable, spend=call.spend),
        within_step=context.step.id if request.from_code or begins_wait else None,
        # Neither a call inside other code nor one that still waits is part of the conversation.
        draft=context.is_nested or begins_wait,
        cut=shown != text,
        origin=call.origin,
        latency_ms=(time.monotonic() - call.began) * 1000,
    )
    if begins_wait:
        entry = Entry(record, has_happened=True, successor=request.id)
        standing = await context.save(entry, call.slots, under=request.id.made)
    else:
        event = context.emission(
            "tool_result",
            request.id,
            tool=name,
            text=preview(shown),
            is_error=outcome.is_error,
            attempt=call.marks.attempts or 1,
        )
        how = "error" if outcome.is_error else "ok"
        count("tool_calls", crew=context.ticket.crew, tool=name, outcome=call.origin or how)
        entry = Entry(
            record,
            full_text=text if record.cut else "",
            events=[event],
            has_happened=has_happened,
            predecessor=request.id.made,
        )
        standing = await context.save(entry, call.slots, under=request.id)
    if has_happened and standing.at != record.at:
        await _keep_late_result(context, call, record)
    return standing


def _within_size_limit(name: str, outcome: Outcome) -> Outcome:
    text_size = len(outcome.text.encode())
    size = text_size + sum(len(attachment.get("base64", "")) for attachment in outcome.attachments)
    if size <= limits.TOOL_RESULT_BYTES:
        return outcome
    over = f"{size / limits.MB:.0f} MB, over the limit of {limits.TOOL_RESULT_BYTES // limits.MB} MB"
    if text_size > limits.TOOL_RESULT_BYTES:
        return Outcome(f"{name} ran, but its result is {over}, and was not kept.", is_error=True)
    note = f"(The attachments were not kept: with them in base64, the result is {over}.)"
    return Outcome(f"{note}\n{outcome.text}", outcome.is_error)


async def _keep_late_result(context: StepContext[Step], call: CallInProgress, record: ToolRecord) -> None:
    """Another record came first, and the turn went on with it. This really happened, so the trace gets it."""
    assert record.message is not None
    late_id = call.request.id.beside(f"late{call.marks.attempts}")
    text = f"(This result came after the turn had gone on without it.) {record.message.text}"
    late = record.model_copy(
        update={
            "message": record.message.model_copy(update={"content": text}),
            "within_step": context.step.id,
            "draft": True,
            "spend": Spend(),
            "details": ToolDetails(),
            "cut": False,
        }
    )
    warning = context.emission(
        "warning", late_id, text=f"An earlier run of {call.request.tool.name} has finished after all."
    )
    await context.save(Entry(late, events=[warning], has_happened=True), under=late_id)
