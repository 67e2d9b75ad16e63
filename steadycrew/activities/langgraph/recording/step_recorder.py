"""The recorder of a real step: it gives each caught call to `tools.py` or `models.py`."""

from __future__ import annotations

from collections.abc import Coroutine
from concurrent.futures import Future
from typing import Any, TypeVar

from langchain_core.messages import AIMessage, BaseMessage
from langchain_core.outputs import ChatResult
from langchain_core.tools import BaseTool
from langgraph.constants import TAG_NOSTREAM

from steadycrew.activities.langgraph.interception.callers import Caller
from steadycrew.activities.langgraph.interception.recorder import CaughtModelCall, Recorder
from steadycrew.activities.langgraph.interception.tool_methods import CaughtToolCall
from steadycrew.activities.langgraph.recording import models
from steadycrew.activities.langgraph.recording.step_calls import StepCalls
from steadycrew.activities.langgraph.recording.tasks import Task
from steadycrew.activities.langgraph.recording.tools import ToolUse
from steadycrew.activities.llm.prompts import system_prompt
from steadycrew.activities.waiting.gates import is_governed
from steadycrew.core.base import Json

T = TypeVar("T")


class StepRecorder(Recorder):
    def __init__(self, calls: StepCalls) -> None:
        super().__init__(is_nested=calls.context.is_nested, pool_work=calls.pool_work)
        self._calls = calls
        self._context = calls.context

    async def call_tool(self, tool: BaseTool, call: CaughtToolCall, caller: Caller) -> Any:
        task = Task(self._calls.namespaces, call.settings.get("config"))
        use = ToolUse(self._calls, task, tool, call, caller)
        return await self._calls.run(task, use.make, use.call_id)

    async def call_own_model(self, call: CaughtModelCall) -> ChatResult:
        task = Task(self._calls.namespaces)
        task.quiet |= TAG_NOSTREAM in getattr(call.run_manager, "tags", ())
        return await self._calls.run(task, lambda: models.call_own_model(self._calls, task, call))

    async def ask_crew_model(
        self, agent: str, messages: list[BaseMessage], options: Json, quiet: bool
    ) -> AIMessage:
        task = Task(self._calls.namespaces)
        task.quiet |= quiet
        return await self._calls.run(
            task, lambda: models.call_crew_model(self._calls, task, agent, messages, options)
        )

    async def system_prompt(self, agent: str) -> str:
        node, slots = self._context.plan.nodes[agent], await self._calls.slots()
        prompt, _ = await system_prompt(self._context, node, loaded=list(node.knowledge), slots=slots)
        return prompt

    def governs_tool(self, name: str) -> bool:
        context = self._context
        if context.ticket.fork and not context.plan.policy.rule(context.agent, name).read_only:
            return True
        return is_governed(context, name, source=name)

    def governs_models(self) -> bool:
        policy, ticket = self._context.plan.policy, self._context.ticket
        has_own_limit = ticket.tenant_id in self._context.store.tenant_limits(ticket.crew).known
        return bool(has_own_limit or policy.budget.limited or policy.rate_limits or policy.rate_limiter)

    def note_unsaved_graph(self, namespace: str) -> None:
        self._calls.namespaces.unsaved.add(namespace)

    def start_for_thread(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        return self._context.runtime.loops.start_for_thread(work)
