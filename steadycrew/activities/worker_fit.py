"""Whether this worker's version of a crew has the code that a step needs."""

from __future__ import annotations

from collections.abc import Hashable

from steadycrew.core.wire.plan import Plan
from steadycrew.core.wire.steps import GraphStep, PipelineStep, Step
from steadycrew.store import Store

# How long an outdated worker leaves a step to a later version's workers, which may be restarting.
_RESTART_SECONDS = 120
# A step reads these from the turn's own plan, so it doesn't matter if the worker's differ.
_WORDING = {"description", "prompt", "knowledge", "targets"}


async def belongs_elsewhere(store: Store, step: Step, pinned: Plan, own: Plan) -> bool:
    """Whether to leave the step to a worker that has the code which the turn's version names.

    If no such worker is live or expected back, this one runs the step with the code that it has.
    """
    if _fits(own, pinned, step):
        return False
    workers = store.workers(pinned.name)
    for version in {report.version for report in await workers.live() if report.polling}:
        if _fits(await store.crews.plan(pinned.name, version), pinned, step):
            return True
    if _needs(own, step) == _needs(pinned, step):
        return False
    return await workers.served_lately(pinned.version, later_than=own.version, seconds=_RESTART_SECONDS)


def _fits(served: Plan, pinned: Plan, step: Step) -> bool:
    if served.version == pinned.version:
        return True
    # A plan says little of what is inside a graph, so any change of version may be a change of the graph.
    return not isinstance(step, GraphStep) and _needs(served, step) == _needs(pinned, step)


def _needs(plan: Plan, step: Step) -> Hashable:
    """The part of a plan that names the step's tools, models and other code."""
    if isinstance(step, PipelineStep):
        return plan.pipelines[step.pipeline].dumps() if step.pipeline in plan.pipelines else None
    node = plan.nodes.get(step.assignment.node)
    guardrails = plan.guardrails.model_dump_json() if step.assignment.root else ""
    return node and (node.model_dump_json(exclude=_WORDING), guardrails)
