"""Reading a turn's journal as a transcript and as a trace."""

from __future__ import annotations

from collections.abc import Mapping

from steadycrew.core.display import call_text, one_line
from steadycrew.core.errors import StateLostError
from steadycrew.core.wire.data import ErrorInfo, Message, ToolCall, TraceStep
from steadycrew.core.wire.protocol import INPUT, step_order
from steadycrew.core.wire.records import Marks, Record

Journal = Mapping[str, Record]
# A message, with the id of the record that it comes from.
Entry = tuple[str, Message]

WITHHELD = "(This message was withheld by a guardrail.)"
_NOT_RUN = "This call was not made: the turn ended first."
UNKNOWN_OUTCOME = "This call was started, and the turn ended before its outcome was known."
LOSS_NOTE = "Part of its record is lost, so it may have made calls that aren't listed."
MAY_HAVE_RUN = "Redis has lost part of the turn's record, so this call may or may not have been made."
_CALLS_IN_NOTE = 30


def in_order(journal: Journal) -> list[tuple[str, Record]]:
    return sorted(journal.items(), key=lambda item: (step_order(item[1].order or item[0]), item[1].at))


def call_step(reply: str, index: int) -> str:
    return f"{reply}.{index}"


def as_made(call: ToolCall, result: Record | None) -> ToolCall:
    """The call with the arguments that it ran with, which an approver may have edited."""
    return call.model_copy(update={"args": result.args}) if result and result.args is not None else call


def transcript(
    journal: Journal,
    marks: Mapping[str, Marks],
    *,
    output: str | None,
    ended: bool,
    error: ErrorInfo | None = None,
    guards_input: bool = False,
    map_replies: bool = True,
) -> list[Entry]:
    """The user's message, each tool call with its result, the agents' replies, and last the output."""
    entries = _user_messages(journal, guards_input)
    for step, record in in_order(journal):
        message = record.message
        if message is None or step == output:
            continue
        if record.kind == "model" and not record.order and record.result.calls:
            entries += _calls(
                step, record, journal, marks, ended, MAY_HAVE_RUN if _is_loss(error) else _NOT_RUN
            )
        elif record.kind == "tool" and record.order and not record.draft:
            call = ToolCall(id=message.tool_call_id or step, name=message.tool or "", args=record.args or {})
            entries += [("", Message(role="assistant", agent=record.agent, tool_calls=[call]))]
            entries += [(step, message.model_copy(update={"tool_call_id": call.id}))]
        elif record.result.end == "reply" and not record.draft and (map_replies or not record.in_map):
            entries.append((step, message))
    for step, mark in marks.items() if ended else ():
        if mark.begun and step not in journal:
            entries += [
                ("", mark.begun),
                ("", _no_result(mark.begun.tool_calls[0], mark.begun.agent, UNKNOWN_OUTCOME)),
            ]
    if output and output in journal:
        record = journal[output]
        said = record.message if record.message and record.message.role == "assistant" else None
        reply = said or Message(role="assistant", agent=record.agent)
        if record.text:
            entries.append((output, reply.model_copy(update={"content": record.text, "final": True})))
    return entries


def _is_loss(error: ErrorInfo | None) -> bool:
    return error is not None and error.type == StateLostError.__name__


def _user_messages(journal: Journal, guards_input: bool) -> list[Entry]:
    cleared = [step for step, record in journal.items() if record.kind == "input" and step != INPUT]
    if guards_input and not cleared:
        return [("", Message(role="user", content=WITHHELD))]
    record = journal.get(cleared[0] if cleared else INPUT)
    if record is None:
        return []
    earlier = [("", Message.model_validate(message)) for message in record.extra.get("transcript", [])]
    content = (record.message and record.message.content) or record.text or "(no message)"
    return [*earlier, ("", Message(role="user", content=content))]


def _calls(
    step: str, record: Record, journal: Journal, marks: Mapping[str, Marks], ended: bool, unstarted: str
) -> list[Entry]:
    """`unstarted` is what to say, once the turn has ended, of a call with no mark of a start."""
    assert record.message is not None
    calls, results = [], []
    for index, (call, planned) in enumerate(zip(record.message.tool_calls, record.result.calls, strict=True)):
        if planned.kind != "tool":
            continue
        made = call_step(step, index)
        result = journal.get(made)
        calls.append(as_made(call, result))
        if result and result.message:
            results.append((made, result.message))
        elif ended:
            text = UNKNOWN_OUTCOME if made in marks and marks[made].attempts else unstarted
            results.append(("", _no_result(call, record.agent, text)))
    if not calls:
        return []
    hidden = {"content": "", "native": None} if record.draft or record.thought else {}
    return [("", record.message.model_copy(update={"tool_calls": calls, **hidden})), *results]


def _no_result(call: ToolCall, agent: str | None, why: str) -> Message:
    return Message(role="tool", content=why, agent=agent, tool=call.name, tool_call_id=call.id, is_error=True)


def closing_note(messages: list[Message], status: str, error: ErrorInfo | None) -> Message:
    """Tells every agent of later turns what a turn that didn't finish had already done."""
    calls = [call for message in messages for call in message.tool_calls]
    results = [message for message in messages if message.role == "tool"]
    lines = [
        f"- {call_text(call.name, call.args, 100, 1000)}: {one_line(result.text, 300)}"
        for call, result in zip(calls, results, strict=False)
    ]
    ending = "was cancelled" if status == "cancelled" else f"failed ({error.type if error else 'error'})"
    listed = "\n".join([" Its calls:", *lines[-_CALLS_IN_NOTE:]]) if lines else ""
    doubt = f" {LOSS_NOTE}" * _is_loss(error)
    text = f"(This turn {ending} before it finished.{doubt}{listed})"
    return Message(role="assistant", content=text, final=True)


def trace(journal: Journal) -> list[TraceStep]:
    steps: list[TraceStep] = []
    for step, record in in_order(journal):
        if record.kind not in ("model", "tool", "graph", "knowledge"):
            continue
        message = record.message or Message(role="assistant")
        calls = message.tool_calls
        if record.kind == "tool":
            calls = [
                ToolCall(id=message.tool_call_id or step, name=message.tool or "", args=record.args or {})
            ]
        if record.kind == "model" and record.draft:  # A structured reply may come as a call's arguments.
            calls = [call.model_copy(update={"args": {}}) for call in calls]
        said = "" if record.kind != "model" or record.draft else record.thought or message.text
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
            )
        )
    return steps
