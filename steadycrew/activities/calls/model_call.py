"""The one way in which a model is called: by an `llm` agent, by a graph, by nested code or for a summary.

`make_model_call` holds the stages. A caller says what to send and what a reply means, in a `ModelCall`.
"""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from steadycrew.activities.calls.budget import release, settle
from steadycrew.activities.calls.model_request import (
    Prompt,
    Reply,
    Send,
    as_bound,
    request_within_limits,
    send_to_crew_model,
)
from steadycrew.activities.calls.sent import packed_request
from steadycrew.activities.calls.text_stream import TextStream
from steadycrew.activities.context import StepContext
from steadycrew.activities.metrics import count
from steadycrew.activities.postponing import Postponement, RetryLater, backoff_seconds
from steadycrew.core.base import Json, changed
from steadycrew.core.errors import (
    AgentError,
    BudgetExceededError,
    ModelOutputError,
    StateLostError,
    SteadycrewError,
)
from steadycrew.core.settings.sections import ModelSettings
from steadycrew.core.wire.records import ModelDetails, ModelRecord
from steadycrew.core.wire.step_ids import StepId
from steadycrew.core.wire.steps import Step
from steadycrew.core.wire.stored import Marks
from steadycrew.crew.code.crew_model import FORMAT_OPTIONS
from steadycrew.providers.errors import Failure, classify, lacks_key
from steadycrew.providers.refusals import Refusal, refusal_in
from steadycrew.store.turn.journal import Entry
from steadycrew.store.turn.leases import LeaseLost

# These aren't the provider's failures, so no fallback is tried after them.
_NOT_FROM_PROVIDER = (
    Postponement,
    BudgetExceededError,
    StateLostError,
    LeaseLost,
    AgentError,
    asyncio.CancelledError,
)


@dataclass(frozen=True)
class OwnModel:
    """A model object that users' code made itself.

    It has no fallbacks of ours, and its errors reach that code as they are, for its own fallbacks to see.
    """

    send: Send
    on_error: Callable[[Exception], None]


@dataclass(frozen=True)
class ModelCall:
    id: StepId
    model: ModelSettings
    # Whose part of the script answers, if the model is the scripted one.
    agent: str
    # Builds the request. It is called for each try, and the marks say how earlier tries had to be adjusted.
    prompt: Callable[[ModelSettings, Marks], Awaitable[Prompt]]
    # Turns the reply into what is to be recorded, or raises `UnusableReply`.
    read_reply: Callable[[Reply], Awaitable[Entry[ModelRecord]]]
    # Makes the next request differ from the refused one, and returns the marks for it, or None if it can't.
    after_refusal: Callable[[Refusal, Marks], Awaitable[Marks | None]]
    # Whether its text is published as events, and whether those are marked as the turn's answer.
    streams: bool = False
    visible: bool = False
    # A reply that opens as JSON does is for the code that asked, and so is not visible after all.
    hides_json: bool = False
    own_model: OwnModel | None = None


class UnusableReply(Exception):
    """The call fails with `error`. With a `retry_reason`, it does so only once its attempts are used up.

    If it `goes_again`, the caller has another request to try, and no attempt is counted.
    """

    def __init__(
        self, error: ModelOutputError, retry_reason: str | None = None, *, goes_again: bool = False
    ) -> None:
        self.error = error
        self.retry_reason = retry_reason
        self.goes_again = goes_again


async def make_model_call(context: StepContext[Step], call: ModelCall) -> ModelRecord:
    """Returns the call's record. Raises `RetryLater` if it failed, and another attempt might succeed."""
    # 1. A call that has a record is never made again.
    record, marks = await context.look_up(call.id)
    if record:
        await settle(context, call.id, record)
        return record.of_type(ModelRecord)

    # 2. Take back any text that a dead attempt had streamed.
    stream = TextStream(
        context, call.id, marks, enabled=call.streams, visible=call.visible, hides_json=call.hides_json
    )
    await stream.begin()

    # 3. Send the request, within the budget and the rate limits.
    if call.own_model:
        reply = await _ask_own_model(context, call, call.own_model, stream)
    else:
        reply = await _ask_with_fallbacks(context, call, stream)

    # 4. Let the caller say what the reply means.
    try:
        entry = await call.read_reply(reply)
    except UnusableReply as unusable:
        raise await _pay_for_unusable(context, call, reply, stream, unusable) from None

    # 5. Record it together with its request and the last of its text, and pay for it.
    entry.events = stream.withdrawal() if entry.record.correction else stream.finish()
    return await _record_and_settle(context, call.id, entry, reply)


def model_record(
    context: StepContext[Step], reply: Reply, details: Json | None = None, **fields: Any
) -> ModelRecord:
    """A record of `reply`, with its cost. `details` and `fields` are the caller's own part of it."""
    return ModelRecord(
        **context.record_fields(),
        spend=reply.spend,
        latency_ms=reply.latency_ms,
        details=ModelDetails(model=reply.model.name, withheld=context.assignment.withheld, **(details or {})),
        **fields,
    )


async def _ask_with_fallbacks(context: StepContext[Step], call: ModelCall, stream: TextStream) -> Reply:
    """One attempt. A request is given less content only when no fallback will take it as it is."""
    while isinstance(outcome := await _ask_each_model(context, call, stream), list):
        refusal = next(filter(None, map(refusal_in, outcome)), None)
        may_pass_later = any(failure.transient for failure in outcome)
        marks = await call.after_refusal(refusal, stream.marks) if refusal and not may_pass_later else None
        if marks is None:
            raise await count_failure(context, stream, outcome)
        stream.marks = marks
        await stream.discard(None, 0.0, refused_by=[], without_response_format=False)
    return outcome


