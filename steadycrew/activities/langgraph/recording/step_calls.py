"""What all the calls of one graph step share, and how a call that must wait stops its node.

A call may have to wait for a person or a retry. It can't raise that into the node, whose code might catch it.
So the reason is kept in `stops`, and the node gets a LangGraph interrupt, a "pause". LangGraph saves the
other nodes' work and returns, and `step.py` then raises the reason.
"""

from __future__ import annotations

import asyncio
import threading
import time
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import Future
from typing import Any, TypeVar

from langgraph.errors import GraphInterrupt
from langgraph.types import Interrupt

from steadycrew import compat
from steadycrew.activities.context import StepContext
from steadycrew.activities.langgraph.checkpointer import Writes
from steadycrew.activities.langgraph.recording.call_names import CallNames
from steadycrew.activities.langgraph.recording.earlier_turns import EarlierTurns
from steadycrew.activities.langgraph.recording.exceptions import CallExceptions
from steadycrew.activities.langgraph.recording.tally import StepTally
from steadycrew.activities.langgraph.recording.tasks import Namespaces, Task
from steadycrew.activities.postponing import Abandoned, Postponement
from steadycrew.authoring.context import tool_context
from steadycrew.authoring.slots import Slots
from steadycrew.core.base import digest
from steadycrew.core.errors import (
    AgentError,
    BudgetExceededError,
    OldWorkerError,
    StateLostError,
    StepLimitError,
    TurnCancelledError,
    UsageError,
)
from steadycrew.core.tasks import BackgroundTasks
from steadycrew.core.wire.records import Record, ValueRecord
from steadycrew.core.wire.step_ids import StepId
from steadycrew.core.wire.steps import Step
from steadycrew.store.turn.journal import Entry
from steadycrew.store.turn.leases import LeaseLost

T = TypeVar("T")

# The value of the interrupt that pauses a node.
PAUSE = "__steadycrew_pause__"
# Time for a node's other calls to post their own approvals, so that a person gets them all at once. A call
# that comes later is simply made when the node next runs.
_SIBLINGS_SECONDS = 0.05
_POOL_WORK_SECONDS = 2
# Code that catches the pause and tries again this often is ended with `Abandoned`.
_TRIES_WHILE_PAUSED = 10
_STOPS = (
    Postponement,
    BudgetExceededError,
    LeaseLost,
    OldWorkerError,
    StateLostError,
    StepLimitError,
    TurnCancelledError,
    AgentError,
)


class Halted(Exception):
    """A node caught its pause and went on, so nothing that it did afterwards may be saved."""


