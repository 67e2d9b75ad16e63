"""LangChain calls that a step's code makes outside any graph: in an `llm` agent's tool, a hook or an edge.

They take the same way through policy, budget and journal as a graph's calls. But a graph's node can stop and
run again later, and this code must not. So its calls wait in place, and one that needs a person is refused.
"""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from typing import Any, TypeVar

from temporalio import activity

from steadycrew.activities.calls.tool_run import admitted, spent_fact
from steadycrew.activities.context import StepContext
from steadycrew.activities.langgraph.interception.models import intercepting
from steadycrew.activities.langgraph.recording.call_names import Task
from steadycrew.activities.langgraph.recording.step_calls import GraphCalls
from steadycrew.activities.postponing import Again, Waiting
from steadycrew.core.wire.protocol import Step
from steadycrew.store.turn.leases import LeaseLost

T = TypeVar("T")

_ATTEMPTS_IN_AN_EPOCH = 1_000_000


class NestedCalls(GraphCalls):
    def __init__(self, context: StepContext[Step]) -> None:
        super().__init__(dataclasses.replace(context, can_wait=False), f"{context.step.id}/")
        self.namespaces.saved[""] = ""
        self._attempt = context.step.epoch * _ATTEMPTS_IN_AN_EPOCH + activity.info().attempt

    async def through_waits(self, work: Callable[[], Awaitable[T]]) -> T:
        while True:
            try:
                return await work()
            except (Again, Waiting) as later:
                await asyncio.sleep(later.seconds)

    async def _guarded(
        self, task: Task, work: Callable[[], Coroutine[Any, Any, T]], call_id: str | None = None
    ) -> T:
        if not self._is_on_our_loop():
            call = self.context.runtime.start_for_thread(self._guarded(task, work, call_id))
            return await asyncio.wrap_future(call)
        task.attempt = self._attempt  # A call that raised is made again when the step is.
        try:
            return await work()
        except LeaseLost:
            if outer := admitted.get():
                outer.was_cut_short = True
            raise

    async def latest_name(self, name: str, *, is_free: bool) -> str:
        while is_free and (await self.context.journal.recall(spent_fact(name)))[0]:
            name += "~"
        if outer := admitted.get():
            outer.last_free_call = name if is_free else None
        return name


@contextlib.contextmanager
def governing_nested_calls(context: StepContext[Step]) -> Iterator[None]:
    with intercepting(NestedCalls(context)):
        yield
