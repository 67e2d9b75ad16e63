"""A model call: its fallbacks, the count of its failures, and its record."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial

from steadycrew.activities.calls.budget import release, settle
from steadycrew.activities.calls.model_request import Prompt, Reply, estimate_tokens, metered, send_request
from steadycrew.activities.calls.text_stream import TextStream
from steadycrew.activities.context import StepContext
from steadycrew.activities.postponing import Again, Detour, pause
from steadycrew.activities.providers.errors import Failure, classify
from steadycrew.activities.telemetry import count
from steadycrew.authoring.slots import Slots
from steadycrew.core.base import Json
from steadycrew.core.errors import AgentError, BudgetExceededError, StateLostError
from steadycrew.core.settings.sections import ModelSettings
from steadycrew.core.wire.protocol import Step
from steadycrew.core.wire.records import Marks, Record
from steadycrew.store.turn.journal import Entry
from steadycrew.store.turn.leases import LeaseLost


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
                context, call, model, prompt, partial(send_request, context, client, prompt), stream
            )
        except (Detour, BudgetExceededError, StateLostError, LeaseLost, AgentError, asyncio.CancelledError):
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
    extra = {"model": reply.model.name, **({"muted": True} if context.assignment.muted else {})}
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

    saving = asyncio.ensure_future(save())
    context.runtime.detach(saving)
    return await asyncio.shield(saving)


async def save_unusable(context: StepContext[Step], call: str, reply: Reply, stream: TextStream) -> None:
    """Pay for a reply that ends the turn. It is kept apart from its step, so that `retry` asks anew."""
    await stream.discard(None, 0.0)
    record = model_record(context, reply, order=context.step.id, draft=True)
    await save_reply(context, f"{call}!{stream.marks.attempts}", Entry(record))
    await release(context, call)
