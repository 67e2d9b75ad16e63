"""One request to a model, inside the crew's budget, rate limits and time limit."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import nullcontext
from dataclasses import dataclass, field, replace

import structlog
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, BaseMessage
from langchain_core.runnables import RunnableConfig

from steadycrew.activities.calls.budget import has_budget, reserved
from steadycrew.activities.calls.rate_limits import permitted
from steadycrew.activities.calls.text_stream import TextStream, text_listener
from steadycrew.activities.context import StepContext
from steadycrew.activities.metrics import count_model_call
from steadycrew.core.base import Json, as_text, jsonable
from steadycrew.core.settings.sections import ModelSettings
from steadycrew.core.tracing import span
from steadycrew.core.wire.data import ToolCall
from steadycrew.core.wire.money import Spend
from steadycrew.core.wire.step_ids import StepId
from steadycrew.core.wire.steps import GraphStep, Step
from steadycrew.crew.code.crew_model import in_request, with_options
from steadycrew.providers import finish_reasons
from steadycrew.providers.prices import cost_of_counts
from steadycrew.providers.streams import ChunkReader, can_stream, in_one_piece
from steadycrew.providers.think_tags import without_thinking
from steadycrew.providers.usage import prompt_was_cut

log = structlog.get_logger("steadycrew")

_ATTACHMENT_TOKENS = 1000

# Makes the request, gives each chunk to the reader, and returns the whole reply.
Send = Callable[[ChunkReader], Awaitable[AIMessage]]


@dataclass(frozen=True)
class Prompt:
    messages: list[BaseMessage]
    # Tools, `response_format` and the like.
    options: Json = field(default_factory=dict)


@dataclass(frozen=True)
class Reply:
    # As the provider's package gave it.
    message: AIMessage
    model: ModelSettings
    prompt: Prompt
    calls: list[ToolCall]
    # By a call's index, why its arguments can't be used.
    faults: dict[int, str]
    spend: Spend
    latency_ms: float
    # The text that the user was streamed, if any.
    shown_text: str

    @property
    def text(self) -> str:
        """The message's text, without any reasoning at its start."""
        return without_thinking(jsonable(str(self.message.text)))

    @property
    def was_truncated(self) -> bool:
        return finish_reasons.was_truncated(self.message)

    @property
    def was_refused(self) -> bool:
        return finish_reasons.was_refused(self.message)


async def request_within_limits(
    context: StepContext[Step],
    call: StepId,
    model: ModelSettings,
    prompt: Prompt,
    send: Send,
    stream: TextStream,
) -> Reply:
    """Reserve the cost, wait for a permit, send the request, and count what it used."""
    policy, reader = context.plan.policy, ChunkReader(stream.add, text_listener.get())
    is_limited = await has_budget(context)
    estimate = estimate_tokens(context, prompt) if is_limited or policy.rate_limits else 0
    # Tokenizers differ, so the reservation allows for a third more input than was estimated.
    async with (
        reserved(context, call, model, estimate * 4 // 3) if is_limited else nullcontext(),
        permitted(context, call, model, estimate) as permit,
    ):
        await context.journal.confirm_lease()
        began = time.monotonic()
        message = await _send_in_time(context, model, send, reader)
        calls, faults = reader.tool_calls(message)
        reported = reader.finish(message)
        tokens_in = reported.input or estimate or estimate_tokens(context, prompt)
        tokens_out = reported.output or _estimate_output(context, message, calls)
        permit.tokens = tokens_in + tokens_out
    spend = Spend(
        input=tokens_in,
        output=tokens_out,
        models=1,
        cost=cost_of_counts(model, replace(reported, input=tokens_in, output=tokens_out)) or 0,
        estimated=0 if reported.input and reported.output else 1,
    )
    count_model_call(context.ticket.crew, context.agent, model.name, spend)
    latency_ms = (time.monotonic() - began) * 1000
    if prompt_was_cut(prompt.messages, reported):
        await _warn_of_cut_prompt(context, call, model, prompt, reported.input)
    shown = stream.text if stream.visible else ""
    return Reply(message, model, prompt, calls, faults, spend, latency_ms, shown)


async def _warn_of_cut_prompt(
    context: StepContext[Step], call: StepId, model: ModelSettings, prompt: Prompt, counted: int
) -> None:
    sent = estimate_tokens(context, prompt)
    text = (
        f"{model.name} counted {counted:,} input tokens of about {sent:,} that were sent, so its server has"
        " probably cut the prompt. Give the server a larger context window (for Ollama, `num_ctx` in the"
        " model's `params`), or lower `session.max_tokens`."
    )
    log.warning(text)
    await context.warn(call, text, "prompt-cut")


async def _send_in_time(
    context: StepContext[Step], model: ModelSettings, send: Send, reader: ChunkReader
) -> AIMessage:
    seconds, token = context.plan.timeout.llm_call_seconds, in_request.set(True)
    try:
        with span(
            f"chat {model.name}", {"gen_ai.request.model": model.name, "gen_ai.agent.name": context.agent}
        ):
            async with asyncio.timeout(seconds) as limit:
                return await send(reader)
    except TimeoutError:
        if limit.expired():
            raise TimeoutError(f"no complete reply in {seconds:g} s (timeout.llm_call_seconds)") from None
        raise
    finally:
        in_request.reset(token)


def as_bound(model: BaseChatModel, prompt: Prompt) -> Prompt:
    """Each provider's package has its own way to ask for structured output. This has what it chose."""
    if not prompt.options.get("structured_output"):
        return prompt
    return Prompt(prompt.messages, getattr(with_options(model, prompt.options), "kwargs", {}))


async def send_to_crew_model(
    context: StepContext[Step], model: BaseChatModel, prompt: Prompt, reader: ChunkReader
) -> AIMessage:
    runnable = with_options(model, prompt.options)
    # A graph calls `CrewModel`, which has told the callbacks already. They shouldn't hear of the call twice.
    callbacks = [] if isinstance(context.step, GraphStep) else context.runtime.callbacks
    config = RunnableConfig(callbacks=callbacks, metadata=context.correlation(), run_name=context.agent)
    if context.runtime.loops.on_side_loop:  # The provider's async client belongs to the worker's own loop.
        stream = in_one_piece(asyncio.to_thread(runnable.invoke, prompt.messages, config))
    elif not can_stream(model):
        stream = in_one_piece(runnable.ainvoke(prompt.messages, config))
    else:
        stream = runnable.astream(prompt.messages, config)
    message = await reader.read(stream)
    finish_reasons.check_finished(model, message)
    finish_reasons.check_ending_is_known(model, message)
    return message


def estimate_tokens(context: StepContext[Step], prompt: Prompt) -> int:
    tools = prompt.options.get("tools")
    are_json = isinstance(tools, list) and all(isinstance(tool, dict) for tool in tools)
    total = context.count_tokens(as_text(tools) if tools and are_json else "")
    for message in prompt.messages:
        blocks = [] if isinstance(message.content, str) else message.content
        attached = sum(isinstance(block, dict) and block.get("type") != "text" for block in blocks)
        calls = "".join(str(call["args"]) for call in getattr(message, "tool_calls", ()))
        total += 4 + context.count_tokens(str(message.text) + calls) + _ATTACHMENT_TOKENS * attached
    return total


def _estimate_output(context: StepContext[Step], message: AIMessage, calls: list[ToolCall]) -> int:
    return max(1, context.count_tokens(str(message.text) + "".join(call.dumps() for call in calls)))
