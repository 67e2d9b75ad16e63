"""A tool call inside a graph. What the tool returned or raised is given back the same on every run."""

from __future__ import annotations

import asyncio
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from langchain_core.messages import ToolMessage
from langchain_core.tools import BaseTool, ToolException
from langgraph.prebuilt import ToolRuntime
from langgraph.types import Command

from steadycrew.activities.calls.gates import is_governed
from steadycrew.activities.calls.tool_call import make_tool_call
from steadycrew.activities.calls.tool_run import Outcome, ToolRequest
from steadycrew.activities.langgraph.interception.callers import Caller, CallingThread
from steadycrew.activities.langgraph.interception.tool_methods import Call, by_name
from steadycrew.activities.langgraph.recording.call_names import Task, enclosing_tool
from steadycrew.activities.langgraph.recording.exceptions import rebuilt, stored
from steadycrew.activities.langgraph.recording.models import asked_fact
from steadycrew.activities.langgraph.recording.tool_config import number_of, own_config
from steadycrew.activities.langgraph.serde import dumps, loads
from steadycrew.activities.llm.model_step import outcome_of
from steadycrew.authoring.context import tool_context, using_tool_context
from steadycrew.core.base import Json, digest, jsonable
from steadycrew.core.secrets import describe
from steadycrew.core.wire.records import Record
from steadycrew.crew.code.calling import call_without_exiting
from steadycrew.crew.code.tools import is_async

if TYPE_CHECKING:
    from steadycrew.activities.langgraph.recording.step_calls import GraphCalls


