"""The tool and model calls of one step, on their way through the call pipeline."""

from __future__ import annotations

import asyncio
import threading
import time
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import Future
from typing import Any, TypeVar

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, BaseMessage
from langchain_core.outputs import ChatResult
from langchain_core.tools import BaseTool
from langgraph.errors import GraphInterrupt
from langgraph.types import Interrupt

from steadycrew.activities.context import StepContext
from steadycrew.activities.langgraph.checkpointer import ERROR, INTERRUPT, Writes
from steadycrew.activities.langgraph.interception.callers import Caller, CallingThread
from steadycrew.activities.langgraph.interception.tool_methods import Call
from steadycrew.activities.langgraph.recording import models, tools
from steadycrew.activities.langgraph.recording.call_names import CallNames, Namespaces, Task
from steadycrew.activities.langgraph.recording.exceptions import Raised
from steadycrew.activities.langgraph.recording.tally import Tally
from steadycrew.activities.llm.prompts import system_prompt
from steadycrew.activities.postponing import Abandoned, Detour
from steadycrew.authoring.context import tool_context
from steadycrew.authoring.slots import Slots
from steadycrew.core.base import Json, digest
from steadycrew.core.errors import (
    AgentError,
    BudgetExceededError,
    StateLostError,
    StepLimitError,
    TurnCancelledError,
    UsageError,
)
from steadycrew.core.wire.protocol import Step
from steadycrew.core.wire.records import Record
from steadycrew.crew.code.crew_model import gateway
from steadycrew.store.turn.journal import Entry
from steadycrew.store.turn.leases import LeaseLost

T = TypeVar("T")

# The value of the interrupt that stops a node for the pipeline's sake.
PAUSE = "__steadycrew_pause__"
# Time for a node's other calls to reach the pipeline and post their own approvals. Those that come later
# lose nothing but their head start: they are made when the node next runs.
_SIBLINGS_SECONDS = 0.05
_THREADS_SECONDS = 2
_TRIES_WHILE_PAUSED = 10
_TO_ERROR_HANDLER = "__error_source_node__"
_STOPS = (
    Detour,
    BudgetExceededError,
    LeaseLost,
    StateLostError,
    StepLimitError,
    TurnCancelledError,
    AgentError,
)


class Halted(Exception):
    """A node caught our interrupt and went on, so nothing that it did afterwards may be saved."""


