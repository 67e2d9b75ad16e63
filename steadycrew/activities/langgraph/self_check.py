"""Proving, before a worker serves, that interception works with the installed LangChain and LangGraph.

If a private name that `compat.py` relies on had moved, calls could slip past the policy or be made twice, and
nothing would raise. So a tiny graph is run with a stand-in recorder, which refuses one tool and answers every
model call from a "record". It needs no server.
"""

from __future__ import annotations

import asyncio
import contextvars
from collections.abc import Coroutine
from concurrent.futures import Future
from contextlib import AbstractContextManager, nullcontext
from importlib.metadata import version
from typing import Any, TypeVar

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, ToolMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langchain_core.runnables import RunnableConfig, RunnableLambda
from langchain_core.tools import BaseTool, StructuredTool
from langchain_core.utils.env import env_var_is_set
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.errors import GraphInterrupt
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode
from langgraph.types import interrupt
from langsmith import tracing_context

from steadycrew import compat
from steadycrew.activities.langgraph import interception
from steadycrew.activities.langgraph.interception.callers import Caller
from steadycrew.activities.langgraph.interception.recorder import CaughtModelCall, Recorder, intercepting
from steadycrew.activities.langgraph.interception.tool_methods import CaughtToolCall
from steadycrew.core.errors import UsageError
from steadycrew.core.secrets import describe

T = TypeVar("T")

_REFUSED, _RECORDED, _CALL_ID = "refused", "recorded", "call-1"


class _CheckFailed(Exception):
    pass


def install_interception() -> None:
    try:
        interception.install()
    except (AttributeError, ImportError) as error:
        raise _unsupported(describe(error)) from None


async def check_interception() -> None:
    """Raises `UsageError` if the worker must not serve."""
    install_interception()
    try:
        # In an empty context, so that it is no part of any run that the hosting program has open.
        await asyncio.create_task(_Probe().run(), context=contextvars.Context())
    except _CheckFailed as failure:
        raise _unsupported(str(failure)) from None
    except Exception as error:
        raise _unsupported(describe(error)) from None


def _unsupported(cause: str) -> UsageError:
    installed = ", ".join(f"{name} {version(name)}" for name in compat.LIBRARIES)
    return UsageError(
        f"This worker won't serve, since it can't be sure to refuse and record calls: {cause}. It has"
        f" {installed}. Install the versions that steadycrew asks for (`pip check` shows which differ), and"
        " remove any package that patches LangChain's tools or models."
    )


def _untraced() -> AbstractContextManager[None]:
    """Keep the check out of LangSmith. With one of these old variables set, LangChain raises if we try."""
    if env_var_is_set("LANGCHAIN_TRACING") or env_var_is_set("LANGCHAIN_HANDLER"):
        return nullcontext()
    return tracing_context(enabled=False)


def _expect(holds: bool, otherwise: str) -> None:
    if not holds:
        raise _CheckFailed(otherwise)


class _Model(BaseChatModel):
    @property
    def _llm_type(self) -> str:
        return "self-check"

    def _generate(self, *args: Any, **options: Any) -> ChatResult:
        raise _CheckFailed("a model call was not intercepted")


def _banned(amount: int) -> str:
    raise _CheckFailed("a refused tool ran")


async def _banned_async(amount: int) -> str:
    return _banned(amount)


