"""`enter_agent` and `leave_agent`: the steps that run middleware and guardrails around an agent."""

from __future__ import annotations

import asyncio

from steadycrew.activities.agents.input import AgentInput, read_agent_input
from steadycrew.activities.agents.output import apply_slots, next_hop
from steadycrew.activities.context import StepContext
from steadycrew.activities.middleware.chain import MiddlewareChain
from steadycrew.activities.middleware.guard import Guard
from steadycrew.activities.user_code import user_code
from steadycrew.authoring.agents import AgentResponse
from steadycrew.authoring.slots import Slots
from steadycrew.core.base import Json, as_text, jsonable
from steadycrew.core.wire.records import (
    CheckedInputRecord,
    Details,
    EntryRecord,
    InputRecord,
    Record,
    ReplyDetails,
    ReplyRecord,
    ValueRecord,
)
from steadycrew.core.wire.results import EnterResult, LeaveResult
from steadycrew.core.wire.step_ids import NO_STEP, StepId
from steadycrew.core.wire.steps import LeaveStep, Step
from steadycrew.store.turn.journal import Entry


async def enter_agent(context: StepContext[Step]) -> EntryRecord:
    """The input guardrails, then each middleware's `before_invoke`. The record holds what they changed."""
    guard, root = Guard(context, "input"), context.assignment.root
    given, slots = await read_agent_input(context), await context.slots()
    checked = await asyncio.to_thread(guard.agent_input, given) if guard.rules else given
    changes = await MiddlewareChain(context, checked, slots).before_invoke()
    changes = changes.model_copy(update={"checked": _changed_beside_source(context, given, checked)})

    source = checked.source
    # The user's message is copied even if unchanged, since a transcript shows it only once it has passed.
    if source == given.source and not (root and context.plan.guards_input):
        record = EntryRecord(**context.record_fields(), details=changes)
    else:
        transcript = source.details.transcript if isinstance(source, InputRecord) else []
        record = (CheckedInputRecord if root and source.kind == InputRecord.KIND else EntryRecord)(
            **context.record_fields(),
            message=source.message,
            data=source.data,
            details=changes.model_copy(update={"transcript": transcript}),
            result=EnterResult(ref=context.step.id),
        )
    return await context.save(Entry(record, events=guard.events()), slots)


def _changed_beside_source(
    context: StepContext[Step], given: AgentInput, checked: AgentInput
) -> dict[StepId, Json]:
    """The records other than the agent's own input that a guardrail has changed."""
    pairs = list(zip(context.assignment.earlier, given.earlier, checked.earlier, strict=True))
    if given.message and checked.message and given.message is not given.source:
        pairs.insert(0, (context.assignment.message, given.message, checked.message))
    return {ref: now.wire() for ref, was, now in pairs if now != was}


async def leave_agent(context: StepContext[LeaveStep]) -> Record:
    """Each middleware's `after_invoke`, then the output guardrails. For a failure, each `on_error`."""
    step, slots = context.step, await context.slots()
    chain = MiddlewareChain(context, await read_agent_input(context), slots)
    if step.error:
        await chain.on_error(step.error.exception())
        return await context.save(Entry(ValueRecord(**context.record_fields())), slots)

    reply = await context.journal.get(step.reply) if step.reply else ValueRecord(**context.record_fields())
    # A supervisor may deliver another agent's reply, whose slot updates have already been made.
    is_own = reply.draft and reply.agent == context.agent
    own = reply.details if is_own and isinstance(reply.details, ReplyDetails) else ReplyDetails()
    response = AgentResponse(
        agent_name=context.agent,
        content=reply.text,
        next_agent=step.next_agent,
        slots_update=own.slots_update,
        slots_tier=own.slots_tier,
        token_usage=own.token_usage or step.spend.token_usage(),
        data=reply.data,
    )
    response = await chain.after_invoke(response)
    with user_code(context, "The response that the middleware returned"):
        apply_slots(slots, response.slots_update, response.slots_tier)
    return await _deliver(context, reply, response, slots)


async def _deliver(
    context: StepContext[LeaveStep], reply: Record, response: AgentResponse, slots: Slots
) -> Record:
    step, guard = context.step, Guard(context, "output")
    with user_code(context, "The response that the middleware returned"):
        text, data = as_text(jsonable(response.content)), jsonable(response.data)
        usage = jsonable(response.token_usage)
    if guard.rules:
        text, data = await asyncio.to_thread(lambda: (guard.text(text), guard.data(data)))
    next_agent = (
        step.next_agent if response.next_agent == step.next_agent else next_hop(context, response.next_agent)
    )
    events, unchanged = guard.events(), (text, data) == (reply.text, reply.data)
    if unchanged and step.reply and not reply.draft:
        kept = ValueRecord(
            **context.record_fields(), result=LeaveResult(ref=step.reply, next_agent=next_agent)
        )
        return await context.save(Entry(kept, events=events), slots)
    if reply.streamed and text != reply.text:
        events.append(context.emission("reset", step.reply or NO_STEP, "leave", visible=True))
    # An outer guardrail has still to check it, unless this is the crew's entry, which has run them all.
    withheld = context.assignment.withheld and not context.assignment.root
    message = reply.message if unchanged and reply.message else context.reply(text, step.spend)
    if usage:
        message.response_metadata["token_usage"] = usage
    record = ReplyRecord(
        **context.record_fields(),
        message=message,
        data=data,
        draft=withheld,
        details=Details(withheld=withheld),
        streamed=reply.streamed and text == reply.text,
        result=LeaveResult(end="reply", next_agent=next_agent),
    )
    return await context.save(Entry(record, events=events), slots)
