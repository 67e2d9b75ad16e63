"""Sending every LangChain tool and model call inside a graph through the call pipeline.

A graph can make a tool anywhere, at any time, so wrapping those that can be found at load would leave a
way round the policy. Instead the two base classes are wrapped, once, and so is the thread pool. The
wrappers do nothing unless a graph step is running.
"""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import functools
import inspect
import threading
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, AIMessageChunk
from langchain_core.tools import BaseTool
from langchain_core.tools.base import _prep_run_args
from langgraph.pregel import Pregel

from steadycrew.activities.gates import gate
from steadycrew.activities.graphs.calls import GraphCalls
from steadycrew.activities.graphs.threads import CallThread
from steadycrew.activities.streaming import listener
from steadycrew.core.errors import AgentError, UsageError
from steadycrew.crew.context import tool_context
from steadycrew.crew.graphs import CrewModel, gateway

_steps: set[GraphCalls] = set()
# A tool whose own `invoke` or `run` has passed the pipeline, and may now call that of its base class.
_admitted: contextvars.ContextVar[BaseTool | None] = contextvars.ContextVar(
    "steadycrew_admitted", default=None
)


@contextlib.contextmanager
def intercepting(calls: GraphCalls) -> Iterator[None]:
    token = gateway.set(calls)
    _steps.add(calls)
    try:
        yield
    finally:
        _steps.discard(calls)
        gateway.reset(token)


def _running() -> GraphCalls | None:
    calls = gateway.get()
    return calls if isinstance(calls, GraphCalls) else None


@functools.cache
def install() -> None:
    for owner, name, wrapper in (
        (BaseChatModel, "_agenerate_with_cache", _model_agenerate),
        (BaseChatModel, "_generate_with_cache", _model_generate),
        (BaseChatModel, "astream", _model_astream),
        (BaseChatModel, "stream", _model_stream),
        (ThreadPoolExecutor, "submit", _pool_submit),
        (Pregel, "_defaults", _graph_defaults),
    ):
        original = getattr(owner, name)
        setattr(owner, name, functools.wraps(original)(wrapper(original)))
    kinds: set[Any] = {BaseTool}
    while kinds:
        kind = kinds.pop()
        _wrap_tool_class(kind)
        kinds |= set(kind.__subclasses__())
    hook = classmethod(lambda kind, **_: _wrap_tool_class(kind))
    setattr(BaseTool, "__pydantic_init_subclass__", hook)  # noqa: B010


def _wrap_tool_class(kind: type[BaseTool]) -> None:
    """LangChain's own `invoke` leads to `run`. A subclass may replace either, and never reach the base."""
    stock = kind.__module__.startswith("langchain_core.")
    for name in ("run", "arun") if stock else ("run", "arun", "invoke", "ainvoke"):
        if inspect.isfunction(original := vars(kind).get(name)):
            wrapper = _tool_method(original, name, overrides=kind is not BaseTool)
            setattr(kind, name, functools.wraps(original)(wrapper))


def _refuse_if_astray(tool: BaseTool) -> None:
    """A bare thread hides which step it works for, so a tool that a running step governs is refused there."""
    with contextlib.suppress(UsageError):
        tool_context()
        return
    for calls in list(_steps):
        context = calls.context
        rule = context.plan.policy.rule(context.agent, tool.name)
        governed = rule.allow is False or rule.approval not in (None, "never") or rule.cost_usd
        gated_by_default = gate(context, tool.name, {}, source=tool.name)
        if (governed or gated_by_default) and threading.current_thread() is not calls.thread:
            raise AgentError(
                f"{tool.name} is under the policy, and was called from a thread that doesn't know its turn."
                " Use a ThreadPoolExecutor or asyncio.to_thread, in place of threading.Thread."
            )


