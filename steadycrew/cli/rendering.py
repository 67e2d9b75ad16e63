"""A turn's events and its state, in words."""

from __future__ import annotations

import shlex

from steadycrew.cli.output import Output
from steadycrew.core.base import Json
from steadycrew.core.display import (
    approval_subject,
    call_text,
    inline,
    one_line,
    quoted_lines,
    value_text,
    where_to_read_all,
)
from steadycrew.core.wire.data import Approval, Event, Turn
from steadycrew.core.wire.money import format_usd
from steadycrew.turns.transcript import MAY_HAVE_RUN, UNKNOWN_OUTCOME

_BRIEF_VALUE_CHARS = 120
_BRIEF_BYTES = 20_000
_FULL_VALUE_CHARS = 20_000
_SCREEN_CHARS = 1_000
_DECIDED = {"approve": "approved", "reject": "rejected", "expire": "expired", "withdraw": "withdrawn"}


def brief_call(tool: str, args: Json | None) -> str:
    return call_text(tool, args, _BRIEF_VALUE_CHARS, _BRIEF_BYTES)


def brief_value(value: object) -> str:
    return value_text(value, _BRIEF_VALUE_CHARS, _BRIEF_BYTES)


def brief_subject(approval: Approval) -> str:
    return approval_subject(approval, _BRIEF_VALUE_CHARS, _BRIEF_BYTES)


def question(approval: Approval) -> str:
    """With every argument, and nearly all of each, since this is what the person approves."""
    shown = approval_subject(approval, _FULL_VALUE_CHARS)
    lines = [
        f"Approval needed, for {inline(approval.agent or '')}: {shown}{where_to_read_all(approval, shown)}"
    ]
    # A long value scrolls the arguments before it off the screen.
    if len(shown) > _SCREEN_CHARS and (brief := brief_subject(approval)) != shown:
        lines.append(f"  In short: {brief}")
    lines.append(f"  {one_line(approval.reason, _SCREEN_CHARS)}")
    if approval.approvers:
        lines.append(f"  Only {inline(', '.join(approval.approvers))} may decide.")
    return "\n".join(lines)


def commands_for(approval: Approval) -> str:
    name = shlex.quote(inline(approval.id)) + " --by NAME" * bool(approval.approvers)
    return f"  steadycrew approve {name}\n  steadycrew reject {name} --reason '...'"


