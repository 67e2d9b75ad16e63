"""A model's reply as it arrives: its text goes to the turn's events, and its chunks are kept for checking."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Callable
from contextvars import ContextVar

from langchain_core.messages import AIMessage, BaseMessage

from steadycrew.activities.context import StepContext
from steadycrew.core.base import valid_text
from steadycrew.core.errors import SteadycrewError
from steadycrew.core.wire.protocol import Step
from steadycrew.core.wire.records import Marks
from steadycrew.store.turn.events import Emission

_FLUSH_SECONDS = 0.03

# Set by code in a graph that reads a model's stream itself.
listener: ContextVar[Callable[[str], None] | None] = ContextVar("steadycrew_listener", default=None)


class TextStream:
    """Publishes text in small batches, in the background, so that a slow Redis doesn't slow the model.

    The call is marked as started before its first text goes out. So if the worker dies, the next attempt
    knows to send `reset`.
    """

    def __init__(
        self, context: StepContext[Step], call: str, marks: Marks, *, enabled: bool, visible: bool
    ) -> None:
        self.marks = marks
        self.visible = visible and enabled
        self.text = ""
        self._context = context
        self._call = call
        self._enabled = enabled
        self._attempt = marks.attempts + 1
        self._sent = 0
        self._unconfirmed: list[Emission] = []
        self._flushing: asyncio.Task[None] | None = None
        self._loop = asyncio.get_running_loop()

    async def begin(self) -> None:
        if self.marks.started:
            await self.discard("its worker was lost", 0.0)

    def add(self, text: str) -> None:
        """May be called from a thread."""
        if text and self._enabled:
            self.text += valid_text(text)
            self._loop.call_soon_threadsafe(self._wake)

    def _wake(self) -> None:
        if self._sent < len(self.text) and (self._flushing is None or self._flushing.done()):
            self._flushing = asyncio.create_task(self._flush_quietly())

    async def _flush_quietly(self) -> None:
        with contextlib.suppress(SteadycrewError):  # The lease keeps the refusal, and stops the step.
            await self._flush()

    async def _flush(self) -> None:
        if not self.marks.started:
            self.marks = self.marks.model_copy(update={"started": True, "attempts": self._attempt})
            await self._context.journal.mark(self._call, self.marks)
        while batch := self._unsent():
            await self._context.journal.publish(batch)
            self._unconfirmed = []
            await asyncio.sleep(_FLUSH_SECONDS)

    def _unsent(self) -> list[Emission]:
        text = self.text
        if self._sent < len(text):
            fields = {"text": text[self._sent :], "visible": self.visible, "attempt": self._attempt}
            self._sent = len(text)
            emission = self._context.emission("text", self._call, str(self._attempt), **fields)
            self._unconfirmed.append(emission._replace(number=self._sent))
        return list(self._unconfirmed)

    def finish(self) -> list[Emission]:
        """Stop, and return what may not have gone out yet, to be written with the record."""
        if self._flushing:
            self._flushing.cancel()
        return self._unsent()

    async def settle(self) -> None:
        """Publish what is left, for text that has no record of its own to go out with."""
        self.finish()
        await self._flush()

    def withdrawal(self) -> list[Emission]:
        """The event that tells readers to drop this attempt's text."""
        self.finish()
        fields = {"visible": self.visible, "attempt": self._attempt + 1}
        return (
            [self._context.emission("reset", self._call, str(self._attempt), **fields)]
            if self.marks.started
            else []
        )

    async def discard(self, reason: str | None, delay: float, **changes: object) -> None:
        """End a failed attempt. With a `reason`, another one follows."""
        if self.marks.started:
            self._attempt = self.marks.attempts
        events = self.withdrawal()
        if reason:
            fields = {"reason": reason, "delay_seconds": delay, "attempt": self._attempt + 1}
            events.append(self._context.emission("retry", self._call, str(self._attempt), **fields))
        await self._context.journal.publish(events)
        self.marks = self.marks.model_copy(update={"started": False, "attempts": self._attempt, **changes})
        await self._context.journal.mark(self._call, self.marks)
        self._attempt += 1
        self.text, self._sent, self._unconfirmed = "", 0, []


class Tap:
    """Keeps what merging chunks would blur: each call's raw arguments, and each chunk's own usage."""

    def __init__(self, stream: TextStream) -> None:
        self._stream = stream
        self._listener = listener.get()
        self._usages: list[tuple[int, int, int]] = []
        self.chunks = 0
        self.raw_calls: list[dict[str, str]] = []
        self._by_index: dict[int, dict[str, str]] = {}

    def add(self, chunk: BaseMessage) -> None:
        self.chunks += 1
        if text := str(chunk.text):
            self._stream.add(text)
            if self._listener:
                self._listener(text)
        if usage := getattr(chunk, "usage_metadata", None):
            cached = usage.get("input_token_details", {}).get("cache_read") or 0
            self._usages.append((usage["input_tokens"], usage["output_tokens"], cached))
        for part in getattr(chunk, "tool_call_chunks", ()):
            call = self._by_index.get(part["index"]) if part["index"] is not None else None
            # Some servers give every call the index 0, and tell them apart by id.
            if call is None or (part["id"] and part["name"] and call["id"] not in ("", part["id"])):
                call = self._by_index[part["index"] or 0] = {"id": "", "name": "", "args": ""}
                self.raw_calls.append(call)
            call["id"], call["name"] = call["id"] or part["id"] or "", call["name"] or part["name"] or ""
            call["args"] += part["args"] or ""

    def usage(self, whole: AIMessage) -> tuple[int, int, int]:
        """Input, output and cached tokens. Chunks that each repeat the input carry running totals."""
        if not self.chunks:
            self.add(whole)
            self.chunks = 0
        if not self._usages:
            return 0, 0, 0
        inputs, outputs, cached = zip(*self._usages, strict=True)
        return max(inputs), (max if sum(map(bool, inputs)) > 1 else sum)(outputs), max(cached)