class ToolUse:
    def __init__(self, calls: GraphCalls, task: Task, tool: BaseTool, call: Call, caller: Caller) -> None:
        self.call_id: str | None = call.settings.get("tool_call_id")
        self._calls, self._context, self._task = calls, calls.context, task
        self._tool, self._given, self._options, self._run = tool, call.given, call.settings, call.make
        self._caller, self._sync = caller, isinstance(caller, CallingThread)
        named = by_name(tool, call.given)
        shown = tool._filter_injected_args(named)
        self._injected = {key: value for key, value in named.items() if key not in shown}
        self._values = shown
        self._args = {key: _as_json(value) for key, value in shown.items()}
        self._name = self._keyed_as = ""
        self._live: list[Any] = []

    async def make(self) -> Any:
        calls, task, tool = self._calls, self._task, self._tool
        exact = await self._has_lasting_id()
        arguments = [self.call_id if exact else None, self._args]
        newest = self._context.runtime.newest.get(self._context.plan.name)
        strict = is_governed(self._context, tool.name, self._source(), newest)
        self._name = await calls.names.name(task, f"tool:{tool.name}", arguments, exact=exact, strict=strict)
        calls.admit(self._name)
        await calls.raised.went_on(task)
        # A call that raised may have had its effect, so a second try keeps its idempotency key.
        same_call = digest(task.path, tool.name, arguments)
        self._keyed_as = calls.failed_tools.pop(same_call, self._name)
        self._name = await calls.latest_name(self._name, is_free=not strict)
        while await self._is_to_be_tried_again(record := await calls.through_waits(self._through_pipeline)):
            self._name += "+"
        calls.counted(self._name, record)
        if self._live and not self._context.can_wait and not isinstance(self._live[0], Exception):
            return self._live[0]  # Just as the tool gave it, even if it has no stored form.
        if "raised" not in record.extra:
            return self._given_back(record)
        calls.failed_tools[same_call] = self._keyed_as
        live = [error for error in self._live if isinstance(error, Exception)]
        raise calls.raised.giving(self._name, live[0] if live else rebuilt(record.extra["raised"]))

    async def _has_lasting_id(self) -> bool:
        """An id from the graph's state or from a model's reply, and not one that the node made up."""
        if self.call_id is None:
            return False
        metadata = self._options.get("metadata") or {}
        return metadata.get("lc_tool_call_id") == self.call_id or bool(
            (await self._context.journal.recall(asked_fact(self.call_id)))[0]
        )

    async def _is_to_be_tried_again(self, record: Record) -> bool:
        """By the node's own retry policy, or by a retry of the step that its exception ended."""
        raised = record.extra.get("raised")
        if not raised or self._live:
            return False
        return raised["attempt"] < self._task.attempt or await self._calls.raised.was_fatal(self._name)

    def _source(self) -> str:
        context, tool = self._context, self._tool
        node = context.plan.nodes.get(context.assignment.node)
        sources = [
            *(spec.source for spec in (node.tools if node else ()) if spec.name == tool.name),
            *(source for source, made in context.crew.tools.items() if made is tool),
        ]
        return next(iter(sources), "")

    async def _through_pipeline(self) -> Record:
        context, tool = self._context, self._tool
        request = ToolRequest(
            id=self._name,
            tool=tool,
            args=self._args,
            call_id=self.call_id,
            invoke=self._invoke,
            threaded=self._sync or not is_async(tool),
            on_error=self._on_error,
            source=self._source(),
            values=self._values,
            inner=True,
        )
        return await make_tool_call(context, request, await self._calls.slots())

    async def _invoke(self, approved: Json) -> Outcome:
        config = self._options.get("config")
        if self._context.can_wait:  # Otherwise no graph of ours is running, and any other is left as it is.
            config = await own_config(self._context.journal, self._name, config)
        injected = {
            key: dataclasses.replace(value, config=config)
            if config and isinstance(value, ToolRuntime)
            else value
            for key, value in self._injected.items()
        }
        given = self._given if approved == self._args else approved
        given = {**given, **injected} if isinstance(given, dict) else given
        options, path = self._options | {"config": config}, f"{self._task.path}|{number_of(self._name)}"
        enclosing_tool.set(path)
        key = self._context.idempotency_key(self._keyed_as)
        try:
            with using_tool_context(dataclasses.replace(tool_context(), idempotency_key=key)):
                output = await self._run_code(functools.partial(self._run, given, **options))
        except Exception:
            self._calls.check_not_paused(path)
            raise
        self._calls.check_not_paused(path)
        self._live.append(output)
        return _outcome(self._tool.name, output)

    async def _run_code(self, code: Callable[[], Any]) -> Any:
        context = self._context
        has_time_limit = context.plan.policy.rule(context.agent, self._tool.name).timeout_seconds
        # A thread that ran the code itself couldn't give up on it when its time is over.
        if context.can_wait or (self._sync and has_time_limit):
            return await (asyncio.to_thread(call_without_exiting, code) if self._sync else code())
        return await self._caller.run(code)

    def _on_error(self, error: Exception) -> Outcome:
        self._live.append(error)
        return Outcome(describe(error), True, {"raised": stored(error) | {"attempt": self._task.attempt}})

    def _given_back(self, record: Record) -> Any:
        message, extra = record.message, record.extra
        assert message is not None
        if "output" in extra:
            output = self._live[0] if self._live else loads(extra["output"])
            if not isinstance(output, ToolMessage):
                return output
            # The model's copy of a large result is cut, and tells of an approver's edit.
            content = message.content if record.cut or record.args != self._args else output.content
            call_id = self.call_id or output.tool_call_id
            return output.model_copy(update={"content": content, "tool_call_id": call_id})
        if self.call_id is not None:
            status = "error" if message.is_error else "success"
            return ToolMessage(message.content, tool_call_id=self.call_id, name=message.tool, status=status)
        if message.is_error:
            raise ToolException(message.text)
        return extra["supplied"]


def _holds_iterator(value: Any) -> bool:
    """Writing a generator or an open file down would use it up."""
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return any(map(_holds_iterator, value))
    return isinstance(value, Iterator)


def _as_json(value: Any) -> Any:
    try:
        return f"<{type(value).__name__}>" if _holds_iterator(value) else jsonable(value)
    except (ValueError, RecursionError):
        return f"<{type(value).__name__}>"


def _messages_in(part: Any) -> list[Any]:
    update = part.update if isinstance(part, Command) else part
    messages = update.get("messages") if isinstance(update, dict) else update
    return messages if isinstance(messages, list) else [messages]


def _outcome(name: str, output: Any) -> Outcome:
    try:
        kept = dumps(output)
    except Exception:
        return Outcome(
            f"{name} ran, but its result can't be recorded: a {type(output).__name__} has no stored form.",
            True,
        )
    parts = output if isinstance(output, list) else [output]
    if any(isinstance(part, Command) for part in parts):
        said = [one.text for part in parts for one in _messages_in(part) if isinstance(one, ToolMessage)]
        shown = Outcome(jsonable("\n".join(said)) or "(a command to the graph)")
    else:
        shown = outcome_of(name, output)
    return Outcome(shown.text, isinstance(output, ToolMessage) and output.status == "error", {"output": kept})
