"""The steps that shape a pipeline's values: composing a prompt, splitting a list, collecting results."""

from __future__ import annotations

import asyncio
import copy
from typing import Any

from steadycrew.activities.agent_state import read_steps, user_code
from steadycrew.activities.context import StepContext
from steadycrew.activities.llm.conversation import content_of, read_records
from steadycrew.activities.llm.react import unfenced
from steadycrew.core import limits
from steadycrew.core.base import cut, jsonable, strict_json, text_of
from steadycrew.core.errors import AgentError, LimitError, TurnTimeoutError
from steadycrew.core.wire.data import Message
from steadycrew.core.wire.plan import END, Stage
from steadycrew.core.wire.protocol import PipelineStep, Result, Step
from steadycrew.core.wire.records import Record
from steadycrew.crew.code.calling import call_user_code
from steadycrew.crew.templates import render, variables
from steadycrew.store.turn.journal import Entry


def value_record(context: StepContext[Step], value: Any) -> Record:
    value, extra = jsonable(value), {"muted": True} if context.assignment.muted else {}
    if isinstance(value, str):
        return context.new_record("value", message=Message(role="assistant", content=value), extra=extra)
    return context.new_record("value", data=value, extra=extra)


async def call_function(context: StepContext[Step], path: str, /, *args: Any, **kwargs: Any) -> Any:
    """Call a transform, predicate, reducer or connection. Each has as long as a tool has."""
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


def _stage(context: StepContext[PipelineStep]) -> Stage:
    return context.plan.pipelines[context.step.pipeline].stage(context.step.stage)


async def compose_prompt(context: StepContext[PipelineStep]) -> Record:
    stage, refs = _stage(context), context.step.refs
    records = await read_records(context, refs)
    source, shared = records[refs[0]], stage.shared_prompt or ""
    text = text_of(content_of(source))
    if stage.template:
        with user_code(context, f'The prompt_template of step "{stage.id}"'):
            known = await read_steps(context)
            text = render(stage.template, input=source.value, prompt=text, shared_prompt=shared, **known)
        shared = "" if "shared_prompt" in variables(stage.template) else shared
    handed = [
        f"[Context from {records[ref].agent or 'an earlier step'}]\n{records[ref].text}" for ref in refs[1:]
    ]
    prompt = "\n\n".join(filter(None, [shared, *handed, text]))
    blocks = source.message.content if source.message and isinstance(source.message.content, list) else []
    attached = [block for block in blocks if isinstance(block, dict) and block.get("type") != "text"]
    message = Message(
        role="user", content=[{"type": "text", "text": prompt}, *attached] if attached else prompt
    )
    extra = {"muted": True} if context.assignment.muted else {}
    return await context.save(Entry(context.new_record("value", message=message, extra=extra)))


async def split_value(context: StepContext[PipelineStep]) -> Record:
    step = context.step
    items = _items(await context.journal.get(step.refs[0]), step.stage.removesuffix(".map"))
    beside = {f"{step.prefix}{index}/item": value_record(context, item) for index, item in enumerate(items)}
    return await context.save(
        Entry(context.new_record("value", result=Result(width=len(items))), beside=beside)
    )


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


async def keep_error(context: StepContext[PipelineStep]) -> Record:
    assert context.step.error is not None
    error = context.step.error.model_dump(include={"type", "message", "retryable"})
    return await context.save(
        Entry(context.new_record("value", extra={"error": error}, result=Result(text=error["message"])))
    )


async def collect_values(context: StepContext[PipelineStep]) -> Record:
    step = context.step
    refs = collected_refs(step)
    found = await read_records(context, refs)
    records = [found[ref] for ref in refs]
    value: Any = [record.value for record in records]
    if not step.pipeline:
        value = "\n\n".join(record.text for record in records)
    elif step.stage != END and _stage(context).collect_errors:
        value = [
            {"data": None if "error" in one.extra else one.value, "error": one.extra.get("error")}
            for one in records
        ]
    elif step.stage != END and _stage(context).kind == "join":
        value = await _joined(context, _stage(context), value)
    with user_code(context, f'The reducer of "{step.stage}"'):
        record = value_record(context, value)
    return await context.save(Entry(record))


def collected_refs(step: PipelineStep) -> list[str]:
    """For a map, each of `refs` is a way for an item to end, and `names` lists the items that ended so."""
    if not step.prefix:
        return step.refs
    pairs = zip(step.refs, step.names, strict=True)
    ended = sorted((int(item), ending) for ending, items in pairs for item in items.split(","))
    return [f"{step.prefix}{item}/{ending}" for item, ending in ended]


async def _joined(context: StepContext[PipelineStep], stage: Stage, values: list[Any]) -> Any:
    pipeline = context.plan.pipelines[context.step.pipeline]
    if stage.reducer or len(stage.inputs) == 1:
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


async def publish_events(context: StepContext[Step]) -> Result:
    """Has no work of its own: every step publishes the events that ride on it."""
    return Result()
