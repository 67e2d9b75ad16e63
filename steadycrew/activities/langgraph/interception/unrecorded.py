"""Calls that are made for a turn where no step can record them: in a bare thread, or after the step.

Such a thread or task may serve many turns, so its calls can't be put down to the one that started it. They
go through as they are, unless the policy has a rule on them. Then they are refused.
"""

from __future__ import annotations

from contextvars import ContextVar

from steadycrew.activities.calls.gates import is_governed
from steadycrew.activities.calls.tool_run import admitted
from steadycrew.activities.langgraph.recording.step_calls import GraphCalls
from steadycrew.activities.postponing import Abandoned
from steadycrew.core.errors import AgentError
from steadycrew.crew.code.crew_model import gateway

# In a `threading.Thread` that a step's code started, or that such a thread did: the calls of that step.
started_by: ContextVar[GraphCalls | None] = ContextVar("steadycrew_started_by", default=None)


def origin() -> GraphCalls | None:
    """The step that the running code comes from, even if that has ended. None for the hosting program."""
    calls = gateway.get()
    return calls if isinstance(calls, GraphCalls) else started_by.get()


def is_under_policy(tool: str) -> bool:
    """Whether the running code comes from a turn whose policy bans the tool, prices it, or may ask."""
    if (calls := origin()) is None:
        return False
    context = calls.context
    return is_governed(context, tool, source=tool, newest=context.runtime.newest.get(context.plan.name))


def _stop_if_given_up() -> None:
    """A tool that still runs after its step has ended was cut off. Another attempt makes its calls."""
    calls, call = gateway.get(), admitted.get()
    if isinstance(calls, GraphCalls) and calls.is_over and call and not call.is_over:
        call.was_cut_short = True
        raise Abandoned


def refuse_governed_tool(name: str) -> None:
    _stop_if_given_up()
    if is_under_policy(name):
        raise _refusal(f"{name} is under the policy")


def refuse_governed_model() -> None:
    _stop_if_given_up()
    if calls := origin():
        policy = calls.context.plan.policy
        if policy.budget.limited or policy.rate_limits or policy.rate_limiter:
            raise _refusal("The model is under a budget or a rate limit")


def _refusal(subject: str) -> AgentError:
    return AgentError(
        f"{subject}, and was called from a thread or process that doesn't know its turn, or after its step"
        " had ended. Use a ThreadPoolExecutor or asyncio.to_thread in place of threading.Thread, and wait"
        " for it."
    )
