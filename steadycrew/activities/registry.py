"""Every activity, under the name that histories know it by."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import Any

from temporalio import activity

from steadycrew.activities import asking, bookkeeping, hooks, loop, routing, summaries, values
from steadycrew.activities.graphs.stepping import step_graph
from steadycrew.activities.runtime import Runtime
from steadycrew.activities.stepping import Work, heartbeats, run_step, typed_failures
from steadycrew.core import protocol
from steadycrew.core.base import Json

# Each step's work, the type of its input, and whether it has effects outside Redis.
_STEPS: dict[str, tuple[Work, type[protocol.Step], bool]] = {
    "call_model": (loop.call_model, protocol.ModelStep, True),
    "call_tool": (loop.call_tool, protocol.CallStep, True),
    "step_graph": (step_graph, protocol.GraphStep, True),
    "summarize_session": (summaries.summarize_session, protocol.Step, True),
    "enter_agent": (hooks.enter_agent, protocol.Step, True),
    "leave_agent": (hooks.leave_agent, protocol.LeaveStep, True),
    "load_knowledge": (loop.load_knowledge, protocol.CallStep, False),
    "record_decision": (asking.record_decision, protocol.DecisionStep, False),
    "route_value": (routing.route_value, protocol.FlowStep, False),
    "compose_prompt": (values.compose_prompt, protocol.FlowStep, False),
    "split_value": (values.split_value, protocol.FlowStep, False),
    "collect_values": (values.collect_values, protocol.FlowStep, False),
    "publish_events": (values.publish_events, protocol.Step, False),
    "keep_error": (values.keep_error, protocol.FlowStep, False),
}


def activities(runtime: Runtime) -> list[Callable[..., Awaitable[Any]]]:
    def step_activity(
        name: str, work: Work, kind: type[protocol.Step], exclusive: bool
    ) -> Callable[..., Awaitable[Any]]:
        @activity.defn(name=name)
        async def run(step: Any) -> Any:
            return await run_step(runtime, kind.model_validate(step), work, exclusive=exclusive)

        return run

    @activity.defn
    async def open_turn(opening: Any) -> Any:
        with typed_failures():
            return (await bookkeeping.open_turn(runtime, protocol.Opening.model_validate(opening))).wire()

    @activity.defn
    async def commit_turn(closing: Any) -> Any:
        with typed_failures():
            return (await bookkeeping.commit_turn(runtime, protocol.Closing.model_validate(closing))).wire()

    @activity.defn
    async def export_session(request: Json) -> None:
        with typed_failures(), heartbeats():
            await bookkeeping.export_session(runtime, request["turn"])

    return [
        open_turn,
        commit_turn,
        export_session,
        *(step_activity(name, *entry) for name, entry in _STEPS.items()),
    ]
