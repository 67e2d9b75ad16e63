"""Running an agent's middleware: first to last on the way in, and last to first on the way out."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from contextvars import ContextVar
from typing import Any, cast

import structlog
from langchain_core.messages import convert_to_messages

from steadycrew.activities.agent_state import agent_state, runnable_config, state_and_history, user_code
from steadycrew.activities.context import StepContext
from steadycrew.activities.llm.conversation import AgentInput
from steadycrew.activities.providers.messages import from_langchain
from steadycrew.authoring.agents import AgentMiddleware, AgentResponse, OrchestratorState
from steadycrew.authoring.context import using_tool_context
from steadycrew.authoring.slots import Slots
from steadycrew.core.base import Json, jsonable
from steadycrew.core.errors import AgentError, TenantIsolationError
from steadycrew.core.secrets import describe
from steadycrew.core.wire.data import Message
from steadycrew.core.wire.protocol import Step
from steadycrew.crew.code.calling import call_user_code

log = structlog.get_logger("steadycrew")

# For the built-in middleware, which keeps its state in Redis.
current_step: ContextVar[StepContext[Step]] = ContextVar("steadycrew_hook_step")

_IDENTITY = ("session_id", "user_id", "tenant_id")
_KEPT_ELSEWHERE = ("messages", "context_slots")


class Onion:
    """One side of one run of an agent. With no middleware, it reads nothing and changes nothing."""

    def __init__(self, context: StepContext[Step], agent_input: AgentInput, slots: Slots) -> None:
        self._context = context
        self._agent_input = agent_input
        self._slots = slots
        self._chain = context.crew.plugins.middleware.get(context.agent, ())
        # `visit` is the same in all hooks of one run of the agent, on whichever worker they run.
        visit = f"{context.step.turn}/{context.step.id.rpartition('/')[0]}"
        started = {"started_at": agent_input.entered.at} if agent_input.entered else {}
        self._config = runnable_config(context, visit=visit, **started)
        current_step.set(context)

    async def before_invoke(self) -> Json:
        """Returns what the middleware changed, to be recorded for the agent."""
        if not self._chain:
            return {}
        state, history = await state_and_history(self._context, self._agent_input, self._slots)
        messages, values = [from_langchain(one) for one in state["messages"]], self._slots.snapshot()
        fields = copy.deepcopy({key: value for key, value in state.items() if key not in _KEPT_ELSEWHERE})
        entered = 0
        try:
            for middleware in self._chain:
                state = cast(
                    OrchestratorState,
                    {**state, **(await self._hook(middleware, "before_invoke", dict, state) or {})},
                )
                entered += 1
            with user_code(self._context, "The state that the middleware returned"):
                self._check_identity(state)
                self._keep_slots(state, values)
                changed = [from_langchain(one) for one in convert_to_messages(state["messages"])]
                return {"state": _changed_fields(fields, state), **_changes(messages, changed, history)}
        except Exception as error:
            await self._unwind(self._chain[:entered], state, error)
            raise

    async def after_invoke(self, response: AgentResponse) -> AgentResponse:
        if not self._chain:
            return response
        state = await agent_state(self._context, self._agent_input, self._slots)
        for inside, middleware in reversed(list(enumerate(self._chain))):
            try:
                returned = await self._hook(middleware, "after_invoke", AgentResponse, state, response)
            except Exception as error:
                await self._unwind(self._chain[:inside], state, error)
                raise
            response = returned or response
        return response

    async def on_error(self, error: Exception) -> None:
        if self._chain:
            state = await agent_state(self._context, self._agent_input, self._slots)
            await self._unwind(self._chain, state, error)

    async def _hook(self, middleware: AgentMiddleware, name: str, returns: type, *args: Any) -> Any:
        context, who = self._context, f"{type(middleware).__name__}.{name}"
        with user_code(context, who), using_tool_context(context.tool_context(context.step.id, self._slots)):
            returned = await call_user_code(getattr(middleware, name), context.agent, *args, self._config)
        if not (returned is None or isinstance(returned, returns)):
            wanted = "the state" if returns is dict else "the AgentResponse"
            raise AgentError(f"{who} returned a {type(returned).__name__}. It must return {wanted}.")
        return returned

    async def _unwind(
        self, chain: Sequence[AgentMiddleware], state: OrchestratorState, error: Exception
    ) -> None:
        for middleware in reversed(chain):
            try:
                await self._hook(middleware, "on_error", object, state, error)
            except Exception as failure:
                log.warning("on_error raised", middleware=type(middleware).__name__, error=describe(failure))

    def _check_identity(self, state: Mapping[str, Any]) -> None:
        if any(state[key] != getattr(self._context.ticket, key) for key in _IDENTITY if key in state):
            raise TenantIsolationError(
                "A middleware changed the session, user or tenant in the state. They are fixed for a turn."
            )

    def _keep_slots(self, state: OrchestratorState, values: Json) -> None:
        for key, value in dict.items(state["context_slots"]):
            if key not in values or values[key] != value:
                self._slots.set(key, value, tier=None if key in values else "turn")


def _changed_fields(fields: Json, state: Mapping[str, Any]) -> Json:
    return {
        key: jsonable(value)
        for key, value in state.items()
        if key not in _KEPT_ELSEWHERE and (key not in fields or fields[key] != value)
    }


def _changes(given: list[Message], changed: list[Message], history: int) -> Json:
    """The session's messages are left out where they are untouched, so a turn doesn't grow with them."""
    if changed == given:
        return {}
    start = next((index for index, one in enumerate(changed) if one.role != "system"), 0) if history else 0
    before, after = changed[:start], changed[start + history :]
    if after and changed[start : start + history] == given[:history]:
        return {"before": [one.wire() for one in before], "after": [one.wire() for one in after]}
    if not changed:
        raise ValueError("it has no messages left")
    return {"messages": [one.wire() for one in changed]}
