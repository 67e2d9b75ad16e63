"""A tool call inside a graph. What the tool returned or raised is given back the same on every run."""

from __future__ import annotations

import asyncio
import inspect
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from langchain_core.messages import ToolMessage
from langchain_core.tools import BaseTool, ToolException
from langgraph.types import Command
from pydantic import ValidationError

from steadycrew.activities.graphs.identity import Task
from steadycrew.activities.graphs.serde import dumps, loads
from steadycrew.activities.loop import outcome_of
from steadycrew.activities.tool_calls import Outcome, ToolRequest, make_tool_call
from steadycrew.core.base import Json, jsonable
from steadycrew.core.records import Record
from steadycrew.core.secrets import describe, redact
from steadycrew.crew.calling import guarded
from steadycrew.crew.tools import is_async

if TYPE_CHECKING:
    from steadycrew.activities.graphs.calls import GraphCalls


async def call_tool(
    calls: GraphCalls,
    task: Task,
    tool: BaseTool,
    given: Any,
    call_id: str | None,
    call: Callable[[Any], Any],
    sync: bool,
) -> Any:
    context = calls.context
    shown = (
        tool._filter_injected_args(given)
        if isinstance(given, dict)
        else {next(iter(tool.args), "input"): given}
    )
    injected = (
        {key: value for key, value in given.items() if key not in shown} if isinstance(given, dict) else {}
    )
    args = {key: _as_json(value) for key, value in shown.items()}
    name = await calls.names.name(task, f"tool:{tool.name}", [call_id, args], exact=call_id is not None)
    generation = [context.step.epoch, task.attempt]
    live: list[Any] = []

    async def invoke(approved: Json) -> Outcome:
        tool_input = given if approved == args else {**approved, **injected}
        output = await asyncio.to_thread(guarded, call, tool_input) if sync else await call(tool_input)
        live.append(output)
        return _outcome(tool.name, output)

    def on_error(error: Exception) -> Outcome:
        live.append(error)
        kind = type(error)
        raised = {
            "module": kind.__module__,
            "name": kind.__name__,
            "text": redact(str(error)),
            "generation": generation,
        }
        return Outcome(describe(error), True, {"raised": raised})

    source = next((spec.source for spec in context.node.tools if spec.name == tool.name), "")
    source = source or next((path for path, made in context.crew.tools.items() if made is tool), "")
    while True:
        request = ToolRequest(
            name, tool, args, call_id, invoke, sync or not is_async(tool), on_error, source, inner=True
        )
        record = await make_tool_call(context, request, calls.slots)
        # A node's own retry policy, or a retry of the turn, is there to make a call that raised once more.
        if record.extra.get("raised", {}).get("generation", generation) >= generation:
            break
        name += "+"
    return _given_back(calls.counted(record), live, call_id, args)


def _as_json(value: Any) -> Any:
    try:
        return jsonable(value)
    except ValueError:
        return f"<{type(value).__name__}>"


def _outcome(name: str, output: Any) -> Outcome:
    if isinstance(output, Command):
        update = output.update if isinstance(output.update, dict) else {}
        said = [one.text for one in update.get("messages", ()) if isinstance(one, ToolMessage)]
        shown = Outcome(jsonable("\n".join(said)) or "(a command to the graph)")
    else:
        shown = outcome_of(name, output)
    try:
        kept = dumps(output)
    except Exception:
        return Outcome(
            f"{name} ran, but its result can't be recorded: a {type(output).__name__} has no stored form.",
            True,
        )
    return Outcome(shown.text, isinstance(output, ToolMessage) and output.status == "error", {"output": kept})


def _given_back(record: Record, live: list[Any], call_id: str | None, args: Json) -> Any:
    message, extra = record.message, record.extra
    assert message is not None
    if "raised" in extra:
        raise live[0] if live and isinstance(live[0], Exception) else _rebuilt(extra["raised"])
    if "output" in extra:
        output = live[0] if live else loads(extra["output"])
        # The model's copy of a large result is cut, and tells of an approver's edit.
        if isinstance(output, ToolMessage) and (record.cut or record.args != args):
            return output.model_copy(update={"content": message.content})
        return output
    if call_id is not None:
        return ToolMessage(
            message.content,
            tool_call_id=call_id,
            name=message.tool,
            status="error" if message.is_error else "success",
        )
    if message.is_error:
        raise ToolException(message.text)
    return extra["supplied"]


def _rebuilt(raised: Json) -> Exception:
    """An exception of the same class, where that class is loaded, so that the node's handlers still catch it."""
    kind = getattr(sys.modules.get(raised["module"]), raised["name"], None)
    if not (inspect.isclass(kind) and issubclass(kind, Exception)) or issubclass(kind, ValidationError):
        return RuntimeError(f"{raised['name']}: {raised['text']}")
    try:
        return kind(raised["text"])
    except Exception:
        error: Exception = kind.__new__(kind)
        error.args = (raised["text"],)
        return error
