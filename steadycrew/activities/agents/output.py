"""What an agent hands on: its structured output, its slot updates, and who goes next."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

from pydantic import ValidationError

from steadycrew.activities.context import StepContext
from steadycrew.activities.user_code import user_code
from steadycrew.authoring.slots import Slots
from steadycrew.core.base import jsonable, strict_json, unfenced
from steadycrew.core.errors import RoutingError
from steadycrew.core.suggestions import nearest
from steadycrew.core.wire.plan import END_OF_TURN
from steadycrew.core.wire.steps import Step
from steadycrew.crew.code.arguments import check_against, validation_text


def structured(context: StepContext[Step], text: str, data: Any = None) -> Any:
    """The agent's data, checked against its `output_type` if it has one. Raises ValueError."""
    node = context.node
    if node.output_schema is None:
        return data
    if data is None:
        try:
            data = strict_json(unfenced(text))
        except ValueError as error:
            raise ValueError(f"it is not JSON ({error})") from None
    if node.output_class is None:
        check_against(node.output_schema, data)
        return data
    with user_code(context, f'The output_type of "{node.name}"'):
        try:
            # From JSON, because only then does a strict pydantic class accept text for a date.
            checked = context.crew.code.resolve(node.output_class).model_validate_json(json.dumps(data))
        except ValidationError as error:
            fault = validation_text(error)
        else:
            return jsonable(checked)
    raise ValueError(fault)


def next_hop(context: StepContext[Step], named: str | None) -> str | None:
    """The agent that goes on, given the one that was `named`. None sends the reply back to the caller."""
    plan, node, assignment = context.plan, context.node, context.assignment
    default = plan.default_return if node.role == "custom" and assignment.sees_conversation else None
    target = named or default
    if target is None or target == END_OF_TURN:
        return target
    is_supervisor = target in plan.nodes and plan.nodes[target].role == "supervisor"
    is_waiting = target == assignment.caller or (is_supervisor and target in assignment.chain)
    # "supervisor" stands for the caller in a crew that has no agent of that name.
    if is_waiting or (target == "supervisor" and target not in plan.nodes):
        return None
    if not named:
        return None if target == node.name or target not in plan.nodes else target
    if target not in node.targets:
        raise RoutingError(
            f'"{node.name}" named "{target:.80}" as the next agent, and the topology has no such edge.'
            + (nearest(target, node.targets) or " Add the edge.")
        )
    return target


def apply_slots(slots: Slots, values: Mapping[str, Any], tiers: Mapping[str, Any]) -> None:
    for key, value in values.items():
        slots.set(key, value, tier=tiers.get(key))
