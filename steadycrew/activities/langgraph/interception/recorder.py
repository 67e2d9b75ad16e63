"""Where a caught call goes, and how the running code finds that place."""

from __future__ import annotations

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Coroutine, Iterator
from concurrent.futures import Future
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, TypeVar

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, BaseMessage
from langchain_core.outputs import ChatResult
from langchain_core.tools import BaseTool

from steadycrew.activities.langgraph.interception.callers import Caller
from steadycrew.activities.langgraph.interception.tool_methods import CaughtToolCall
from steadycrew.core.base import Json
from steadycrew.crew.code.crew_model import gateway

T = TypeVar("T")


@dataclass(frozen=True)
class CaughtModelCall:
    model: BaseChatModel
    messages: list[BaseMessage]
    run_manager: Any
    options: Json
    # LangChain's own method, which makes the request when it is called with the messages and the options.
    generate: Callable[..., Any]
    is_async: bool
    # `generate` has these already.
    stop: list[str] | None = None


class Recorder(ABC):
    """Takes the calls that one step's code makes. The worker's check at start has a stand-in for it."""

    def __init__(self, *, is_nested: bool, pool_work: set[Future[Any]]) -> None:
        # See `StepContext.is_nested`.
        self.is_nested = is_nested
        # The work that the step's code has given to thread pools, and that hasn't ended.
        self.pool_work = pool_work
        self.is_over = False

    @abstractmethod
    async def call_tool(self, tool: BaseTool, call: CaughtToolCall, caller: Caller) -> Any: ...

    @abstractmethod
    async def call_own_model(self, call: CaughtModelCall) -> ChatResult: ...

    @abstractmethod
    def governs_tool(self, name: str) -> bool:
        """Whether the policy bans the tool, prices it or may ask about it, or a fork must not run it."""

    @abstractmethod
    def governs_models(self) -> bool:
        """Whether the crew has a budget or a rate limit."""

    @abstractmethod
    def note_unsaved_graph(self, namespace: str) -> None:
        """A graph with no checkpointer is starting there."""

    @abstractmethod
    def start_for_thread(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        """Start `work` for synchronous code, which will wait for it."""

    # The rest is the `Gateway` through which the crew's own model reaches the step.

    def from_thread(self, work: Coroutine[Any, Any, T]) -> T:
        return self.start_for_thread(work).result()

    async def ask_crew_model(
        self, agent: str, messages: list[BaseMessage], options: Json, quiet: bool
    ) -> AIMessage:
        raise NotImplementedError

    async def system_prompt(self, agent: str) -> str:
        raise NotImplementedError


# Set in a bare `threading.Thread` that a step's code has started, directly or through other threads.
started_by: ContextVar[Recorder | None] = ContextVar("steadycrew_started_by", default=None)


@contextlib.contextmanager
def intercepting(recorder: Recorder) -> Iterator[None]:
    token = gateway.set(recorder)
    try:
        yield
    finally:
        recorder.is_over = True
        gateway.reset(token)


def active_recorder() -> Recorder | None:
    """The one that takes the running code's calls. A graph's does so even once it is over, to stop them."""
    recorder = gateway.get()
    if isinstance(recorder, Recorder) and not (recorder.is_nested and recorder.is_over):
        return recorder
    return None


def origin() -> Recorder | None:
    """Of the step that the running code comes from, even if that has ended. None for the hosting program."""
    recorder = gateway.get()
    return recorder if isinstance(recorder, Recorder) else started_by.get()
