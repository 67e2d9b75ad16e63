"""What a graph's conversation lacks, if its last run in the session ended early. The session knows it."""

from __future__ import annotations

from itertools import takewhile

from langchain_core.messages import AIMessage, BaseMessage, ToolCall, ToolMessage

from steadycrew.activities.agents.history import TURNS_SEARCHED
from steadycrew.activities.context import StepContext
from steadycrew.core.wire import data
from steadycrew.core.wire.data import Message
from steadycrew.core.wire.steps import Step
from steadycrew.providers.messages import NO_RESULT
from steadycrew.turns.transcript import LOSS_NOTE, MAY_HAVE_RUN, shown_in


async def closing_messages(
    context: StepContext[Step], earlier: list[BaseMessage], run: str, *, was_cut_short: bool
) -> list[BaseMessage]:
    """A result for each unanswered call, and any part of a reply that the user was shown."""
    unanswered, stop = _unanswered(earlier), context.position
    if not (unanswered or was_cut_short):
        return []
    exchanges = await context.store.session(context.ticket).exchanges(max(0, stop - TURNS_SEARCHED), stop)
    said = [one for past in exchanges if run.startswith(f"{past.turn_id}/") for one in past.messages]
    results = _results(unanswered, earlier, said, context.agent)
    shown = shown_in(said[-1]) if said else ""
    is_new = shown and not any(one.type == "ai" and one.text == shown for one in earlier)
    return [*results, *([AIMessage(shown)] if is_new else [])]


def _unanswered(messages: list[BaseMessage]) -> list[ToolCall]:
    answered = set()
    for message in reversed(messages):
        if not isinstance(message, ToolMessage):
            calls = message.tool_calls if isinstance(message, AIMessage) else []
            return [call for call in calls if call["id"] not in answered]
        answered.add(message.tool_call_id)
    return []


def _answered_in_last_run(messages: list[BaseMessage]) -> list[ToolCall]:
    run = list(takewhile(lambda one: one.type != "human", reversed(messages)))
    answered = {one.tool_call_id for one in run if isinstance(one, ToolMessage)}
    return [call for one in run for call in getattr(one, "tool_calls", ()) if call["id"] in answered]


def _take(made: list[data.ToolCall], call: ToolCall) -> data.ToolCall | None:
    """Remove the first of `made` that has the call's tool and arguments, and return it."""
    same = next((one for one in made if (one.name, one.args) == (call["name"], call["args"])), None)
    if same:
        made.remove(same)
    return same


def _results(
    unanswered: list[ToolCall], earlier: list[BaseMessage], said: list[Message], agent: str
) -> list[ToolMessage]:
    # Where an id was used twice, there is no telling whose result it is.
    reused = {one.tool_call_id for one in earlier if isinstance(one, ToolMessage)}
    own = [one for one in said if one.agent == agent]
    by_id = {one.tool_call_id: one for one in own if one.role == "tool" and one.tool_call_id not in reused}
    # A hand-written node passes no id on, so its calls are known only by their arguments.
    # Those that the state has a result for came first.
    made = [call for one in own for call in one.tool_calls]
    for answered in _answered_in_last_run(earlier):
        _take(made, answered)
    why = MAY_HAVE_RUN if said and LOSS_NOTE in said[-1].text else NO_RESULT
    results = []
    for call in unanswered:
        same = _take(made, call)
        result = by_id.get(call["id"]) or (same and by_id.get(same.id))
        result = result or Message(role="tool", content=why, is_error=True)
        status = "error" if result.is_error else "success"
        results.append(ToolMessage(result.text, tool_call_id=str(call["id"]), status=status))
    return results
