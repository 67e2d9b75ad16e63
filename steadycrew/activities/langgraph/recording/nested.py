"""LangChain calls that a step's code makes outside any graph: in an `llm` agent's tool, say.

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

from steadycrew.activities.calls.tool_run import admitted
from steadycrew.activities.context import StepContext
from steadycrew.activities.langgraph.interception.recorder import intercepting
from steadycrew.activities.langgraph.recording.step_calls import StepCalls
from steadycrew.activities.langgraph.recording.step_recorder import StepRecorder
from steadycrew.activities.langgraph.recording.tasks import Task
from steadycrew.activities.postponing import RetryLater, WaitForTimer
from steadycrew.core.wire import facts
from steadycrew.core.wire.step_ids import StepId
from steadycrew.core.wire.steps import Step
from steadycrew.store.turn.leases import LeaseLost

T = TypeVar("T")

_ATTEMPTS_IN_AN_EPOCH = 1_000_000


class NestedCalls(StepCalls):
    def __init__(self, context: StepContext[Step]) -> None:
        super().__init__(dataclasses.replace(context, is_nested=True), context.step.id.body)
        self.namespaces.saved[""] = ""
        # Stands in for a node's try. It rises with each attempt at the step, and with each retry of the turn.
        attempt = activity.info().attempt + (1 if context.step.follows else 0)
        self._attempt = context.step.epoch * _ATTEMPTS_IN_AN_EPOCH + attempt

    async def through_waits(self, work: Callable[[], Awaitable[T]]) -> T:
        while True:
            try:
                return await work()
            except (RetryLater, WaitForTimer) as later:
                await asyncio.sleep(later.seconds)

    async def run(
        self, task: Task, work: Callable[[], Coroutine[Any, Any, T]], call_id: str | None = None
    ) -> T:
        if not self._is_on_our_loop():
            call = self.context.runtime.loops.start_for_thread(self.run(task, work, call_id))
            return await asyncio.wrap_future(call)
        task.attempt = self._attempt  # A call that raised is made again when the step is.
        try:
            return await work()
        except LeaseLost:
            if outer := admitted.get():
                outer.was_cut_short = True
            raise

    async def latest_name(self, name: StepId, *, governed: bool) -> StepId:
        """A tool that asks to be retried gets a new result from its last call, unless that is governed."""
        while not governed and await self.context.journal.is_set(facts.stale_result(name)):
            name = name.after_stale_result
        if outer := admitted.get():
            outer.last_ungoverned_call = None if governed else name
        return name


@contextlib.contextmanager
def governing_nested_calls(context: StepContext[Step]) -> Iterator[None]:
    with intercepting(StepRecorder(NestedCalls(context))):
        yield