def _tool_method(original: Callable[..., Any], name: str, *, overrides: bool) -> Callable[..., Any]:
    sync, invokes = not name.startswith("a"), name.endswith("invoke")

    def through(calls: GraphCalls, tool: BaseTool, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
        key = list(inspect.signature(original).parameters)[1]
        whole, *rest = args or [options.pop(key, None)]
        given, extra = whole, {}
        if invokes:
            config = rest.pop(0) if rest else options.pop("config", None)
            (given, options), extra = _prep_run_args(whole, config), options

        def run(approved: Any, **settings: Any) -> Any:
            _admitted.set(tool if overrides else None)
            if not invokes:
                return original(tool, approved, *rest, **settings)
            value = {**whole, "args": approved} if settings["tool_call_id"] else approved
            return original(tool, value, settings["config"], **extra)

        return calls.tool(tool, given, options, run, sync=sync)

    def method(tool: BaseTool, *args: Any, **options: Any) -> Any:
        if calls := _pipeline_for(tool):
            return calls.from_thread(through(calls, tool, args, options))
        return original(tool, *args, **options)

    async def async_method(tool: BaseTool, *args: Any, **options: Any) -> Any:
        if calls := _pipeline_for(tool):
            return await through(calls, tool, args, options)
        return await original(tool, *args, **options)

    return method if sync else async_method


def _pipeline_for(tool: BaseTool) -> GraphCalls | None:
    if (calls := _running()) is None:
        _refuse_if_astray(tool)
    return None if _admitted.get() is tool else calls


def _graph_defaults(original: Callable[..., Any]) -> Callable[..., Any]:
    """Notes a subgraph that has no checkpointer. LangGraph would crash it on our `durability="sync"`."""

    def defaults(graph: Pregel[Any], config: Any, **options: Any) -> Any:
        *others, checkpointer, store, cache, durability = original(graph, config, **options)
        if (calls := _running()) and not checkpointer:
            calls.namespaces.unsaved.add(config["configurable"].get("checkpoint_ns"))
            durability = "async"
        return (*others, checkpointer, store, cache, durability)

    return defaults


def _pool_submit(original: Callable[..., Any]) -> Callable[..., Any]:
    """A pool's threads don't inherit the caller's context, and their calls would pass the pipeline by."""

    def submit(pool: ThreadPoolExecutor, function: Any, /, *args: Any, **options: Any) -> Any:
        calls = _running()
        if calls is None or isinstance(pool, CallThread):
            return original(pool, function, *args, **options)
        future = original(pool, contextvars.copy_context().run, function, *args, **options)
        calls.threads.add(future)
        future.add_done_callback(calls.threads.discard)
        return future

    return submit


def _model_agenerate(original: Callable[..., Any]) -> Callable[..., Any]:
    async def generate(
        model: BaseChatModel, messages: Any, stop: Any = None, run_manager: Any = None, **options: Any
    ) -> Any:
        send = functools.partial(original, model, messages, stop, run_manager)
        if (calls := _running()) and not isinstance(model, CrewModel):
            return await calls.own_model(model, messages, run_manager, options, send, sync=False)
        return await send(**options)

    return generate


def _model_generate(original: Callable[..., Any]) -> Callable[..., Any]:
    def generate(
        model: BaseChatModel, messages: Any, stop: Any = None, run_manager: Any = None, **options: Any
    ) -> Any:
        send = functools.partial(original, model, messages, stop, run_manager)
        if (calls := _running()) and not isinstance(model, CrewModel):
            return calls.from_thread(calls.own_model(model, messages, run_manager, options, send, sync=True))
        return send(**options)

    return generate


def _model_astream(original: Callable[..., Any]) -> Callable[..., Any]:
    """A stream is one recorded call. Its text is passed on as it comes, and the rest in a last chunk."""

    async def astream(model: BaseChatModel, *args: Any, **options: Any) -> AsyncIterator[Any]:
        if not _running():
            async for chunk in original(model, *args, **options):
                yield chunk
            return
        pieces: asyncio.Queue[str | None] = asyncio.Queue()
        token = listener.set(pieces.put_nowait)
        call = asyncio.create_task(model.ainvoke(*args, **options))
        listener.reset(token)
        call.add_done_callback(lambda _: pieces.put_nowait(None))
        sent = ""
        while (piece := await pieces.get()) is not None:
            sent += piece
            yield AIMessageChunk(content=piece)
        yield _last_chunk(await call, sent)

    return astream


def _model_stream(original: Callable[..., Any]) -> Callable[..., Any]:
    def stream(model: BaseChatModel, *args: Any, **options: Any) -> Iterator[Any]:
        if _running():
            yield _last_chunk(model.invoke(*args, **options), "")
        else:
            yield from original(model, *args, **options)

    return stream


def _last_chunk(reply: AIMessage, sent: str) -> AIMessageChunk:
    fields = reply.model_dump(
        include={"id", "additional_kwargs", "response_metadata", "tool_calls", "usage_metadata"}
    )
    return AIMessageChunk(
        content=str(reply.text).removeprefix(sent) if sent else reply.content, chunk_position="last", **fields
    )
