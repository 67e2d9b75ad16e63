"""Reading a turn's journal as a transcript and as a trace."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from datetime import UTC, datetime

from steadycrew.core.base import Json, as_text
from steadycrew.core.display import call_text, one_line
from steadycrew.core.errors import StateLostError
from steadycrew.core.wire.data import ErrorInfo, Event, Message, ToolCall, TraceStep
from steadycrew.core.wire.records import (
    CheckedInputRecord,
    GraphRecord,
    InputRecord,
    KnowledgeRecord,
    ModelRecord,
    Record,
    ReplyRecord,
    ToolRecord,
    as_made,
)
from steadycrew.core.wire.step_ids import INPUT, NO_STEP, StepId
from steadycrew.core.wire.stored import Marks

Records = Mapping[StepId, Record]
# A message, with the id of the record whose text it holds, or else `NO_STEP`.
Line = tuple[StepId, Message]

WITHHELD = "(This message was withheld by a guardrail.)"
_NOT_RUN = "This call was not made: the turn ended first."
UNKNOWN_OUTCOME = "This call was started, and the turn ended before its outcome was known."
LOSS_NOTE = "Part of its record is lost, so it may have made calls that aren't listed."
MAY_HAVE_RUN = "Redis has lost part of the turn's record, so this call may or may not have been made."
# How the result of a call begins, if the call was not made, and if an approver edited it.
NOT_MADE = "The call was not made"
EDITED = "(The approver changed the arguments"
_NOTE_OPENING = "(This turn "
_CALLS_IN_NOTE = 30


def edit_note(args: Json) -> str:
    return f"{EDITED} to {as_text(args)}.)\n"


def in_order(journal: Records) -> list[tuple[StepId, Record]]:
    return sorted(journal.items(), key=lambda item: ((item[1].within_step or item[0]).sort_key, item[1].at))


def transcript(
    journal: Records,
    marks: Mapping[StepId, Marks],
    *,
    output: StepId | None,
    ended: bool,
    error: ErrorInfo | None = None,
    guards_input: bool = False,
    map_replies: bool = True,
) -> list[Line]:
    """The user's message, each tool call with its result, the agents' replies, and last the output."""
    lines = _user_messages(journal, guards_input)
    if_unstarted = MAY_HAVE_RUN if _is_loss(error) else _NOT_RUN
    for step, record in in_order(journal):
        if record.message is None or step == output:
            continue
        if isinstance(record, ModelRecord) and record.result.calls:
            lines += _calls_of_reply(step, record, journal, marks, if_unstarted if ended else None)
        elif isinstance(record, ToolRecord) and record.within_step and not record.draft:
            lines += _call_in_graph(step, record, record.message)
        elif _is_agents_reply(record) and (map_replies or not record.in_map):
            lines.append((step, record.message))
    if ended:
        lines += _cut_off_calls_in_graphs(journal, marks)
    if output and output in journal and journal[output].text:
        lines.append((output, _final_message(journal[output])))
    return lines


def _is_loss(error: ErrorInfo | None) -> bool:
    return error is not None and error.type == StateLostError.__name__


def _is_agents_reply(record: Record) -> bool:
    if not isinstance(record, ModelRecord | GraphRecord | ReplyRecord):
        return False
    return record.result.end == "reply" and not record.draft


def is_withheld(journal: Records, guards_input: bool) -> bool:
    """Whether the user's message has yet to pass the input guardrails."""
    return guards_input and not any(isinstance(one, CheckedInputRecord) for one in journal.values())


def _user_messages(journal: Records, guards_input: bool) -> list[Line]:
    if is_withheld(journal, guards_input):
        return [(NO_STEP, Message(role="user", content=WITHHELD))]
    record: Record | None = next(
        (one for one in journal.values() if isinstance(one, CheckedInputRecord)), None
    )
    record = record or journal.get(INPUT)
    if not isinstance(record, InputRecord):
        return []
    earlier = [(NO_STEP, Message.model_validate(message)) for message in record.details.transcript]
    content = (record.message and record.message.content) or record.text or "(no message)"
    return [*earlier, (NO_STEP, Message(role="user", content=content))]


def _calls_of_reply(
    step: StepId,
    record: ModelRecord,
    journal: Records,
    marks: Mapping[StepId, Marks],
    if_unstarted: str | None,
) -> list[Line]:
    """`if_unstarted` is the result to give a call that was never started. It is None while the turn runs."""
    assert record.message is not None
    calls, results = [], []
    for index, (call, planned) in enumerate(zip(record.message.tool_calls, record.result.calls, strict=True)):
        if planned.kind != "tool":
            continue
        made = step.call(index)
        result = journal.get(made)
        calls.append(as_made(call, result))
        if result and result.message:
            results.append((made, result.message))
        elif if_unstarted:
            text = _why_unfinished(made, journal) if made in marks and marks[made].attempts else if_unstarted
            results.append((NO_STEP, _no_result(call, record.agent, text)))
    if not calls:
        return []
    # Text that no guardrail has checked, and a ReAct agent's raw tags, are no part of the conversation.
    hidden = {"content": "", "native": None} if record.draft or record.thought else {}
    return [(NO_STEP, record.message.model_copy(update={"tool_calls": calls, **hidden})), *results]


