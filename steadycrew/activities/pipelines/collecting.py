"""Splitting a list into a map's items, and collecting values again after a map or at a join."""

from __future__ import annotations

import copy
from typing import Any

from steadycrew.activities.context import StepContext
from steadycrew.activities.pipelines.passed_values import call_function, parsed, stage_of, value_record
from steadycrew.activities.user_code import user_code
from steadycrew.core import limits
from steadycrew.core.base import cut
from steadycrew.core.errors import AgentError, LimitError
from steadycrew.core.wire.plan import END, Stage
from steadycrew.core.wire.records import ErrorDetails, ErrorRecord, Record, ValueRecord
from steadycrew.core.wire.results import KeptErrorResult, SplitResult
from steadycrew.core.wire.step_ids import StepId
from steadycrew.core.wire.steps import PipelineStep
from steadycrew.store.turn.journal import Entry


async def split_value(context: StepContext[PipelineStep]) -> ValueRecord:
    step = context.step
    items = _items(await context.journal.get(step.refs[0]), step.stage.removesuffix(".map"))
    records = {
        step.prefix.item(index).item_value: value_record(context, item) for index, item in enumerate(items)
    }
    done = ValueRecord(**context.record_fields(), result=SplitResult(width=len(items)))
    return await context.save(Entry(done, extra_records=records))


def _items(record: Record, target: str) -> list[Any]:
    """A list; or an object with exactly one list in it, as a structured output or `--input` gives."""
    value = parsed(record)
    if (
        isinstance(value, dict)
        and len(lists := [one for one in value.values() if isinstance(one, list)]) == 1
    ):
        value = lists[0]
    if not isinstance(value, list):
        raise AgentError(
            f'The map into "{target}" needs a list, and got: {cut(record.text, 200)!r}. Have the step'
            " before it return a list, give it an output_type, or put a transform on the edge."
        )
    if len(value) > limits.MAP_WIDTH:
        raise LimitError(
            f'The map into "{target}" has {len(value):,} items, and the limit is {limits.MAP_WIDTH:,}.'
            " Send it in batches."
        )
    return value


async def keep_error(context: StepContext[PipelineStep]) -> ErrorRecord:
    assert context.step.error is not None
    error = context.step.error.model_dump(include={"type", "message", "retryable"})
    record = ErrorRecord(
        **context.record_fields(),
        details=ErrorDetails(error=error),
        result=KeptErrorResult(text=error["message"]),
    )
    return await context.save(Entry(record))


async def collect_values(context: StepContext[PipelineStep]) -> ValueRecord:
    """Make one value of several: at a join, after a map, at a pipeline's end, or of direct replies."""
    step = context.step
    refs = collected_refs(step)
    found = await context.journal.read(refs)
    records = [found[ref] for ref in refs]
    stage = stage_of(context) if step.pipeline and step.stage != END else None
    value: Any = [record.value for record in records]
    if not step.pipeline:
        value = "\n\n".join(record.text for record in records)
    elif stage and stage.collect_errors:
        value = [_data_or_error(record) for record in records]
    elif stage and stage.kind == "join":
        value = await _joined(context, stage, value)
    with user_code(context, f'The reducer of "{step.stage}"'):
        record = value_record(context, value)
    return await context.save(Entry(record))


def _data_or_error(record: Record) -> dict[str, Any]:
    if isinstance(record, ErrorRecord):
        return {"data": None, "error": record.details.error}
    return {"data": record.value, "error": None}


def collected_refs(step: PipelineStep) -> list[StepId]:
    """The records to collect, in order. A map sends them in the short form of `MapRun.endings`."""
    if not step.prefix:
        return step.refs
    pairs = zip(step.refs, step.names, strict=True)
    ended = sorted((int(item), ending) for ending, items in pairs for item in items.split(","))
    return [step.prefix.item(item).child(ending) for item, ending in ended]


async def _joined(context: StepContext[PipelineStep], stage: Stage, values: list[Any]) -> Any:
    pipeline = context.plan.pipelines[context.step.pipeline]
    if stage.reducer or len(stage.inputs) == 1:
        # A map's list of results counts as that many values.
        mapped = {one.id for one in pipeline.stages if one.kind == "map"}
        pairs = zip(context.step.names, values, strict=True)
        values = [item for name, value in pairs for item in (value if name in mapped else [value])]
    if not stage.reducer:
        return values
    with user_code(context, f'The reducer of "{stage.id}"'):
        total = values.pop(0) if stage.initial is None and values else copy.deepcopy(stage.initial)
        for value in values:
            total = await call_function(context, stage.reducer, total, value)
    return total
