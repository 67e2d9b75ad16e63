"""A model call that users' code makes: to the crew's model, or to one that the code made itself."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, cast

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, BaseMessage
from langchain_core.outputs import ChatGeneration, ChatResult

from steadycrew import compat
from steadycrew.activities.calls.model_call import (
    ModelCall,
    OwnModel,
    UnusableReply,
    make_model_call,
    model_record,
)
from steadycrew.activities.calls.model_request import Prompt, Reply
from steadycrew.activities.calls.text_stream import text_listener
from steadycrew.activities.langgraph.interception.recorder import CaughtModelCall
from steadycrew.activities.langgraph.recording.crew_prompt import crew_prompt, is_refused_by_some
from steadycrew.activities.langgraph.recording.exceptions import causes
from steadycrew.activities.langgraph.recording.model_replies import TooLongError, for_graph, whole_calls
from steadycrew.activities.langgraph.recording.step_calls import StepCalls
from steadycrew.activities.langgraph.recording.tasks import Task, enclosing_tool
from steadycrew.activities.langgraph.serde import dumps, loads
from steadycrew.activities.postponing import Postponement
from steadycrew.core.base import Json, changed
from steadycrew.core.errors import BudgetExceededError, CrewError, ModelError
from steadycrew.core.settings.sections import ModelSettings
from steadycrew.core.wire import facts
from steadycrew.core.wire.data import Message
from steadycrew.core.wire.plan import BOUND
from steadycrew.core.wire.records import ModelRecord
from steadycrew.core.wire.step_ids import StepId
from steadycrew.core.wire.stored import Marks
from steadycrew.crew.code.calling import call_without_exiting
from steadycrew.crew.code.crew_model import FORMAT_OPTIONS, without_format
from steadycrew.crew.code.models import name_of
from steadycrew.providers.errors import Failure, classify
from steadycrew.providers.finish_reasons import check_finished
from steadycrew.providers.refusals import Refusal, refusal_in, refusal_in_reply, refused_to_answer
from steadycrew.providers.streams import ChunkReader, can_stream
from steadycrew.store.turn.journal import Entry


async def call_crew_model(
    calls: StepCalls, task: Task, agent: str, messages: list[BaseMessage], options: Json
) -> AIMessage:
    model = calls.context.plan.nodes[agent].model
    if model is None:
        raise CrewError(
            f'The graph uses the model of "{agent}", which has none. Set `model`, or pass --model.'
        )

    async def prompt(model: ModelSettings, marks: Marks) -> Prompt:
        return crew_prompt(calls.context, await calls.earlier_turns.to_send(messages), options, model, marks)

    return await _ModelUse(calls, task, messages, options).make(model, agent, prompt)


async def call_own_model(calls: StepCalls, task: Task, caught: CaughtModelCall) -> ChatResult:
    settings, is_nested = _settings_for(calls, caught.model), calls.context.is_nested
    live: ChatResult | None = None
    sent = caught.messages

    async def prompt(model: ModelSettings, marks: Marks) -> Prompt:
        nonlocal sent
        sent = await calls.earlier_turns.to_send(caught.messages)
        return Prompt(sent, {"stop": caught.stop, **caught.options})

    async def send(reader: ChunkReader) -> AIMessage:
        nonlocal live
        result = await _generate(caught, sent, reader if text_listener.get() or not is_nested else None)
        message = cast(AIMessage, result.generations[0].message)
        if is_nested:
            live = result  # Nested code gets it just as the model gave it, with any further generations.
        else:
            check_finished(caught.model, message)
        return message

    own = OwnModel(send, on_error=lambda error: calls.model_errors.append((settings.name, error)))
    use = _ModelUse(calls, task, caught.messages, caught.options)
    reply = await use.make(settings, calls.context.agent, prompt, own)
    return live or ChatResult(generations=[ChatGeneration(message=reply)])


def provider_failure(calls: StepCalls, error: BaseException) -> Failure | None:
    """How `error` is classed, if it came from a model that the graph made itself."""
    chain = causes(error)
    return next((classify(model, raised) for model, raised in calls.model_errors if raised in chain), None)


async def _name_call(calls: StepCalls, task: Task, messages: list[BaseMessage], options: Json) -> StepId:
    said = [(message.type, message.content) for message in messages]
    name = await calls.names.name(task, "model", [said, _form_of(options)], exact=False)
    name = await calls.latest_name(name, governed=False)
    calls.count_call(name)
    return name


def _form_of(options: Json) -> list[Any]:
    """The names of the tools and the schema, which tell apart parallel calls with the same messages."""

    def name(schema: Any) -> Any:
        if not isinstance(schema, dict):
            return getattr(schema, "__name__", None) or getattr(schema, "name", None)
        return schema.get("name") or name(schema.get("function") or schema.get("json_schema"))

    options = without_format(options) if "structured_output" in options else options
    return [name(schema) for schema in [*(options.get("tools") or ()), options.get("response_format")]]


class _ModelUse:
    """Makes one call, and gives the code LangChain's own message: live, or else from the call's record."""

    def __init__(self, calls: StepCalls, task: Task, messages: list[BaseMessage], options: Json) -> None:
        self._calls = calls
        self._task = task
        self._messages = messages
        self._options = options
        self._is_own_model = False
        self._live: tuple[ModelRecord, AIMessage] | None = None

    async def make(
        self,
        model: ModelSettings,
        agent: str,
        prompt: Callable[[ModelSettings, Marks], Awaitable[Prompt]],
        own_model: OwnModel | None = None,
    ) -> AIMessage:
        calls, self._is_own_model = self._calls, own_model is not None
        name = await _name_call(calls, self._task, self._messages, self._options)
        # A reply that goes to a tool or to a parser is not yet the turn's answer.
        is_inner = self._task.quiet or enclosing_tool.get() or self._options.keys() & FORMAT_OPTIONS
        call = ModelCall(
            id=name,
            model=model,
            agent=agent,
            prompt=prompt,
            read_reply=partial(self._read_reply, name),
            after_refusal=self._after_refusal,
            streams=calls.streams,
            visible=calls.visible and not is_inner,
            hides_json=True,
            own_model=own_model,
        )
        record = await calls.through_waits(lambda: self._attempt(call))
        calls.count_spend(name, record)
        if self._live and self._live[0] is record:
            return self._live[1]
        assert record.details.output is not None
        replayed: AIMessage = loads(record.details.output)
        return replayed

    async def _attempt(self, call: ModelCall) -> ModelRecord:
        await self._calls.exceptions.raise_kept_failure(call.id)
        try:
            return await make_model_call(self._calls.context, call)
        except (Postponement, BudgetExceededError):
            raise
        except Exception as error:
            given = self._for_the_graph(call, error)
            self._calls.exceptions.model_failed(self._task, call.id, given)
            raise given from error.__cause__

    def _for_the_graph(self, call: ModelCall, error: Exception) -> Exception:
        """The exception to raise into the node. If it is a refusal, the step may have to act on it later."""
        cause = error.__cause__ if type(error) is ModelError else error
        refusal = refusal_in(classify(call.model.name, cause)) if isinstance(cause, Exception) else None
        if refusal is None:
            return error
        if refusal.kind == "too_long" and isinstance(error, ModelError):
            error = TooLongError(error.message, **error.details)
        self._calls.earlier_turns.note_refusal(error, refusal, self._messages)
        return error

    async def _after_refusal(self, refusal: Refusal, marks: Marks) -> Marks | None:
        """Only the form of the messages is changed here. For their content, the graph is asked first."""
        may_help = refusal.kind != "too_long" and is_refused_by_some(self._messages, self._options)
        return changed(marks, rebuilt=True) if may_help and not marks.rebuilt else None

    async def _read_reply(self, name: StepId, reply: Reply) -> Entry[ModelRecord]:
        calls, context = self._calls, self._calls.context
        if reply.was_refused:
            refusal = refusal_in_reply(reply.model.name, reply.message)
            if await calls.earlier_turns.leave_more_out(refusal, self._messages):
                raise UnusableReply(refused_to_answer(reply.model.name, reply.message), goes_again=True)
        else:
            await calls.earlier_turns.warn_of_omissions()
        # Outside a graph, a reply is the business of the code that asked for it, however it ended.
        message = reply.message if context.is_nested else for_graph(reply, is_own_model=self._is_own_model)
        record = model_record(
            context,
            reply,
            {"output": dumps(message)},
            message=Message(
                role="assistant", content=reply.text, agent=context.agent, tool_calls=whole_calls(reply)
            ),
            node=self._task.node,
            within_step=context.step.id,
            draft=context.assignment.withheld,
        )
        if not context.is_nested and (unmade := [call["name"] for call in message.invalid_tool_calls]):
            text = f"A reply's call of {', '.join(map(str, unmade))} was not made: it was cut off or broken."
            await context.warn(name, text, "unmade")
        await calls.exceptions.node_went_on(self._task)
        flags = [facts.asked_by_model(call.id) for call in whole_calls(reply)]
        if reply.shown_text:
            flags.append(facts.streamed_text(calls.frame, reply.shown_text))
        self._live = record, message
        return Entry(record, flags=flags)


async def _generate(
    caught: CaughtModelCall, messages: list[BaseMessage], reader: ChunkReader | None
) -> ChatResult:
    """Go on with the caught call. With a `reader`, have LangChain stream the reply to it."""
    model, manager, options = caught.model, caught.run_manager, caught.options
    if reader and manager is not None and can_stream(model):
        manager.handlers = [*manager.handlers, _ChunkHandler(reader)]
        # Some providers leave the token counts out of a stream unless they are asked for.
        if hasattr(model, "stream_usage") and compat.will_stream(
            model, manager, options, is_async=caught.is_async
        ):
            options = {"stream_usage": True, **options}
    result: ChatResult = await (
        caught.generate(messages, **options)
        if caught.is_async
        else asyncio.to_thread(call_without_exiting, caught.generate, messages, **options)
    )
    return result


class _ChunkHandler(BaseCallbackHandler):
    """LangChain streams for a handler that has the two `tap_output` methods."""

    run_inline = True

    def __init__(self, reader: ChunkReader) -> None:
        self._reader = reader

    def on_llm_new_token(self, token: Any, *, chunk: Any = None, **kwargs: Any) -> None:
        if chunk is not None:
            self._reader.add(chunk.message)

    def tap_output_aiter(self, run_id: Any, output: Any) -> Any:
        return output

    def tap_output_iter(self, run_id: Any, output: Any) -> Any:
        return output


def _settings_for(calls: StepCalls, model: BaseChatModel) -> ModelSettings:
    """The price is that of a model of the same name in the crew file, if there is one."""
    name = name_of(model)
    written = [
        one for node in calls.context.plan.nodes.values() if node.model for one in node.model.with_fallbacks()
    ]
    same = (one for one in written if one.name.removeprefix(BOUND) in (name, name.partition(":")[2]))
    described = compat.describe_model(model)
    params = {"max_tokens": described.max_tokens, "temperature": described.temperature}
    return ModelSettings(name=name, price=next((one.price for one in same), None), params=params)
