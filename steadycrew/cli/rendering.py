"""A turn's events and its state, in words."""

from __future__ import annotations

import shlex

from steadycrew.cli.output import Output
from steadycrew.core.base import Json
from steadycrew.core.display import (
    HIDDEN_DRAFT,
    approval_subject,
    call_text,
    deliver_command,
    fork_warning,
    inline,
    one_line,
    quoted_lines,
    value_text,
    votes_and_needs,
    where_to_read_all,
)
from steadycrew.core.wire.ballots import needs_text
from steadycrew.core.wire.data import Approval, Event, OpenWait, Turn
from steadycrew.core.wire.money import format_usd
from steadycrew.turns.transcript import MAY_HAVE_RUN, UNKNOWN_OUTCOME

# In a table or an event's line: the limit for each value, and for all of a call's values together.
_BRIEF_VALUE_CHARS = 120
_BRIEF_BYTES = 20_000
# The limit for each value in a question to an approver.
_FULL_VALUE_CHARS = 20_000
# About as much as can be seen without scrolling.
_SCREEN_CHARS = 1_000
_DECIDED = {"approve": "approved", "reject": "rejected", "expire": "expired", "withdraw": "withdrawn"}


def brief_call(tool: str, args: Json | None) -> str:
    return call_text(tool, args, _BRIEF_VALUE_CHARS, _BRIEF_BYTES)


def brief_value(value: object) -> str:
    return value_text(value, _BRIEF_VALUE_CHARS, _BRIEF_BYTES)


def brief_subject(approval: Approval) -> str:
    return approval_subject(approval, _BRIEF_VALUE_CHARS, _BRIEF_BYTES)


def numbered_choices(approval: Approval) -> dict[str, str]:
    """A question's choices by their numbers. They get none if one of them could be taken for a number."""
    choices = approval.payload["choices"]
    if any(choice.isdecimal() for choice in choices):
        return {}
    return {str(number): choice for number, choice in enumerate(choices, 1)}


def question(approval: Approval) -> str:
    """What an approver is shown. It has every argument, and cuts only values that are very long."""
    if approval.kind == "question":
        choices = [f"  {number}. {inline(one)}" for number, one in numbered_choices(approval).items()]
        choices = choices or [f"  - {inline(one)}" for one in approval.payload["choices"]]
        return "\n".join([quoted_lines(f"{approval.agent} asks: {approval.reason}"), *choices])
    shown = approval_subject(approval, _FULL_VALUE_CHARS)
    lines = [
        f"Approval needed, for {inline(approval.agent or '')}: {shown}{where_to_read_all(approval, shown)}"
    ]
    # A long value scrolls the arguments before it off the screen, so repeat them all in brief.
    if len(shown) > _SCREEN_CHARS and (brief := brief_subject(approval)) != shown:
        lines.append(f"  In short: {brief}")
    lines.append(f"  {one_line(approval.reason, _SCREEN_CHARS)}")
    if approval.approvers:
        lines.append(f"  Only {inline(', '.join(approval.approvers))} may decide.")
    lines += [f"  {line}" for line in [*fork_warning(approval), *votes_and_needs(approval)]]
    return "\n".join(lines)


def commands_for(approval: Approval) -> str:
    arguments = shlex.quote(inline(approval.id))
    if approval.kind == "question":
        return f"  steadycrew answer {arguments} '...'"
    if approval.approvers or approval.needs:
        arguments += " --by NAME"
    if role := next((need.role for need in approval.needs if need.role), None):
        arguments += f" --role {shlex.quote(inline(role))}"
    revision = f" --revision {approval.revision}" if approval.revision else ""
    return f"  steadycrew approve {arguments}{revision}\n  steadycrew reject {arguments} --reason '...'"


def wait_text(wait: OpenWait) -> str:
    what = f"waits for {wait.key}" if wait.key else "sleeps"
    note = f": {one_line(wait.note, _SCREEN_CHARS)}" if wait.note else ""
    return inline(f"{what} until {wait.expires_at.astimezone():%Y-%m-%d %H:%M:%S}{note}")


