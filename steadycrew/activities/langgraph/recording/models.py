"""A model call inside a graph: to the crew's model, or to one that the graph made itself."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from itertools import dropwhile
from typing import TYPE_CHECKING, Any

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, BaseMessage
from langchain_core.messages.tool import invalid_tool_call
from langchain_core.outputs import ChatGeneration, ChatResult

from steadycrew.activities.calls.budget import settle
from steadycrew.activities.calls.model_call import (
    ask_model,
    count_failure,
    model_record,
    save_reply,
    save_unusable,
)
from steadycrew.activities.calls.model_request import (
    Prompt,
    Reply,
    can_stream,
    check_finished,
    metered,
    model_key,
)
from steadycrew.activities.calls.text_stream import Tap, TextStream, listener
from steadycrew.activities.langgraph.recording.call_names import Task
from steadycrew.activities.langgraph.recording.exceptions import causes
from steadycrew.activities.langgraph.serde import dumps, loads
from steadycrew.activities.postponing import Detour
from steadycrew.activities.providers.errors import Failure, classify
from steadycrew.activities.providers.messages import for_provider, from_langchain, native_parts
from steadycrew.core.base import Json, digest
from steadycrew.core.errors import BudgetExceededError, CrewError, ModelOutputError, SteadycrewError
from steadycrew.core.settings.sections import ModelSettings
from steadycrew.core.wire.data import Message, ToolCall
from steadycrew.core.wire.plan import BOUND
from steadycrew.core.wire.records import Marks, Record
from steadycrew.crew.code.calling import call_without_exiting
from steadycrew.crew.code.models import name_of
from steadycrew.store.turn.journal import Entry

if TYPE_CHECKING:
    from steadycrew.activities.langgraph.recording.step_calls import GraphCalls

_MADE_BY = "steadycrew_model"


def streamed_fact(frame: str, text: str) -> str:
    return f"streamed:{digest(frame, text)}"


def asked_fact(call_id: str) -> str:
    return f"asked:{call_id}"


async def _recorded(
    calls: GraphCalls,
    task: Task,
    messages: list[BaseMessage],
    options: Json,
    ask: Callable[[str, TextStream], Awaitable[Reply]],
) -> AIMessage:
    said = [(message.type, message.content) for message in messages]
    name = await calls.names.name(task, "model", [said, _form_of(options)], exact=False)
    name = await calls.latest_name(name, is_free=True)
    calls.admit(name)
    return await calls.through_waits(lambda: _reply_to(calls, task, name, ask))


async def _reply_to(
    calls: GraphCalls, task: Task, name: str, ask: Callable[[str, TextStream], Awaitable[Reply]]
) -> AIMessage:
    context = calls.context
    record, marks = await context.look_up(name)
    if record:
        await settle(context, name, record)
        return _replayed(calls.counted(name, record))
    if failure := await calls.raised.model_failure(name):
        raise failure
    stream = TextStream(context, name, marks, enabled=calls.streams, visible=calls.visible and not task.quiet)
    try:
        return await _finish(calls, task, name, await ask(name, stream), stream)
    except Exception as error:
        if not isinstance(error, Detour | BudgetExceededError):
            calls.raised.model_failed(task, name, error)
        raise


def _form_of(options: Json) -> list[Any]:
    """The names of the tools and the schema, which tell apart parallel calls with the same messages."""

    def name(schema: Any) -> Any:
        if not isinstance(schema, dict):
            return getattr(schema, "__name__", None)
        return schema.get("name") or name(schema.get("function") or schema.get("json_schema"))

    return [name(schema) for schema in [*(options.get("tools") or ()), options.get("response_format")]]


async def call_crew_model(
    calls: GraphCalls, task: Task, agent: str, messages: list[BaseMessage], options: Json
) -> AIMessage:
    context = calls.context
    first = context.plan.nodes[agent].model
    if first is None:
        raise CrewError(
            f'The graph uses the model of "{agent}", which has none. Set `model`, or pass --model.'
        )

    async def prepare(model: ModelSettings, marks: Marks) -> Prompt:
        ours, key, with_calls = list(map(_ours, messages)), model_key(model), bool(options.get("tools"))
        kept = _newest(calls, ours, marks.window or context.plan.session.max_tokens)
        asked = {
            name: value
            for name, value in options.items()
            if name != "response_format" or not marks.plain_tags
        }
        if _is_acceptable([ours[position] for position in kept], key, with_calls):
            sent = [messages[position] for position in kept]
        else:
            sent = for_provider("", [ours[position] for position in kept], key, with_calls=with_calls)
        return Prompt(sent, asked, droppable=sum(ours[position].role == "user" for position in kept) > 1)

    async def ask(name: str, stream: TextStream) -> Reply:
        return await ask_model(context, name, first, prepare, stream, agent)

    return await _recorded(calls, task, messages, options, ask)


def _ours(message: BaseMessage) -> Message:
    made_by = message.response_metadata.get(_MADE_BY)
    native = native_parts(message, made_by) if made_by and isinstance(message, AIMessage) else None
    ours = from_langchain(message).model_copy(update={"native": native})
    # Providers send an invalid call back as a call, so it counts as one here. It has no result.
    invalid = [
        ToolCall(id=call["id"] or "", name=call["name"] or "")
        for call in getattr(message, "invalid_tool_calls", ())
    ]
    return ours.model_copy(update={"tool_calls": [*ours.tool_calls, *invalid]}) if invalid else ours


def _newest(calls: GraphCalls, messages: list[Message], budget: int) -> list[int]:
    """The positions of those to send. If the state outgrows the context, whole exchanges go, oldest first."""
    start = len(messages)
    for position in reversed(range(len(messages))):
        budget -= 4 + calls.context.tokens(messages[position].text)
        if messages[position].role == "user" and (budget >= 0 or start == len(messages)):
            start = position
    if budget >= 0 or start == len(messages) or calls.context.plan.session.memory == "buffer":
        start = 0
    return [position for position, one in enumerate(messages) if position >= start or one.role == "system"]


def _is_acceptable(messages: list[Message], model: str, with_calls: bool) -> bool:
    """Whether the graph's own messages can go as they are, as they would on plain LangGraph."""
    spoken = list(dropwhile(lambda one: one.role == "system", messages))
    calls = [call.id for one in spoken for call in one.tool_calls]
    results = [one.tool_call_id or "" for one in spoken if one.role == "tool"]
    paired = sorted(calls) == sorted(set(results)) == sorted(results) and (with_calls or not calls)
    return paired and all(
        one.role != "system"
        and (one.content or one.tool_calls)
        and (one.native or {}).get("model", model) == model
        for one in spoken
    )