class EventPrinter:
    """A terminal gets text as it comes. A pipe gets only the result, since a retry can't take text back."""

    def __init__(self, output: Output) -> None:
        self.shown = ""
        self._output = output
        self._streaming: str | None = None
        self._maps: set[str] = set()

    def print(self, event: Event) -> None:
        output = self._output
        if event.type == "progress":
            self._progress(event)
        elif event.type != "retry" and any((event.step or "").startswith(path) for path in self._maps):
            return
        elif event.type == "text":
            self._text(event)
        elif event.type == "reset":
            self.shown = ""
            if output.live:
                output.note("  (that text is withdrawn)", "yellow")
        elif line := _line(event):
            output.note(inline(line[0]), line[1])

    def _text(self, event: Event) -> None:
        if not self._output.live:
            return
        if event.step != self._streaming:
            self._output.end_line()
            self._streaming, self.shown = event.step, "" if event.visible else self.shown
        self.shown += (event.text or "") * event.visible
        self._output.stream(event.text or "", visible=event.visible)

    def _progress(self, event: Event) -> None:
        self._maps.add(event.step or "")
        finished, total = event.finished or 0, event.total or 0
        line = f"  {inline(event.name or '').removesuffix('.map')}: {finished:,} of {total:,} items"
        if self._output.live:
            self._output.progress(line)
        elif finished == total or finished % max(1, total // 10) == 0:
            self._output.note(line)


def _line(event: Event) -> tuple[str, str] | None:
    match event.type:
        case "step_started":
            return f"● {event.agent}" + (f" (step {event.name})" if event.name != event.agent else ""), "cyan"
        case "handoff":
            return f"  {event.agent} → {event.to_agent}", "dim"
        case "tool_call":
            return f"  {event.agent} calls {brief_call(event.tool or '', event.args)}", "dim"
        case "tool_result":
            return (
                f"  {event.tool} {'✗' if event.is_error else '✓'} {one_line(event.text or '')}",
                "yellow" if event.is_error else "dim",
            )
        case "knowledge":
            return f"  {event.agent} loads {event.text}", "dim"
        case "retry":
            return f"  retry in {event.delay_seconds or 0:.1f} s: {one_line(event.reason or '')}", "yellow"
        case "warning":
            return f"  {event.text}", "yellow"
        case "approval_resolved" if event.approval:
            return f"  {_resolution(event, event.approval)}", "dim"
    return None


def _resolution(event: Event, approval: Approval) -> str:
    outcome = _DECIDED.get(event.decision or "", "decided")
    if event.decision == "approve" and event.args is not None:
        outcome, approval = "edited and approved", approval.model_copy(update={"args": event.args})
    return f"{outcome}{f' by {_person(event.by)}' if event.by else ''}: {brief_subject(approval)}"


def _person(name: str) -> str:
    """Whoever decides gives their own name, which must not pass for the call after it."""
    return brief_value(name) if any(mark in name for mark in ":(") else name


def _counted(count: int, thing: str) -> str:
    return f"{count} {thing}{'s' * (count != 1)}"


def footer(turn: Turn) -> str:
    usage = turn.usage
    facts = [_counted(usage.model_calls, "model call"), _counted(usage.tool_calls, "tool call")]
    facts += [f"{'about ' * usage.estimated}{usage.total_tokens:,} tokens"] * bool(usage.total_tokens)
    facts += [format_usd(usage.cost_usd)] * bool(usage.cost_usd)
    if isinstance(turn.data, dict) and {"rounds", "checks", "verified"} <= set(turn.data):
        checks = turn.data["checks"]
        facts.insert(
            0,
            f"{_counted(turn.data['rounds'], 'round')}, {len(checks['passed'])} checks passed and"
            f" {len(checks['failed'])} failed",
        )
    took = f" in {turn.latency_ms / 1000:.1f} s" if turn.latency_ms else ""
    status = f"{'is ' * (turn.ended_at is None)}{turn.status}"
    return inline(f"Turn {turn.turn_id} {status}{took}: {', '.join(facts)}.")


def describe_turn(turn: Turn) -> str:
    owner = {
        "crew": f"{turn.crew} ({turn.crew_version or 'not opened yet'})",
        "session": turn.session_id,
        "user": turn.user_id,
        "tenant": turn.tenant_id,
    }
    lines = [footer(turn), *(f"{name}: {inline(value)}" for name, value in owner.items() if value)]
    for step in turn.steps[-50:]:
        calls = ", ".join(brief_call(call.name, call.args) for call in step.tool_calls)
        what = calls or (brief_value(step.thought) if step.thought else step.node)
        result = f" → {one_line(step.tool_results[0].text)}" if step.tool_results else ""
        lines.append(inline(f"  {step.index + 1}. {step.agent} {step.kind}: {what}{result}"))
    lines += [
        inline(f"  {message.tool}: {message.text}")
        for message in turn.messages
        if message.role == "tool" and message.text in (UNKNOWN_OUTCOME, MAY_HAVE_RUN)
    ]
    lines += [f"slots: {value_text(turn.slots, _BRIEF_VALUE_CHARS, _SCREEN_CHARS)}"] * bool(turn.slots)
    lines += [f"{question(approval)}\n{commands_for(approval)}" for approval in turn.approvals]
    lines += [quoted_lines(f"{turn.error.type}: {turn.error.message}")] if turn.error else []
    lines += [quoted_lines(f"output:\n{turn.output}")] if turn.output else []
    return "\n".join(lines)
