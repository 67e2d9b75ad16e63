"""A turn's events and its state, in words."""

from __future__ import annotations

import shlex

from steadycrew.client.cli.output import Output
from steadycrew.core.base import as_text, cut
from steadycrew.core.data import Approval, Event, Turn
from steadycrew.core.display import call_text
from steadycrew.core.money import format_usd

_LINE_CHARS = 200
_DECIDED = {"approve": "approved", "reject": "rejected", "expire": "expired", "withdraw": "withdrawn"}


def one_line(text: str, limit: int = _LINE_CHARS) -> str:
    line = " ".join(text[: 4 * limit].split())
    return line if len(line) <= limit else f"{line[:limit]}…"


def subject(approval: Approval) -> str:
    return call_text(approval.tool, approval.args) if approval.tool else as_text(approval.payload)


def question(approval: Approval) -> str:
    """In full, since this is what the person approves."""
    only = f"\n  Only {', '.join(approval.approvers)} may decide." if approval.approvers else ""
    return (
        f"Approval needed, for {approval.agent}: {cut(subject(approval), 20_000)}\n  {approval.reason}{only}"
    )


def commands_for(approval: Approval) -> str:
    name = shlex.quote(approval.id)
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
            output.note(*line)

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
        line = f"  {(event.name or '').removesuffix('.map')}: {finished:,} of {total:,} items"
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
            return f"  {event.agent} calls {one_line(call_text(event.tool or '', event.args))}", "dim"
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
            outcome = _DECIDED.get(event.decision or "", "decided") + (f" by {event.by}" if event.by else "")
            return f"  {outcome}: {one_line(subject(event.approval))}", "dim"
    return None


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
    return f"Turn {turn.turn_id} {'is ' * (turn.ended_at is None)}{turn.status}{took}: {', '.join(facts)}."


def describe_turn(turn: Turn) -> str:
    owner = {
        "crew": f"{turn.crew} ({turn.crew_version or 'not opened yet'})",
        "session": turn.session_id,
        "user": turn.user_id,
        "tenant": turn.tenant_id,
    }
    lines = [footer(turn), *(f"{name}: {value}" for name, value in owner.items() if value)]
    for step in turn.steps[-50:]:
        what = (
            ", ".join(call_text(call.name, call.args) for call in step.tool_calls)
            or step.thought
            or step.node
        )
        result = f" → {step.tool_results[0].text}" if step.tool_results else ""
        lines.append(f"  {step.index + 1}. {step.agent} {step.kind}: {one_line(f'{what}{result}')}")
    lines += [f"slots: {one_line(as_text(turn.slots))}"] * bool(turn.slots)
    lines += [f"{question(approval)}\n{commands_for(approval)}" for approval in turn.approvals]
    lines += [f"{turn.error.type}: {turn.error.message}"] if turn.error else []
    return "\n".join([*lines, *(["", turn.output] if turn.output else [])])