async def _ask_each_model(
    context: StepContext[Step], call: ModelCall, stream: TextStream
) -> Reply | list[Failure]:
    """The model, then each of its fallbacks, leaving out those that have refused for good."""
    models = call.model.with_fallbacks()
    untried = [index for index in range(len(models)) if index not in stream.marks.refused_by]
    failures: list[Failure] = []
    while untried:
        model = models[untried[0]]
        prompt = await call.prompt(model, stream.marks)
        sent = prompt
        try:
            client = context.crew.model(context.plan, model, call.agent)
            send, sent = partial(send_to_crew_model, context, client, prompt), as_bound(client, prompt)
            return await request_within_limits(context, call.id, model, sent, send, stream)
        except _NOT_FROM_PROVIDER:
            stream.finish()
            raise
        except Exception as error:
            failure = classify(model.name, error, lacked_key=lacks_key(model))
        count("model_failures", crew=context.ticket.crew, model=model.name)
        await _keep_failed_request(context, call.id, model, sent)
        if marks := await _adjusted(call, failure, prompt, stream.marks):
            stream.marks = marks
            await stream.discard(None, 0.0)
            continue
        failures.append(failure)
        index = untried.pop(0)
        if not failure.transient:
            stream.marks = changed(stream.marks, refused_by=[*stream.marks.refused_by, index])
        if untried:
            await stream.discard(f"{failure.cause}; trying {models[untried[0]].name}", 0.0)
    return failures


async def _ask_own_model(
    context: StepContext[Step], call: ModelCall, own: OwnModel, stream: TextStream
) -> Reply:
    prompt = await call.prompt(call.model, stream.marks)
    try:
        return await request_within_limits(context, call.id, call.model, prompt, own.send, stream)
    except Exception as error:
        if not isinstance(error, Postponement | SteadycrewError):
            own.on_error(error)
            await stream.discard(None, 0.0)
            await _keep_failed_request(context, call.id, call.model, prompt)
        raise


async def _keep_failed_request(
    context: StepContext[Step], call: StepId, model: ModelSettings, prompt: Prompt
) -> None:
    """If a later try succeeds, its request takes this one's place."""
    await context.journal.keep((await packed_request(context, call, model, prompt)).fields)


async def _adjusted(call: ModelCall, failure: Failure, prompt: Prompt, marks: Marks) -> Marks | None:
    """The marks for another request to the same model, if it is clear what to change."""
    refusal = refusal_in(failure)
    if refusal and refusal.kind == "too_long":
        return await call.after_refusal(refusal, marks)
    if refusal and prompt.options.keys() & FORMAT_OPTIONS:
        return changed(marks, without_response_format=True)
    return None


async def count_failure(context: StepContext[Step], stream: TextStream, failures: list[Failure]) -> Exception:
    """Count a failed attempt. Returns what to raise: `RetryLater`, or the error that ends the turn."""
    transient = [failure for failure in failures if failure.transient]
    attempts = stream.marks.failures + 1
    if not transient or attempts >= context.plan.retry.max_attempts:
        await stream.discard(None, 0.0, refused_by=[], without_response_format=False, rebuilt=False)
        return _final_error((transient or failures)[0], failures, attempts)
    # If every provider has said how long to wait, the soonest of them counts.
    waits = [failure.retry_after for failure in transient]
    asked_for = None if None in waits else min(filter(None, waits), default=0.0)
    seconds = backoff_seconds(context.plan.retry, attempts, asked_for)
    await stream.discard(transient[0].cause, seconds, failures=attempts)
    return RetryLater(f"{transient[0].model}: {transient[0].cause}", seconds)


def _final_error(main: Failure, failures: list[Failure], attempts: int) -> SteadycrewError:
    error = main.as_error(attempts)
    others = "; ".join(f"{failure.model}: {failure.cause}" for failure in failures if failure is not main)
    if others:
        error = type(error)(f"{error.message} Also tried {others}.", **error.details)
    if error is not main.error:
        error.__cause__ = main.error
    return error


async def _pay_for_unusable(
    context: StepContext[Step], call: ModelCall, reply: Reply, stream: TextStream, unusable: UnusableReply
) -> Exception:
    """Returns what to raise. The reply is recorded under an id of its own, so that a retry asks anew."""
    await stream.discard(None, 0.0)
    record = model_record(context, reply, within_step=context.step.id, draft=True)
    await _record_and_settle(context, call.id.unusable_reply(stream.marks.attempts), Entry(record), reply)
    await release(context, call.id)
    if unusable.goes_again:
        return RetryLater(unusable.error.message, 0)
    if unusable.retry_reason is None:
        return unusable.error
    failure = Failure(reply.model.name, unusable.error, unusable.retry_reason, transient=True, retry_after=0)
    return await count_failure(context, stream, [failure])


async def _record_and_settle(
    context: StepContext[Step], call: StepId, entry: Entry[ModelRecord], reply: Reply
) -> ModelRecord:
    async def both() -> ModelRecord:
        request = await packed_request(context, call, reply.model, reply.prompt)
        entry.kept, entry.appended = request.fields, {} if entry.record.result.end else request.appended
        record = await context.save(entry, under=call)
        await settle(context, call, record)
        return record

    # Shielded, because a cancel between the two would leave the call unpaid.
    return await asyncio.shield(context.runtime.background.start(both()))
