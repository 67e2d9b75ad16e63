"""Which records a fork from a step keeps. A step that has a record is never run, so the rest follows."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from steadycrew.core.base import changed
from steadycrew.core.wire.money import Spend
from steadycrew.core.wire.plan import Plan, agent_of
from steadycrew.core.wire.records import GraphRecord, ModelRecord, Record, ToolRecord
from steadycrew.core.wire.results import SplitResult
from steadycrew.core.wire.step_ids import INPUT, NO_STEP, StepId
from steadycrew.turns.transcript import Records, trace


def cut_for(step: StepId, journal: Records) -> StepId:
    """Where the copying stops for a fork at `step`. That is `NO_STEP` if nothing comes before it.

    Code can't be entered halfway, so a graph begins again, as does a tool that made the call. An agent's
    first step takes the agent's middleware and guardrails with it.
    """
    record = journal.get(step)
    if step.is_from_code or isinstance(record, GraphRecord):
        step = step.visit
    elif record and record.within_step:
        step = record.within_step
    cut = step.visit if step == step.visit.body.child(1) else step
    steps = [journal[StepId(one.id)].within_step or StepId(one.id) for one in trace(journal)]
    return cut if steps and steps[0].sort_key < cut.sort_key else NO_STEP


def copied_records(journal: Records, cut: StepId) -> dict[StepId, Record]:
    """They cost the fork nothing, and its followers have yet to be streamed their text."""
    writers = dict(_written_by_passes(journal))
    ended = {step.visit for step, one in journal.items() if isinstance(one, GraphRecord) and one.result.end}

    def is_copied(step: StepId) -> bool:
        record = journal.get(step)
        if record is None or step == INPUT or step != step.own_call or _is_made_anew(step, record):
            return False
        if writer := writers.get(step) or record.within_step:
            return is_copied(writer)
        # The checkpoints are gone, so a graph that didn't get to its end can only begin again.
        return step.sort_key < cut.sort_key and (not isinstance(record, GraphRecord) or step.visit in ended)

    return {
        step: changed(record, spend=Spend(), streamed=False, origin=_origin(record))
        for step, record in journal.items()
        if is_copied(step)
    }


def _origin(record: Record) -> str:
    return "withheld" if record.origin == "withheld" else "copied"


def _written_by_passes(journal: Records) -> Iterator[tuple[StepId, StepId]]:
    """The records that a model step writes beside its own, each with that step."""
    for step, record in journal.items():
        for index, call in enumerate(record.result.calls if isinstance(record, ModelRecord) else ()):
            if call.kind == "declined":
                yield step.call(index), step
            elif call.kind == "transfer":
                yield step.call(index).task, step
                yield step.call(index), step.visit.body.child(step.number + 1)


def _is_made_anew(step: StepId, record: Record) -> bool:
    """A map's items come out the same again. The mark that middleware saw a failure is for that failure."""
    return isinstance(record.result, SplitResult) or step.is_item_or_error_step


def why_unfit(copied: Records, old: Plan, new: Plan) -> str | None:
    """What the new version lacks that the copied steps rely on."""
    if not copied:
        return None
    if new.entry != old.entry or _shapes(new) != _shapes(old):
        return "has another entry, or other stages or edges"
    for step, record in copied.items():
        for key, was in old.nodes.items():
            if agent_of(key) == record.agent and (key not in new.nodes or new.nodes[key].kind != was.kind):
                return f'has no {was.role} agent "{record.agent}"'
        nodes = [node for key, node in new.nodes.items() if agent_of(key) == record.agent]
        tools = {tool.name for node in nodes for tool in node.tools}
        modules = {name for node in nodes for name in node.knowledge}
        calls = record.result.calls if isinstance(record, ModelRecord) else []
        onward = [call.name for call in calls if call.kind == "transfer"]
        for agent in [*onward, getattr(record.result, "next_agent", None)]:
            if agent in old.nodes and agent not in new.nodes:
                return f'has no agent "{agent}"'
        if lost := set(onward) - {target for node in nodes for target in node.targets}:
            return f'doesn\'t let "{record.agent}" transfer to "{min(lost)}"'
        for index, call in enumerate(calls):
            is_due = not isinstance(copied.get(step.call(index)), ToolRecord)
            if call.kind == "tool" and is_due and call.name not in tools:
                return f'gives "{record.agent}" no tool "{call.name}"'
            if missing := set(call.modules) - modules:
                return f'gives "{record.agent}" no knowledge "{min(missing)}"'
    return None


def _shapes(plan: Plan) -> dict[str, Any]:
    return {
        name: (
            [(stage.id, stage.kind, stage.target) for stage in pipeline.stages],
            [(edge.source, edge.target, edge.mode) for edge in pipeline.edges],
        )
        for name, pipeline in plan.pipelines.items()
    }
