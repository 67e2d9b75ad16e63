"""Sending every LangChain tool and model call inside a graph through the call pipeline.

A graph can make a tool anywhere, at any time, so wrapping those that can be found at load would leave a
way round the policy. Instead the two base classes are wrapped, once. The wrappers do nothing unless a
graph step is running in the caller's context.
"""

from __future__ import annotations

import asyncio
import functools
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, AIMessageChunk
from langchain_core.tools import BaseTool

from steadycrew.activities.graphs.calls import GraphCalls
from steadycrew.activities.streaming import listener
from steadycrew.crew.graphs import CrewModel, gateway


def _running() -> GraphCalls | None:
    calls = gateway.get()
    return calls if isinstance(calls, GraphCalls) else None


@functools.cache
def install() -> None:
    for owner, name, wrapper in (
        (BaseTool, "arun", _tool_arun),
        (BaseTool, "run", _tool_run),
        (BaseChatModel, "_agenerate_with_cache", _model_agenerate),
        (BaseChatModel, "_generate_with_cache", _model_generate),
        (BaseChatModel, "astream", _model_astream),
        (BaseChatModel, "stream", _model_stream),
    ):
        original = getattr(owner, name)
        setattr(owner, name, functools.wraps(original)(wrapper(original)))


def _tool_arun(original: Callable[..., Any]) -> Callable[..., Any]:
    async def arun(tool: BaseTool, tool_input: Any, *args: Any, **options: Any) -> Any:
        if calls := _running():
            return await calls.tool(
                tool, tool_input, options, lambda given: original(tool, given, *args, **options), sync=False
            )
        return await original(tool, tool_input, *args, **options)

    return arun


def _tool_run(original: Callable[..., Any]) -> Callable[..., Any]:
    def run(tool: BaseTool, tool_input: Any, *args: Any, **options: Any) -> Any:
        if calls := _running():
            work = calls.tool(
                tool, tool_input, options, lambda given: original(tool, given, *args, **options), sync=True
            )
            return calls.from_thread(work)
        return original(tool, tool_input, *args, **options)

    return run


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