class _Probe(Recorder):
    def __init__(self) -> None:
        super().__init__(is_nested=False, pool_work=set())
        self._loop = asyncio.get_running_loop()
        self._tool = StructuredTool.from_function(_banned, _banned_async, "banned", "Must not run.")
        self._ids_from_tool_node: list[str | None] = []
        self._unsaved_graphs = 0

    async def run(self) -> None:
        _expect(compat.names_are_current(), "LangGraph has renamed a part of its checkpoints")
        graph = StateGraph(MessagesState)
        graph.add_node("tools", ToolNode([self._tool], handle_tool_errors=False))
        graph.add_node("code", self._node)
        graph.add_edge(START, "tools").add_edge("tools", "code")
        compiled = graph.compile(InMemorySaver())
        _expect(compat.input_keys(compiled) == {"messages"}, "a graph's input can't be inspected")
        asked = AIMessage("", tool_calls=[{"id": _CALL_ID, "name": "banned", "args": {"amount": 1}}])
        with _untraced(), intercepting(self):
            state = await compiled.ainvoke(
                {"messages": [asked]}, {"configurable": {"thread_id": "self-check"}}, durability="sync"
            )
        _expect(state["messages"][-1].text == _REFUSED, "a tool's refusal didn't reach the graph")
        _expect(_CALL_ID in self._ids_from_tool_node, "a ToolNode's call can't be recognised")
        _expect(self._unsaved_graphs == 1, "a subgraph with no checkpointer went unnoticed")

    async def _node(self, state: MessagesState, config: RunnableConfig) -> dict[str, Any]:
        _expect(compat.node_attempt(config["configurable"]) == 1, "a node's tries can't be told apart")
        await self._call_in_every_way()
        await self._interrupt_in_own_namespace(config)
        subgraph = StateGraph(MessagesState).add_node("inner", RunnableLambda(lambda _: {}))
        await subgraph.add_edge(START, "inner").compile(checkpointer=False).ainvoke({"messages": []})
        return {}

    async def _call_in_every_way(self) -> None:
        model, tool = _Model(cache=False), self._tool
        refusals = [await tool.ainvoke({"amount": 1}), await asyncio.to_thread(tool.invoke, {"amount": 1})]
        _expect(all(one.text == _REFUSED for one in refusals), "a tool call was not intercepted")
        replies = [
            await model.ainvoke("Hello"),
            await asyncio.to_thread(model.invoke, "Hello"),
            *[chunk async for chunk in model.astream("Hello")],
        ]
        _expect(all(one.text == _RECORDED for one in replies), "a recorded reply didn't reach the graph")

    async def _interrupt_in_own_namespace(self, config: RunnableConfig) -> None:
        async def ask(_: None) -> Any:
            try:
                return interrupt("Go on?")
            except GraphInterrupt as pause:
                return pause.args[0][0].id

        async def ask_with(answers: list[str]) -> Any:
            settings = compat.in_own_namespace(config["configurable"], namespace, answers)
            return await RunnableLambda(ask).ainvoke(None, {**config, "configurable": settings})

        _expect(compat.is_in_node(config["configurable"]), "a node's settings can't be recognised")
        namespace = f"{config['configurable']['checkpoint_ns']}|1"
        _expect(await ask_with([]) == compat.interrupt_id(namespace, 0), "an interrupt has an unexpected id")
        _expect(await ask_with(["yes"]) == "yes", "an interrupt didn't get its recorded answer")

    async def call_tool(self, tool: BaseTool, call: CaughtToolCall, caller: Caller) -> Any:
        _expect(compat.without_injected(tool, call.given) == {"amount": 1}, "a tool's arguments were misread")
        self._ids_from_tool_node.append(compat.tool_node_call_id(call.settings.get("metadata") or {}))
        return ToolMessage(_REFUSED, tool_call_id=_CALL_ID)

    async def call_own_model(self, call: CaughtModelCall) -> ChatResult:
        compat.describe_model(call.model)
        compat.will_stream(call.model, call.run_manager, call.options, is_async=call.is_async)
        return ChatResult(generations=[ChatGeneration(message=AIMessage(_RECORDED))])

    def governs_tool(self, name: str) -> bool:
        return True

    def governs_models(self) -> bool:
        return True

    def note_unsaved_graph(self, namespace: str) -> None:
        self._unsaved_graphs += 1

    def start_for_thread(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        return asyncio.run_coroutine_threadsafe(work, self._loop)
