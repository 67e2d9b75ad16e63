"""Calling a project's graph factory as LangGraph's server does: anew for each run, with that run's config.

A factory may be a plain or an async function, and may return a context manager of either kind.
"""

from __future__ import annotations

import asyncio
import inspect
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractAsyncContextManager, AbstractContextManager, AsyncExitStack
from dataclasses import dataclass
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.pregel import Pregel
from langgraph.store.memory import InMemoryStore

from steadycrew import compat
from steadycrew.core.base import Json
from steadycrew.crew.code.calling import call_user_code
from steadycrew.crew.code.graphs import compiled


@dataclass(frozen=True)
class GraphFactory:
    function: Callable[..., Any]
    # The parameters of ours that it may name, each with a function that makes its value.
    offered: dict[str, Callable[[], Any]]

    @property
    def depends_on_the_run(self) -> bool:
        return any(name not in self.offered for name in self._arguments({}, None))

    async def open(self, stack: AsyncExitStack, config: RunnableConfig, runtime: Any) -> Pregel[Any]:
        """Make the graph. What the factory has opened for it stays open until `stack` is closed."""
        made = await call_user_code(self.function, **self._arguments(config, runtime))
        if isinstance(made, AbstractAsyncContextManager):
            made = await stack.enter_async_context(made)
        elif isinstance(made, AbstractContextManager):
            made = stack.enter_context(made)
        return compiled(made)

    def sample(self) -> Pregel[Any]:
        """A graph that belongs to no run. It is only drawn, and searched for tools."""

        async def make() -> Pregel[Any]:
            async with AsyncExitStack() as stack:
                return await self.open(stack, {"configurable": {}}, compat.runtime_to_read(InMemoryStore()))

        # In a thread, since loading is synchronous and may be called from a running event loop.
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(asyncio.run, make()).result()

    def _arguments(self, config: RunnableConfig, runtime: Any) -> Json:
        parameters = [
            parameter
            for parameter in inspect.signature(self.function).parameters.values()
            if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
        ]
        arguments: Json = {}
        for parameter in parameters:
            name = parameter.name
            if name in self.offered:
                arguments[name] = self.offered[name]()
            elif name == "runtime" or "ServerRuntime" in str(parameter.annotation):
                arguments[name] = runtime
            elif name == "config" or parameter.default is parameter.empty or len(parameters) == 1:
                arguments[name] = config
        return arguments


def unknown_graph() -> Pregel[Any]:
    """What is drawn for a factory that can make no graph until there is a run."""
    builder = StateGraph(MessagesState).add_node("start", lambda state: None)
    return builder.add_edge(START, "start").compile()
