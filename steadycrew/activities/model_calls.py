"""The pipeline of a model call: rate limits, reservation, call, fallbacks, and the count of failures."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from functools import partial

from langchain_core.exceptions import IncompleteStreamError
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, AIMessageChunk, BaseMessage, message_chunk_to_message
from langchain_core.messages.ai import add_ai_message_chunks
from langchain_core.runnables import RunnableConfig

from steadycrew.activities.budget import output_limit, release, reserved, settle
from steadycrew.activities.context import StepContext
from steadycrew.activities.detours import Again, Detour, pause
from steadycrew.activities.provider_errors import Failure, classify
from steadycrew.activities.rate_limits import permitted
from steadycrew.activities.streaming import Tap, TextStream
from steadycrew.activities.telemetry import count, count_model_call, span
from steadycrew.core.base import Json, as_text, digest, jsonable, strict_json
from steadycrew.core.data import ToolCall
from steadycrew.core.errors import AgentError, BudgetExceededError, StateLostError
from steadycrew.core.money import Spend
from steadycrew.core.protocol import GraphStep, Step
from steadycrew.core.records import Marks, Record
from steadycrew.core.settings import ModelSettings
from steadycrew.crew.graphs import bound, gateway
from steadycrew.crew.models import cost_of
from steadycrew.crew.slots import Slots
from steadycrew.store.journal import Entry

_CUT = ("length", "max_tokens", "max_output_tokens", "model_context_window_exceeded", "context_window")
_REFUSED = ("refusal", "content_filter", "safety")
_ATTACHMENT_TOKENS = 1000
_ALWAYS_SAY_HOW_THEY_FINISHED = ("langchain_openai", "langchain_anthropic")


@dataclass(frozen=True)
class Prompt:
    """`droppable` means that a smaller window would make it shorter."""

    messages: list[BaseMessage]
    options: Json = field(default_factory=dict)
    droppable: bool = False


@dataclass(frozen=True)
class Reply:
    """`faults` says, by index, why a call's arguments can't be used."""

    message: AIMessage
    model: ModelSettings
    calls: list[ToolCall]
    faults: dict[int, str]
    spend: Spend
    latency_ms: float

    @property
    def text(self) -> str:
        return str(jsonable(str(self.message.text)))

    def _finished_by(self, reasons: tuple[str, ...]) -> bool:
        metadata = self.message.response_metadata
        return any(
            str(metadata.get(key)).lower() in reasons
            for key in ("normalized_finish_reason", "finish_reason", "stop_reason")
        )

    @property
    def cut(self) -> bool:
        return self._finished_by(_CUT)

    @property
    def refused(self) -> bool:
        return self._finished_by(_REFUSED) or bool(self.message.additional_kwargs.get("refusal"))


def model_key(model: ModelSettings) -> str:
    """Tells apart the models that may see each other's signed reasoning."""
    return digest(model.name, model.base_url, length=8)


def estimate_tokens(context: StepContext[Step], prompt: Prompt) -> int:
    total = context.tokens(
        as_text(prompt.options.get("tools") or "") if _plain(prompt.options.get("tools")) else ""
    )
    for message in prompt.messages:
        blocks = [] if isinstance(message.content, str) else message.content
        attached = sum(isinstance(block, dict) and block.get("type") != "text" for block in blocks)
        calls = "".join(str(call["args"]) for call in getattr(message, "tool_calls", ()))
        total += 4 + context.tokens(str(message.text) + calls) + _ATTACHMENT_TOKENS * attached
    return total


def _plain(tools: object) -> bool:
    return isinstance(tools, list) and all(isinstance(tool, dict) for tool in tools)


