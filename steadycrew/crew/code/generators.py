"""Running a tool that yields to its end. LangChain would return the generator, whose code has yet to run."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import inspect
from collections.abc import AsyncGenerator, Callable, Generator
from typing import Any

from langchain_core.runnables import ensure_config
from langchain_core.tools import BaseTool, StructuredTool, Tool

from steadycrew import compat
from steadycrew.core import limits
from steadycrew.crew.code.calling import call_without_exiting


def yields(function: Any) -> bool:
    """Looks through decorators."""
    layers = (function, inspect.unwrap(function))
    return any(inspect.isgeneratorfunction(one) or inspect.isasyncgenfunction(one) for one in layers)


def collecting(function: Callable[..., Any]) -> Callable[..., Any]:
    """For a function that yields, one with the same signature that returns what it has yielded."""
    if not (inspect.isroutine(function) and yields(function)):
        return function

    @functools.wraps(function)
    def collect(*args: Any, **kwargs: Any) -> Any:
        output = function(*args, **kwargs)
        # A decorator may hand on an async generator. An `llm` agent runs that on the worker's loop, with
        # `finished`, but a graph would leave it as it is.
        if inspect.isasyncgen(output) and compat.is_in_node(ensure_config().get("configurable", {})):
            return asyncio.run(_collect_async(output))
        return _collect(output) if inspect.isgenerator(output) else output

    @functools.wraps(function)
    async def collect_async(*args: Any, **kwargs: Any) -> Any:
        return await finished(function(*args, **kwargs))

    is_async = inspect.isasyncgenfunction(function) or inspect.iscoroutinefunction(function)
    return collect_async if is_async else collect


def collecting_tool(tool: BaseTool) -> BaseTool:
    """The same for a LangChain tool that was made from a function. The tool itself is left as it is."""
    if not isinstance(tool, StructuredTool | Tool):
        return tool
    changes: dict[str, Any] = {}
    for field in ("func", "coroutine"):
        function = getattr(tool, field)
        if function and (whole := collecting(function)) is not function:
            # LangChain takes an async generator for a synchronous function.
            changes |= {field: None, "coroutine" if inspect.iscoroutinefunction(whole) else field: whole}
    return tool.model_copy(update=changes) if changes else tool


async def finished(output: Any) -> Any:
    """What a tool returned, once any work that is still held in it has been done."""
    if inspect.iscoroutine(output):
        output = await output
    if inspect.isasyncgen(output):
        return await _collect_async(output)
    if inspect.isgenerator(output):
        return await asyncio.to_thread(call_without_exiting, _collect, output)
    return output


class _Yielded:
    def __init__(self) -> None:
        self.values: list[Any] = []
        self._size = 0

    def add(self, value: Any) -> None:
        """Stops a generator that never ends before it fills the worker's memory."""
        self.values.append(value)
        self._size += len(value if isinstance(value, str | bytes) else str(value)) + len(", ")
        if self._size > limits.TOOL_RESULT_BYTES:
            most = limits.TOOL_RESULT_BYTES // limits.MB
            raise ValueError(f"the tool yielded more than the limit of {most} MB, and was stopped")


def _collect(generator: Generator[Any, Any, Any]) -> list[Any]:
    yielded = _Yielded()
    with contextlib.closing(generator):
        try:
            while True:
                yielded.add(next(generator))
        except StopIteration as end:
            return yielded.values if end.value is None else [*yielded.values, end.value]


async def _collect_async(generator: AsyncGenerator[Any, Any]) -> list[Any]:
    yielded = _Yielded()
    async with contextlib.aclosing(generator):
        async for value in generator:
            yielded.add(value)
            await asyncio.sleep(0)  # A generator that never waits would hold up the worker's heartbeats.
    return yielded.values
