"""The steps around an agent: guardrails and middleware, on the way in and on the way out."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from steadycrew.activities.agent_output import apply_slots, next_hop
from steadycrew.activities.agent_state import user_code
from steadycrew.activities.context import StepContext
from steadycrew.activities.llm.conversation import AgentInput, read_agent_input
from steadycrew.activities.middleware.chain import Onion
from steadycrew.activities.middleware.guardrails import apply_guardrails
from steadycrew.authoring.agents import AgentResponse
from steadycrew.authoring.slots import Slots
from steadycrew.core.base import Content, as_text, jsonable
from steadycrew.core.settings.guardrail import Guardrail
from steadycrew.core.wire.data import Message
from steadycrew.core.wire.protocol import LeaveStep, Result, Step
from steadycrew.core.wire.records import Record
from steadycrew.store.turn.events import Emission
from steadycrew.store.turn.journal import Entry

_WHOLE_TEXT_RULES = ("required_patterns", "length")


class _Guard:
    def __init__(self, context: StepContext[Step], side: str) -> None:
        own: list[Guardrail] = getattr(context.node.guardrails, side)
        crews: list[Guardrail] = getattr(context.plan.guardrails, side) if context.assignment.root else []
        self.rules = [*crews, *own] if side == "input" else [*own, *crews]
        self._piece_rules = [rule for rule in self.rules if rule.type not in _WHOLE_TEXT_RULES]
        self._context = context
        self._where = f"the {side}" if context.assignment.root else f"{context.agent}'s {side}"
        self._warnings: list[str] = []

    def text(self, text: str, rules: Sequence[Guardrail] | None = None) -> str:
        resolve = self._context.crew.code.resolve
        text, warnings = apply_guardrails(self.rules if rules is None else rules, text, self._where, resolve)
        self._warnings += warnings
        return text

    def data(self, value: Any) -> Any:
        """Every piece of text in `value`, under the rules that make sense for a piece."""
        if isinstance(value, dict):
            return {key: self.data(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.data(item) for item in value]
        if not isinstance(value, str):
            return value
        return self.text(value, self._piece_rules)

    def content(self, content: Content, rules: Sequence[Guardrail] | None) -> Content:
        if isinstance(content, str):
            return self.text(content, rules)
        attached = [block for block in content if isinstance(block, dict) and block.get("type") != "text"]
        text = self.text(Message(role="user", content=content).text, rules)
        return [*([{"type": "text", "text": text}] if text else []), *attached]

    def agent_input(self, agent_input: AgentInput) -> AgentInput:
        """The agent is shown the user's message and other agents' replies too, so they are checked too."""
        source = self.record(agent_input.source)

        def beside(record: Record) -> Record:
            return source if record is agent_input.source else self.record(record, self._piece_rules)

        message = agent_input.message and beside(agent_input.message)
        return replace(
            agent_input, source=source, message=message, earlier=list(map(beside, agent_input.earlier))
        )

    def record(self, record: Record, rules: Sequence[Guardrail] | None = None) -> Record:
        message = record.message and record.message.model_copy(
            update={"content": self.content(record.message.content, rules)}
        )
        transcript = [
            {**one, "content": self.data(one.get("content", ""))}
            for one in record.extra.get("transcript", [])
        ]
        extra = {"transcript": transcript} if transcript else record.extra
        return record.model_copy(update={"message": message, "data": self.data(record.data), "extra": extra})

    def events(self) -> list[Emission]:
        step = self._context.step.id
        return [
            self._context.emission("warning", step, str(index), text=text)
            for index, text in enumerate(dict.fromkeys(self._warnings))
        ]


async def enter_agent(context: StepContext[Step]) -> Record:
    guard, agent_input, slots = (
        _Guard(context, "input"),
        await read_agent_input(context),
        await context.slots(),
    )
    cleared = await asyncio.to_thread(guard.agent_input, agent_input) if guard.rules else agent_input
    source, extra = cleared.source, await Onion(context, cleared, slots).before_invoke()
    # The user's message, if it is the agent's own input, is replaced by this step's record anyway.
    given = agent_input.message if agent_input.message is not agent_input.source else cleared.message
    refs = [context.assignment.message, *context.assignment.earlier]
    beside = zip(refs, [given, *agent_input.earlier], [cleared.message, *cleared.earlier], strict=True)
    if changed := {ref: now.wire() for ref, was, now in beside if now and now != was}:
        extra |= {"cleared": changed}
    if source == agent_input.source and not (context.assignment.root and context.plan.guards_input):
        return await context.save(
            Entry(context.new_record("value", extra=extra), events=guard.events()), slots
        )
    kind = "input" if context.assignment.root and source.kind == "input" else "value"
    extra |= {"transcript": source.extra.get("transcript", [])}
    record = context.new_record(
        kind, message=source.message, data=source.data, extra=extra, result=Result(ref=context.step.id)
    )
    return await context.save(Entry(record, events=guard.events()), slots)


async def leave_agent(context: StepContext[LeaveStep]) -> Record:
    step, slots = context.step, await context.slots()
    onion = Onion(context, await read_agent_input(context), slots)
    if step.error:
        await onion.on_error(step.error.exception())
        return await context.save(Entry(context.new_record("value")), slots)
    reply = await context.journal.get(step.reply) if step.reply else context.new_record("value")
    own = reply.extra if reply.draft and reply.agent == context.agent else {}
    response = AgentResponse(
        agent_name=context.agent,
        content=reply.text,
        next_agent=step.next_agent,
        slots_update=own.get("slots_update", {}),
        slots_tier=own.get("slots_tier", {}),
        token_usage=own.get("token_usage") or step.spend.token_usage(),
        data=reply.data,
    )
    response = await onion.after_invoke(response)
    with user_code(context, "The response that the middleware returned"):
        apply_slots(slots, response.slots_update, response.slots_tier)
    return await _deliver(context, reply, response, slots)


async def _deliver(
    context: StepContext[LeaveStep], reply: Record, response: AgentResponse, slots: Slots
) -> Record:
    step, guard = context.step, _Guard(context, "output")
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
        record = context.new_record("value", result=Result(ref=step.reply, next_agent=next_agent))
        return await context.save(Entry(record, events=events), slots)
    if reply.streamed and text != reply.text:
        events.append(context.emission("reset", str(step.reply), "leave", visible=True))
    muted = context.assignment.muted and not context.assignment.root
    message = reply.message if unchanged and reply.message else context.reply(text, step.spend)
    if usage:
        message.response_metadata["token_usage"] = usage
    record = context.new_record(
        "reply",
        message=message,
        data=data,
        draft=muted,
        extra={"muted": True} if muted else {},
        streamed=reply.streamed and text == reply.text,
        result=Result(end="reply", next_agent=next_agent),
    )
    return await context.save(Entry(record, events=events), slots)
