"""The tool and model calls of one graph step, on their way through the call pipeline."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, TypeVar

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, BaseMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langchain_core.tools import BaseTool
from langgraph.errors import GraphInterrupt
from langgraph.types import Interrupt

from steadycrew.activities.context import StepContext
from steadycrew.activities.detours import Detour
from steadycrew.activities.graphs import models, tools
from steadycrew.activities.graphs.checkpointer import ERROR, INTERRUPT, Writes
from steadycrew.activities.graphs.identity import CallNames, Task
from steadycrew.activities.prompts import system_prompt
from steadycrew.core.base import Json, digest
from steadycrew.core.errors import (
    AgentError,
    BudgetExceededError,
    StateLostError,
    StepLimitError,
    TurnCancelledError,
)
from steadycrew.core.money import Spend
from steadycrew.core.protocol import GraphStep
from steadycrew.core.records import Record
from steadycrew.crew.slots import Slots
from steadycrew.store.journal import Entry

T = TypeVar("T")

# The value of the interrupt that stops a node for the pipeline's sake.
PAUSE = "__steadycrew_pause__"
# Time for a node's other calls, which start in threads, to reach the pipeline and post their own approvals.
_SIBLINGS_SECONDS = 0.05
_STOPS = (Detour, BudgetExceededError, StateLostError, StepLimitError, TurnCancelledError, AgentError)


class Halted(Exception):
    """A node caught our interrupt and went on, so nothing that it did afterwards may be saved."""


class GraphCalls:
    """What must stop the step is kept in `stops`, and shown to the graph as an interrupt."""

    def __init__(
        self, context: StepContext[GraphStep], slots: Slots, *, streams: bool, visible: bool
    ) -> None:
        self.context = context
        self.slots = slots
        self.streams = streams and not context.scene.muted
        self.visible = visible
        self.names = CallNames(context)
        self.stops: list[Exception] = []
        self.model_errors: list[tuple[str, Exception]] = []
        self.spend = Spend()
        self.count = 0
        self._stopped_tasks: set[str] = set()
        self._in_flight: set[asyncio.Task[Any]] = set()
        self._halted = False
        self._slot_saves = 0

    def from_thread(self, work: Coroutine[Any, Any, T]) -> T:
        return self.context.runtime.run_blocking(work)

    async def system_prompt(self, agent: str) -> str:
        node = self.context.plan.nodes[agent]
        return (await system_prompt(self.context, node, loaded=list(node.knowledge), slots=self.slots))[0]

    async def tool(
        self, tool: BaseTool, given: Any, options: Json, call: Callable[[Any], Any], *, sync: bool
    ) -> Any:
        task = Task(options.get("config"))
        return await self._guarded(
            task, lambda: tools.call_tool(self, task, tool, given, options.get("tool_call_id"), call, sync)
        )

    async def ask_crew_model(
        self, agent: str, messages: list[BaseMessage], options: Json, quiet: bool
    ) -> AIMessage:
        task = Task()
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
        task = Task()
        task.quiet |= "nostream" in getattr(manager, "tags", ())
        reply = await self._guarded(
            task, lambda: models.call_own_model(self, task, model, messages, manager, options, send, sync)
        )
        return ChatResult(generations=[ChatGeneration(message=reply)])

    def counted(self, record: Record) -> Record:
        self.spend += record.spend
        return record

    async def _guarded(self, task: Task, work: Callable[[], Coroutine[Any, Any, T]]) -> T:
        """In a task of its own: when LangGraph cancels a node, a call in flight should still be recorded."""
        if self._halted:
            raise GraphInterrupt((Interrupt(PAUSE),))
        self.count += 1
        call = asyncio.create_task(
            self._stoppable(task, work, over=self.count > self.context.step.steps_left)
        )
        if not self.context.runtime.on_side_loop:
            self._in_flight.add(call)
            call.add_done_callback(self._landed)
        return await asyncio.shield(call)

    def _landed(self, call: asyncio.Task[Any]) -> None:
        self._in_flight.discard(call)
        if not call.cancelled():
            call.exception()  # Its node may be gone, and then nobody else would look.

    async def _stoppable(self, task: Task, work: Callable[[], Awaitable[T]], *, over: bool) -> T:
        try:
            if over:
                raise step_limit(self.context)
            return await work()
        except _STOPS as stop:
            self.stops.append(stop)
            self._stopped_tasks.update(part.partition(":")[2] for part in task.path.split("|"))
        await asyncio.sleep(_SIBLINGS_SECONDS)
        raise GraphInterrupt((Interrupt(PAUSE),))

    async def before_saving(self, task_id: str | None, writes: Writes) -> None:
        unfinished = any(channel in (INTERRUPT, ERROR) for channel, _ in writes)
        self._halted |= task_id in self._stopped_tasks and not unfinished
        if self._halted:
            raise Halted
        if task_id and not unfinished:
            await self._save_slots(task_id)

    async def _save_slots(self, task_id: str) -> None:
        """A node that has finished won't run again, so the slots that it wrote are saved before it is."""
        if self.slots._has_writes():
            self._slot_saves += 1
            name = f"{self.context.step.frame}slots-{digest(task_id, id(self), self._slot_saves)}"
            await self.context.save(
                Entry(self.context.new_record("value", order=self.context.step.id)), self.slots, name
            )

    async def drain(self, *, cancel: bool = False) -> None:
        while self._in_flight:
            for call in self._in_flight if cancel else ():
                call.cancel()
            await asyncio.wait(self._in_flight)
        self._halted |= cancel

    def close(self) -> None:
        self._halted = True


def step_limit(context: StepContext[GraphStep]) -> StepLimitError:
    return StepLimitError(
        f'Agent "{context.agent}" used up the turn\'s steps, or its own recursion_limit. Raise limits.max_steps if the work'
        " is meant to be this long, or see in the trace where the graph went round in circles.",
        max_steps=context.plan.limits.max_steps,
    )
