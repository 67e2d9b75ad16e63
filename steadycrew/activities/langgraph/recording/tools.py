"""A tool call that users' code makes. What the tool returned or raised is given back on every later run."""

from __future__ import annotations

import asyncio
import dataclasses
import functools
import time
from collections.abc import Callable, Iterator
from typing import Any

from langchain_core.messages import ToolMessage
from langchain_core.tools import BaseTool, ToolException
from langgraph.prebuilt import ToolRuntime
from langgraph.types import Command

from steadycrew import compat
from steadycrew.activities.calls.tool_call import REFUSALS, make_tool_call
from steadycrew.activities.calls.tool_output import outcome_of
from steadycrew.activities.calls.tool_request import Outcome, ToolRequest
from steadycrew.activities.langgraph.interception.callers import Caller, CallingThread
from steadycrew.activities.langgraph.interception.tool_methods import CaughtToolCall, by_name
from steadycrew.activities.langgraph.recording.exceptions import rebuilt, stored
from steadycrew.activities.langgraph.recording.step_calls import StepCalls
from steadycrew.activities.langgraph.recording.tasks import Task, enclosing_tool
from steadycrew.activities.langgraph.recording.tool_config import namespace_part, own_config
from steadycrew.activities.langgraph.serde import dumps, loads
from steadycrew.activities.waiting.gates import is_governed
from steadycrew.authoring.context import tool_context, using_tool_context
from steadycrew.authoring.waits import Wait, WaitForUser, WaitTimeoutError
from steadycrew.core.base import Content, Json, attachments_of, digest, jsonable, with_attachments
from steadycrew.core.secrets import describe
from steadycrew.core.wire import facts
from steadycrew.core.wire.data import Message
from steadycrew.core.wire.records import ToolDetails, ToolRecord
from steadycrew.core.wire.step_ids import NO_STEP, StepId
from steadycrew.crew.code.calling import call_without_exiting
from steadycrew.crew.code.tools import is_async
from steadycrew.turns.transcript import EDITED, edit_note


