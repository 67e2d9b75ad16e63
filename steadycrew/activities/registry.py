"""Every activity, under the name that histories know it by."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import Any

from temporalio import activity

from steadycrew.activities.attempts import Work
from steadycrew.activities.calls import approvals as asking
from steadycrew.activities.langgraph.step import step_graph
from steadycrew.activities.llm import model_step as loop
from steadycrew.activities.middleware import steps as hooks
from steadycrew.activities.pipelines import data_steps as values
from steadycrew.activities.pipelines import routing
from steadycrew.activities.runner import heartbeats, run_step, typed_failures, unless_cut_off
from steadycrew.activities.runtime import Runtime
from steadycrew.activities.sessions import summaries
from steadycrew.activities.sessions import turn_steps as bookkeeping
from steadycrew.core.base import Json
from steadycrew.core.wire import protocol

# Each step's work, the type of its input, and whether it runs a model or the crew's code.
_STEPS: dict[str, tuple[Work, type[protocol.Step], bool]] = {
    "call_model": (loop.call_model, protocol.ModelStep, True),
    "call_tool": (loop.call_tool, protocol.CallStep, True),
    "step_graph": (step_graph, protocol.GraphStep, True),
    "summarize_session": (summaries.summarize_session, protocol.Step, True),
    "enter_agent": (hooks.enter_agent, protocol.Step, True),
    "leave_agent": (hooks.leave_agent, protocol.LeaveStep, True),
    "load_knowledge": (loop.load_knowledge, protocol.CallStep, False),
    "record_decision": (asking.record_decision, protocol.DecisionStep, False),
    "route_value": (routing.route_value, protocol.PipelineStep, True),
    "compose_prompt": (values.compose_prompt, protocol.PipelineStep, False),
    "split_value": (values.split_value, protocol.PipelineStep, False),
    "collect_values": (values.collect_values, protocol.PipelineStep, True),
    "publish_events": (values.publish_events, protocol.Step, False),
    "keep_error": (values.keep_error, protocol.PipelineStep, False),
}


def activities(runtime: Runtime) -> list[Callable[..., Awaitable[Any]]]:
    def step_activity(
        name: str, work: Work, kind: type[protocol.Step], has_effects: bool
    ) -> Callable[..., Awaitable[Any]]:
        @activity.defn(name=name)
        async def run(step: Any) -> Any:
            return await run_step(runtime, kind.model_validate(step), work, has_effects=has_effects)

        return run

    @activity.defn
    async def open_turn(opening: Any) -> Any:
        with typed_failures():
            work = bookkeeping.open_turn(runtime, protocol.OpenRequest.model_validate(opening))
            return (await unless_cut_off(runtime, work)).wire()

    @activity.defn
    async def commit_turn(closing: Any) -> Any:
        with typed_failures():
            work = bookkeeping.commit_turn(runtime, protocol.CommitRequest.model_validate(closing))
            return (await unless_cut_off(runtime, work)).wire()

    @activity.defn
    async def export_session(request: Json) -> None:
        with typed_failures(), heartbeats():
            await unless_cut_off(runtime, bookkeeping.export_session(runtime, request["turn"]))

    return [
        open_turn,
        commit_turn,
        export_session,
        *(step_activity(name, *entry) for name, entry in _STEPS.items()),
    ]
