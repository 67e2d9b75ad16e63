"""The steps around an agent: guardrails and middleware, on the way in and on the way out."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from contextvars import ContextVar
from dataclasses import replace
from typing import Any

import structlog
from langchain_core.messages import convert_to_messages
from langchain_core.runnables import RunnableConfig

from steadycrew.activities.agent_state import agent_state, runnable_config, user_code
from steadycrew.activities.context import StepContext
from steadycrew.activities.conversation import Opening, read_opening
from steadycrew.activities.messages import from_langchain
from steadycrew.activities.outputs import apply_slots, next_hop
from steadycrew.core.base import Content, Json, as_text, jsonable
from steadycrew.core.data import Message
from steadycrew.core.errors import AgentError, TenantIsolationError
from steadycrew.core.guardrail import Guardrail
from steadycrew.core.protocol import LeaveStep, Result, Step
from steadycrew.core.records import Record
from steadycrew.core.secrets import describe
from steadycrew.crew.agents import AgentMiddleware, AgentResponse, OrchestratorState
from steadycrew.crew.calling import call_user_code
from steadycrew.crew.context import providing
from steadycrew.crew.guardrails import apply_guardrails
from steadycrew.crew.slots import Slots
from steadycrew.store.events import Emission
from steadycrew.store.journal import Entry

log = structlog.get_logger("steadycrew")

# For the built-in middleware, which keeps its state in Redis.
current_step: ContextVar[StepContext[Step]] = ContextVar("steadycrew_hook_step")

_WHOLE_TEXT_RULES = ("required_patterns", "length")


class _Guard:
    def __init__(self, context: StepContext[Step], side: str) -> None:
        own: list[Guardrail] = getattr(context.node.guardrails, side)
        crews: list[Guardrail] = getattr(context.plan.guardrails, side) if context.scene.root else []
        self.rules = [*crews, *own] if side == "input" else [*own, *crews]
        self._context = context
        self._where = f"the {side}" if context.scene.root else f"{context.agent}'s {side}"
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
        return self.text(value, [rule for rule in self.rules if rule.type not in _WHOLE_TEXT_RULES])

    def content(self, content: Content) -> Content:
        if isinstance(content, str):
            return self.text(content)
        attached = [block for block in content if isinstance(block, dict) and block.get("type") != "text"]
        text = self.text(Message(role="user", content=content).text)
        return [*([{"type": "text", "text": text}] if text else []), *attached]

    def record(self, record: Record) -> Record:
        message = record.message and record.message.model_copy(
            update={"content": self.content(record.message.content)}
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


def _chain(context: StepContext[Step]) -> Sequence[AgentMiddleware]:
    current_step.set(context)
    return context.crew.plugins.middleware.get(context.agent, ())


def _config(context: StepContext[Step], entered: Record | None) -> RunnableConfig:
    """`visit` is the same in all hooks of one run of the agent, on whichever worker they run."""
    visit = f"{context.step.turn}/{context.step.id.rpartition('/')[0]}"
    return runnable_config(context, visit=visit, **({"started_at": entered.at} if entered else {}))


async def _unwind(
    context: StepContext[Step],
    chain: Sequence[AgentMiddleware],
    state: OrchestratorState,
    error: Exception,
    config: RunnableConfig,
) -> None:
    for middleware in reversed(chain):
        try:
            await call_user_code(middleware.on_error, context.agent, state, error, config)
        except Exception as failure:
            log.warning("on_error raised", middleware=type(middleware).__name__, error=describe(failure))


async def enter_agent(context: StepContext[Step]) -> Record:
    guard, chain, opening = _Guard(context, "input"), _chain(context), await read_opening(context)
    source = await asyncio.to_thread(guard.record, opening.source) if guard.rules else opening.source
    extra: Json = {}
    slots = await context.slots()
    if chain:
        message = source if opening.message is opening.source else opening.message
        extra = await _before_invoke(context, chain, replace(opening, source=source, message=message), slots)
    if source == opening.source and not (context.scene.root and context.plan.guards_input):
        return await context.save(
            Entry(context.new_record("value", extra=extra), events=guard.events()), slots
        )
    kind = "input" if context.scene.root and source.kind == "input" else "value"
    extra |= {"transcript": source.extra.get("transcript", [])}
    record = context.new_record(
        kind, message=source.message, data=source.data, extra=extra, result=Result(ref=context.step.id)
    )
    return await context.save(Entry(record, events=guard.events()), slots)


async def _before_invoke(
    context: StepContext[Step], chain: Sequence[AgentMiddleware], opening: Opening, slots: Slots
) -> Json:
    """Returns what the middleware changed, to be recorded for the agent."""
    state, config = await agent_state(context, opening, slots), _config(context, None)
    known, values = set(state), slots.snapshot()
    messages = [from_langchain(message) for message in state["messages"]]
    for entered, middleware in enumerate(chain):
        with (
            user_code(context, f"{type(middleware).__name__}.before_invoke"),
            providing(context.tool_context(context.step.id, slots)),
        ):
            try:
                state = await call_user_code(middleware.before_invoke, context.agent, state, config) or state
            except Exception as error:
                await _unwind(context, chain[:entered], state, error, config)
                raise
    with user_code(context, "The state that the middleware returned"):
        if any(
            state.get(key) != getattr(context.ticket, key)
            for key in ("session_id", "user_id", "tenant_id")
            if key in state
        ):
            raise TenantIsolationError(
                "A middleware changed the session, user or tenant in the state. They are fixed for a turn."
            )
        for key, value in dict.items(state["context_slots"]):
            if key not in values or values[key] != value:
                slots.set(key, value, tier=None if key in values else "turn")
        changed = [from_langchain(message) for message in convert_to_messages(state["messages"])]
        added = jsonable({key: value for key, value in state.items() if key not in known})
    return {"state": added, **({"messages": [one.wire() for one in changed]} if changed != messages else {})}


async def leave_agent(context: StepContext[LeaveStep]) -> Record:
    step, chain, slots = context.step, _chain(context), await context.slots()
    opening = await read_opening(context)
    config = _config(context, opening.entered)
    if step.error:
        with providing(context.tool_context(step.id, slots)):
            await _unwind(
                context, chain, await agent_state(context, opening, slots), step.error.exception(), config
            )
        return await context.save(Entry(context.new_record("value")))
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
    if chain:
        response = await _after_invoke(
            context, chain, await agent_state(context, opening, slots), response, config, slots
        )
    apply_slots(slots, response.slots_update, response.slots_tier)
    return await _deliver(context, reply, response, slots)


async def _after_invoke(
    context: StepContext[Step],
    chain: Sequence[AgentMiddleware],
    state: OrchestratorState,
    response: AgentResponse,
    config: RunnableConfig,
    slots: Slots,
) -> AgentResponse:
    for inside in reversed(range(len(chain))):
        who = f"{type(chain[inside]).__name__}.after_invoke"
        with user_code(context, who), providing(context.tool_context(context.step.id, slots)):
            try:
                response = (
                    await call_user_code(chain[inside].after_invoke, context.agent, state, response, config)
                    or response
                )
                if not isinstance(response, AgentResponse):
                    raise AgentError(
                        f"{who} returned a {type(response).__name__}. It must return the AgentResponse."
                    )
            except Exception as error:
                await _unwind(context, chain[:inside], state, error, config)
                raise
    return response


async def _deliver(
    context: StepContext[LeaveStep], reply: Record, response: AgentResponse, slots: Slots
) -> Record:
    step, guard = context.step, _Guard(context, "output")
    with user_code(context, "The response that the middleware returned"):
        text, data = as_text(jsonable(response.content)), jsonable(response.data)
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
    muted = context.scene.muted and not context.scene.root
    record = context.new_record(
        "reply",
        message=reply.message if unchanged and reply.message else context.reply(text, step.spend),
        data=data,
        draft=muted,
        extra={"muted": True} if muted else {},
        streamed=reply.streamed and text == reply.text,
        result=Result(end="reply", next_agent=next_agent),
    )
    return await context.save(Entry(record, events=events), slots)
