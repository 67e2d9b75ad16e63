"""One request to a model: inside the rate limits, the budget and the time limit, with its reply checked."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

from langchain_core.exceptions import IncompleteStreamError
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, AIMessageChunk, BaseMessage, message_chunk_to_message
from langchain_core.messages.ai import add_ai_message_chunks
from langchain_core.runnables import RunnableConfig

from steadycrew.activities.calls.budget import output_limit, reserved
from steadycrew.activities.calls.rate_limits import permitted
from steadycrew.activities.calls.text_stream import Tap, TextStream
from steadycrew.activities.context import StepContext
from steadycrew.activities.telemetry import count_model_call, span
from steadycrew.core.base import Json, as_text, digest, jsonable, strict_json
from steadycrew.core.settings.sections import ModelSettings
from steadycrew.core.wire.data import ToolCall
from steadycrew.core.wire.money import Spend
from steadycrew.core.wire.protocol import GraphStep, Step
from steadycrew.crew.code.crew_model import in_request, with_options
from steadycrew.crew.code.prices import cost_of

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
    policy, tap, seconds = context.plan.policy, Tap(stream), context.plan.timeout.llm_call_seconds
    estimate = estimate_tokens(context, prompt) if policy.budget.limited or policy.rate_limits else 0
    # Tokenizers differ, so the reservation allows for a third more input than was estimated.
    async with (
        reserved(context, call, model, estimate * 4 // 3),
        permitted(context, call, model.name, estimate + (output_limit(model) or 0)) as permit,
    ):
        await context.journal.confirm_lease()
        began, token = time.monotonic(), in_request.set(True)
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
            in_request.reset(token)
        calls, faults = _calls_in(message, tap)
        tokens_in, tokens_out, cached = tap.usage(message)
        estimated = not (tokens_in and tokens_out)
        tokens_in = tokens_in or estimate or estimate_tokens(context, prompt)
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


async def send_request(
    context: StepContext[Step], model: BaseChatModel, prompt: Prompt, tap: Tap
) -> AIMessage:
    runnable = with_options(model, prompt.options)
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