class _Listener(BaseCallbackHandler):
    """LangChain streams for a handler that has the two `tap_output` methods."""

    run_inline = True

    def __init__(self, tap: Tap) -> None:
        self._tap = tap

    def on_llm_new_token(self, token: Any, *, chunk: Any = None, **kwargs: Any) -> None:
        if chunk is not None:
            self._tap.add(chunk.message)

    def tap_output_aiter(self, run_id: Any, output: Any) -> Any:
        return output

    def tap_output_iter(self, run_id: Any, output: Any) -> Any:
        return output


async def call_own_model(
    calls: GraphCalls,
    task: Task,
    model: BaseChatModel,
    messages: list[BaseMessage],
    manager: Any,
    options: Json,
    generate: Callable[..., Any],
    sync: bool,
) -> ChatResult:
    """Its errors reach the graph as they are, for its own fallbacks and retry policies to see."""
    live: list[ChatResult] = []

    async def send(tap: Tap) -> AIMessage:
        extra = {}
        has_reader = calls.context.can_wait or listener.get() is not None
        if manager is not None and has_reader and can_stream(model):
            manager.handlers = [*manager.handlers, _Listener(tap)]
            if hasattr(model, "stream_usage") and model._should_stream(
                async_api=not sync, run_manager=manager, **options
            ):
                extra["stream_usage"] = True
        result = (
            await asyncio.to_thread(call_without_exiting, generate, **extra | options)
            if sync
            else await generate(**extra | options)
        )
        message: AIMessage = result.generations[0].message
        if calls.context.can_wait:
            check_finished(model, message)
        else:
            live.append(result)  # Just as the model gave it, with any further generations.
        return message

    async def ask(name: str, stream: TextStream) -> Reply:
        settings = _settings_for(calls, model)
        await stream.begin()
        try:
            return await metered(calls.context, name, settings, Prompt(messages, options), send, stream)
        except Exception as error:
            if not isinstance(error, Detour | SteadycrewError):
                calls.model_errors.append((settings.name, error))
                await stream.discard(None, 0.0)
            raise

    reply = await _recorded(calls, task, messages, options, ask)
    return live[-1] if live else ChatResult(generations=[ChatGeneration(message=reply)])


