"""Sending a value along a stage's edges: conditions, transforms, and file and callable connections."""

from __future__ import annotations

import asyncio
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from steadycrew.activities.agents.state import read_steps
from steadycrew.activities.context import StepContext
from steadycrew.activities.pipelines.passed_values import call_function, parsed, value_record
from steadycrew.activities.user_code import user_code
from steadycrew.authoring.context import using_tool_context
from steadycrew.core.settings import conditions as kinds
from steadycrew.core.settings.conditions import Condition
from steadycrew.core.wire.money import dollars, nanos
from steadycrew.core.wire.plan import Edge, Sink
from steadycrew.core.wire.records import Record, ValueRecord
from steadycrew.core.wire.results import EdgeAction, Routed, RouteResult
from steadycrew.core.wire.step_ids import StepId
from steadycrew.core.wire.steps import EdgeStats, PipelineStep
from steadycrew.core.words import find_word
from steadycrew.crew.templates import render
from steadycrew.store.turn.journal import Entry

_FALSE = ("", "false", "none", "0", "no")
_ABSENT = object()


@dataclass(frozen=True)
class EdgeMessage:
    """What a predicate or a connection is given. `content` is the data if there is any, else the text."""

    content: Any
    text: str
    data: Any
    name: str
    cost_usd: float

    def __str__(self) -> str:
        return self.text


@dataclass(frozen=True)
class Stats:
    """`message_count` is of the messages that have passed the edge. The rest includes this message."""

    message_count: int
    token_count: int
    total_cost: float
    elapsed_seconds: float


async def route_value(context: StepContext[PipelineStep]) -> ValueRecord:
    step = context.step
    value, slots = await context.journal.get(step.refs[0]), await context.slots()
    routes: list[Routed] = []
    transformed: dict[StepId, Record] = {}
    for index, edge in context.plan.pipelines[step.pipeline].edges_from(step.stage):
        crossing = _Crossing(context, step.id.child(index), edge, step.stats.get(index, EdgeStats()), value)
        with (
            user_code(context, f"The edge from {edge.source} to {edge.target}"),
            using_tool_context(context.tool_context(crossing.id, slots)),
        ):
            action = await crossing.cross()
        if action == "deliver" and crossing.value is not value:
            transformed[crossing.id] = crossing.value
        routes.append(
            Routed(edge=index, action=action, ref=crossing.id if crossing.id in transformed else None)
        )
        if action == "exit":
            break
    record = ValueRecord(**context.record_fields(), result=RouteResult(routes=routes))
    return await context.save(Entry(record, extra_records=transformed), slots)


class _Crossing:
    """One value at one edge."""

    def __init__(
        self,
        context: StepContext[PipelineStep],
        crossing_id: StepId,
        edge: Edge,
        stats: EdgeStats,
        value: Record,
    ) -> None:
        self.id = crossing_id
        self.value = value
        self._context = context
        self._edge = edge
        self._stats = stats
        self._total = stats.spend + context.step.spend

    async def cross(self) -> EdgeAction:
        edge = self._edge
        if edge.exit_condition and await self._holds(edge.exit_condition):
            return "exit"
        if self._stats.stopped or (edge.stop_condition and await self._holds(edge.stop_condition)):
            return "stop"
        if edge.transform:
            changed = await call_function(self._context, edge.transform, self.value.value)
            self.value = value_record(self._context, changed)
        if edge.condition and not await self._holds(edge.condition):
            return "skip"
        # A delivery gets a record of its own, so that it isn't repeated if a later edge fails the step.
        sent = self.id.beside("sent")
        if edge.sink and self._context.ticket.fork:
            text = f"Nothing was delivered to {edge.sink.callable or edge.sink.path}, since this is a fork."
            await self._context.warn(self.id, text, "withheld")
        elif edge.sink and not await self._context.journal.find([sent]):
            await self._context.journal.confirm_lease()
            await self._deliver(edge.sink)
            entry = Entry(ValueRecord(**self._context.record_fields()), has_happened=True)
            await self._context.save(entry, under=sent)
        return "deliver"

    @property
    def _message(self) -> EdgeMessage:
        value = self.value
        return EdgeMessage(
            value.value, value.text, value.data, self._edge.source, dollars(self._context.step.spend.cost)
        )

    @property
    def _numbers(self) -> Stats:
        age = time.time() - self._context.ticket.created_at
        return Stats(
            self._stats.passed, self._total.input + self._total.output, dollars(self._total.cost), age
        )

    async def _render(self, template: str) -> str:
        steps = (await read_steps(self._context))["steps"]
        return render(
            template, message=self._message, stats=self._numbers, input=self.value.value, steps=steps
        )

    async def _holds(self, condition: Condition) -> bool:
        match condition:
            case kinds.Match():
                return _same(_field(self.value, condition.field), condition.value)
            case kinds.WordMatch():
                text, exact = self.value.text, condition.case_sensitive
                found = (any(find_word(word, text, case_sensitive=exact)) for word in condition.words)
                return (all if condition.mode == "all" else any)(found)
            case kinds.MessageCount():
                return self._stats.passed >= condition.max_messages
            case kinds.Age():
                return self._numbers.elapsed_seconds >= condition.duration
            case kinds.TokenThreshold():
                used = self._context.head.spend
                counts = {"total": used.input + used.output, "prompt": used.input, "completion": used.output}
                return counts[condition.count_type] >= condition.max_tokens
            case kinds.Cost():
                spend = self._total if condition.type == "cost" else self._context.step.spend
                return spend.cost >= nanos(condition.max_cost)
            case kinds.Predicate():
                return bool(
                    await call_function(self._context, condition.predicate, self._message, self._numbers)
                )
            case kinds.Template():
                return (await self._render(condition.template)).strip().lower() not in _FALSE
            case kinds.Group():
                for member in condition.conditions:
                    if await self._holds(member) == (condition.type == "or"):
                        return condition.type == "or"
                return condition.type == "and"

    async def _deliver(self, sink: Sink) -> None:
        if sink.callable:
            await call_function(self._context, sink.callable, self._message, **sink.arguments)
            return
        text = await self._render(sink.template) if sink.template else self.value.text

        def append() -> None:
            path = self._context.crew.folder / Path(str(sink.path)).expanduser()
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("a", encoding=sink.encoding) as file:
                file.write(text.removesuffix("\n") + "\n")

        await asyncio.to_thread(append)


def _field(record: Record, path: str) -> Any:
    value = parsed(record)
    for part in path.split("."):
        if isinstance(value, list) and part.isdecimal() and int(part) < len(value):
            value = value[int(part)]
        elif isinstance(value, dict) and part in value:
            value = value[part]
        else:
            return _ABSENT
    return value


def _same(found: Any, wanted: Any) -> bool:
    if isinstance(found, bool) and isinstance(wanted, str):  # As people write it in YAML: yes, No.
        return wanted.lower() in (("true", "yes") if found else ("false", "no"))
    return bool(found == wanted) and isinstance(found, bool) == isinstance(wanted, bool)
