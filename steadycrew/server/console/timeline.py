"""A turn's steps and events as one list, in the order in which they began."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from typing import Any, Literal

from steadycrew.core.display import HIDDEN_DRAFT
from steadycrew.core.wire.data import Event, TraceStep, Turn, Usage
from steadycrew.server.console.text import as_data

Tone = Literal["plain", "good", "warn", "bad"]

_DECISIONS: dict[str | None, tuple[str, Tone]] = {
    "approve": ("Approved", "good"),
    "reject": ("Rejected", "bad"),
    "expire": ("Nobody decided in time", "warn"),
    "withdraw": ("No longer needed", "plain"),
}
_WAIT_ENDS = {
    "deliver": "The event came",
    "expire": "The wait ran out",
    "withdraw": "The wait was called off",
}


@dataclass(frozen=True)
class Entry:
    # One of model, tool, graph, knowledge, person, wait and note. It picks the icon.
    kind: str
    title: str
    agent: str | None
    at: datetime
    # The tool, model or agent that the title is about.
    subject: str | None = None
    tone: Tone = "plain"
    milliseconds: float | None = None
    usage: Usage = Usage()
    # What it opens to show, under these headings.
    details: dict[str, Any] = field(default_factory=dict)
    approval_id: str | None = None
    step: TraceStep | None = None


def timeline(turn: Turn, events: list[Event]) -> list[Entry]:
    recorded = {step.id for step in turn.steps}
    # Of a call that has no record, the latest attempt.
    under_way = {one.step: one for one in events if one.type == "tool_call" and one.step not in recorded}
    waited = {
        event.step for event in events if event.wait or event.approval and event.approval.kind == "question"
    }
    entries = [
        *(_of_step(step, turn.started_at) for step in turn.steps),
        *_of_events(events),
        *(_unrecorded(event, turn) for step, event in under_way.items() if step not in waited),
    ]
    return sorted(entries, key=lambda entry: entry.at)


def _time_of(event: Event) -> datetime:
    """An event's id begins with its time in milliseconds."""
    return datetime.fromtimestamp(int(event.id.partition("-")[0]) / 1000, UTC)


def step_title(step: TraceStep) -> tuple[str, str | None]:
    """What the step did, and to which tools or node."""
    tools = ", ".join(dict.fromkeys(call.name for call in step.tool_calls)) or None
    if step.kind == "tool":
        return "Asked for" if step.origin in ("replayed", "withheld") else "Called", tools
    if step.kind == "model":
        return "Chose" if tools else "Summarised" if step.node == "summary" else "Replied", tools
    return ("Ran", step.node) if step.kind == "graph" else ("Loaded knowledge", None)


def _of_step(step: TraceStep, otherwise: datetime) -> Entry:
    result = step.tool_results[0] if step.tool_results else None
    title, subject = step_title(step)
    details: dict[str, Any] = {}
    if step.kind == "tool":
        details = {"Arguments": step.tool_calls[0].args, "Result": result and as_data(result.text)}
    elif step.hidden:
        details = {"What it said": f"This is {HIDDEN_DRAFT}."}
    elif step.kind == "model":
        details = {"Text": step.thought, "Calls": [{call.name: call.args} for call in step.tool_calls]}
    return Entry(
        step.kind,
        title,
        step.agent,
        (step.ended_at or otherwise) - timedelta(milliseconds=step.latency_ms),
        subject,
        "warn" if step.origin == "withheld" else "bad" if result and result.is_error else "plain",
        step.latency_ms,
        step.usage,
        _given(details),
        step=step,
    )


def _unrecorded(event: Event, turn: Turn) -> Entry:
    title = "Started, with no result recorded:" if turn.ended_at else "Calling"
    details = _given({"Arguments": event.args})
    return Entry("tool", title, event.agent, _time_of(event), event.tool, "warn", details=details)


def _of_events(events: list[Event]) -> Iterator[Entry]:
    for event in events:
        agent, at = event.agent, _time_of(event)
        if event.approval:
            yield _of_approval(event, at)
        elif event.type == "wait" and event.wait:
            details = _given({"Note": event.wait.note})
            title = "Waits for" if event.wait.key else "Sleeps"
            yield Entry("wait", title, agent, at, event.wait.key, "warn", details=details)
        elif event.type == "wait_ended":
            yield Entry("wait", _WAIT_ENDS.get(event.decision or "", "The wait ended"), agent, at)
        elif event.type == "handoff":
            yield Entry("note", "Handed over to", agent, at, event.to_agent)
        elif event.type == "turn_sent":
            yield Entry("note", "Sent the turn", agent, at, event.name)
        elif event.type in ("retry", "warning"):
            title = "Failed, and tries again" if event.type == "retry" else "Warning"
            yield Entry("note", title, agent, at, tone="warn", details={"Why": event.reason or event.text})


def _of_approval(event: Event, at: datetime) -> Entry:
    approval = event.approval
    assert approval is not None
    is_question, subject, waited = approval.kind == "question", event.by, None
    tone: Tone
    if event.type == "approval":
        title, tone = "Asked the user" if is_question else "Asked for approval", "warn"
        title += " of" if approval.tool else ""
        subject = approval.tool
        details = {"Question" if is_question else "Why": approval.reason, "Arguments": approval.args}
    else:
        title, tone = _DECISIONS[event.decision]
        title = "Answered" if is_question and event.decision == "approve" else title
        title += (" with changes" if event.args is not None else "") + (" by" if event.by else "")
        details = {"Reason": event.reason, "Arguments": event.args}
        waited = max(0.0, (at - approval.created_at).total_seconds() * 1000)
    return Entry(
        "person", title, event.agent, at, subject, tone, waited, Usage(), _given(details), approval.id
    )


def _given(details: dict[str, Any]) -> dict[str, Any]:
    return {heading: value for heading, value in details.items() if value}