class ToolUse:
    def __init__(
        self, calls: StepCalls, task: Task, tool: BaseTool, call: CaughtToolCall, caller: Caller
    ) -> None:
        # The id that a model gave the call, if it was passed on.
        self.call_id: str | None = call.settings.get("tool_call_id")
        self._calls = calls
        self._context = calls.context
        self._task = task
        self._tool = tool
        self._caught = call
        self._caller = caller
        self._sync = isinstance(caller, CallingThread)
        named = by_name(tool, call.given)
        self._values = compat.without_injected(tool, named)
        self._injected = {key: value for key, value in named.items() if key not in self._values}
        self._args = {key: _as_json(value) for key, value in self._values.items()}
        # The id of the call's record, and the id that its idempotency key is made from.
        self._name = self._keyed_as = NO_STEP
        # The id that `CallNames` gave it, if that came from arguments which may differ on a later run.
        self._inexact_name: StepId | None = None
        # What the tool has returned or raised on this run, as opposed to what a record says.
        self._live: list[Any] = []

    async def make(self) -> Any:
        calls, task, tool = self._calls, self._task, self._tool
        exact = await self._has_lasting_id()
        arguments = [self.call_id if exact else None, self._args]
        governed = is_governed(self._context, tool.name, self._source())
        name = await calls.names.name(task, f"tool:{tool.name}", arguments, exact=exact, governed=governed)
        self._inexact_name = None if exact or self._context.is_nested else name
        calls.count_call(name)
        await calls.exceptions.node_went_on(task)
        # A call that raised may have had its effect. Made again, it keeps its idempotency key.
        same_call = digest(task.path, tool.name, arguments)
        self._keyed_as = calls.keys_of_failed_calls.pop(same_call, name)
        self._name = await calls.latest_name(name, governed=governed)

        while await self._is_to_be_tried_again(record := await calls.through_waits(self._make_call)):
            self._name = self._name.after_exception
        calls.count_spend(self._name, record)

        if self._live and self._context.is_nested and not isinstance(self._live[0], Exception):
            return self._live[0]  # Just as the tool gave it, even if it has no stored form.
        if record.details.raised is None:
            return self._given_back(record)
        calls.keys_of_failed_calls[same_call] = self._keyed_as
        live = [error for error in self._live if isinstance(error, Exception)]
        raise calls.exceptions.given(self._name, live[0] if live else rebuilt(record.details.raised))

    async def _has_lasting_id(self) -> bool:
        """Whether `call_id` comes from the graph's state or a model's reply. A node may make one up."""
        if self.call_id is None:
            return False
        if compat.tool_node_call_id(self._caught.settings.get("metadata") or {}) == self.call_id:
            return True
        return await self._context.journal.is_set(facts.asked_by_model(self.call_id))

    async def _is_to_be_tried_again(self, record: ToolRecord) -> bool:
        """A recorded exception is raised again, unless it is why the node or the step is being retried."""
        raised = record.details.raised
        if raised is None or self._live:
            return False
        return raised.attempt < self._task.attempt or await self._calls.exceptions.ended_the_step(self._name)

    def _source(self) -> str:
        context, tool = self._context, self._tool
        node = context.plan.nodes.get(context.assignment.node)
        sources = [
            *(spec.source for spec in (node.tools if node else ()) if spec.name == tool.name),
            *(source for source, made in context.crew.tools.items() if made is tool),
        ]
        return next(iter(sources), "")

    async def _make_call(self) -> ToolRecord:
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
            from_code=True,
            in_tool=self._task.in_tool,
            attempt=self._task.attempt,
        )
        return await make_tool_call(context, request, await self._calls.slots())

    async def _invoke(self, approved: Json) -> Outcome:
        config = self._caught.settings.get("config")
        if not self._context.is_nested:  # A graph that nested code runs is not ours, and is left as it is.
            config = await own_config(self._context.journal, self._name, config)
        injected = {
            key: dataclasses.replace(value, config=config)
            if config and isinstance(value, ToolRuntime)
            else value
            for key, value in self._injected.items()
        }
        given = self._caught.given if approved == self._args else approved
        given = {**given, **injected} if isinstance(given, dict) else given
        options, path = (
            self._caught.settings | {"config": config},
            f"{self._task.path}|{namespace_part(self._name)}",
        )
        enclosing_tool.set(path)
        key = self._context.inherited_keys.get(self._name) or self._context.idempotency_key(self._keyed_as)
        try:
            with using_tool_context(dataclasses.replace(tool_context(), idempotency_key=key)):
                output = await self._run_code(functools.partial(self._caught.make, given, **options))
        except Exception:
            self._calls.check_not_paused(path)
            raise
        self._calls.check_not_paused(path)
        if isinstance(output, Wait):
            if self._inexact_name and not isinstance(output, WaitForUser):
                await self._calls.names.note_wait(self._task, f"tool:{self._tool.name}", self._inexact_name)
            return outcome_of(self._tool.name, output)
        self._live.append(output)
        return _outcome(self._tool.name, output)

    async def _run_code(self, code: Callable[[], Any]) -> Any:
        context = self._context
        has_time_limit = context.plan.policy.rule(context.agent, self._tool.name).timeout_seconds
        # Nested code runs the tool in its own thread or loop, as plain LangChain would. The exception is a
        # synchronous call with a time limit, since a thread can't give up on code that it is running.
        if not context.is_nested or (self._sync and has_time_limit):
            return await (asyncio.to_thread(call_without_exiting, code) if self._sync else code())
        return await self._caller.run(code)

    def _on_error(self, error: Exception) -> Outcome:
        self._live.append(error)
        return Outcome(
            describe(error), is_error=True, details=ToolDetails(raised=stored(error, self._task.attempt))
        )

    def _given_back(self, record: ToolRecord) -> Any:
        """What the tool returned, or what LangChain would give for a call that was refused."""
        message, details = record.message, record.details
        assert message is not None
        if details.output is not None:
            output = self._live[0] if self._live else loads(details.output)
            if record.origin and self.call_id:
                output = _answering(self.call_id, output, message)
            if not isinstance(output, ToolMessage):
                return output
            content, call_id = self._content(record, output), self.call_id or output.tool_call_id
            return output.model_copy(update={"content": content, "tool_call_id": call_id})
        if self.call_id is not None:
            status = "error" if message.is_error else "success"
            return ToolMessage(message.content, tool_call_id=self.call_id, name=message.tool, status=status)
        if wait := details.wait:  # The call is nested, and the tool around it may return this as its own.
            if wait.question:
                return WaitForUser(wait.question, wait.choices)
            return Wait(wait.key, timeout_seconds=max(0.0, wait.expires_at - time.time()), note=wait.note)
        if message.is_error:
            error = (WaitTimeoutError if details.timed_out else ToolException)(message.text)
            raise self._calls.exceptions.refused(self._tool.name, error) if _was_refused(record) else error
        return details.supplied

    def _content(self, record: ToolRecord, output: ToolMessage) -> Content:
        """The tool's own content, after a note if an approver edited the call. A crew file may cut it."""
        if record.cut and self._context.plan.holds_in_graphs("max_tool_result_chars"):
            return with_attachments(record.text, outcome_of(self._tool.name, output).attachments)
        if record.args == self._args or not record.text.startswith(EDITED):
            return output.content
        note = edit_note(record.args or {})
        if isinstance(output.content, str):
            return note + output.content
        return [{"type": "text", "text": note}, *output.content]


def _was_refused(record: ToolRecord) -> bool:
    """Whether the policy or a person said no, as opposed to the call's being faulty."""
    return not record.result.unusable and record.text.startswith(REFUSALS)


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


def _answering(call_id: str, output: Any, shown: Message) -> Any:
    """A recorded output as the answer to a fork's call, which has an id of its own."""
    parts = output if isinstance(output, list) and output else [output]
    if not all(isinstance(part, Command | ToolMessage) for part in parts):
        # What was shown may be cut, and may begin with a note of an edit. A graph gets the whole result.
        whole = outcome_of(shown.tool or "", output)
        content = with_attachments(whole.text, attachments_of(shown.content) or whole.attachments)
        return ToolMessage(content, tool_call_id=call_id, name=shown.tool)
    said = [one for part in parts for one in _messages_in(part)]
    # A command may hand over a whole conversation, which then ends with this call's answer.
    for one in reversed(said):
        if isinstance(one, ToolMessage):
            one.tool_call_id, one.id = call_id, None
            break
        if isinstance(one, dict) and "tool_call_id" in one:
            one["tool_call_id"] = call_id
            break
    return output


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
    return Outcome(
        shown.text, isinstance(output, ToolMessage) and output.status == "error", ToolDetails(output=kept)
    )
