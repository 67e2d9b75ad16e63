"""Wrapping LangChain's tool classes, so that each call that is made for a turn goes to its recorder."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import inspect
import weakref
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any

from langchain_core.runnables import get_config_list
from langchain_core.tools import BaseTool
from langgraph.errors import GraphBubbleUp

from steadycrew.activities.langgraph.interception.callers import CallingLoop, CallingThread
from steadycrew.activities.langgraph.interception.recorder import active_recorder, origin
from steadycrew.activities.langgraph.interception.reentry import entering, is_admitted
from steadycrew.activities.langgraph.interception.tool_methods import (
    BATCHES,
    BODIES,
    METHODS,
    RUNS,
    STREAMS,
    first_argument,
    is_async_method,
    read_call,
)
from steadycrew.activities.langgraph.interception.unrecorded import is_under_policy, refuse_governed_tool
from steadycrew.compat import Method
from steadycrew.core.base import Json

_wrappers: weakref.WeakSet[Method] = weakref.WeakSet()
_classes_seen: weakref.WeakSet[type[BaseTool]] = weakref.WeakSet()


def wrap_tool_classes() -> None:
    """Wrap the tool classes that exist now, and each later one when it is first used.

    `__init_subclass__` wouldn't do: a subclass can override it, and a method can be replaced afterwards.
    """
    kinds: list[Any] = [BaseTool]
    for kind in kinds:
        _wrap_class(kind)
        kinds += kind.__subclasses__()

    def __getattribute__(tool: BaseTool, name: str) -> Any:
        if name not in METHODS:
            if type(tool) not in _classes_seen:
                _wrap_class(type(tool))
            return object.__getattribute__(tool, name)
        is_plain = _wrap_method(type(tool), name)  # It may have been replaced since.
        found = object.__getattribute__(tool, name)
        if (is_plain and name not in vars(tool)) or origin() is None:
            return found
        return _wrapped_for_one_use(tool, name, found)

    setattr(BaseTool, "__getattribute__", __getattribute__)  # noqa: B010


def _wrapped_for_one_use(tool: BaseTool, name: str, found: Method) -> Method:
    """For a method that is set on this one tool, or made by `partialmethod` or the like."""
    wrapper = _wrapper(lambda _: found, name)

    # LangChain reads a body's signature and type hints, to see what to pass to it.
    @functools.wraps(found.func if isinstance(found, functools.partial) else found)
    def method(*args: Any, **options: Any) -> Any:
        return wrapper(tool, *args, **options)

    with contextlib.suppress(TypeError, ValueError):
        setattr(method, "__signature__", inspect.signature(found))  # noqa: B010
    return method


def _wrap_class(kind: type[BaseTool]) -> None:
    for name in METHODS:
        _wrap_method(kind, name)
    _classes_seen.add(kind)


def _wrap_method(kind: type[BaseTool], name: str) -> bool:
    """Wrap the method, even if the class has it from a mixin. Returns false if it is no plain function."""
    owner = next(base for base in kind.__mro__ if name in vars(base))
    found = vars(owner)[name]
    if not inspect.isfunction(found):
        return False
    # LangChain's own `invoke`, `stream` and `batch` only lead to `run`.
    is_stock = found.__globals__.get("__name__", "").startswith("langchain_core.")
    if found not in _wrappers and (name in RUNS or name in BODIES or not is_stock):
        wrapper = functools.wraps(found)(_wrapper(found.__get__, name))
        _wrappers.add(wrapper)
        setattr(owner if BaseTool in owner.__mro__ else kind, name, wrapper)
    return True


def _wrapper(bind: Callable[[BaseTool], Method], name: str) -> Method:
    """`bind` gives the original method of a tool."""

    def method(tool: BaseTool, /, *args: Any, **options: Any) -> Any:
        if origin() is None:
            return bind(tool)(*args, **options)
        if name in STREAMS or name in BATCHES:
            # The tool has overridden this method, so it may never reach `run`. Recording it would hold its
            # chunks back until the end, so that is done only if the policy has a rule on the tool.
            if not is_under_policy(tool.name):
                return bind(tool)(*args, **options)
            return _AS_CALLS[name](tool, bind(tool), args, options)
        return (_acall if is_async_method(name) else _call)(tool, name, bind(tool), args, options)

    async def async_method(tool: BaseTool, /, *args: Any, **options: Any) -> Any:
        return await method(tool, *args, **options)

    return async_method if is_async_method(name) and name not in STREAMS else method


def _call(tool: BaseTool, name: str, original: Method, args: tuple[Any, ...], options: Json) -> Any:
    @functools.wraps(original)
    def enter(*args: Any, **options: Any) -> Any:
        with entering(tool, name):
            return original(*args, **options)

    read = functools.partial(read_call, tool, name, enter, args, options)
    if is_admitted(tool, name, lambda: read().given):
        return enter(*args, **options)
    if recorder := active_recorder():
        caller = CallingThread()
        return caller.wait_for(recorder.start_for_thread(recorder.call_tool(tool, read(), caller)))
    refuse_governed_tool(tool.name)
    return original(*args, **options)


async def _acall(tool: BaseTool, name: str, original: Method, args: tuple[Any, ...], options: Json) -> Any:
    @functools.wraps(original)
    async def enter(*args: Any, **options: Any) -> Any:
        with entering(tool, name):
            return await original(*args, **options)

    read = functools.partial(read_call, tool, name, enter, args, options)
    if is_admitted(tool, name, lambda: read().given):
        return await enter(*args, **options)
    if recorder := active_recorder():
        return await recorder.call_tool(tool, read(), CallingLoop())
    refuse_governed_tool(tool.name)
    return await original(*args, **options)


def _stream(tool: BaseTool, original: Method, args: tuple[Any, ...], options: Json) -> Iterator[Any]:
    """A stream is one call, whose result is its chunks."""

    @functools.wraps(original)
    def whole(*args: Any, **options: Any) -> list[Any]:
        return list(original(*args, **options))

    yield from _chunks(_call(tool, "stream", whole, args, options))


async def _astream(
    tool: BaseTool, original: Method, args: tuple[Any, ...], options: Json
) -> AsyncIterator[Any]:
    @functools.wraps(original)
    async def whole(*args: Any, **options: Any) -> list[Any]:
        return [chunk async for chunk in original(*args, **options)]

    for chunk in _chunks(await _acall(tool, "astream", whole, args, options)):
        yield chunk


def _chunks(result: Any) -> list[Any]:
    """A refusal may come as one `ToolMessage`."""
    return result if isinstance(result, list) else [result]


def _singly(args: tuple[Any, ...], options: Json) -> tuple[list[tuple[Any, ...]], Json]:
    """Each input of a batch with its config, and the options that they share."""
    inputs, rest, shared = first_argument(args, options)
    configs = get_config_list(rest[0] if rest else shared.pop("config", None), len(inputs))
    return list(zip(inputs, configs, strict=True)), shared


def _batch(tool: BaseTool, original: Method, args: tuple[Any, ...], options: Json) -> list[Any]:
    """Each input is a call, made as a batch of one."""
    inputs, shared = _singly(args, options)

    def alone(given: Any, config: Any) -> Any:
        return original([given], config, **shared)[0]

    def result(one: tuple[Any, ...]) -> Any:
        try:
            return _call(tool, "batch", alone, one, {})
        except Exception as error:
            return _as_result(error, shared)

    return [result(one) for one in inputs]


async def _abatch(tool: BaseTool, original: Method, args: tuple[Any, ...], options: Json) -> list[Any]:
    inputs, shared = _singly(args, options)

    async def alone(given: Any, config: Any) -> Any:
        return (await original([given], config, **shared))[0]

    async def result(one: tuple[Any, ...]) -> Any:
        try:
            return await _acall(tool, "abatch", alone, one, {})
        except Exception as error:
            return _as_result(error, shared)

    return await asyncio.gather(*map(result, inputs))


def _as_result(error: Exception, options: Json) -> Exception:
    if isinstance(error, GraphBubbleUp) or not options.get("return_exceptions"):
        raise error
    return error


_AS_CALLS: dict[str, Method] = {"stream": _stream, "astream": _astream, "batch": _batch, "abatch": _abatch}
