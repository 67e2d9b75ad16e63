"""The values that pass between a pipeline's stages, and calling users' functions on them."""

from __future__ import annotations

import asyncio
from typing import Any

from steadycrew.activities.context import StepContext
from steadycrew.core.base import jsonable, strict_json, unfenced
from steadycrew.core.errors import TurnTimeoutError
from steadycrew.core.wire.data import Message
from steadycrew.core.wire.plan import Stage
from steadycrew.core.wire.records import Details, Record, ValueRecord
from steadycrew.core.wire.steps import PipelineStep, Step
from steadycrew.crew.code.calling import call_user_code


def value_record(context: StepContext[Step], value: Any) -> ValueRecord:
    value, details = jsonable(value), Details(withheld=context.assignment.withheld)
    if isinstance(value, str):
        return ValueRecord(
            **context.record_fields(), message=Message(role="assistant", content=value), details=details
        )
    return ValueRecord(**context.record_fields(), data=value, details=details)


async def call_function(context: StepContext[Step], path: str, /, *args: Any, **kwargs: Any) -> Any:
    """Call a transform, predicate, reducer or connection. Each has a tool's time limit."""
    seconds = context.plan.timeout.tool_call_seconds
    try:
        async with asyncio.timeout(seconds) as limit:
            return await call_user_code(context.crew.code.function(path), *args, **kwargs)
    except TimeoutError:
        if not limit.expired():
            raise
        raise TurnTimeoutError(
            f"The function {path} took over {seconds:g} s. Raise timeout.tool_call_seconds, or mend it."
        ) from None


def parsed(record: Record) -> Any:
    """The record's data; or else its text, as JSON if it is that."""
    if record.data is not None:
        return record.data
    try:
        return strict_json(unfenced(record.text))
    except ValueError:
        return record.text


def stage_of(context: StepContext[PipelineStep]) -> Stage:
    return context.plan.pipelines[context.step.pipeline].stage(context.step.stage)
