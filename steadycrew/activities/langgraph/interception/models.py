"""Wrapping LangChain's chat models, and LangGraph's start of a graph."""

from __future__ import annotations

import asyncio
import functools
import queue
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import wait
from typing import Any

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, AIMessageChunk
from langchain_core.runnables import RunnableConfig

from steadycrew import compat
from steadycrew.activities.calls.text_stream import text_listener
from steadycrew.activities.langgraph.interception.recorder import CaughtModelCall, Recorder, active_recorder
from steadycrew.activities.langgraph.interception.unrecorded import refuse_governed_model
from steadycrew.crew.code.calling import call_without_exiting
from steadycrew.crew.code.crew_model import CrewModel, in_request


def wrap_models_and_graphs() -> None:
    compat.wrap_model_requests(_model_generate, _model_agenerate)
    compat.wrap_method(BaseChatModel, "stream", _model_stream)
    compat.wrap_method(BaseChatModel, "astream", _model_astream)
    compat.watch_unsaved_graphs(_note_unsaved_graph)


def _note_unsaved_graph(config: RunnableConfig) -> bool:
    recorder = active_recorder()
    if recorder and "checkpoint_ns" in config["configurable"]:
        recorder.note_unsaved_graph(config["configurable"]["checkpoint_ns"])
    return recorder is not None


def _recorder_for_model() -> Recorder | None:
    """None lets the call go straight to the model."""
    if in_request.get():  # It is the request of a call that is being recorded.
        return None
    if (recorder := active_recorder()) is None:
        refuse_governed_model()
    return recorder


def _model_agenerate(original: Callable[..., Any]) -> Callable[..., Any]:
    async def generate(
        model: BaseChatModel, messages: Any, stop: Any = None, run_manager: Any = None, **options: Any
    ) -> Any:
        send = functools.partial(original, model, stop=stop, run_manager=run_manager)
        # The crew's own model goes to the recorder by itself.
        if (recorder := _recorder_for_model()) and not isinstance(model, CrewModel):
            call = CaughtModelCall(model, messages, run_manager, options, send, is_async=True, stop=stop)
            return await recorder.call_own_model(call)
        return await send(messages, **options)

    return generate


def _model_generate(original: Callable[..., Any]) -> Callable[..., Any]:
    def generate(
        model: BaseChatModel, messages: Any, stop: Any = None, run_manager: Any = None, **options: Any
    ) -> Any:
        send = functools.partial(original, model, stop=stop, run_manager=run_manager)
        if (recorder := _recorder_for_model()) and not isinstance(model, CrewModel):
            call = CaughtModelCall(model, messages, run_manager, options, send, is_async=False, stop=stop)
            return recorder.from_thread(recorder.call_own_model(call))
        return send(messages, **options)

    return generate


def _model_astream(original: Callable[..., Any]) -> Callable[..., Any]:
    """Make the stream one recorded `ainvoke`. Its text is passed on as it comes, and the rest at the end."""

    async def astream(model: BaseChatModel, *args: Any, **options: Any) -> AsyncIterator[Any]:
        if not _recorder_for_model():
            async for chunk in original(model, *args, **options):
                yield chunk
            return
        pieces: asyncio.Queue[str | None] = asyncio.Queue()
        loop = asyncio.get_running_loop()

        def put(piece: str | None) -> None:
            loop.call_soon_threadsafe(pieces.put_nowait, piece)  # The text may come from another loop.

        token = text_listener.set(put)
        call = asyncio.create_task(model.ainvoke(*args, **options))
        text_listener.reset(token)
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
        if not (recorder := _recorder_for_model()):
            yield from original(model, *args, **options)
            return
        pieces: queue.SimpleQueue[str | None] = queue.SimpleQueue()
        token = text_listener.set(pieces.put)
        call = recorder.start_for_thread(
            asyncio.to_thread(call_without_exiting, model.invoke, *args, **options)
        )
        text_listener.reset(token)
        call.add_done_callback(lambda _: pieces.put(None))
        sent = ""
        try:
            while (piece := pieces.get()) is not None:
                sent += piece
                yield AIMessageChunk(content=piece)
        except GeneratorExit:
            wait([call])  # The reader has stopped early. The thread can't be stopped, so let it record.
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