async def metered(
    context: StepContext[Step],
    call: str,
    model: ModelSettings,
    prompt: Prompt,
    send: Callable[[Tap], Awaitable[AIMessage]],
    stream: TextStream,
) -> Reply:
    """One request, inside the crew's rate limits, budget and time limit."""
    estimate, tap, seconds = (
        estimate_tokens(context, prompt),
        Tap(stream),
        context.plan.timeout.llm_call_seconds,
    )
    # Tokenizers differ, so the reservation allows for a third more input than was estimated.
    async with (
        reserved(context, call, model, estimate * 4 // 3),
        permitted(context, call, model.name, estimate + (output_limit(model) or 0)) as permit,
    ):
        began, token = time.monotonic(), gateway.set(None)
        try:
            with span(
                f"chat {model.name}", {"gen_ai.request.model": model.name, "gen_ai.agent.name": context.agent}
            ):
                async with asyncio.timeout(seconds) as limit:
                    message = await send(tap)
        except TimeoutError:
            if limit.expired():
                raise TimeoutError(f"no complete reply in {seconds:g} s (timeout.llm_call_seconds)") from None
            raise
        finally:
            gateway.reset(token)
        calls, faults = _calls_in(message, tap)
        tokens_in, tokens_out, cached = tap.usage(message)
        estimated = not (tokens_in and tokens_out)
        tokens_in = tokens_in or estimate
        tokens_out = tokens_out or max(
            1, context.tokens(str(message.text) + "".join(one.dumps() for one in calls))
        )
        permit.tokens = tokens_in + tokens_out
    cost = cost_of(model, tokens_in, tokens_out, cached) or 0
    spend = Spend(input=tokens_in, output=tokens_out, models=1, cost=cost, estimated=int(estimated))
    count_model_call(context.ticket.crew, context.agent, model.name, spend)
    return Reply(message, model, calls, faults, spend, (time.monotonic() - began) * 1000)


def _calls_in(message: AIMessage, tap: Tap) -> tuple[list[ToolCall], dict[int, str]]:
    """From the raw arguments where there are any, since LangChain repairs JSON that was cut off."""
    parsed = [{**call, "args": as_text(call["args"])} for call in message.tool_calls]
    calls, faults = [], {}
    for index, raw in enumerate(tap.raw_calls or [*parsed, *message.invalid_tool_calls]):
        try:
            args = strict_json(str(raw["args"] or "").strip() or "{}")
            if not isinstance(args, dict):
                raise ValueError("they are not an object")
        except ValueError as error:
            args, faults[index] = {}, f"its arguments are not valid JSON ({error})"
        calls.append(
            ToolCall(id=jsonable(raw["id"] or f"call_{index}"), name=jsonable(raw["name"] or ""), args=args)
        )
    return calls, faults


def check_finished(model: BaseChatModel, message: AIMessage) -> None:
    metadata = message.response_metadata
    said = any(
        metadata.get(key)
        for key in ("finish_reason", "normalized_finish_reason", "finish_state", "stop_reason", "status")
    )
    if not said and any(
        kind.__module__.startswith(_ALWAYS_SAY_HOW_THEY_FINISHED) for kind in type(model).__mro__
    ):
        raise IncompleteStreamError("the reply ended with no finish reason")


def can_stream(model: BaseChatModel) -> bool:
    """LangChain's fake models lose their tool calls when they stream."""
    return not any("fake" in kind.__module__ for kind in type(model).__mro__)


async def _send(context: StepContext[Step], model: BaseChatModel, prompt: Prompt, tap: Tap) -> AIMessage:
    runnable = bound(model, prompt.options)
    # In a graph, the handlers hear of this call from the run of the model that stands for the crew's.
    callbacks = [] if isinstance(context.step, GraphStep) else context.runtime.callbacks
    config = RunnableConfig(callbacks=callbacks, metadata=context.correlation(), run_name=context.agent)
    if context.runtime.on_side_loop:  # The provider's async client belongs to the worker's own loop.
        message = await asyncio.to_thread(runnable.invoke, prompt.messages, config)
    elif not can_stream(model):
        message = await runnable.ainvoke(prompt.messages, config)
    else:
        chunks = []
        async for chunk in runnable.astream(prompt.messages, config):
            chunks.append(chunk)
            if isinstance(chunk, AIMessageChunk):
                tap.add(chunk)
        streamed = [chunk for chunk in chunks if isinstance(chunk, AIMessageChunk)]
        merged = message_chunk_to_message(add_ai_message_chunks(*streamed)) if streamed else chunks[-1]
        assert isinstance(merged, AIMessage)
        message = merged
    check_finished(model, message)
    return message


async def ask_model(
    context: StepContext[Step],
    call: str,
    first: ModelSettings,
    prepare: Callable[[ModelSettings, Marks], Awaitable[Prompt]],
    stream: TextStream,
    agent: str | None = None,
) -> Reply:
    """One attempt: the model, then each fallback. Raises `Again` if a later attempt may do better."""
    await stream.begin()
    models = first.with_fallbacks()
    failures: list[Failure] = []
    queue = [index for index in range(len(models)) if index not in stream.marks.refused_by]
    while queue:
        model = models[queue[0]]
        prompt = await prepare(model, stream.marks)
        try:
            client = context.crew.model(context.plan, model, agent or context.agent)
            return await metered(
                context, call, model, prompt, partial(_send, context, client, prompt), stream
            )
        except (Detour, BudgetExceededError, StateLostError, AgentError, asyncio.CancelledError):
            stream.finish()
            raise
        except Exception as error:
            failure = classify(model.name, error)
        count("model_failures", crew=context.ticket.crew, model=model.name)
        if adjustment := _adjustment(context, failure, prompt, stream.marks.window):
            await stream.discard(None, 0.0, **adjustment)
            continue
        failures.append(failure)
        index = queue.pop(0)
        if not failure.passing:
            stream.marks = stream.marks.model_copy(update={"refused_by": [*stream.marks.refused_by, index]})
        if queue:
            await stream.discard(f"{failure.cause}; trying {models[queue[0]].name}", 0.0)
    raise await count_failure(context, stream, failures)


def _adjustment(context: StepContext[Step], failure: Failure, prompt: Prompt, window: int | None) -> Json:
    """A change to the request that may get it accepted."""
    if failure.overflow and prompt.droppable:
        sent = estimate_tokens(context, Prompt(prompt.messages))
        # The system prompt doesn't shrink, so halving the request alone might never get the window down.
        return {"window": max(1, min(sent, window or sent) // 2)}
    if "response_format" in prompt.options and not failure.passing and failure.status in (None, 400, 422):
        return {"plain_tags": True}
    return {}


async def count_failure(context: StepContext[Step], stream: TextStream, failures: list[Failure]) -> Exception:
    """Count a failed attempt, and return what to raise."""
    passing = [failure for failure in failures if failure.passing]
    total = stream.marks.failures + 1
    if not passing or total >= context.plan.retry.max_attempts:
        await stream.discard(None, 0.0, refused_by=[])
        error = (passing or failures)[0].final(total)
        if others := [
            f"{failure.model}: {failure.cause}"
            for failure in failures
            if failure is not (passing or failures)[0]
        ]:
            error = type(error)(f"{error.message} Also tried {'; '.join(others)}.", **error.details)
        return error
    asked = [failure.retry_after for failure in passing]
    seconds = pause(
        context.plan.retry, total, None if None in asked else min(filter(None, asked), default=0.0)
    )
    await stream.discard(passing[0].cause, seconds, failures=total)
    return Again(f"{passing[0].model}: {passing[0].cause}", seconds)


def model_record(context: StepContext[Step], reply: Reply, **fields: object) -> Record:
    extra = {"model": reply.model.name, **({"muted": True} if context.scene.muted else {})}
    given = fields.pop("extra", None)
    extra |= given if isinstance(given, dict) else {}
    return context.new_record("model", spend=reply.spend, latency_ms=reply.latency_ms, extra=extra, **fields)


async def save_reply(
    context: StepContext[Step], call: str, entry: Entry, slots: Slots | None = None
) -> Record:
    """Record, then settle. A cancel can't come between the two, or the call would go unpaid."""

    async def save() -> Record:
        record = await context.save(entry, slots, call)
        await settle(context, call, record)
        return record

    return await asyncio.shield(save())


async def save_unusable(context: StepContext[Step], call: str, reply: Reply, stream: TextStream) -> None:
    """Pay for a reply that ends the turn. It is kept apart from its step, so that `retry` asks anew."""
    await stream.discard(None, 0.0)
    record = model_record(context, reply, order=context.step.id, draft=True)
    await save_reply(context, f"{call}!{stream.marks.attempts}", Entry(record))
    await release(context, call)