def _why_unfinished(call: StepId, journal: Records) -> str:
    """The result to give a call that was started, and has none."""
    made = journal.get(call.made)
    if not (isinstance(made, ToolRecord) and made.details.wait):
        return UNKNOWN_OUTCOME
    if made.details.wait.question:
        return "The turn ended before the question was answered."
    return "This call was made. The turn ended during its wait, so its outcome is unknown."


def _call_of(step: StepId, record: ToolRecord, result: Message) -> ToolCall:
    return ToolCall(id=result.tool_call_id or step, name=result.tool or "", args=record.args or {})


def _call_in_graph(step: StepId, record: ToolRecord, result: Message) -> list[Line]:
    """No recorded reply lists such a call, so the message that asks for it is made here."""
    call = _call_of(step, record, result)
    return [
        (NO_STEP, Message(role="assistant", agent=record.agent, tool_calls=[call])),
        (step, result.model_copy(update={"tool_call_id": call.id})),
    ]


def _cut_off_calls_in_graphs(journal: Records, marks: Mapping[StepId, Marks]) -> list[Line]:
    asked = {step: mark.begun for step, mark in marks.items() if mark.begun and step not in journal}
    return [
        (NO_STEP, message)
        for step, call in asked.items()
        for message in (call, _no_result(call.tool_calls[0], call.agent, _why_unfinished(step, journal)))
    ]


def _final_message(record: Record) -> Message:
    said = record.message if record.message and record.message.role == "assistant" else None
    reply = said or Message(role="assistant", agent=record.agent)
    return reply.model_copy(update={"content": record.text, "final": True})


def _no_result(call: ToolCall, agent: str | None, why: str) -> Message:
    return Message(role="tool", content=why, agent=agent, tool=call.name, tool_call_id=call.id, is_error=True)


def last_shown(events: Sequence[Event]) -> str:
    """The latest reply that the user was streamed, or as much of it as had come, unless it was taken back."""
    texts: dict[str | None, str] = {}
    for event in events:
        if event.type == "reset":
            texts.pop(event.step, None)
        elif event.type == "text" and event.visible:
            texts[event.step] = texts.pop(event.step, "") + (event.text or "")
    return next(reversed(texts.values()), "")


def shown_in(note: Message) -> str:
    """The text with which a `closing_note` begins."""
    return note.text.rpartition(f"\n\n{_NOTE_OPENING}")[0]


def closing_note(messages: list[Message], status: str, error: ErrorInfo | None, shown: str = "") -> Message:
    """Tells every agent of later turns what a turn that didn't finish had already said and done."""
    calls = [call for message in messages for call in message.tool_calls]
    results = [message for message in messages if message.role == "tool"]
    lines = [
        f"- {call_text(call.name, call.args, 100, 1000)}: {one_line(result.text, 300)}"
        for call, result in zip(calls, results, strict=False)
    ]
    ending = "was cancelled" if status == "cancelled" else f"failed ({error.type if error else 'error'})"
    listed = "\n".join([" Its calls:", *lines[-_CALLS_IN_NOTE:]]) if lines else ""
    doubt = f" {LOSS_NOTE}" if _is_loss(error) else ""
    text = f"{_NOTE_OPENING}{ending} before it finished.{doubt}{listed})"
    if shown.strip() and not any(one.role == "assistant" and one.text == shown for one in messages):
        text = f"{shown}\n\n{text}"
    return Message(role="assistant", content=text, final=True)


def trace(journal: Records) -> list[TraceStep]:
    steps: list[TraceStep] = []
    # A call that has waited is one step: its own record replaces the one that says it was made.
    replaced = {
        step.made
        for step, record in journal.items()
        if step.made in journal and journal[step.made].at <= record.at
    }
    for step, record in in_order(journal):
        if step in replaced or not isinstance(
            record, ModelRecord | ToolRecord | GraphRecord | KnowledgeRecord
        ):
            continue
        message = record.message or Message(role="assistant")
        calls, said = message.tool_calls, ""
        if isinstance(record, ToolRecord):
            calls = [_call_of(step, record, message)]
        elif isinstance(record, ModelRecord) and record.draft:
            # A draft's text is hidden, and so are its arguments, since a structured reply comes in those.
            calls = [call.model_copy(update={"args": {}}) for call in calls]
        elif isinstance(record, ModelRecord):
            said = record.thought or message.text
        steps.append(
            TraceStep(
                index=len(steps),
                id=step,
                kind=record.kind,
                agent=record.agent,
                node=record.node or record.agent,
                thought=said,
                tool_calls=calls,
                tool_results=[message] if message.role == "tool" else [],
                usage=record.spend.usage(),
                latency_ms=record.latency_ms,
                ended_at=datetime.fromtimestamp(record.at, UTC) if record.at else None,
                origin=record.origin,
                hidden=isinstance(record, ModelRecord) and record.draft,
                model=record.details.model if isinstance(record, ModelRecord) else None,
            )
        )
    return steps
