"""Every activity, with the function that does its work."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from temporalio import activity

from steadycrew.activities.attempts import Work
from steadycrew.activities.context import StepContext
from steadycrew.activities.failures import typed_failures
from steadycrew.activities.langgraph.step import step_graph
from steadycrew.activities.langgraph.store import store_for
from steadycrew.activities.llm.call_steps import call_tool, load_knowledge
from steadycrew.activities.llm.model_step import call_model
from steadycrew.activities.middleware.steps import enter_agent, leave_agent
from steadycrew.activities.pipelines.collecting import collect_values, keep_error, split_value
from steadycrew.activities.pipelines.prompts import compose_prompt
from steadycrew.activities.pipelines.routing import route_value
from steadycrew.activities.runner import cancel_announcer, run_or_hand_over, run_step
from steadycrew.activities.runtime import Runtime
from steadycrew.activities.sessions import turn_steps
from steadycrew.activities.sessions.summaries import summarize_session
from steadycrew.activities.waiting.decisions import record_decision
from steadycrew.core.base import Json, changed
from steadycrew.core.wire import activities as defined
from steadycrew.core.wire.activities import Activity
from steadycrew.core.wire.protocol import CommitRequest, OpenRequest, OpenResult
from steadycrew.core.wire.results import StepResult
from steadycrew.core.wire.steps import Step


async def _publish_events(context: StepContext[Step]) -> StepResult:
    """Has no work of its own: every step publishes the events that it carries, and checks its receipts."""
    return StepResult()


# These call a model or users' code.
_STEPS_WITH_EFFECTS: dict[Activity[Any], Work] = {
    defined.CALL_MODEL: call_model,
    defined.CALL_TOOL: partial(call_tool, store_of=store_for),
    defined.STEP_GRAPH: step_graph,
    defined.SUMMARIZE_SESSION: summarize_session,
    defined.ENTER_AGENT: enter_agent,
    defined.LEAVE_AGENT: leave_agent,
    defined.ROUTE_VALUE: route_value,
    defined.COLLECT_VALUES: collect_values,
}
# These are safe to repeat, and a worker with any version of the crew can run them.
_STEPS_WITHOUT_EFFECTS: dict[Activity[Any], Work] = {
    defined.LOAD_KNOWLEDGE: load_knowledge,
    defined.RECORD_DECISION: record_decision,
    defined.COMPOSE_PROMPT: compose_prompt,
    defined.SPLIT_VALUE: split_value,
    defined.KEEP_ERROR: keep_error,
    defined.PUBLISH_EVENTS: _publish_events,
}


def _with_pace(runtime: Runtime, crew: str, opened: OpenResult) -> OpenResult:
    """Tell the workflow how to start its steps."""
    if opened.outline is None or crew in runtime.crews_with_old_workers:
        return opened
    is_slow = runtime.has_slow_model.get(crew, False)
    return changed(opened, outline=changed(opened.outline, quick_starts=True, has_slow_model=is_slow))


def activities(runtime: Runtime) -> list[Callable[..., Awaitable[Any]]]:
    def step_activity(kind: Activity[Any], work: Work, has_effects: bool) -> Callable[..., Awaitable[Any]]:
        @activity.defn(name=kind.name)
        async def run(step: Any) -> Any:
            return await run_step(runtime, kind.step.model_validate(step), work, has_effects=has_effects)

        return run

    @activity.defn
    async def open_turn(request: Any) -> Any:
        with typed_failures():
            opening = OpenRequest.model_validate(request)
            opened = await run_or_hand_over(runtime, turn_steps.open_turn(runtime, opening))
            return _with_pace(runtime, opening.crew, opened).wire()

    @activity.defn
    async def commit_turn(request: Any) -> Any:
        with typed_failures():
            work = turn_steps.commit_turn(runtime, CommitRequest.model_validate(request))
            return (await run_or_hand_over(runtime, work)).wire()

    @activity.defn
    async def export_session(request: Json) -> None:
        with typed_failures(), runtime.liveness.watching_activity():
            await run_or_hand_over(runtime, turn_steps.export_session(runtime, request["turn"]))

    return [
        open_turn,
        commit_turn,
        export_session,
        cancel_announcer(runtime),
        *(step_activity(kind, work, True) for kind, work in _STEPS_WITH_EFFECTS.items()),
        *(step_activity(kind, work, False) for kind, work in _STEPS_WITHOUT_EFFECTS.items()),
    ]
