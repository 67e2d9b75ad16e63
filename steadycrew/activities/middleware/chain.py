"""Running an agent's middleware: first to last on the way in, and last to first on the way out."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from contextvars import ContextVar
from typing import Any, cast

import structlog
from langchain_core.messages import convert_to_messages

from steadycrew.activities.agents.input import AgentInput
from steadycrew.activities.agents.state import agent_state, state_and_history
from steadycrew.activities.context import StepContext
from steadycrew.activities.user_code import runnable_config, user_code
from steadycrew.authoring.agents import AgentMiddleware, AgentResponse, OrchestratorState
from steadycrew.authoring.context import using_tool_context
from steadycrew.authoring.slots import Slots
from steadycrew.core.base import Json, jsonable
from steadycrew.core.errors import AgentError, TenantIsolationError
from steadycrew.core.secrets import describe
from steadycrew.core.wire.data import Message
from steadycrew.core.wire.records import InputChanges
from steadycrew.core.wire.steps import Step
from steadycrew.crew.code.calling import call_user_code
from steadycrew.providers.messages import from_langchain

log = structlog.get_logger("steadycrew")

# For the built-in middleware, which keeps its state in Redis.
current_step: ContextVar[StepContext[Step]] = ContextVar("steadycrew_middleware_step")

_IDENTITY = ("session_id", "user_id", "tenant_id")
# Changes to these keys of the state are recorded in ways of their own.
_KEPT_ELSEWHERE = ("messages", "context_slots")


class MiddlewareChain:
    """An agent's middleware, for one step. If the agent has none, this reads nothing and changes nothing."""

    def __init__(self, context: StepContext[Step], agent_input: AgentInput, slots: Slots) -> None:
        self._context = context
        self._agent_input = agent_input
        self._slots = slots
        self._chain = context.crew.plugins.middleware.get(context.agent, ())
        # `visit` is the same in all calls for one run of the agent, on whichever worker they run.
        visit = f"{context.step.turn}/{context.step.id.visit}"
        started = {"started_at": agent_input.entered_at} if agent_input.entered_at else {}
        self._config = runnable_config(context, visit=visit, **started)
        current_step.set(context)

    async def before_invoke(self) -> InputChanges:
        """Returns what the middleware changed, to be recorded for the agent."""
        if not self._chain:
            return InputChanges()
        state, history = await state_and_history(self._context, self._agent_input, self._slots)
        messages, values = [from_langchain(one) for one in state["messages"]], self._slots.snapshot()
        fields = copy.deepcopy({key: value for key, value in state.items() if key not in _KEPT_ELSEWHERE})
        entered = 0
        try:
            for middleware in self._chain:
                state = cast(
                    OrchestratorState,
                    {**state, **(await self._call(middleware, "before_invoke", dict, state) or {})},
                )
                entered += 1
            with user_code(self._context, "The state that the middleware returned"):
                self._check_identity(state)
                self._keep_slots(state, values)
                changed = [from_langchain(one) for one in convert_to_messages(state["messages"])]
                return _changes(_changed_fields(fields, state), messages, changed, history)
        except Exception as error:
            await self._report_error(self._chain[:entered], state, error)
            raise

    async def after_invoke(self, response: AgentResponse) -> AgentResponse:
        if not self._chain:
            return response
        state = await agent_state(self._context, self._agent_input, self._slots)
        for inside, middleware in reversed(list(enumerate(self._chain))):
            try:
                returned = await self._call(middleware, "after_invoke", AgentResponse, state, response)
            except Exception as error:
                await self._report_error(self._chain[:inside], state, error)
                raise
            response = returned or response
        return response

    async def on_error(self, error: Exception) -> None:
        if self._chain:
            state = await agent_state(self._context, self._agent_input, self._slots)
            await self._report_error(self._chain, state, error)

    async def _call(self, middleware: AgentMiddleware, name: str, returns: type, *args: Any) -> Any:
        context, who = self._context, f"{type(middleware).__name__}.{name}"
        with user_code(context, who), using_tool_context(context.tool_context(context.step.id, self._slots)):
            returned = await call_user_code(getattr(middleware, name), context.agent, *args, self._config)
        if not (returned is None or isinstance(returned, returns)):
            wanted = "the state" if returns is dict else "the AgentResponse"
            raise AgentError(f"{who} returned a {type(returned).__name__}. It must return {wanted}.")
        return returned

    async def _report_error(
        self, chain: Sequence[AgentMiddleware], state: OrchestratorState, error: Exception
    ) -> None:
        for middleware in reversed(chain):
            try:
                await self._call(middleware, "on_error", object, state, error)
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


def _changes(state: Json, given: list[Message], changed: list[Message], history: int) -> InputChanges:
    """The first `history` of the `given` messages are the session's. If untouched, they aren't recorded."""
    if changed == given:
        return InputChanges(state=state)
    # Middleware may have put system messages in front of them.
    start = next((index for index, one in enumerate(changed) if one.role != "system"), 0) if history else 0
    before, after = changed[:start], changed[start + history :]
    if after and changed[start : start + history] == given[:history]:
        return InputChanges(state=state, before=before, after=after)
    if not changed:
        raise ValueError("it has no messages left")
    return InputChanges(state=state, messages=changed)
