"""Sending every LangChain tool and model call that is made for a turn through the call pipeline.

Code can make a tool anywhere, at any time, so wrapping those that can be found at load would leave a way
round the policy. Instead the base classes are wrapped, once, and so are threads. For code that doesn't come
from a turn, the wrappers do nothing.
"""

from __future__ import annotations

import asyncio
import contextlib
import functools
import queue
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import wait
from typing import Any

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, AIMessageChunk
from langgraph.pregel import Pregel

from steadycrew.activities.calls.text_stream import listener
from steadycrew.activities.langgraph.interception.threads import wrap_threads
from steadycrew.activities.langgraph.interception.tools import wrap_tool_classes
from steadycrew.activities.langgraph.interception.unrecorded import refuse_governed_model
from steadycrew.activities.langgraph.recording.step_calls import GraphCalls, recording
from steadycrew.crew.code.calling import call_without_exiting
from steadycrew.crew.code.crew_model import CrewModel, gateway, in_request


@contextlib.contextmanager
def intercepting(calls: GraphCalls) -> Iterator[None]:
    token = gateway.set(calls)
    try:
        yield
    finally:
        calls.is_over = True
        gateway.reset(token)


@functools.cache
def install() -> None:
    for owner, name, wrapper in (
        (BaseChatModel, "_agenerate_with_cache", _model_agenerate),
        (BaseChatModel, "_generate_with_cache", _model_generate),
        (BaseChatModel, "astream", _model_astream),
        (BaseChatModel, "stream", _model_stream),
        (Pregel, "_defaults", _graph_defaults),
    ):
        original = getattr(owner, name)
        setattr(owner, name, functools.wraps(original)(wrapper(original)))
    wrap_tool_classes()
    wrap_threads()


def _recording_models() -> GraphCalls | None:
    if in_request.get():
        return None
    if (calls := recording()) is None:
        refuse_governed_model()
    return calls


def _graph_defaults(original: Callable[..., Any]) -> Callable[..., Any]:
    """Notes a subgraph that has no checkpointer. LangGraph would crash it on our `durability="sync"`."""

    def defaults(graph: Pregel[Any], config: Any, **options: Any) -> Any:
        *others, checkpointer, store, cache, durability = original(graph, config, **options)
        if (calls := recording()) and not checkpointer:
            calls.namespaces.unsaved.add(config["configurable"].get("checkpoint_ns"))
            durability = "async"
        return (*others, checkpointer, store, cache, durability)

    return defaults


def _model_agenerate(original: Callable[..., Any]) -> Callable[..., Any]:
    async def generate(
        model: BaseChatModel, messages: Any, stop: Any = None, run_manager: Any = None, **options: Any
    ) -> Any:
        send = functools.partial(original, model, messages, stop, run_manager)
        if (calls := _recording_models()) and not isinstance(model, CrewModel):
            return await calls.own_model(model, messages, run_manager, options, send, sync=False)
        return await send(**options)

    return generate


def _model_generate(original: Callable[..., Any]) -> Callable[..., Any]:
    def generate(
        model: BaseChatModel, messages: Any, stop: Any = None, run_manager: Any = None, **options: Any
    ) -> Any:
        send = functools.partial(original, model, messages, stop, run_manager)
        if (calls := _recording_models()) and not isinstance(model, CrewModel):
            return calls.from_thread(calls.own_model(model, messages, run_manager, options, send, sync=True))
        return send(**options)

    return generate


def _model_astream(original: Callable[..., Any]) -> Callable[..., Any]:
    """A stream is one recorded call. Its text is passed on as it comes, and the rest in a last chunk."""

    async def astream(model: BaseChatModel, *args: Any, **options: Any) -> AsyncIterator[Any]:
        if not _recording_models():
            async for chunk in original(model, *args, **options):
                yield chunk
            return
        pieces: asyncio.Queue[str | None] = asyncio.Queue()
        loop = asyncio.get_running_loop()

        def put(piece: str | None) -> None:
            loop.call_soon_threadsafe(pieces.put_nowait, piece)  # The text may come from another loop.

        token = listener.set(put)
        call = asyncio.create_task(model.ainvoke(*args, **options))
        listener.reset(token)
        call.add_done_callback(lambda _: put(None))
        sent = ""
        try:
            while (piece := await pieces.get()) is not None:
                sent += piece
                yield AIMessageChunk(content=piece)
            yield _last_chunk(await call, sent)
        finally:
            call.cancel()  # The reader may have stopped early.

    return astream


def _model_stream(original: Callable[..., Any]) -> Callable[..., Any]:
    def stream(model: BaseChatModel, *args: Any, **options: Any) -> Iterator[Any]:
        if not (calls := _recording_models()):
            yield from original(model, *args, **options)
            return
        pieces: queue.SimpleQueue[str | None] = queue.SimpleQueue()
        token = listener.set(pieces.put)
        call = calls.context.runtime.start_for_thread(
            asyncio.to_thread(call_without_exiting, model.invoke, *args, **options)
        )
        listener.reset(token)
        call.add_done_callback(lambda _: pieces.put(None))
        sent = ""
        try:
            while (piece := pieces.get()) is not None:
                sent += piece
                yield AIMessageChunk(content=piece)
        except GeneratorExit:
            wait([call])  # The reader has stopped early. A thread can't be, so let its call be recorded.
            raise
        yield _last_chunk(call.result(), sent)

    return stream


def _last_chunk(reply: AIMessage, sent: str) -> AIMessageChunk:
    fields = reply.model_dump(
        include={"id", "additional_kwargs", "response_metadata", "tool_calls", "usage_metadata"}
    )
    return AIMessageChunk(
        content=str(reply.text).removeprefix(sent) if sent else reply.content, chunk_position="last", **fields
    )