class StepCalls:
    """The ids of the calls start with `frame`. They count against `max_steps` only if there is a `tally`."""

    def __init__(
        self,
        context: StepContext[Step],
        frame: StepId,
        slots: Slots | None = None,
        tally: StepTally | None = None,
        *,
        streams: bool = False,
        visible: bool = False,
    ) -> None:
        self.context = context
        self.frame = frame
        self.streams = streams and not context.assignment.withheld
        self.visible = visible
        self.names = CallNames(context, frame)
        self.exceptions = CallExceptions(context)
        self.earlier_turns = EarlierTurns(context, frame)
        self.namespaces = Namespaces()
        # Why calls have paused their nodes.
        self.stops: list[Exception] = []
        # The errors of models that the graph made itself, each with the model's name.
        self.model_errors: list[tuple[str, Exception]] = []
        # For each tool call that has raised, by a digest of it, the id that its idempotency key comes from.
        self.keys_of_failed_calls: dict[str, StepId] = {}
        # The ids of the tasks that have given the checkpointer a result, an error or an interrupt.
        self.reported_tasks: set[str] = set()
        self.pool_work: set[Future[Any]] = set()
        self._slots = slots
        self._tally = tally
        self._thread = threading.current_thread()
        # Each pause: its task, and the id that a model gave the call, if any.
        self._paused: list[tuple[Task, str | None]] = []
        self._in_flight = BackgroundTasks()
        self._halted = False
        self._slot_saves = 0

    async def slots(self) -> Slots:
        if self._slots is not None:
            return self._slots
        try:
            return tool_context().slots
        except UsageError:
            return await self.context.slots()

    def count_call(self, call: StepId) -> None:
        """Raises `StepLimitError` if the turn has no step left for it."""
        if self._tally:
            self._tally.add_call(call)

    def count_spend(self, call: StepId, record: Record) -> None:
        if self._tally:
            self._tally.calls[call] = record.spend

    # `NestedCalls` overrides the next three.

    async def through_waits(self, work: Callable[[], Awaitable[T]]) -> T:
        """Run `work`. In a graph its waits pass through to `run`. A nested call sleeps through them."""
        return await work()

    async def latest_name(self, name: StepId, *, governed: bool) -> StepId:
        """The id under which to make a call or find its record. In a graph, a record always stands."""
        return name

    async def run(
        self, task: Task, work: Callable[[], Coroutine[Any, Any, T]], call_id: str | None = None
    ) -> T:
        """Make one call, or pause its node."""
        if not self._is_on_our_loop():
            loops = self.context.runtime.loops
            return await asyncio.to_thread(loops.run_blocking, self.run(task, work, call_id))
        if self._halted or self._follows_pause(task, call_id):
            self._paused.append((task, call_id))
            tries = sum(paused.path == task.path for paused, _ in self._paused)
            raise Abandoned if tries > _TRIES_WHILE_PAUSED else _pause()
        # In a task of its own, so that the call is still recorded if LangGraph cancels its node.
        call = asyncio.create_task(self._call_or_pause(task, work, call_id))
        if threading.current_thread() is self._thread:
            self._in_flight.keep(call)
        return await asyncio.shield(call)

    def _is_on_our_loop(self) -> bool:
        """False inside an `asyncio.run` of the user's, whose loop can't use our connections."""
        return threading.current_thread() is self._thread or self.context.runtime.loops.on_side_loop

    def _follows_pause(self, task: Task, call_id: str | None) -> bool:
        """Whether the call comes from code that has caught a pause and gone on.

        Such code takes a waiting call for a failed one, and must not act on that. But the calls that a model
        asked for together don't depend on each other, so one with another `call_id` may go ahead.
        """
        earlier = [paused_id for paused, paused_id in self._paused if paused.may_be_within(task.path)]
        return bool(earlier) and (call_id is None or call_id in earlier)

    async def _call_or_pause(self, task: Task, work: Callable[[], Awaitable[T]], call_id: str | None) -> T:
        try:
            return await work()
        except _STOPS as stop:
            self.stops.append(stop)
        except GraphInterrupt as inner:
            if all(interrupt.value != PAUSE for interrupt in inner.args[0]):
                raise  # The tool's own `interrupt()`.
        await asyncio.sleep(_SIBLINGS_SECONDS)
        self._paused.append((task, call_id))
        raise _pause()

    def check_not_paused(self, path: str) -> None:
        """For a tool that has ended: it may have caught the pause of a call that it made itself."""
        if any(task.is_within(path) for task, _ in self._paused):
            raise _pause()

    async def before_saving(self, task_id: str | None, writes: Writes) -> None:
        """Called by the checkpointer before it saves a task's writes or, with no task, a checkpoint."""
        channels = {channel for channel, _ in writes}
        finished = not channels & {compat.INTERRUPT, compat.ERROR}
        if task_id and (finished or compat.TO_ERROR_HANDLER in channels):
            self._halted |= any(task.may_belong_to(task_id) for task, _ in self._paused)
        if self._halted:
            raise Halted
        if task_id:
            self.reported_tasks.add(task_id)
            if finished:
                await self._save_slots(task_id)

    async def _save_slots(self, task_id: str) -> None:
        """A node that has finished won't run again, so the slots that it wrote are saved before it is."""
        if self._slots is not None and self._slots._has_writes():
            self._slot_saves += 1
            name = self.frame.child(f"slots-{digest(task_id, id(self), self._slot_saves)}")
            record = ValueRecord(**self.context.record_fields(), within_step=self.context.step.id)
            await self.context.save(Entry(record), self._slots, under=name)

    async def drain(self) -> None:
        """Wait for the calls that a paused node left behind, and briefly for threads that may make one."""
        deadline = time.monotonic() + _POOL_WORK_SECONDS
        while self._in_flight or (self.stops and self.pool_work and time.monotonic() < deadline):
            await (self._in_flight.wait() if self._in_flight else asyncio.sleep(0.01))

    async def close(self) -> None:
        """Code that is still running makes no more calls, since the step's next attempt may make them too."""
        self._halted = True
        self._in_flight.cancel()
        await self._in_flight.wait()


def _pause() -> GraphInterrupt:
    return GraphInterrupt((Interrupt(PAUSE),))
