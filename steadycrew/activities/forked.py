"""What differs for each step of a fork, before its work begins."""

from __future__ import annotations

import dataclasses

from steadycrew.activities.context import StepContext
from steadycrew.core.settings.sections import ModelSettings
from steadycrew.core.wire.data import ErrorInfo
from steadycrew.core.wire.plan import Plan
from steadycrew.core.wire.records import ErrorRecord
from steadycrew.core.wire.steps import Step
from steadycrew.core.wire.stored import Fork


async def as_forked(context: StepContext[Step], fork: Fork) -> StepContext[Step]:
    """A failed step has no record to copy. If its map collected the error, that error is raised again."""
    if fork.at and context.assignment.in_map:
        found = await context.journal.find([frame.item_error for frame in context.step.id.frames])
        for record in found.values():
            if isinstance(record, ErrorRecord) and record.origin == "copied":
                raise ErrorInfo.model_validate(record.details.error).exception()
    return dataclasses.replace(context, plan=_with_model(context.plan, fork.model)) if fork.model else context


def _with_model(plan: Plan, name: str) -> Plan:
    models = [plan.model, *(node.model for node in plan.nodes.values())]
    written = [one for model in models if model for one in model.with_fallbacks()]

    def replacing(old: ModelSettings | None) -> ModelSettings | None:
        if old is None:
            return None
        if named := next((one for one in [old, *written] if one.name == name), None):
            return named.model_copy(update={"fallbacks": []})
        # A private server stays, so that a customer's messages don't go to another by surprise.
        is_same_provider = ":" not in name or name.partition(":")[0] == old.name.partition(":")[0]
        if not is_same_provider:
            return ModelSettings(name=name)
        price = old.price if old.base_url else None
        return old.model_copy(update={"name": name, "price": price, "fallbacks": []})

    nodes = {
        key: node.model_copy(update={"model": replacing(node.model)}) for key, node in plan.nodes.items()
    }
    return plan.edited(model=replacing(plan.model), nodes=nodes)