def what_it_waits_for(turn: Turn) -> list[str]:
    """Each approval and each wait, with the commands that end it."""
    parts = [f"{question(approval)}\n{commands_for(approval)}" for approval in turn.approvals]
    for wait in turn.waits:
        command = f"\n  {deliver_command(turn.crew, turn.tenant_id, wait.key)}" if wait.key else ""
        parts.append(f"The turn {wait_text(wait)}{command}")
    return parts


def waiting_for_worker(crew: str) -> str:
    return f'Waiting for a worker: none serves the crew "{crew}" now. `steadycrew worker CREW` starts one.'


class EventPrinter:
    """Prints a turn's events as they come.

    A model's text is streamed only to a terminal. A pipe gets just the result at the end, because a retry
    can withdraw text, and what was written to a pipe can't be taken back.
    """

    def __init__(self, output: Output) -> None:
        # The text of the latest reply that was streamed. If it is the turn's result, that needn't be printed.
        self.shown = ""
        self._output = output
        self._streaming_step: str | None = None
        # The steps of the maps seen so far. A map shows its progress, in place of each item's events.
        self._maps: set[str] = set()

    def print(self, event: Event) -> None:
        if event.type == "progress":
            self._progress(event)
        elif event.type != "retry" and self._is_inside_map(event):
            return
        elif event.type == "text":
            self._text(event)
        elif event.type == "reset":
            self.shown = ""
            if self._output.live:
                self._output.note("  (that text is withdrawn)", "yellow")
        elif line := _line(event):
            text, style = line
            self._output.note(inline(text), style)

    def _is_inside_map(self, event: Event) -> bool:
        return any((event.step or "").startswith(path) for path in self._maps)

    def _text(self, event: Event) -> None:
        if not self._output.live:
            return
        text = event.text or ""
        if event.step != self._streaming_step:
            self._output.end_line()
            self._streaming_step = event.step
            if event.visible:
                self.shown = ""
        if event.visible:
            self.shown += text
        self._output.stream(text, visible=event.visible)

    def _progress(self, event: Event) -> None:
        self._maps.add(event.step or "")
        finished, total = event.finished or 0, event.total or 0
        line = f"  {inline(event.name or '').removesuffix('.map')}: {finished:,} of {total:,} items"
        if self._output.live:
            self._output.progress(line)
        elif finished == total or finished % max(1, total // 10) == 0:  # A log gets about ten lines.
            self._output.note(line)


def _line(event: Event) -> tuple[str, str] | None:
    """The text and the style of the event's line, or None if it gets no line."""
    match event.type:
        case "step_started":
            return f"● {event.agent}" + (f" (step {event.name})" if event.name != event.agent else ""), "cyan"
        case "handoff":
            return f"  {event.agent} → {event.to_agent}", "dim"
        case "tool_call" if event.reason == "replayed":
            return f"  {event.agent} gets the record of {brief_call(event.tool or '', event.args)}", "dim"
        case "tool_call":
            return f"  {event.agent} calls {brief_call(event.tool or '', event.args)}", "dim"
        case "tool_result":
            return (
                f"  {event.tool} {'✗' if event.is_error else '✓'} {one_line(event.text or '')}",
                "yellow" if event.is_error else "dim",
            )
        case "turn_sent":
            return f"  {event.agent} starts turn {event.name}", "dim"
        case "knowledge":
            return f"  {event.agent} loads {event.text}", "dim"
        case "custom":
            return f"  {event.name or event.agent}: {brief_value(event.data)}", "dim"
        case "retry":
            return f"  retry in {event.delay_seconds or 0:.1f} s: {one_line(event.reason or '')}", "yellow"
        case "warning":
            return f"  {event.text}", "yellow"
        case "approval_resolved" if event.approval:
            return f"  {_resolution(event, event.approval)}", "dim"
        case "vote" if event.approval:
            needs = needs_text(event.approval.needs)
            return f"  {_resolution(event, event.approval)}. It still needs {needs}", "dim"
        case "wait" if event.wait:
            return f"  {event.agent} {wait_text(event.wait)}", "yellow"
        case "wait_ended" if event.wait and event.wait.key:
            return (
                f"  {event.wait.key} {'was delivered' if event.decision == 'deliver' else 'did not come'}",
                "dim",
            )
    return None


def _resolution(event: Event, approval: Approval) -> str:
    outcome = _DECIDED.get(event.decision or "", "decided")
    by = f" by {_person(event.by)}" if event.by else ""
    if approval.kind == "question":
        outcome = {"approve": "answered", "reject": "declined"}.get(event.decision or "", outcome)
        return f"the question {brief_value(approval.payload['question'])} was {outcome}{by}"
    # Under rules, the last vote carries an edit that somebody else may have made.
    if (
        event.decision == "approve"
        and event.args is not None
        and (not approval.votes or approval.votes[-1].edited)
    ):
        outcome = "edited and approved"
        approval = approval.model_copy(update={"args": event.args})
    return f"{outcome}{by}: {brief_subject(approval)}"


def _person(name: str) -> str:
    """Quote a name that could be mistaken for the call that follows it. Approvers choose their own names."""
    return brief_value(name) if any(mark in name for mark in ":(") else name


def _counted(count: int, thing: str) -> str:
    return f"{count} {thing}" if count == 1 else f"{count} {thing}s"


def footer(turn: Turn) -> str:
    """One line with the turn's status, its duration and what it used."""
    facts = []
    # These are in the result of a verified task.
    if isinstance(turn.data, dict) and {"rounds", "checks", "verified"} <= set(turn.data):
        checks = turn.data["checks"]
        facts.append(_counted(turn.data["rounds"], "round"))
        facts.append(f"{len(checks['passed'])} checks passed and {len(checks['failed'])} failed")
    usage = turn.usage
    facts += [_counted(usage.model_calls, "model call"), _counted(usage.tool_calls, "tool call")]
    if turn.withheld:
        facts.append(f"{len(turn.withheld)} withheld")
    if usage.total_tokens:
        about = "about " if usage.estimated else ""
        facts.append(f"{about}{usage.total_tokens:,} tokens")
    if usage.cost_usd:
        facts.append(format_usd(usage.cost_usd))
    took = f" in {turn.latency_ms / 1000:.1f} s" if turn.latency_ms else ""
    status = f"is {turn.status}" if turn.ended_at is None else turn.status
    return inline(f"Turn {turn.turn_id} {status}{took}: {', '.join(facts)}.")


def describe_turn(turn: Turn) -> str:
    """What `steadycrew show` prints."""
    owner = {
        "crew": f"{turn.crew} ({turn.crew_version or 'not opened yet'})",
        "session": turn.session_id,
        "user": turn.user_id,
        "tenant": turn.tenant_id,
        "forked from": turn.forked_from and f"{turn.forked_from}, at {turn.forked_at or 'its start'}",
    }
    lines = [footer(turn), *(f"{name}: {inline(value)}" for name, value in owner.items() if value)]
    for step in turn.steps[-50:]:
        calls = ", ".join(brief_call(call.name, call.args) for call in step.tool_calls)
        what = calls or (brief_value(step.thought) if step.thought else step.node)
        result = f" → {one_line(step.tool_results[0].text)}" if step.tool_results else ""
        if step.hidden:
            what = f"{', '.join(call.name for call in step.tool_calls) or 'a reply'} ({HIDDEN_DRAFT})"
        kind = "summary" if step.node == "summary" and step.kind == "model" else step.kind
        kind += f" ({step.origin})" if step.origin else ""
        lines.append(inline(f"  {step.index + 1}. {step.agent} {kind}: {what}{result}"))
    # Calls that were cut off are not among the steps, and may have had their effect all the same.
    lines += [
        inline(f"  {message.tool}: {message.text}")
        for message in turn.messages
        if message.role == "tool" and message.text in (UNKNOWN_OUTCOME, MAY_HAVE_RUN)
    ]
    if turn.slots:
        lines.append(f"slots: {value_text(turn.slots, _BRIEF_VALUE_CHARS, _SCREEN_CHARS)}")
    lines += what_it_waits_for(turn)
    if turn.error:
        lines.append(quoted_lines(f"{turn.error.type}: {turn.error.message}"))
    if turn.output:
        lines.append(quoted_lines(f"output:\n{turn.output}"))
    return "\n".join(lines)