def _settings_for(calls: GraphCalls, model: BaseChatModel) -> ModelSettings:
    """The price is that of a model of the same name in the crew file, if there is one."""
    name = name_of(model)
    written = [
        one for node in calls.context.plan.nodes.values() if node.model for one in node.model.with_fallbacks()
    ]
    same = (one for one in written if one.name.removeprefix(BOUND) in (name, name.partition(":")[2]))
    limit = model._get_ls_params().get("ls_max_tokens")
    return ModelSettings(
        name=name, price=next((one.price for one in same), None), params={"max_tokens": limit}
    )


async def _checked(calls: GraphCalls, name: str, reply: Reply, stream: TextStream) -> AIMessage:
    """The reply as a graph gets it: whole, and with only those calls whose arguments are sound."""
    context = calls.context
    if reply.cut or reply.refused:
        await save_unusable(context, name, reply, stream)
        what = (
            "refused to answer. Rephrase the request"
            if reply.refused
            else "was cut off by its token limit. Allow it more tokens"
        )
        raise ModelOutputError(f"{reply.model.name} {what}.")
    usable = [(index, call) for index, call in enumerate(reply.calls) if index not in reply.faults]
    broken = [
        invalid_tool_call(name=reply.calls[index].name, id=reply.calls[index].id, error=fault)
        for index, fault in reply.faults.items()
    ]
    if broken and not usable and not reply.text:
        await save_unusable(context, name, reply, stream)
        cause = f"{reply.model.name} called {broken[0]['name']}, and {broken[0]['error']}"
        final = ModelOutputError(f"{cause}, on every attempt. Use a stronger model.")
        raise await count_failure(
            context, stream, [Failure(reply.model.name, final, cause, True, retry_after=0)]
        )
    changes = {
        "tool_calls": [{"type": "tool_call", **call.model_dump()} for _, call in usable],
        "invalid_tool_calls": broken,
        "usage_metadata": {**(reply.message.usage_metadata or {}), **reply.spend.token_usage()},
        "response_metadata": {**reply.message.response_metadata, _MADE_BY: model_key(reply.model)},
    }
    return reply.message.model_copy(update=changes)


async def _finish(calls: GraphCalls, task: Task, name: str, reply: Reply, stream: TextStream) -> AIMessage:
    context = calls.context
    # Outside a graph, a reply is the business of the code that asked for it, however it ended.
    message = await _checked(calls, name, reply, stream) if context.can_wait else reply.message
    usable = [call for index, call in enumerate(reply.calls) if index not in reply.faults]
    said = Message(role="assistant", content=reply.text, agent=context.agent, tool_calls=usable)
    fields = {"message": said, "node": task.node, "order": context.step.id, "draft": context.assignment.muted}
    record = model_record(context, reply, extra={"output": dumps(message)}, **fields)
    if stream.visible and stream.text:
        await context.journal.remember(streamed_fact(calls.frame, stream.text), "1")
    await calls.raised.went_on(task)
    for call in usable:
        await context.journal.remember(asked_fact(call.id), "1")
    saved = calls.counted(name, await save_reply(context, name, Entry(record, events=stream.finish())))
    return message if saved is record else _replayed(saved)


def _replayed(record: Record) -> AIMessage:
    message: AIMessage = loads(record.extra["output"])
    return message


def provider_failure(calls: GraphCalls, error: BaseException) -> Failure | None:
    """How `error` is classed, if it came from a model that the graph made itself."""
    chain = causes(error)
    return next((classify(model, raised) for model, raised in calls.model_errors if raised in chain), None)