class GraphCalls:
    """What must stop the step is kept in `stops`, and shown to the graph as an interrupt.

    The ids of the calls start with `frame`. They count against the turn's steps only if there is a `tally`.
    """

    def __init__(
        self,
        context: StepContext[Step],
        frame: str,
        slots: Slots | None = None,
        tally: Tally | None = None,
        *,
        streams: bool = False,
        visible: bool = False,
    ) -> None:
        self.context = context
        self.frame = frame
        self.streams = streams and not context.assignment.muted
        self.visible = visible
        self.is_over = False
        self._slots = slots
        self._tally = tally
        self.names = CallNames(context, frame)
        self.raised = Raised(context)
        self.stops: list[Exception] = []
        self.model_errors: list[tuple[str, Exception]] = []
        self.failed_tools: dict[str, str] = {}
        self.namespaces = Namespaces()
        self.reported: set[str] = set()
        self.threads: set[Future[Any]] = set()
        self.thread = threading.current_thread()
        self._paused: list[tuple[Task, str | None]] = []
        self._in_flight: set[asyncio.Task[Any]] = set()
        self._halted = False
        self._slot_saves = 0

    def from_thread(self, work: Coroutine[Any, Any, T]) -> T:
        return self.context.runtime.run_blocking(work)

    async def slots(self) -> Slots:
        if self._slots is not None:
            return self._slots
        try:
            return tool_context().slots
        except UsageError:
            return await self.context.slots()

    async def through_waits(self, work: Callable[[], Awaitable[T]]) -> T:
        """In a graph, a call that has to wait stops its node, which is run again afterwards."""
        return await work()

    async def latest_name(self, name: str, *, is_free: bool) -> str:
        """The name under which to make a call or find its record. In a graph, a record always stands."""
        return name

    async def system_prompt(self, agent: str) -> str:
        node = self.context.plan.nodes[agent]
        return (
            await system_prompt(self.context, node, loaded=list(node.knowledge), slots=await self.slots())
        )[0]

    def tool_from_thread(self, tool: BaseTool, call: Call) -> Any:
        caller = CallingThread()
        return caller.wait_for(self.context.runtime.start_for_thread(self.tool(tool, call, caller)))

    async def tool(self, tool: BaseTool, call: Call, caller: Caller) -> Any:
        task = Task(self.namespaces, call.settings.get("config"))
        use = tools.ToolUse(self, task, tool, call, caller)
        return await self._guarded(task, use.make, use.call_id)

    async def ask_crew_model(
        self, agent: str, messages: list[BaseMessage], options: Json, quiet: bool
    ) -> AIMessage:
        task = Task(self.namespaces)
        task.quiet |= quiet
        return await self._guarded(task, lambda: models.call_crew_model(self, task, agent, messages, options))

    async def own_model(
        self,
        model: BaseChatModel,
        messages: list[BaseMessage],
        manager: Any,
        options: Json,
        send: Callable[..., Any],
        *,
        sync: bool,
    ) -> ChatResult:
        task = Task(self.namespaces)
        task.quiet |= "nostream" in getattr(manager, "tags", ())
        return await self._guarded(
            task, lambda: models.call_own_model(self, task, model, messages, manager, options, send, sync)
        )

    def admit(self, call: str) -> None:
        if self._tally:
            self._tally.admit(call)

    def counted(self, call: str, record: Record) -> Record:
        if self._tally:
            self._tally.calls[call] = record.spend
        return record

    def check_not_paused(self, path: str) -> None:
        """For a tool that has returned: it may have caught the pause of a call that it made itself."""
        if any(task.is_within(path) for task, _ in self._paused):
            raise _pause()

    def _follows_pause(self, task: Task, call_id: str | None) -> bool:
        """Code that goes on after a pause takes a waiting call for a failed one, and mustn't act on that.

        Another call that a model asked for doesn't depend on it.
        """
        earlier = [paused_id for paused, paused_id in self._paused if paused.may_be_within(task.path)]
        return bool(earlier) and (call_id is None or call_id in earlier)

    async def _guarded(
        self, task: Task, work: Callable[[], Coroutine[Any, Any, T]], call_id: str | None = None
    ) -> T:
        """In a task of its own: when LangGraph cancels a node, a call in flight should still be recorded."""
        if not self._is_on_our_loop():
            return await asyncio.to_thread(self.from_thread, self._guarded(task, work, call_id))
        if self._halted or self._follows_pause(task, call_id):
            self._paused.append((task, call_id))
            tries = sum(paused.path == task.path for paused, _ in self._paused)
            raise Abandoned if tries > _TRIES_WHILE_PAUSED else _pause()
        call = asyncio.create_task(self._stoppable(task, work, call_id))
        if threading.current_thread() is self.thread:
            self._in_flight.add(call)
            call.add_done_callback(self._landed)
        return await asyncio.shield(call)

    def _is_on_our_loop(self) -> bool:
        """It isn't where the code has called `asyncio.run`."""
        return threading.current_thread() is self.thread or self.context.runtime.on_side_loop

    def _landed(self, call: asyncio.Task[Any]) -> None:
        self._in_flight.discard(call)
        if not call.cancelled():
            call.exception()  # Its node may be gone, and then nobody else would look.

    async def _stoppable(self, task: Task, work: Callable[[], Awaitable[T]], call_id: str | None) -> T:
        try:
            return await work()
        except _STOPS as stop:
            self.stops.append(stop)
        except GraphInterrupt as inner:
            if all(interrupt.value != PAUSE for interrupt in inner.args[0]):
                raise
        await asyncio.sleep(_SIBLINGS_SECONDS)
        self._paused.append((task, call_id))
        raise _pause()

    async def before_saving(self, task_id: str | None, writes: Writes) -> None:
        channels = {channel for channel, _ in writes}
        finished = not channels & {INTERRUPT, ERROR}
        if task_id and (finished or _TO_ERROR_HANDLER in channels):
            self._halted |= any(task.may_belong_to(task_id) for task, _ in self._paused)
        if self._halted:
            raise Halted
        if task_id:
            self.reported.add(task_id)
            if finished:
                await self._save_slots(task_id)

    async def _save_slots(self, task_id: str) -> None:
        """A node that has finished won't run again, so the slots that it wrote are saved before it is."""
        if self._slots is not None and self._slots._has_writes():
            self._slot_saves += 1
            name = f"{self.frame}slots-{digest(task_id, id(self), self._slot_saves)}"
            await self.context.save(
                Entry(self.context.new_record("value", order=self.context.step.id)), self._slots, name
            )

    async def drain(self) -> None:
        """Wait for the calls that a paused node left behind, and briefly for threads that may make one."""
        deadline = time.monotonic() + _THREADS_SECONDS
        while self._in_flight or (self.stops and self.threads and time.monotonic() < deadline):
            await (asyncio.wait(self._in_flight) if self._in_flight else asyncio.sleep(0.01))

    async def close(self) -> None:
        """From now on a straggler makes no call: it could cross with the step's next attempt."""
        self._halted = True
        for call in self._in_flight:
            call.cancel()
        if self._in_flight:
            await asyncio.wait(self._in_flight)


def recording() -> GraphCalls | None:
    """The step that takes the running code's calls. A graph's does so even once it is over, to halt them."""
    calls = gateway.get()
    if isinstance(calls, GraphCalls) and (calls.context.can_wait or not calls.is_over):
        return calls
    return None


def _pause() -> GraphInterrupt:
    return GraphInterrupt((Interrupt(PAUSE),))
